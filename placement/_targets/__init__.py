"""What each platform can run on the device and inside `compute_on`, from measured tables."""

import functools
import importlib.resources
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

from placement import _jaxprs
from placement._compat import equations, lowering
from placement._compat.releases import closest_version

Name = Literal["cpu", "gpu", "tpu"]
CHOICES = ("cpu", "gpu", "tpu", None)
_PLATFORM_OF = {"cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}
# The tables were measured with these platforms' compilers. Elsewhere nothing is known to work.
_TABLE_OF = {"cuda": "gpu", "tpu": "tpu"}
# Decompositions that a TPU has, but whose lowering rule refuses this algorithm, or pivoting.
_MISSING_ON_TPU = {("qr", True), ("eigh", "QR"), ("svd", "QR"), ("svd", "DIVIDE_AND_CONQUER")}
# The dot algorithms that change what a CPU computes, and those that compile in host regions.
_OFFLOADED = frozenset({"BF16_BF16_F32", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6"})
_ON_A_CPU = _OFFLOADED | {"F16_F16_F16", "F64_F64_F64"}

# On CUDA these compile in a host region, but lose a NaN there. So only a mark that insists on
# `compute_on` takes them there. `tests/gpu/test_special_values.py` finds such operations.
_LOSE_NAN = {("pow", "complex64"), ("pow", "complex128")}

# The tables are keyed by families of dtypes, most exotic first.
# An equation belongs to the first family that one of its dtypes is in, so
# the integer indices of a gather or the boolean result of a comparison never decide.
FAMILIES = (
    "other",
    "rbg_key",
    "key",
    "float8",
    "complex128",
    "float64",
    "complex64",
    "float16",
    "bfloat16",
    "int64",
    "float32",
    "small_int",
    "int32",
    "bool",
)

_SHARED = {
    "key<fry>": "key",
    # These draw their bits with XLA's own generator, which compiles in fewer places.
    **dict.fromkeys(("key<rbg>", "key<urbg>"), "rbg_key"),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), "float8"),
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "small_int"),
    "uint32": "int32",
    "uint64": "int64",
}


def family(dtypes: Iterable[object]) -> str:
    """The family of an equation whose operands and results have these dtypes.

    A dtype that no probe covers, such as `int4`, `float0` or `None` for a token, gives `"other"`,
    which is never in the table. So does an equation with neither operands nor results.
    """
    return min(map(_family_of, dtypes), key=FAMILIES.index, default="other")


def _family_of(dtype: Any) -> str:
    if dtype is None:
        return "other"
    extended = jnp.issubdtype(dtype, jax.dtypes.extended)
    name = str(dtype) if extended else jax.numpy.dtype(dtype).name
    name = _SHARED.get(name, name)
    return name if name in FAMILIES else "other"


def precision_on_host(precision: object) -> object:
    """An equation's `precision`, or full precision in place of an algorithm that a CPU lacks."""
    is_algorithm = isinstance(precision, (DotAlgorithm, DotAlgorithmPreset))
    if is_algorithm and getattr(precision, "name", None) not in _ON_A_CPU:
        return Precision.HIGHEST, Precision.HIGHEST
    return precision


def default_precision_on_host(setting: str | None) -> str | None:
    """The same for a value of `jax.default_matmul_precision`."""
    return "highest" if setting in DotAlgorithmPreset.__members__.keys() - _ON_A_CPU else setting


def _offloads(precision: object) -> bool:
    """Whether an equation with this `precision` can run under `compute_on`."""
    return not isinstance(precision, DotAlgorithmPreset) or (
        precision.name not in _ON_A_CPU - _OFFLOADED
    )


@functools.cache
def _table(platform: str) -> dict[str, Any]:
    """What the compiler of this JAX accepts, or that of the closest JAX that was measured."""
    if platform not in _TABLE_OF:
        return {"barred_families": [], "compute_on": {}, "not_on_device": {}}
    folder, prefix = importlib.resources.files(__package__) / "tables", f"{_TABLE_OF[platform]}-"
    names = [path.name.removesuffix(".json") for path in folder.iterdir()]
    versions = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    return json.loads((folder / f"{prefix}{closest_version(versions)}.json").read_text())


def _listed(platform: str, column: str, eqn: JaxprEqn) -> bool:
    families = _table(platform).get(column, {}).get(eqn.primitive.name)
    return families is not None and _family(eqn) in families


def _refused_family(platform: str, eqn: JaxprEqn, lapack: bool) -> str | None:
    """The family of dtypes that keeps `eqn` out of `compute_on`, if one does."""
    for barred in _table(platform)["barred_families"]:
        if any(_family_of_dtypes(frozenset([dtype])) == barred for dtype in _dtypes(eqn)):
            return barred
    if _listed(platform, "compute_on", eqn) or (lapack and _listed(platform, "with_lapack", eqn)):
        return None
    return _family(eqn)


def lapack_call(eqns: Sequence[JaxprEqn]) -> JaxprEqn | None:
    """The first operation for which a host region on CUDA needs LAPACK's kernels."""
    found = (eqn for eqn in _jaxprs.walk(eqns, "cpu") if _listed("cuda", "with_lapack", eqn))
    return next(found, None)


_family_of_dtypes = functools.lru_cache(maxsize=1024)(family)


def _dtypes(eqn: JaxprEqn) -> frozenset[object]:
    return frozenset(getattr(atom.aval, "dtype", None) for atom in (*eqn.invars, *eqn.outvars))


def _family(eqn: JaxprEqn) -> str:
    return _family_of_dtypes(_dtypes(eqn))


@dataclass(frozen=True)
class Target:
    """The platform whose abilities decide the routes.

    Attributes:
        platform: JAX's name for it, such as `"cuda"`.
        real: The platform that the program is lowered for. It differs under `rehearse`, and then
            its limits hold too: rehearsing a CPU must not hand LAPACK to a GPU's compiler.
    """

    platform: str
    real: str

    @classmethod
    def resolve(cls, real: str, rehearse: str | None = None) -> Self:
        """The target of a program that is lowered for the platform that JAX calls `real`."""
        return cls(_PLATFORM_OF[rehearse] if rehearse else real, real)

    @classmethod
    def named(cls, name: str, at_hand: str) -> Self:
        """The target that a user names. `"gpu"` is the platform `at_hand`, if that is a GPU."""
        platform = at_hand if cls(at_hand, at_hand).name == name else _PLATFORM_OF[name]
        return cls(platform, platform)

    @property
    def name(self) -> Name:
        return "cpu" if self.platform == "cpu" else "tpu" if self.platform == "tpu" else "gpu"

    @property
    def like_tpu(self) -> bool:
        """Whether it is a TPU, or rehearses one."""
        return "tpu" in (self.platform, self.real)

    @property
    def like_gpu(self) -> bool:
        """Whether it is a GPU, or rehearses one."""
        return any(platform != "tpu" for platform in self._accelerators)

    @property
    def is_cpu(self) -> bool:
        """Whether it is a CPU that rehearses nothing else."""
        return not self._accelerators

    @functools.cached_property
    def _accelerators(self) -> tuple[str, ...]:
        return tuple(p for p in dict.fromkeys((self.platform, self.real)) if p != "cpu")

    def always_runs(self, primitive: Primitive) -> bool:
        """Whether the device runs `primitive` whatever its dtypes and parameters."""
        return all(
            lowering.has_lowering(primitive, p)
            and primitive.name not in equations.WITH_VARIANTS
            and primitive.name not in _table(p)["not_on_device"]
            for p in self._accelerators
        )

    def needs_host(self, eqn: JaxprEqn) -> bool:
        """Whether the device cannot run this one operation, though the host can."""
        return any(
            not lowering.has_lowering(eqn.primitive, p)
            or _listed(p, "not_on_device", eqn)
            or (p == "tpu" and equations.variant(eqn) in _MISSING_ON_TPU)
            for p in self._accelerators
        ) and lowering.has_lowering(eqn.primitive, "cpu")

    def lacking_for(self, eqn: JaxprEqn) -> str:
        """A phrase such as " in complex128", if the device has this operation for other dtypes."""
        for platform in self._accelerators:
            has_it = lowering.has_lowering(eqn.primitive, platform)
            if has_it and _listed(platform, "not_on_device", eqn):
                return f" in {_family(eqn)}"
        return ""

    def obstacle(
        self, eqns: Sequence[JaxprEqn], sharded: bool, insists: bool = False
    ) -> tuple[JaxprEqn, str] | None:
        """The first operation that is not known to work under `compute_on`, and a phrase for it.

        Args:
            eqns: Searched at every depth.
            sharded: Whether the compiler will partition them over several devices. It may add
                collectives to any but elementwise operations, and the host has none.
            insists: Whether their mark asks for `compute_on`. All that is known to compile may
                then run there, such as LAPACK.
        """
        if not self._accelerators:
            return None
        for eqn in _jaxprs.walk(eqns, "cpu"):
            name = eqn.primitive.name
            if (
                equations.callee(eqn, "cpu")
                or equations.is_annotation(eqn)
                or name == equations.PLATFORM_INDEX
            ):
                continue
            for platform in self._accelerators:
                where = _TABLE_OF.get(platform, platform)
                if refused := _refused_family(platform, eqn, lapack=insists):
                    known = _table(platform)["compute_on"].get(name)
                    what = f"{name} on {refused}" if known else name
                    return eqn, f"{what} is not supported under compute_on on {where}"
                if platform == "cuda" and not insists and (name, _family(eqn)) in _LOSE_NAN:
                    return eqn, f"{name} on {_family(eqn)} loses NaN under compute_on on {where}"
            if not _offloads(asked := equations.precision(eqn)):
                return eqn, f"{name} with precision {asked} is not supported under compute_on"
            if sharded and name not in equations.ELEMENTWISE:
                return eqn, f"{name} is not supported under compute_on across several devices"
        return None
