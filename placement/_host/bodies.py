"""`Body` and `Call`: a marked Python function, and one call of it or of a derivative rule."""

import dataclasses
import functools
import itertools
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from placement import _source
from placement._compat.context import Settings
from placement._compat.tracing import PyTreeDef, weakly_cached
from placement._differences import FiniteDifference
from placement._errors import PlacementError
from placement._options import BodyOptions, RuleOptions
from placement._pytrees import Skeleton

T = TypeVar("T")
Type = jax.ShapeDtypeStruct
# Host work as a function from flat NumPy arrays to a tuple of them.
Step = Callable[..., tuple[np.ndarray, ...]]

# The most values that the dense derivatives of one call may have.
DENSE_LIMIT = 2**25
NO_SECOND_DERIVATIVE = (
    "is differentiated twice, but it has only first derivatives. Pass `hessian=` or "
    '`hessian="finite_difference"`, or write the rule in JAX around the body, with '
    "`jax.custom_jvp` or `jax.lax.custom_linear_solve`."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class Body(BodyOptions, RuleOptions):
    """A function under `on_host.python` or `on_host.effect`, with the options for running it.

    Attributes:
        line: Where the mark was applied.
        effect: The kind of effect, or `None` for a pure function of its arguments.
        workers: How many of its calls may run at once.
        close_bars: For a body that draws progress bars, a function that closes the bars that a
            failed call left open.
        number: Names it in the handles of its pullbacks. A pickled copy has the same one.
    """

    fun: Callable[..., Any]
    name: str
    line: str
    effect: Literal["exact", "inexact"] | None = None
    workers: int = 1
    close_bars: Callable[[], None] | None = None
    number: int = dataclasses.field(default_factory=lambda: secrets.randbits(32))

    @property
    def label(self) -> str:
        return _source.describe(self.name, self.line)

    @property
    def is_sent(self) -> bool:
        """Whether its calls go to worker processes or to an executor."""
        return self.processes is not None or self.executor is not None

    def error(self, problem: str, line: str = "") -> PlacementError:
        return PlacementError(f"{_source.describe(self.name, line or self.line)} {problem}")

    @property
    def is_queued(self) -> bool:
        """Whether it is a background effect, whose calls go through a queue."""
        return self.background and self.effect is not None

    @property
    def dense_order(self) -> int:
        """The highest derivative that it has in dense form."""
        if self.hessian is not None:
            return 2
        if self.jacobian is not None:
            return 1
        return 0


@dataclass(frozen=True)
class Axis:
    """One enclosing `vmap`.

    Attributes:
        mapped: Which operands have it as a leading axis.
        summed: The primals whose cotangents the host sums over it.
    """

    size: int
    mapped: tuple[bool, ...]
    summed: frozenset[int] = frozenset()


@weakly_cached
@dataclass(frozen=True, kw_only=True, repr=False)
class Call:
    """One call of a body or of a derivative rule. Types are those of one element of the batch.

    | `kind`      | Operands                      | Results                       |
    | ----------- | ----------------------------- | ----------------------------- |
    | `value`     | primals                       | outputs, [handle]             |
    | `joint`     | primals, tangents             | outputs, tangents of outputs  |
    | `tangent`   | primals, [handle], tangents   | tangents of outputs           |
    | `cotangent` | primals, [handle], cotangents | cotangents of primals         |
    | `dense`     | primals                       | outputs, Jacobian, [Hessian]  |

    With `catch=`, the last output is `ok`. An element that has failed, or that the gate has
    skipped, has zeros for all its results, and so false for `ok`.

    Attributes:
        arguments: The pair `(args, kwargs)` without its arrays, which are the primals.
        result_tree: The declared structure. `None` if whatever the body returns is ignored.
        settings: The caller's settings, which the body sees on whatever thread it runs.
        handle: Whether the optional handle of a stored pullback is present.
        order: The highest derivative among the results of a `dense` call.
        active_in: Which primals have a tangent or a cotangent.
        active_out: Which outputs have a tangent or a cotangent.
        batch: The enclosing `vmap`s, outermost first. The leading axes of a result are those of
            them that it is not summed over.
        watched: The primals that the caller plainly expects the body to change in place. The body
            gets copies, so a write to one of them gives a warning.
        is_gated: Whether the last primal is no argument but a boolean, the *gate*, which says if
            the element runs. It is the condition of a `placement.when`, or the `ok` of a value.
        is_late: Whether `ok` has been returned by an earlier call, so that a failure is raised.
        is_trial: Whether it takes the place of a plain `value` call and runs `jvp` or `vjp`, so
            that `ok` can tell if that rule fails.
    """

    body: Body
    arguments: Skeleton
    in_types: tuple[Type, ...]
    result_tree: PyTreeDef | None
    out_types: tuple[Type, ...]
    settings: Settings
    kind: Literal["value", "joint", "tangent", "cotangent", "dense"] = "value"
    order: int = 0
    handle: bool = False
    active_in: tuple[int, ...] = ()
    active_out: tuple[int, ...] = ()
    batch: tuple[Axis, ...] = ()
    watched: tuple[int, ...] = ()
    is_gated: bool = False
    is_late: bool = False
    is_trial: bool = False

    def __repr__(self) -> str:
        if self.kind == "value":
            return self.body.name
        return f"{self.body.name}:{self.kind}"

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.batch)

    @property
    def multiplies_by_jacobian(self) -> bool:
        """Whether it is a linear call for which the body has no `jvp=` or `vjp=`."""
        if self.kind == "tangent":
            return self.body.jvp is None
        return self.kind == "cotangent" and self.body.vjp is None

    @property
    def catches(self) -> bool:
        """Whether a failure that `catch=` names shows in its `ok`."""
        has_outputs = self.kind in ("value", "joint", "dense")
        return self.body.catch is not None and has_outputs and not self.is_late

    def with_gate(self, is_batched: bool = True) -> Self:
        """This call with a gate after its primals, which has all axes of the batch or none."""
        count = len(self.in_types)
        batch = []
        for axis in self.batch:
            mapped = (*axis.mapped[:count], is_batched, *axis.mapped[count:])
            batch.append(dataclasses.replace(axis, mapped=mapped))
        in_types = (*self.in_types, Type((), np.bool_))
        return dataclasses.replace(self, in_types=in_types, batch=tuple(batch), is_gated=True)

    def without_gate(self) -> Self:
        if not self.is_gated:
            return self
        gate = len(self.in_types) - 1
        batch = []
        for axis in self.batch:
            mapped = axis.mapped[:gate] + axis.mapped[gate + 1 :]
            batch.append(dataclasses.replace(axis, mapped=mapped))
        in_types = self.in_types[:gate]
        return dataclasses.replace(self, in_types=in_types, batch=tuple(batch), is_gated=False)

    def is_summed(self, result: int, axis: Axis) -> bool:
        return self.kind == "cotangent" and self.active_in[result] in axis.summed

    def result_batch(self, result: int) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.batch if not self.is_summed(result, axis))

    def stays_shared(self, operand: int, axis: Axis) -> bool:
        """Whether a vectorized body gets size 1 on `axis`, for an operand that does not have it."""
        if self.body.vectorized != "expand_dims":
            return False
        if self.kind == "joint" or (self.kind == "tangent" and self.body.jvp):
            return True
        # A derivative for each element needs an argument for each element.
        is_primal = operand < len(self.in_types)
        by_rule = self.kind == "cotangent" or (self.kind == "value" and self.handle)
        is_summed = by_rule and self.body.vjp is not None and operand in axis.summed
        return is_primal and (is_summed or operand not in self.active_in)

    @property
    def inexact_outputs(self) -> tuple[int, ...]:
        return tuple(
            i for i, t in enumerate(self.out_types) if jnp.issubdtype(t.dtype, jnp.inexact)
        )

    def blocks(self, order: int) -> list[tuple[int, ...]]:
        """The blocks of the dense derivative of this order.

        Each is the index of an output, then those of the primals that it is differentiated by.
        """
        return list(itertools.product(self.active_out, *[self.active_in] * order))

    @property
    def levels(self) -> list[tuple[int, ...]]:
        """The outputs and the blocks that a `dense` call returns."""
        levels: list[tuple[int, ...]] = [(i,) for i in range(len(self.out_types))]
        for order in range(1, self.order + 1):
            levels += self.blocks(order)
        return levels

    def block_type(self, output: int, *primals: int) -> Type:
        types = [self.out_types[output], *(self.in_types[i] for i in primals)]
        if not primals:
            return types[0]
        wide = (t.dtype for t in types if t.dtype.itemsize > 2)
        dtype = functools.reduce(jnp.promote_types, wide, np.dtype(np.float32))
        return Type(tuple(n for t in types for n in t.shape), dtype)

    @property
    def covered(self) -> tuple[PyTreeDef, list[int]]:
        """The structure of the arguments that `argnums` names, and the slots of their leaves."""
        argnums = self.body.argnums
        positional = self.arguments.tree.children()[0]
        slots = positional.unflatten(range(positional.num_leaves))
        try:
            if isinstance(argnums, int):
                chosen = slots[argnums]
            else:
                chosen = tuple(slots[i] for i in argnums)
        except IndexError:
            raise self.error(
                f"has `argnums={argnums}`, but got {len(slots)} positional arguments. Pass those "
                "arguments by position, or correct `argnums`."
            ) from None
        return jax.tree.structure(chosen), jax.tree.leaves(chosen)

    def covers(self, primals: Sequence[int]) -> bool:
        """Whether the dense rules give derivatives by these primals."""
        slots: Sequence[int] = ()
        if self.body.dense_order:
            _, slots = self.covered
        return all(self.arguments.slots[i] in slots for i in primals)

    @property
    def result_types(self) -> tuple[Type, ...]:
        if self.kind == "dense":
            return tuple(itertools.starmap(self.block_type, self.levels))
        if self.kind == "value":
            if not self.handle:
                return self.out_types
            words = 5 + 2 * len(self.inexact_outputs)  # `pullbacks.py` describes the layout.
            return (*self.out_types, Type((words,), np.uint32))
        if self.kind == "cotangent":
            return tuple(self.in_types[i] for i in self.active_in)
        tangents = tuple(self.out_types[i] for i in self.active_out)
        if self.kind == "tangent":
            return tangents
        return self.out_types + tangents

    def split(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The primals, the handle if there is one, and the tangents or cotangents."""
        count = len(self.in_types)
        end = count
        if self.handle and self.kind != "value":
            end += 1
        return operands[:count], operands[count:end], operands[end:]

    def with_operands(self, sources: Sequence[int | None], **changes: Any) -> Self:
        """A copy of this call with `changes`, and with one operand for each of `sources`.

        Each new operand is batched like the operand of this call that its source numbers. One whose
        source is `None` has every axis of the batch.
        """
        batch = []
        for axis in self.batch:
            mapped = tuple(source is None or axis.mapped[source] for source in sources)
            batch.append(Axis(axis.size, mapped))
        return dataclasses.replace(self, batch=tuple(batch), **changes)

    def summing(self, primals: Sequence[int], like: "Call", operands: Sequence[int]) -> Self:
        """A copy of this call that sums the cotangents of `primals` over some axes of the batch.

        `operands` has, for each of `primals`, the matching operand of the call `like`. The sum is
        over the axes that this operand does not have.
        """
        batch = []
        for axis, other in zip(self.batch, like.batch):
            summed = frozenset(i for i, match in zip(primals, operands) if not other.mapped[match])
            batch.append(Axis(axis.size, axis.mapped, summed))
        return dataclasses.replace(self, batch=tuple(batch))

    def error(self, problem: str, line: str = "") -> PlacementError:
        return self.body.error(problem, line)

    def require_rule(self, line: str = "") -> None:
        """Raise unless the body has the derivative rule that this call runs."""
        if self.kind == "value":
            return
        if self.kind == "cotangent":
            mode, rule = "reverse", "vjp"
            own_rule = self.body.vjp
        else:
            mode, rule = "forward", "jvp"
            own_rule = self.body.jvp
        needs_dense = self.kind == "dense" or not own_rule
        if needs_dense and not self.body.dense_order:
            raise self.error(
                f"is differentiated in {mode} mode, but JAX cannot see into a Python body. Pass "
                f'`{rule}=`, `jacobian=` or `jacobian="finite_difference"` to `on_host.python`, '
                f"wrap it in `jax.custom_{rule}`, or call it on `jax.lax.stop_gradient` of its "
                "arguments.",
                line,
            )
        positional = self.arguments.tree.children()[0].num_leaves
        if any(self.arguments.slots[i] >= positional for i in self.active_in):
            raise self.error(
                "is differentiated with respect to a keyword argument, but its rules cover only "
                "the positional ones. Pass that argument by position.",
                line,
            )
        if needs_dense:
            problem = self._dense_problem(max(self.order, 1))
            if problem:
                raise self.error(problem, line)

    def _dense_problem(self, order: int) -> str:
        if order > 2:
            return (
                "is differentiated three times, but `hessian=` is the highest rule. Write the rule "
                "in JAX around the body, with `jax.custom_jvp`."
            )
        if order > self.body.dense_order:
            return NO_SECOND_DERIVATIVE
        if not self.covers(self.active_in):
            return (
                f"is differentiated with respect to an argument that `argnums={self.body.argnums}` "
                "does not cover. Add that argument to `argnums`, or pass it through "
                "`jax.lax.stop_gradient`."
            )
        if any(self.in_types[i].dtype.kind == "c" for i in self.active_in):
            return (
                "is differentiated with respect to a complex argument, which a dense derivative "
                "cannot describe. Pass `jvp=` or `vjp=`, or split it into two real arguments."
            )
        size = sum(math.prod(self.block_type(*block).shape) for block in self.blocks(order))
        if size > DENSE_LIMIT:
            matrix = "Jacobian" if order == 1 else "Hessian"
            return (
                f"would need a dense {matrix} of {size:,} values, and "
                f"the limit is {DENSE_LIMIT:,}. Pass `vjp=` or `jvp=`, which need no matrix."
            )
        for rule in (self.body.jacobian, self.body.hessian):
            if isinstance(rule, FiniteDifference) and rule.step is not None:
                try:
                    self.given_steps(rule)
                except ValueError as error:
                    return (
                        f"has a `step` that does not fit the arguments in `argnums="
                        f"{self.body.argnums}` ({error}). Pass one number, or a pytree prefix of "
                        "those arguments whose leaves are numbers or arrays that broadcast to them."
                    )
        return ""

    def given_steps(self, rule: FiniteDifference) -> list[np.ndarray]:
        """The steps that `rule` gives the active primals, each in the shape of its primal."""
        tree, slots = self.covered
        steps = dict(zip(slots, rule.steps_of_leaves(tree)))
        return [
            np.broadcast_to(steps[self.arguments.slots[i]], self.in_types[i].shape)
            for i in self.active_in
        ]
