"""What JAX calls its primitives and their parameters. Other code asks for them by these names."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from jax.extend.core import JaxprEqn, Primitive, Var, jaxprs_in_params, no_effects

from placement._compat import effects, hooks, releases, tracing
from placement._compat.tracing import Atom, Jaxpr, array_type

_KINDS = hooks.Group("A marked program with a `Ref`, a collective or one of JAX's effects")
_core = _KINDS.names("core", "NamedAxisEffect InternalMutableArrayEffect")
_effects = _KINDS.names("effects", "JaxprInputEffect")
_axes = hooks.Group("A `shard_map` in a marked program").names("core", "extend_axis_env_nd")
if not releases.SCANS_HAVE_COUNTS:
    _trees = hooks.Group("A `scan` that has to be rewritten").names("flattree", "pack nones")

T = TypeVar("T")

JIT, REMAT, SCAN, WHILE, COND, SHARD_MAP = "jit", "remat2", "scan", "while", "cond", "shard_map"
LINEAR_SOLVE, LINEAR_CALL, COMPUTE_ON = "custom_linear_solve", "linear_call", "compute_on"
DEVICE_PUT, PURE_CALLBACK, PLATFORM_INDEX = "device_put", "pure_callback", "platform_index"
PVARY, DOT, CUSTOM_VJP = "pvary", "dot_general", "custom_vjp_call"
CAST = "convert_element_type"
LOOPS = SCAN, WHILE
CONTROL_FLOW = SCAN, WHILE, COND, SHARD_MAP, LINEAR_SOLVE
# Calls that must stay calls when a pass rewrites their jaxpr, since their parameters matter.
KEPT_CALLS = JIT, REMAT
# Calls that only add something to how their jaxpr is compiled or differentiated.
DECORATED_CALLS = COMPUTE_ON, "xla_metadata_call", "remat_opt"
SPLITTING = SHARD_MAP, "sharding_constraint", "reshard"
# JAX's own ways to the host, which a plan names but does not count.
OTHER_CROSSINGS = (
    "buffer_callback", COMPUTE_ON, "debug_callback", "debug_print", "io_callback", PURE_CALLBACK
)  # fmt: skip
# Decompositions of which a TPU has only some variants.
WITH_VARIANTS = "qr", "svd", "eigh"

# Primitives that only call a jaxpr once they are lowered, and the parameter that holds it. Our own
# are added as they are defined.
CALLS = {
    JIT: "jaxpr",
    REMAT: "jaxpr",
    LINEAR_CALL: "callee",
    "custom_vmap_call": "call",
    **dict.fromkeys(("closed_call", "call", "eval_jaxpr"), "call_jaxpr"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
# Parameters that hold derivative or batching rules. Each trace makes new objects for them, and
# they do not change what the equation computes.
RULES = {
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "custom_vmap_call": {"rule"},
    LINEAR_CALL: {"transpose_thunk"},
    REMAT: {"policy"},
}

# fmt: off
ELEMENTWISE = frozenset({
    "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh",
    "broadcast_in_dim", "cbrt", "ceil", "clamp", "complex", "conj", "convert_element_type", "copy",
    "cos", "cosh", "div", "eq", "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt", "imag",
    "integer_pow", "is_finite", "le", "log", "log1p", "log2", "logistic", "lt", "max", "min", "mul",
    "name", "ne", "neg", "not", "one_minus_square", "or", "pow", "real", "reduce_precision", "rem",
    "round", "rsqrt", "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical",
    "sign", "sin", "sinh", "sqrt", "square", "stage", "stop_gradient", "sub", "tan", "tanh", "xor",
})

# One pass over the data, which costs the host about as much as receiving it.
CHEAP = ELEMENTWISE | {
    "argmax", "argmin", "bitcast_convert_type", "concatenate", "dynamic_slice",
    "dynamic_update_slice", "expand_dims", "gather", "iota", "pad", "reduce_and", "reduce_max",
    "reduce_min", "reduce_or", "reduce_prod", "reduce_sum", "reshape", "rev", "slice", "split",
    "squeeze", "stack", "tile", "transpose", "unstack",
}

REDUCTIONS = frozenset({
    "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum",
})

_UPDATES = frozenset({
    "dynamic_update_slice", "scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul",
    "scatter-sub",
})
# These read or update part of their first operand.
ROW_ACCESSES = _UPDATES | {"dynamic_slice", "gather", "slice"}

_ANNOTATIONS = frozenset({
    "layout_constraint", "mesh_cast", "pvary", "reduced_vary_cast", "reshard",
    "sharding_constraint",
})

_BOUND_TO_DEVICE = frozenset({
    "buffer_callback", "compute_on", "custom_partitioning", "device_put", "dim_as_value",
    "pallas_call", "placement_python", "pure_callback", "shard_alike", "shard_map",
})
# fmt: on

# The types of most parameters. They hold no jaxpr, and are quick to test for.
SCALARS = frozenset({type(None), bool, int, float, str})


def subjaxprs(eqn: JaxprEqn) -> list[Jaxpr]:
    """Every jaxpr in the parameters of `eqn`."""
    found: list[Jaxpr] = []
    for value in eqn.params.values():
        if type(value) in SCALARS:
            continue
        if isinstance(value, tuple):
            found += filter(tracing.is_jaxpr, value)
        elif tracing.is_jaxpr(value):
            found.append(value)
    return found


def with_subjaxprs(eqn: JaxprEqn, replacements: Iterable[Jaxpr]) -> JaxprEqn:
    """`eqn` with other jaxprs, given in the order of `subjaxprs`.

    If the old jaxprs had one of our effects and the new ones do not, the equation loses it too.
    That happens when the effect was only in the branch for another platform.
    """
    replacements = list(replacements)
    kept = eqn.effects
    ours = effects.OURS.intersection(kept)
    lost = ours.difference(*(new.effects for new in replacements))
    if lost:
        old_effects = {effect for old in subjaxprs(eqn) for effect in old.effects}
        kept = kept - lost.intersection(old_effects)
    rest = iter(replacements)

    def replace(value: object) -> object:
        if tracing.is_jaxpr(value):
            return next(rest)
        if isinstance(value, tuple) and any(map(tracing.is_jaxpr, value)):
            rebuild = getattr(value, "_make", tuple)  # A named tuple keeps its class.
            return rebuild(map(replace, value))
        return value

    params = {name: replace(value) for name, value in eqn.params.items()}
    return eqn.replace(params=params, effects=kept)


def callee(eqn: JaxprEqn, platform: str) -> tuple[Jaxpr, Sequence[Atom]] | None:
    """If `eqn` does nothing but call one jaxpr on `platform`, that jaxpr and its arguments."""
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS:
        return params[CALLS[name]], eqn.invars
    if name == LINEAR_SOLVE:
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        consts = eqn.invars[start : start + lengths.solve]
        solve = tracing.without_hijax(params["jaxprs"].solve)
        return solve, [*consts, *eqn.invars[sum(lengths) :]]
    if name == COND and depends_on_platform(eqn):
        for branch, platforms in zip(params["branches"], params["branches_platforms"]):
            if platforms is None or platform in platforms:
                return branch, eqn.invars[1:]
    return None


def bodies(eqn: JaxprEqn, platform: str) -> list[Jaxpr]:
    """The jaxprs of `eqn` that can run on `platform`."""
    call = callee(eqn, platform)
    if call is None:
        return subjaxprs(eqn)
    jaxpr, _ = call
    return [jaxpr]


def call_name(eqn: JaxprEqn) -> str | None:
    return eqn.params.get("name")


def depends_on_platform(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is the `cond` that `lax.platform_dependent` makes."""
    return bool(eqn.params.get("branches_platforms"))


def is_combining(eqn: JaxprEqn) -> bool:
    """Whether `eqn` applies a jaxpr to elements or blocks, as `reduce` and `scatter` do.

    All else that holds a jaxpr is control flow, or calls it on its own operands.
    """
    name = eqn.primitive.name
    inner = subjaxprs(eqn)
    if not inner or name in CONTROL_FLOW or name in CALLS:
        return False
    shapes = _shapes(eqn.invars)
    return any(_shapes(jaxpr.invars) != shapes for jaxpr in inner)


def _shapes(atoms: Iterable[Atom]) -> list[object]:
    return [getattr(atom.aval, "shape", None) for atom in atoms]


def is_decorated_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in DECORATED_CALLS and eqn.primitive.name != COMPUTE_ON


def is_recomputation(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a `remat` in a backward pass, whose barrier makes the compiler recompute."""
    return eqn.primitive.name == REMAT and eqn.params["differentiated"]


def behind_barrier(remat: JaxprEqn) -> list[Var]:
    """The operands that lowering passes through the barrier of a `remat`."""
    chosen = remat.params["prevent_cse"]
    if isinstance(chosen, bool):
        chosen = [chosen] * len(remat.invars)
    held = [atom for atom, is_held in zip(remat.invars, chosen) if is_held]
    if not is_recomputation(remat):
        return []
    return list(dict.fromkeys(atom for atom in held if isinstance(atom, Var)))


def pins_shardings(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a `jit` that constrains shardings or layouts, which inlining would lose."""
    if eqn.primitive.name != JIT:
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    has_layout = any(layout is not None for layout in layouts)
    return has_layout or any(isinstance(given, jax.sharding.Sharding) for given in shardings)


def is_annotation(eqn: JaxprEqn) -> bool:
    """Whether `eqn` returns its operands and only says where they are. The host ignores that."""
    if eqn.primitive.name == DEVICE_PUT:
        return all(d is None or isinstance(d, jax.memory.Space) for d in eqn.params["devices"])
    return eqn.primitive.name in _ANNOTATIONS


def is_bound_to_device(eqn: JaxprEqn) -> bool:
    """Whether `eqn` needs the running program: an effect, a collective, a kernel, a token."""
    return not is_annotation(eqn) and (
        bool(eqn.effects)
        or eqn.primitive.name in _BOUND_TO_DEVICE
        or "axis_name" in eqn.params
        or not all(tracing.is_array(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    )


def _is_named_axis(effect: object) -> bool:
    return effect not in effects.OF_MARKS and isinstance(effect, _core.NamedAxisEffect)


def has_side_effect(eqn: JaxprEqn) -> bool:
    """True for effects other than the use of a named axis, which JAX also tracks as one."""
    return not all(map(_is_named_axis, eqn.effects))


def is_on_ref(effect: object) -> bool:
    kinds = _effects.JaxprInputEffect, _core.InternalMutableArrayEffect
    return effect not in effects.OF_MARKS and isinstance(effect, kinds)


def has_outside_effect(eqn: JaxprEqn) -> bool:
    """True for side effects other than those on a `Ref`, which stay inside the program."""
    return any(not (is_on_ref(effect) or _is_named_axis(effect)) for effect in eqn.effects)


def is_backward(eqn: JaxprEqn) -> bool:
    """Whether transposition made `eqn`."""
    return "transpose(" in str(eqn.source_info.name_stack.extend("operation"))


def collective_axes(eqn: JaxprEqn) -> frozenset[str]:
    """The named axes along which the shards wait for each other in this one operation."""
    if eqn.primitive.name == "axis_index" or any(jaxprs_in_params(eqn.params)):
        return frozenset()
    return frozenset(effect.name for effect in list[Any](eqn.effects) if _is_named_axis(effect))


def precision(eqn: JaxprEqn) -> object:
    return eqn.params.get("precision")


def with_precision(params: dict[str, Any], change: Callable[[object], object]) -> dict[str, Any]:
    if "precision" not in params:
        return params
    return {**params, "precision": change(params["precision"])}


def variant(eqn: JaxprEqn) -> tuple[str, object]:
    """The name of a decomposition, and its algorithm or whether it pivots."""
    algorithm = getattr(eqn.params.get("algorithm"), "name", None)
    return eqn.primitive.name, algorithm or eqn.params.get("pivoting")


def is_product(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a matrix product or a convolution."""
    return eqn.primitive.name in (DOT, "conv_general_dilated", "ragged_dot_general")


def flops(eqn: JaxprEqn) -> int:
    """The arithmetic of the matrix products and convolutions in `eqn`."""
    name = eqn.primitive.name
    if name == DOT:
        (contracted, _), _ = eqn.params["dimension_numbers"]
        depth = math.prod(array_type(eqn.invars[0]).shape[axis] for axis in contracted)
        return 2 * array_type(eqn.outvars[0]).size * depth
    if name == "conv_general_dilated":
        kernel = array_type(eqn.invars[1])
        output_axis = eqn.params["dimension_numbers"].rhs_spec[0]
        output_features = max(kernel.shape[output_axis], 1)
        return 2 * array_type(eqn.outvars[0]).size * kernel.size // output_features
    inside = sum(flops(inner) for body in bodies(eqn, "cpu") for inner in body.eqns)
    if name == SCAN:
        return inside * Loop(eqn).length
    return inside


def is_update(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _UPDATES


def index_operands(eqn: JaxprEqn) -> Sequence[Atom]:
    """The operands of one of the `ROW_ACCESSES` that are indices."""
    if "dimension_numbers" in eqn.params:
        return eqn.invars[1:2]
    if is_update(eqn):
        return eqn.invars[2:]
    return eqn.invars[1:]


def reduces_first_axis(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in REDUCTIONS and 0 in eqn.params["axes"]


def reduced_like(eqn: JaxprEqn, stack: jax.Array) -> jax.Array:
    """The reduction of `eqn`, over the first axis of `stack`."""
    return eqn.primitive.bind(stack, **{**eqn.params, "axes": (0,)})


@dataclass(frozen=True)
class Layered:
    """How to run an equation on one slice of the first axis: which operands to slice, and how."""

    is_sliced: list[bool]
    params: dict[str, Any]


def by_first_axis(eqn: JaxprEqn, count: int) -> Layered | None:
    """`eqn` for one of `count` slices, if it is known to keep the slices of its first axis apart.

    A reduction over that axis gives a partial result.
    """
    name, params = eqn.primitive.name, eqn.params
    sliced = [getattr(atom.aval, "shape", ())[:1] == (count,) for atom in eqn.invars]
    if len(eqn.outvars) != 1:
        return None
    if name in REDUCTIONS and sliced[0]:
        return Layered(sliced, params)
    if getattr(eqn.outvars[0].aval, "shape", ())[:1] != (count,):
        return None
    if name == "broadcast_in_dim":
        # The operand's first axis may have that size by chance, and become another axis.
        sliced[0] &= tuple(params["broadcast_dimensions"][:1]) == (0,)
        return Layered(sliced, {**params, "shape": (1, *params["shape"][1:])})
    if name == "reshape" and sliced[0] and params["dimensions"] is None:
        return Layered(sliced, {**params, "new_sizes": (1, *params["new_sizes"][1:])})
    if name in ELEMENTWISE or (name == DEVICE_PUT and is_annotation(eqn)):
        return Layered(sliced, params)
    return None


def one_for_each_value(move: JaxprEqn) -> list[JaxprEqn]:
    """A `device_put` of several values as one equation for each."""
    eqns = []
    for index, (source, result) in enumerate(zip(move.invars, move.outvars)):
        params = {name: values[index : index + 1] for name, values in move.params.items()}
        eqns.append(move.replace([source], [result], params=params))
    return eqns


@dataclass(frozen=True)
class Loop:
    """A view of a `scan` or a `while`.

    The operands of a `scan` are constants, the carry and the stacks that it slices. Those of a
    `while` are the constants of its test, those of its body, and the carry.
    """

    eqn: JaxprEqn

    @property
    def is_scan(self) -> bool:
        return self.eqn.primitive.name == SCAN

    @property
    def body(self) -> Jaxpr:
        if self.is_scan:
            return self.eqn.params["jaxpr"]
        return self.eqn.params["body_jaxpr"]

    @property
    def test(self) -> Jaxpr:
        return self.eqn.params["cond_jaxpr"]

    @property
    def length(self) -> Any:
        """A number or a symbolic size, or `None` for a `while`."""
        return self.eqn.params.get("length")

    @property
    def reverse(self) -> bool:
        return self.eqn.params["reverse"]

    @property
    def test_index(self) -> int | None:
        """Which of `subjaxprs(eqn)` is the test, or `None` for a `scan`."""
        if self.is_scan:
            return None
        names = [name for name in self.eqn.params if name.endswith("_jaxpr")]
        return names.index("cond_jaxpr")

    def split(self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T], list[T]]:
        """The constants of the test, those of the body, the carry and the stacks."""
        test_count, body_count, carry_count = self._operand_counts()
        carry_start = test_count + body_count
        stacks_start = carry_start + carry_count
        return (
            list(operands[:test_count]),
            list(operands[test_count:carry_start]),
            list(operands[carry_start:stacks_start]),
            list(operands[stacks_start:]),
        )

    def _operand_counts(self) -> tuple[int, int, int]:
        """How many operands are constants of the test, constants of the body, and the carry."""
        params = self.eqn.params
        if not self.is_scan:
            return params["cond_nconsts"], params["body_nconsts"], len(self.eqn.outvars)
        if releases.SCANS_HAVE_COUNTS:
            return 0, params["num_consts"], params["num_carry"]
        consts, carry = params["ft_in"].unpack()[:2]
        return 0, len(consts), len(carry)

    @property
    def stacks(self) -> list[Atom]:
        """The operands that a scan slices, and the results that it stacks."""
        _, _, carry, sliced = self.split(self.eqn.invars)
        return [*sliced, *self.eqn.outvars[len(carry) :]]

    def constants(self) -> list[list[Atom]]:
        """The constants of each of `subjaxprs(eqn)`."""
        of_test, of_body, _, _ = self.split(self.eqn.invars)
        if self.is_scan:
            return [of_body]
        if self.test_index == 0:
            return [of_test, of_body]
        return [of_body, of_test]

    def with_constants(self, constants: Sequence[Sequence[Atom]]) -> JaxprEqn:
        """The same loop with other `constants()`. Its jaxprs must be replaced to match."""
        _, _, carry, stacks = self.split(self.eqn.invars)
        if self.is_scan:
            params = self.scan_params(len(constants[0]), len(carry))
            return self.eqn.replace([*constants[0], *carry, *stacks], params=params)
        if self.test_index == 0:
            of_test, of_body = constants
        else:
            of_body, of_test = constants
        params = {**self.eqn.params, "cond_nconsts": len(of_test), "body_nconsts": len(of_body)}
        return self.eqn.replace([*of_test, *of_body, *carry], params=params)

    def not_unrolled(self) -> JaxprEqn:
        return self.eqn.replace(params={**self.eqn.params, "unroll": 1})

    def scan_params(
        self, consts: int, carry: int, stacks: int | None = None, stacked: int | None = None
    ) -> dict[str, Any]:
        """The parameters of the same scan with other numbers of operands and of stacked results."""
        params = self.eqn.params
        if releases.SCANS_HAVE_COUNTS:
            return {**params, "num_consts": consts, "num_carry": carry}
        xs = params["ft_in"].unpack()[2]
        ys = params["ft_out"].unpack()[1]
        if stacks is not None:
            xs = _trees.nones(stacks)
        if stacked is not None:
            ys = _trees.nones(stacked)
        ft_in = _trees.pack((_trees.nones(consts), _trees.nones(carry), xs))
        return {**params, "ft_in": ft_in, "ft_out": _trees.pack((_trees.nones(carry), ys))}


@dataclass(frozen=True)
class ShardMap:
    """A view of a `shard_map`."""

    eqn: JaxprEqn

    @property
    def axes(self) -> frozenset[str]:
        """The mesh axes that it makes manual."""
        return self.eqn.params["newly_manual_axes"]

    @property
    def tracks_variation(self) -> bool:
        """Whether the types inside say which values differ between shards."""
        return self.eqn.params["check_vma"]

    @property
    def sizes(self) -> dict[str, int]:
        return {a: size for a, size in self.eqn.params["mesh"].shape.items() if a in self.axes}

    @property
    def automatic_devices(self) -> int:
        """How many devices the compiler partitions its body over."""
        mesh = self.eqn.params["mesh"]
        manual = {*self.axes, *mesh.manual_axes}
        return math.prod(size for axis, size in mesh.shape.items() if axis not in manual)


@contextlib.contextmanager
def inside(eqn: JaxprEqn) -> Iterator[None]:
    """The context in which the jaxprs of `eqn` were traced. Only a `shard_map` has its own."""
    if eqn.primitive.name != SHARD_MAP:
        yield
        return
    view = ShardMap(eqn)
    axes = _axes.extend_axis_env_nd([*view.sizes.items()])
    with axes, tracing.tracking_variation(view.tracks_variation):
        yield


@functools.cache
def _unspecified_sharding() -> object:
    """What a `jit` has among its shardings where the user gave none."""
    (call,) = releases.equations_of(jax.jit(jax.lax.sin))
    return call.params["in_shardings"][0]


def with_one_more_value(eqn: JaxprEqn) -> tuple[dict[str, Any], int, int]:
    """The parameters that `eqn` needs to take and return one more scalar.

    Also returns the scalar's index among the operands, and its index among the results. In a loop
    the scalar is the last of the carry. Elsewhere it is the last operand and the last result.
    """
    name = eqn.primitive.name
    if name == SCAN:
        scan = Loop(eqn)
        _, consts, carry, _ = scan.split(eqn.invars)
        params = scan.scan_params(len(consts), len(carry) + 1)
        return params, len(consts) + len(carry), len(carry)
    params = dict(eqn.params)
    per_value = {
        JIT: {
            **dict.fromkeys(("in_shardings", "out_shardings"), _unspecified_sharding()),
            **dict.fromkeys(("in_layouts", "out_layouts")),
            "donated_invars": False,
        },
        SHARD_MAP: dict.fromkeys(("in_specs", "out_specs"), jax.P()),
        REMAT: {"prevent_cse": False},
    }
    for key, value in per_value.get(name, {}).items():
        if isinstance(params[key], (tuple, list)):
            params[key] = (*params[key], value)
    return params, len(eqn.invars), len(eqn.outvars)


def make(
    primitive: Primitive, ins: Sequence[Atom], outs: Sequence[Var], beside: JaxprEqn, **params: Any
) -> JaxprEqn:
    """A new equation, with the source line and the context of the equation `beside`."""
    source, context = beside.source_info, beside.ctx
    return JaxprEqn(list(ins), list(outs), primitive, params, no_effects, source, context)


def copy(source: Atom, result: Var, beside: JaxprEqn) -> JaxprEqn:
    return make(jax.lax.copy_p, [source], [result], beside)


def barrier(ins: Sequence[Atom], outs: Sequence[Var], beside: JaxprEqn) -> JaxprEqn:
    return make(jax.lax.optimization_barrier_p, ins, outs, beside)


@functools.cache
def _params_of_transfer() -> dict[str, Any]:
    (move,) = releases.equations_of(lambda x: jax.device_put(x, jax.memory.Space.Host))
    return move.params


def transfer(source: Atom, result: Var, beside: JaxprEqn) -> JaxprEqn:
    """A `device_put` into the memory space of `result`."""
    params = {**_params_of_transfer(), "devices": (array_type(result).memory_space,)}
    return make(jax.lax.device_put_p, [source], [result], beside, **params)
