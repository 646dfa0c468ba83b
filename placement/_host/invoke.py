"""Running one `Call` of a Python body or of its derivative rules, singly or over a batch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from placement._host import pullbacks, queues
from placement._host.batches import Batch, Collector, Index, stored_types
from placement._host.bodies import Call, Step
from placement._host.crossing import Crossing
from placement._host.guard import Guard
from placement._host.jacobians import Dense
from placement._host.signatures import Adapter, Arrays

Places = Iterator[tuple[int, Index]]


def step_for(call: Call, crossing: Crossing, workers: int | None = None) -> Step:
    """The function that runs `call`. It gives its operands to the body, which may change them.

    It makes up to `workers` calls at once, or else as many as the body allows.
    """
    guard = crossing.guard(call.body, call.settings)
    run = _Run(call, guard, workers or call.body.workers)
    if call.body.is_queued:
        return run.queued()
    if run.is_linear:
        return guard.whole(run.linear())
    if call.kind == "dense":
        dense = Dense(call, run.batch.shape, guard, run.spare)
        return guard.whole(run.at_each_place(lambda _, operands: dense.levels(operands)))
    if call.kind == "value" and call.handle:
        return guard.whole(run.forward(crossing))
    return guard.whole(run.plain())


class _Run:
    """Builds the step of a call.

    Attributes:
        is_linear: Whether it applies a pullback or a Jacobian, which the primals give.
        lanes: How many threads share the outer loop.
        spare: How many threads each of those may use.
    """

    def __init__(self, call: Call, guard: Guard, workers: int) -> None:
        self.call, self.guard = call, guard
        self.is_linear = call.kind == "cotangent" or (call.kind == "tangent" and not call.body.jvp)
        self.batch = Batch(call, self.is_linear)
        self.adapter, self.types = Adapter(call, self.batch.shape), stored_types(call)
        self.lanes = max(min(workers, self.batch.outer), 1)
        self.spare = workers // self.lanes

    def plain(self) -> Step:
        """The body or its `jvp`."""
        call, adapter, batch = self.call, self.adapter, self.batch
        step = self.guard.each(adapter.value_step() if call.kind == "value" else adapter.jvp)
        if not call.batch:
            return step
        if call.body.vectorized:
            (at,) = batch.places()
            return lambda *operands: step(*batch.pick(operands, range(len(operands)), at))
        # The loop checks a single array itself, which saves a call for each element.
        is_direct = call.kind == "value" and adapter.is_array_to_array and not call.body.timeout
        step, convert = (call.body.fun, adapter.outputs) if is_direct else (step, None)

        def loop(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            outs = [np.empty((batch.outer, *aval.shape), aval.dtype) for aval in self.types]

            def run(rows: Iterator[tuple[int, Arrays]]) -> None:
                first, ndarray = outs[0] if outs else np.empty(0), np.ndarray
                dtype, shape = first.dtype, first.shape[1:]
                for i, row in rows:
                    found: Any = step(*row)
                    if type(found) is ndarray and found.dtype is dtype and found.shape == shape:
                        first[i] = found
                    else:
                        for out, result in zip(outs, convert(found) if convert else found):
                            out[i] = result

            self.guard.spread(run, batch.rows(operands), self.lanes)
            return tuple(out.reshape(call.batch_shape + out.shape[1:]) for out in outs)

        return loop

    def queued(self) -> Step:
        """A background effect. Each call of its function is one entry of the queue."""
        body, guard = self.call.body, self.guard
        put = queues.of(body).putting(guard.whole(guard.each(self.adapter.value_step())), body)
        return self.at_each_place(lambda _, operands: put(*operands)) if self.call.batch else put

    def at_each_place(self, work: Callable[[int, Arrays], Arrays]) -> Step:
        """The step that gets its results from `work(number, operands)` at each outer place."""
        call, batch = self.call, self.batch

        def step(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            which, collector = range(len(operands)), Collector(call, self.types)

            def run(places: Places) -> None:
                for number, at in places:
                    collector.put(number, at, work(number, batch.pick(operands, which, at)))

            self.guard.spread(run, batch.places(), self.lanes)
            return collector.results()

        return step if call.batch else lambda *operands: tuple(work(0, operands))

    def forward(self, crossing: Crossing) -> Step:
        """The body's `vjp`, whose pullbacks are stored."""
        vjp, store = self.guard.each(self.adapter.vjp), pullbacks.store_of(self.call.body)
        inexact, note = self.call.inexact_outputs, crossing.runtime.note_saved

        def step(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            serial, entry = pullbacks.new_serial(), {}

            def work(number: int, primals: Arrays) -> Arrays:
                outputs, pullback = vjp(*primals)
                digested = [outputs[i] for i in inexact]
                handle = pullbacks.handle_of(serial, number, digested, self.batch.shape)
                entry[pullbacks.key_of(handle)] = pullback
                return *outputs, handle

            results = self.at_each_place(work)(*operands)
            store.keep(serial, entry)
            note(store, serial)
            return results

        return step

    def linear(self) -> Step:
        """A pullback, or the product with a Jacobian. Each is made once for its primals."""
        call, batch, guard = self.call, self.batch, self.guard
        count, is_stored = len(call.in_types), call.handle and call.kind == "cotangent"
        store, lanes = pullbacks.store_of(call.body), min(self.spare, batch.inner)
        vjp, pull = guard.each(self.adapter.vjp), guard.each(self.adapter.pull)
        by_vjp = call.kind == "cotangent" and call.body.vjp
        dense = None if by_vjp else Dense(call, batch.shape, guard, self.spare)

        def product(operands: Arrays, at: Index, entries: dict[int, pullbacks.Entry]) -> Any:
            primals = functools.partial(batch.pick, operands, range(count), at)
            if dense:
                return dense.product(primals())
            if not is_stored:
                return functools.partial(pull, vjp(*primals())[1])
            (handle,) = batch.pick(operands, [count], at)
            entry, key = entries.get(pullbacks.serial_of(handle), {}), pullbacks.key_of(handle)
            if key not in entry:
                outputs, pullback = vjp(*primals())
                _require_same_outputs(call, handle, outputs)
                entry[key] = pullback
            return functools.partial(pull, entry[key])

        def step(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            entries = store.take(operands[count]) if is_stored else {}
            which = range(count + call.handle, len(operands))
            collector = Collector(call, self.types)

            def apply(fun: Step, first: int, places: Places) -> None:
                for number, at in places:
                    collector.put(first + number, at, fun(*batch.pick(operands, which, at)))

            def run(places: Places) -> None:
                for number, at in places:
                    fun, first = product(operands, at, entries), number * batch.inner
                    guard.spread(functools.partial(apply, fun, first), batch.within(at), lanes)

            guard.spread(run, batch.places(), self.lanes)
            return collector.results()

        return step


def _require_same_outputs(call: Call, handle: np.ndarray, outputs: Sequence[np.ndarray]) -> None:
    if not pullbacks.matches(handle, [outputs[i] for i in call.inexact_outputs]):
        fix = "" if call.body.pullbacks is None else "raise `pullbacks=` or pass None, or "
        raise call.error(
            "gave another output when its `vjp` ran again to rebuild a pullback, so the gradient "
            f"would be wrong. It has `pullbacks={call.body.pullbacks}`: {fix}make it a function of "
            "its arguments by passing in its random seed."
        )
