"""A probe: a small function that produces one primitive, at one dtype."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from placement._targets.families import family

DOUBLE = ("float64", "complex128")
WIDE = ("int64", "uint64", *DOUBLE)


@dataclasses.dataclass(frozen=True)
class Operand:
    """An argument of a probe. With no dtype it takes the probe's own."""

    shape: tuple[int, ...]
    dtype: str | None = None


@dataclasses.dataclass(frozen=True)
class Probe:
    primitive: str
    variant: str
    dtype: str
    fun: Callable[..., Any]
    operands: tuple[Operand, ...]

    @property
    def name(self) -> str:
        return f"{self.primitive}/{self.variant}/{self.dtype}"

    @property
    def wide(self) -> bool:
        """Whether it needs x64. The others go without, as most programs do."""
        return self.dtype in WIDE or self.variant.endswith(WIDE)

    @property
    def double(self) -> bool:
        """Whether it computes with 64-bit floats."""
        return self.dtype in DOUBLE or self.variant in DOUBLE

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64(self.wide)

    def arguments(self, sharding: Any = None) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(x.shape, _dtype(x.dtype or self.dtype), sharding=sharding)
            for x in self.operands
        ]

    def equation(self) -> Any:
        """The equation of the primitive. Raises if the primitive does not take this dtype."""
        with self.precision():
            jaxpr = jax.make_jaxpr(self.fun)(*self.arguments()).jaxpr
        for equation in equations(jaxpr):
            if equation.primitive.name == self.primitive:
                return equation
        raise LookupError(f"{self.name} does not produce its primitive")

    def dtypes(self) -> list[Any]:
        equation = self.equation()
        return [getattr(v.aval, "dtype", None) for v in (*equation.invars, *equation.outvars)]

    def family(self) -> str:
        return family(self.dtypes())

    def twice(self, sharding: Any) -> tuple[Callable[..., Any], list[Any]]:
        """Two uses on arguments of their own, which share whatever function JAX lowers them to."""
        arguments = self.arguments(sharding)
        return lambda first, second: (self.fun(*first), self.fun(*second)), [arguments, arguments]

    def differentiated(self) -> "Probe":
        """Its tangents and its cotangents. Tracing that raises if JAX has no rule."""

        def fun(*args: Any) -> Any:
            def inexact(first: Any) -> list[Any]:
                results = jax.tree.leaves(self.fun(first, *args[1:]))
                return [x for x in results if jax.numpy.issubdtype(x.dtype, jax.numpy.inexact)]

            results, pullback = jax.vjp(inexact, args[0])
            return jax.jvp(inexact, args[:1], args[:1]), pullback(results)

        return dataclasses.replace(self, fun=fun)

    def bare(self, sharding: Any = None) -> tuple[Callable[..., Any], list[jax.ShapeDtypeStruct]]:
        """The equation alone with its arguments, so that a failure can only be its own."""
        equation = self.equation()
        arguments = [
            jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, sharding=sharding)
            for v in equation.invars
        ]
        return lambda *args: equation.primitive.bind(*args, **equation.params), arguments


def equations(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr at every depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def _dtype(name: str) -> Any:
    if name.startswith("key:"):
        return jax.eval_shape(lambda: jax.random.key(0, impl=name.removeprefix("key:"))).dtype
    return jax.numpy.dtype(name)
