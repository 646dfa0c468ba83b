"""`Backward`: one run of a `cotangent` call, which finds or rebuilds pullbacks and applies them."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from placement._host import pullbacks, sites
from placement._host.batches import Batch, Collector, Index
from placement._host.bodies import Call
from placement._host.routines import Pulled
from placement._host.runner import BodyRunner
from placement._host.signatures import Arrays, Pullback
from placement._host.work import Row


class Backward:
    """The backward pass of the `chosen` elements, which are all if that is `None`.

    Attributes:
        numbers: The places of the outer loop that have a chosen element. Methods take an index `n`
            into these.
    """

    def __init__(
        self,
        call: Call,
        batch: Batch,
        store: pullbacks.Store,
        collector: Collector,
        chosen: np.ndarray | None,
        operands: Arrays,
    ) -> None:
        self._call = call
        self._batch = batch
        self._operands = operands
        self._count = len(call.in_types)
        self._entries: dict[int, pullbacks.Entry] = {}
        # By `n`, what gives the checksums, and the key for a pullback that is being rebuilt.
        self._sums: dict[int, Callable[[], np.ndarray]] = {}
        self._new_keys: dict[int, Hashable] = {}
        if call.handle:
            self._entries = store.take(operands[self._count])
            self._kind = pullbacks.kind_of(call)
        self.numbers = batch.numbers(chosen)
        self.collector = collector
        self._places = list(batch.places())
        self._chosen = None
        counts = [batch.inner] * len(self.numbers)
        if chosen is not None:
            self._places = [self._places[number] for number in self.numbers]
            self._chosen = np.broadcast_to(chosen, call.batch_shape)
            counts = [int(self._chosen[at].sum()) for at in self._places]
        # The cotangents are numbered through, in the order in which they are summed.
        self._starts = list(itertools.accumulate(counts, initial=0))

    def run_here(
        self,
        runner: BodyRunner,
        vjp: Callable[..., tuple[Arrays, Pullback]],
        pull: Callable[..., Arrays],
        fail: Callable[[int, BaseException], None],
    ) -> None:
        """Run on our own threads. The cotangents of one pullback share the workers too."""

        def inner_loop(pullback: object, first: int, places: Iterator[tuple[int, Index]]) -> None:
            for number, at in places:
                self.collector.put(first + number, at, pull(pullback, *self._cotangents(at)))

        def rebuild(n: int, primals: Arrays) -> Pullback:
            pullback = self._rebuilt_earlier(n, primals)
            if pullback is None:
                outputs, pullback = vjp(*primals)
                self._keep(n, outputs, pullback)
            return pullback

        def run_one(n: int, at: Index) -> None:
            pullback = self._stored(at)
            if pullback is None:
                pullback = rebuild(n, self._batch.pick(self._operands, range(self._count), at))
            loop = functools.partial(inner_loop, pullback, self._starts[n])
            runner.spread(loop, self._within(at), self._starts[n + 1] - self._starts[n])

        def outer_loop(places: Iterator[tuple[int, Index]]) -> None:
            for n, at in places:
                try:
                    run_one(n, at)
                except Exception as error:
                    fail(n, error)

        runner.spread(outer_loop, self._places, len(self._places))

    def rows(self) -> Iterator[Row]:
        """The rows for `Routines.pulls`."""
        primals = self._batch.rows(self._operands[: self._count], self.numbers, may_share=True)
        for n, (at, row) in enumerate(zip(self._places, primals)):
            pullback = self._stored(at)
            if pullback is None:
                pullback = self._rebuilt_earlier(n, row)
            yield pullback, list(map(self._cotangents, self._within(at))), *row

    def put(self, n: int, pulled: Pulled) -> None:
        outputs, pullback, found = pulled
        place = self._places[n]
        if outputs is not None:
            self._keep(n, outputs, pullback)
        for number, (at, cotangents) in enumerate(zip(self._within(place), found)):
            self.collector.put(self._starts[n] + number, at, cotangents)

    def _within(self, place: Index) -> Iterator[Index]:
        places = self._batch.within(place)
        if self._chosen is None:
            return places
        return filter(self._chosen.__getitem__, places)

    def _cotangents(self, at: Index) -> Arrays:
        first = self._count + self._call.handle
        return self._batch.pick(self._operands, range(first, len(self._operands)), at)

    def _handle(self, at: Index) -> np.ndarray:
        (handle,) = self._batch.pick(self._operands, [self._count], at)
        return handle

    def _entry(self, handle: np.ndarray) -> pullbacks.Entry:
        return self._entries.get(pullbacks.serial_of(handle), {})

    def _stored(self, at: Index) -> Pullback | None:
        """The pullback that the forward pass has stored."""
        if not self._call.handle:
            return None
        handle = self._handle(at)
        return self._entry(handle).get(pullbacks.key_of(self._kind, handle))

    def _rebuilt_earlier(self, n: int, primals: Arrays) -> Pullback | None:
        """It also notes what `_keep` needs to know of `primals`, which `vjp` may change."""
        if not self._call.handle:
            return None
        checksums = functools.partial(
            pullbacks.checksums, self._kind, primals, len(self._batch.shape)
        )
        if sites.is_pickled(self._call.body):
            self._sums[n] = checksums  # Another process has its own copy, so this can wait.
            return None
        sums = checksums()
        self._sums[n] = lambda: sums
        handle = self._handle(self._places[n])
        self._new_keys[n] = pullbacks.key_of_rebuilt(self._kind, handle, primals)
        return self._entry(handle).get(self._new_keys[n])

    def _keep(self, n: int, outputs: Arrays, pullback: Pullback | None) -> None:
        """Check a pullback that has been rebuilt, and store it if it is in this process."""
        if not self._call.handle:
            return
        handle = self._handle(self._places[n])
        _require_same_outputs(self._call, handle, self._sums.pop(n), outputs)
        if pullback is not None:
            self._entry(handle)[self._new_keys[n]] = pullback


def _require_same_outputs(
    call: Call, handle: np.ndarray, sums: Callable[[], np.ndarray], outputs: Sequence[np.ndarray]
) -> None:
    if pullbacks.matches(handle, sums, [outputs[i] for i in call.inexact_outputs]):
        return
    reason = f"It has `pullbacks={call.body.pullbacks}`"
    fix = "make it a function of its arguments by passing in its random seed"
    if sites.is_pickled(call.body):
        reason = "A pullback from another process is always rebuilt"
    elif call.body.pullbacks is not None:
        fix = f"raise `pullbacks=` or pass None, or {fix}"
    raise call.error(
        "gave another output when its `vjp` ran again to rebuild a pullback, so the gradient "
        f"would be wrong. {reason}: {fix}."
    )
