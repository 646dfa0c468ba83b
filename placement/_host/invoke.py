"""Running one `Call` of a Python body or of its derivative rules, singly or over a batch."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from placement._host import pullbacks, queues
from placement._host.batches import Batch, Collector, Index, stored_types
from placement._host.bodies import Call, Step
from placement._host.crossing import Crossing
from placement._host.jacobians import Dense
from placement._host.runner import BodyRunner
from placement._host.signatures import Adapter, Arrays

Places = Iterator[tuple[int, Index]]


def step_for(call: Call, crossing: Crossing) -> Step:
    """The function that runs `call`. It gives its operands to the body, which may change them."""
    runner = crossing.runner_for(call.body, call.settings)
    steps = _Steps(call, runner)
    if call.body.is_queued:
        return steps.queued()
    if call.kind == "cotangent":
        return runner.whole(steps.backward())
    if call.kind == "dense":
        return runner.whole(steps.dense())
    if call.kind == "value" and call.handle:
        return runner.whole(steps.forward(crossing))
    return runner.whole(steps.plain())


class _Steps:
    """Builds the step for each kind of call."""

    def __init__(self, call: Call, runner: BodyRunner) -> None:
        self._call = call
        self._runner = runner
        self._batch = Batch(call)
        self._adapter = Adapter(call, self._batch.shape)
        self._types = stored_types(call)

    def plain(self) -> Step:
        """The body or its `jvp`."""
        if self._call.kind == "value":
            return self._over_batch(self._runner.each(self._adapter.value_step()))
        return self._over_batch(self._runner.each(self._adapter.jvp))

    def queued(self) -> Step:
        """A background effect. Each call of its function is one entry of the queue."""
        body, runner = self._call.body, self._runner
        step = runner.whole(runner.each(self._adapter.value_step()))
        return self._over_batch(queues.of(body).putting(step, body))

    def dense(self) -> Step:
        dense = Dense(self._call, self._batch.shape, self._runner)
        return self._over_batch(lambda *primals: tuple(dense.levels(primals)))

    def forward(self, crossing: Crossing) -> Step:
        """The body's `vjp`, whose pullbacks are stored."""
        vjp = self._runner.each(self._adapter.vjp)
        store = pullbacks.store_of(self._call.body)
        inexact = self._call.inexact_outputs

        def step(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            serial = pullbacks.new_serial()
            entry: pullbacks.Entry = {}

            def work(number: int, *primals: np.ndarray) -> tuple[np.ndarray, ...]:
                outputs, pullback = vjp(*primals)
                digested = [outputs[i] for i in inexact]
                handle = pullbacks.handle_of(serial, number, digested, self._batch.shape)
                entry[pullbacks.key_of(handle)] = pullback
                return *outputs, handle

            results = self._over_batch(work, numbered=True)(*operands)
            store.keep(serial, entry)
            crossing.runtime.note_saved(store, serial)
            return results

        return step

    def _over_batch(self, work: Step, numbered: bool = False) -> Step:
        """The step that calls `work` on each element, or once if the body takes the whole batch.

        With `numbered`, `work` first gets the number of the element.
        """
        call, batch = self._call, self._batch
        if not call.batch or call.body.vectorized:
            once = functools.partial(work, 0) if numbered else work
            if not call.batch:
                return once
            (at,) = batch.places()
            return lambda *operands: once(*batch.pick(operands, range(len(operands)), at))

        def step(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            outs = [np.empty((batch.outer, *aval.shape), aval.dtype) for aval in self._types]
            columns: list = batch.columns(operands)
            if numbered:
                columns.insert(0, range(batch.outer))
            self._runner.spread(functools.partial(_fill, outs, work), zip(*columns), batch.outer)
            return tuple(out.reshape(call.batch_shape + out.shape[1:]) for out in outs)

        return step

    def backward(self) -> Step:
        """The pullbacks. Each is found or made once for its primals, whatever its cotangents."""
        call, batch, runner = self._call, self._batch, self._runner
        count = len(call.in_types)
        store = pullbacks.store_of(call.body)
        vjp = runner.each(self._adapter.vjp)
        pull = runner.each(self._adapter.pull)

        def pullback_at(
            operands: Arrays, at: Index, entries: dict[int, pullbacks.Entry]
        ) -> Callable[..., object]:
            if not call.handle:
                return vjp(*batch.pick(operands, range(count), at))[1]
            (handle,) = batch.pick(operands, [count], at)
            entry = entries.get(pullbacks.serial_of(handle), {})
            key = pullbacks.key_of(handle)
            if key not in entry:
                outputs, pullback = vjp(*batch.pick(operands, range(count), at))
                _require_same_outputs(call, handle, outputs)
                entry[key] = pullback
            return entry[key]

        def step(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            entries = store.take(operands[count]) if call.handle else {}
            cotangents = range(count + call.handle, len(operands))
            collector = Collector(call, self._types)

            def inner_loop(pullback: object, first: int, places: Places) -> None:
                for number, at in places:
                    found = pull(pullback, *batch.pick(operands, cotangents, at))
                    collector.put(first + number, at, found)

            def outer_loop(places: Places) -> None:
                for number, at in places:
                    pullback = pullback_at(operands, at, entries)
                    loop = functools.partial(inner_loop, pullback, number * batch.inner)
                    runner.spread(loop, batch.within(at), batch.inner)

            runner.spread(outer_loop, batch.places(), batch.outer)
            return collector.results()

        return step


def _fill(outs: Arrays, work: Step, rows: Iterator[tuple[int, Arrays]]) -> None:
    """Put the results of `work` on each of `rows` into that row of `outs`."""
    if len(outs) == 1:
        (out,) = outs  # The usual case, for which an inner loop would be much of the cost.
        for number, row in rows:
            (out[number],) = work(*row)
        return
    for number, row in rows:
        for out, result in zip(outs, work(*row)):
            out[number] = result


def _require_same_outputs(call: Call, handle: np.ndarray, outputs: Sequence[np.ndarray]) -> None:
    if pullbacks.matches(handle, [outputs[i] for i in call.inexact_outputs]):
        return
    fix = "make it a function of its arguments by passing in its random seed"
    if call.body.pullbacks is not None:
        fix = f"raise `pullbacks=` or pass None, or {fix}"
    raise call.error(
        "gave another output when its `vjp` ran again to rebuild a pullback, so the gradient "
        f"would be wrong. It has `pullbacks={call.body.pullbacks}`: {fix}."
    )
