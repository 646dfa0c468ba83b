"""Dense derivatives on the host: from the user's rules, or by finite differences."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from placement._differences import FiniteDifference
from placement._host import rounds, stencils
from placement._host.bodies import Call
from placement._host.rounds import Put, Round, Rounds
from placement._host.routines import Pulled, Routines
from placement._host.runner import BodyRunner
from placement._host.signatures import Arrays
from placement._host.work import Routine, Row, copied

# The elements whose calls share the workers have at most this many derivatives between them.
_VALUES_AT_ONCE = 2**22


class Dense:
    """The derivatives of the active outputs of `call` by its active primals.

    A *level* is the list of arrays of one order: the outputs, or the blocks of `Call.blocks`.
    Levels keep the precision that the user's code gave them, until they are returned.

    Args:
        batch: The leading axes of every array, if the body is vectorized.
    """

    def __init__(self, call: Call, batch: tuple[int, ...], runner: BodyRunner) -> None:
        self._call = call
        self._batch = batch
        self._runner = runner
        self._body = body = call.body
        routines = Routines(call, batch, runner, casts=False)
        self._value = routines.value()
        self._jacobian = routines.dense("jacobian")
        self._hessian = routines.dense("hessian")
        forward = dataclasses.replace(call, kind="tangent", handle=False)
        self._jvp = Routines(forward, batch, runner, casts=False).jvp()
        self._out_sizes = {out: math.prod(call.out_types[out].shape) for out in call.active_out}
        # The row of a complex output takes a second pull, for its imaginary part.
        is_complex = any(call.out_types[out].dtype.kind == "c" for out in call.active_out)
        self._parts = (1, 1j) if is_complex else (1,)
        self._pulls = routines.pulls(len(self._parts) * sum(self._out_sizes.values()))
        self._is_exact = callable(body.jacobian) or body.vjp or body.jvp
        self._stencils = stencils.Stencils(call, batch, runner.copies_rows)
        self._result_types = call.result_types
        self._at_once = 1
        if body.workers > 1 or body.is_sent:
            size = sum(math.prod(declared.shape) for declared in self._result_types)
            self._at_once = max(body.workers, _VALUES_AT_ONCE // max(size, 1000))

    def run(
        self, rows: Iterable[Row], put: Put, fail: Callable[[int, BaseException], None]
    ) -> None:
        """Find the results of a `dense` call for each row of primals, which stay unchanged."""
        numbered = enumerate(rows)
        while some := list(itertools.islice(numbered, self._at_once)):
            elements = {number: self._levels(primals) for number, primals in some}
            rounds.run_together(self._runner, elements, put, fail)

    def _levels(self, primals: Arrays) -> Rounds[Arrays]:
        rule = self._body.jacobian
        if rule is None and not self._is_exact:
            rule = self._body.hessian
        if isinstance(rule, FiniteDifference):
            outputs = yield from _at(self._values, stencils.widened(primals))
            wanted = self._call.active_out
            jacobian = yield from self._stencils.slopes(
                rule, self._values, primals, outputs, wanted
            )
        else:
            jacobian = yield from _at(self._exact, primals)
            outputs = yield from _at(self._values, primals)
        found = [*outputs, *jacobian]
        if self._call.order == 2:
            found += yield from self._second(primals, outputs)
        results = []
        with np.errstate(over="ignore"):
            for array, declared in zip(found, self._result_types):
                if jnp.issubdtype(declared.dtype, jnp.inexact):
                    array = array.astype(declared.dtype, copy=False)
                results.append(array)
        return results

    def _second(self, primals: Arrays, outputs: Arrays) -> Rounds[Arrays]:
        rule = self._body.hessian
        if not isinstance(rule, FiniteDifference):
            return (yield from _at(functools.partial(self._calls, self._hessian), primals))
        if not self._is_exact:
            return (yield from self._stencils.curvatures(rule, self._values, primals, outputs))
        # The step depends on the precision of the rule's results, which can depend on the types of
        # its arguments. So the rule runs again on widened primals, like those of the samples.
        jacobian = yield from _at(self._exact, stencils.widened(primals))
        every = range(len(jacobian))
        return (yield from self._stencils.slopes(rule, self._exact, primals, jacobian, every))

    def _calls(self, routine: Routine, rows: Iterable[Row], count: int, put: Put) -> Rounds[None]:
        yield Round(routine, rows, count, put)

    def _values(self, rows: Iterable[Row], count: int, put: Put) -> Rounds[None]:
        return self._calls(self._value, rows, count, put)

    def _exact(self, rows: Iterable[Row], count: int, put: Put) -> Rounds[None]:
        """Jacobians from `jacobian=`, or else row by row from `vjp=`, or else from `jvp=`."""
        if callable(self._body.jacobian):
            return self._calls(self._jacobian, rows, count, put)
        if self._body.vjp is None:
            return self._from_jvp(list(rows), put)
        return self._from_vjp(rows, count, put)

    def _from_jvp(self, points: Sequence[Row], put: Put) -> Rounds[None]:
        call, width = self._call, self._stencils.width
        columns: dict[int, Arrays] = {}

        def rows() -> Iterator[Row]:
            for primals in points:
                for unit in self._basis([primals[i] for i in call.active_in]):
                    yield *map(np.ndarray.copy, primals), *unit

        def keep(number: int, tangents: Arrays) -> None:
            columns[number] = copied(tangents)

        yield from self._calls(self._jvp, rows(), len(points) * width, keep)
        for number in range(len(points)):
            own = [columns.pop(number * width + j) for j in range(width)]
            blocks = []
            for n, out in enumerate(call.active_out):
                shape = self._batch + call.out_types[out].shape
                matrix = _stacked([column[n] for column in own], shape, -1)
                blocks += self._stencils.by_input(matrix)
            put(number, blocks)

    def _from_vjp(self, points: Iterable[Row], count: int, put: Put) -> Rounds[None]:
        def keep(number: int, pulled: Pulled) -> None:
            put(number, self._blocks_from_rows(pulled[2]))

        def row(primals: Row) -> Row:
            cotangents: Iterable[Arrays] = self._cotangents(primals)
            if self._runner.copies_rows:
                cotangents = list(cotangents)  # A row may have to be sent again.
            return None, cotangents, *primals

        yield Round(self._pulls, map(row, points), count, keep)

    def _cotangents(self, primals: Row) -> Iterator[Arrays]:
        """The cotangents that give the rows of the Jacobian, as precise as `primals` are."""
        types = [self._call.out_types[out] for out in self._call.active_out]
        like = [np.zeros(self._batch + declared.shape, declared.dtype) for declared in types]
        if any(primals[i].dtype == np.float64 for i in self._call.active_in):
            like = stencils.widened(like)
        for unit in self._basis(like):
            parts = [unit]  # Both are made first, since a pullback may change its cotangent.
            if len(self._parts) > 1:
                parts.append([1j * x if x.dtype.kind == "c" else x * 0 for x in unit])
            yield from parts

    def _blocks_from_rows(self, rows: Sequence[Arrays]) -> Arrays:
        call, batch = self._call, self._batch
        blocks = []
        for out, span in stencils.spans(self._out_sizes).items():
            for n, i in enumerate(call.active_in):
                found = [row[n] for row in rows[:: len(self._parts)][span]]
                if call.out_types[out].dtype.kind == "c":
                    found = [a - 1j * row[n] for a, row in zip(found, rows[1::2][span])]
                block = _stacked(found, batch + call.in_types[i].shape, len(batch))
                blocks.append(block.reshape(batch + call.block_type(out, i).shape))
        return blocks

    def _basis(self, like: Arrays) -> Iterator[Arrays]:
        """Arrays like these, with a 1 at each position in turn, in every element of the batch."""
        for n, array in enumerate(like):
            size = math.prod(array.shape[len(self._batch) :])
            for j in range(size):
                unit = [np.zeros_like(x) for x in like]
                unit[n].flat[j::size] = 1
                yield unit


def _at(fun: stencils.Sampled, primals: Arrays) -> Rounds[list[np.ndarray]]:
    """The results of `fun` at one point."""
    found: list[np.ndarray] = []
    yield from fun(
        [list(map(np.ndarray.copy, primals))], 1, lambda _, arrays: found.extend(copied(arrays))
    )
    return found


def _stacked(arrays: Arrays, shape: tuple[int, ...], axis: int) -> np.ndarray:
    """Like `np.stack` for arrays of this `shape`, except that there may be none."""
    if arrays:
        return np.stack(arrays, axis)
    return np.moveaxis(np.zeros((0, *shape)), 0, axis)
