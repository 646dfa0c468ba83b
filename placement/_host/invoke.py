"""Running one `Call` of a Python body or of its derivative rules, singly or over a batch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placement._host import catching, failures, jacobians, pullbacks, queues
from placement._host.backward import Backward
from placement._host.batches import Batch, Collector, Results, stored_types
from placement._host.bodies import Call, Step
from placement._host.crossing import Crossing
from placement._host.routines import Routines
from placement._host.runner import BodyRunner
from placement._host.selection import Selection
from placement._host.signatures import Arrays, Pullback
from placement._host.work import Routine, Work

# Which elements of a batch run, as an array that broadcasts to its shape. `None` stands for all.
Chosen = np.ndarray | None
# Like a `Step`, of the chosen elements and the operands.
Run = Callable[[Chosen, Arrays], tuple[np.ndarray, ...]]
# For how many numbers of chosen elements a vectorized body keeps what it has prepared.
_KEPT_SELECTIONS = 32


def step_for(call: Call, crossing: Crossing) -> Step:
    """The function that runs `call`. It gives its operands to the body, which may change them."""
    runner = crossing.runner_for(call.body, call.settings)
    steps = _Steps(call.without_gate(), runner, crossing)
    if call.is_gated:
        step = _behind_gate(call, steps)
    else:
        step = steps.ungated()
    if call.kind == "cotangent" and call.handle:
        step = _skipping_strays(call, step, steps)
    if call.body.is_queued:
        return step
    return runner.whole(step)


def _behind_gate(call: Call, steps: "_Steps") -> Step:
    """The step that runs only the elements whose gate is true."""
    position = len(call.in_types) - 1
    gated = [n for n, axis in enumerate(call.batch) if axis.mapped[position]]
    others = tuple(n for n in range(len(call.batch)) if n not in gated)
    types = stored_types(call)
    run = steps.run()
    run_for = functools.lru_cache(_KEPT_SELECTIONS)(lambda smaller: steps.like(smaller).run())

    def zeros() -> tuple[np.ndarray, ...]:
        return tuple(np.zeros(call.result_batch(i) + t.shape, t.dtype) for i, t in enumerate(types))

    def step(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
        gate = operands[position]
        operands = operands[:position] + operands[position + 1 :]
        count = np.count_nonzero(gate)
        if not count:
            return zeros()
        if count == gate.size:
            return run(None, operands)
        if not call.body.vectorized:
            return run(np.expand_dims(gate, others), operands)
        selection = Selection(steps.call, gated, gate)
        outs = zeros()
        selection.scatter(run_for(selection.call)(None, selection.operands(operands)), outs)
        return outs

    return step


def _skipping_strays(call: Call, step: Step, steps: "_Steps") -> Step:
    """`step`, but it skips the elements that have the residuals of another branch of a `cond`."""
    position = len(steps.call.in_types)
    count = len(call.in_types)  # With the gate, if there is one. The handle comes next.
    batch = Batch(call)
    gated_step = functools.cache(lambda: _behind_gate(steps.call.with_gate(), steps))

    def skipping(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
        strays = pullbacks.are_stray(call.body, operands[count])
        if not strays.any():
            return step(*operands)
        *primals, strays = batch.with_every_axis([*operands[:count], strays])
        chosen = primals[position] if call.is_gated else np.True_
        if not (chosen & strays).any():
            return step(*operands)
        gate = np.broadcast_to(chosen & ~strays, call.batch_shape)
        return gated_step()(*operands[:position], gate, *operands[count:])

    return skipping


class _Steps:
    """Builds what runs each kind of call. The call has no gate."""

    def __init__(self, call: Call, runner: BodyRunner, crossing: Crossing) -> None:
        self.call = call
        self._runner = runner
        self._crossing = crossing
        self._batch = Batch(call)
        self._routines = Routines(call, self._batch.shape, runner)
        self._types = stored_types(call)
        # Whether it is one call on this thread, which needs nothing around it.
        self._is_direct = not (self._batch.loops or call.body.is_sent or call.catches)

    def like(self, call: Call) -> "_Steps":
        return _Steps(call, self._runner, self._crossing)

    def ungated(self) -> Step:
        call = self.call
        is_plain = call.kind in ("value", "joint", "tangent") and not (call.handle or call.is_trial)
        if not (is_plain and self._is_direct) or (call.body.is_queued and call.body.workers > 1):
            run = self.run()
            return lambda *operands: run(None, operands)
        here, only_row = self._plain().here, self._batch.only_row
        if not call.batch:
            return here  # The usual small crossing.
        return lambda *operands: here(*only_row(operands))

    def run(self) -> Run:
        call = self.call
        if call.kind == "cotangent":
            return self._backward()
        if call.kind == "dense":
            return self._dense()
        if call.kind == "value" and (call.handle or call.is_trial):
            return self._forward()
        if call.body.is_queued and call.body.workers > 1:
            return self._queued_as_one()
        return functools.partial(self._over_batch, self._plain())

    def _plain(self) -> Routine:
        """The body or its `jvp`. Each call of a background effect is one entry of its queue."""
        body = self.call.body
        if self.call.kind != "value":
            return self._routines.jvp()
        routine = self._routines.value()
        if not body.is_queued:
            return routine
        put = queues.of(body).putting(self._runner.whole(routine.here), body)
        return dataclasses.replace(routine, here=put)

    def _queued_as_one(self) -> Run:
        """A background effect with workers. Its batch is one entry, whose elements run at once."""
        body, routine = self.call.body, self._routines.value()

        def entry(chosen: np.ndarray, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
            return self._over_batch(routine, chosen, operands)

        put = queues.of(body).putting(self._runner.whole(entry), body)
        every = np.ones((), np.bool_)
        return lambda chosen, operands: put(every if chosen is None else chosen, *operands)

    def _over_batch(
        self,
        routine: Routine,
        chosen: Chosen,
        operands: Arrays,
        finish: Callable[[int, Any], Arrays] | None = None,
    ) -> tuple[np.ndarray, ...]:
        """Call `routine` on each element, or once if the body takes the whole batch.

        `finish` makes the results of an element from its number and what the routine has given.
        """
        if self._is_direct:
            found = routine.here(*self._batch.only_row(operands))
            return tuple(found if finish is None else finish(0, found))
        numbers = self._batch.numbers(chosen)
        rows = self._batch.rows(operands, numbers, self._runner.copies_rows)
        results = Results(self._batch, self._types, numbers, self.call.catches)
        put = store = results.put
        if finish is not None:
            put = lambda n, found: store(n, finish(numbers[n], found))  # noqa: E731
        fail = functools.partial(self._fail, numbers)
        self._runner.run([Work(routine, rows, len(numbers), put, fail)])
        return results.arrays()

    def _fail(self, numbers: Sequence[int], n: int, error: BaseException) -> None:
        """Raise the exception of the `n`-th of the elements `numbers`, unless it is caught."""
        call = self.call
        if self._batch.loops and isinstance(error, Exception):
            place = self._batch.describe(numbers[n])
            failures.add_note(error, f"It was raised for {place} of the batch.")
        if not (call.catches and catching.is_caught(call.body, error)):
            raise error
        self._crossing.note_caught(call.body, error)

    def _dense(self) -> Run:
        batch, runner = self._batch, self._runner
        dense = jacobians.Dense(self.call, batch.shape, runner)

        def run(chosen: Chosen, operands: Arrays) -> tuple[np.ndarray, ...]:
            numbers = batch.numbers(chosen)
            results = Results(batch, self._types, numbers, self.call.catches)
            rows = batch.rows(operands, numbers, may_share=True)
            if batch.loops:
                rows = runner.restoring(rows)
            dense.run(rows, results.put, functools.partial(self._fail, numbers))
            return results.arrays()

        return run

    def _forward(self) -> Run:
        """The body's `vjp`, whose pullbacks are stored if the call has a handle."""
        call, vjp = self.call, self._routines.vjp()
        if not call.handle:
            return functools.partial(self._over_batch, vjp, finish=lambda _, found: found[0])
        store = pullbacks.store_of(call.body)
        inexact = call.inexact_outputs
        kind = pullbacks.kind_of(call)

        def run(chosen: Chosen, operands: Arrays) -> tuple[np.ndarray, ...]:
            serial = pullbacks.new_serial()
            entry: pullbacks.Entry = {}

            def finish(number: int, found: tuple[Arrays, Pullback | None]) -> Arrays:
                outputs, pullback = found
                digested = [outputs[i] for i in inexact]
                handle = pullbacks.handle_of(call.body, serial, number, digested, self._batch.shape)
                if pullback is not None:
                    entry[pullbacks.key_of(kind, handle)] = pullback
                return *outputs, handle

            # This comes first, since the body may change its operands.
            sums = pullbacks.checksums(kind, self._batch.with_every_axis(operands), len(call.batch))
            results = self._over_batch(vjp, chosen, operands, finish)
            pullbacks.sign(results[-1], sums)
            store.keep(serial, entry)
            self._crossing.runtime.note_saved(store, serial)
            return results

        return run

    def _backward(self) -> Run:
        """The pullbacks. Each is found or made once for its primals, whatever its cotangents."""
        call, batch, runner = self.call, self._batch, self._runner
        vjp, pull = self._routines.vjp().here, self._routines.pull()
        pulls = self._routines.pulls(batch.inner)
        store = pullbacks.store_of(call.body)

        def run(chosen: Chosen, operands: Arrays) -> tuple[np.ndarray, ...]:
            backward = Backward(call, batch, store, Collector(call, self._types), chosen, operands)
            fail = functools.partial(self._fail, backward.numbers)
            if call.body.is_sent:
                count = len(backward.numbers)
                runner.run([Work(pulls, backward.rows(), count, backward.put, fail)])
            else:
                backward.run_here(runner, vjp, pull, fail)
            return backward.collector.results()

        return run
