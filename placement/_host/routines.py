"""`Routines`: a body and each of its rules as a `Routine`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from placement._host.bodies import Call
from placement._host.runner import BodyRunner
from placement._host.signatures import Adapter, Arrays, Pullback
from placement._host.work import Request, Routine, copied

# The outputs of `vjp` if it had to run, the pullback if it is in this process, and what that gave.
Pulled = tuple[Arrays | None, Pullback | None, list[Arrays]]


class Routines:
    """The routines of one call. `Adapter` describes `batch` and `casts`."""

    def __init__(
        self, call: Call, batch: tuple[int, ...], runner: BodyRunner, casts: bool = True
    ) -> None:
        self._adapter = Adapter(call, batch, casts)
        self._runner = runner
        self._statics = call.arguments.leaves

    def _routine(self, rule: str, here: Callable[..., Any], read: Callable[[Any], Any]) -> Routine:
        request = functools.partial(self._adapter.request, rule)
        return Routine(rule, self._runner.each(here), request, read, statics=self._statics)

    def value(self) -> Routine:
        return self._routine("fun", self._adapter.value_step(), self._adapter.outputs)

    def jvp(self) -> Routine:
        routine = self._routine("jvp", self._adapter.jvp, self._adapter.read_jvp)
        return dataclasses.replace(routine, request=self._adapter.jvp_request)

    def vjp(self) -> Routine:
        """It gives the outputs and the pullback, which is `None` if it stays in another process."""
        return self._routine("vjp", self._adapter.vjp, lambda found: self._read_pulls(found)[:2])

    def dense(self, rule: str) -> Routine:
        here = functools.partial(self._adapter.dense, rule)
        return self._routine(rule, here, functools.partial(self._adapter.read_dense, rule))

    def pull(self) -> Callable[..., Arrays]:
        """A function of a pullback and its cotangents, for a body that runs on our own threads."""
        return self._runner.each(self._adapter.pull)

    def pulls(self, count: int) -> Routine:
        """It applies one pullback to `count` lists of cotangents, and gives a `Pulled`.

        A row has the pullback or `None`, those lists, and the primals from which `vjp` rebuilds it.
        """
        adapter = self._adapter
        vjp, pull = self._runner.each(adapter.vjp), self.pull()
        active = adapter.call.active_out

        def here(pullback: Pullback | None, lists: Iterable[Arrays], *primals: Any) -> Pulled:
            outputs = None
            if pullback is None:
                outputs, pullback = copied(vjp(*primals))
                dtypes = [outputs[i].dtype for i in active]
                lists = (list(map(np.asarray, each, dtypes)) for each in lists)
            return outputs, pullback, [copied(pull(pullback, *each)) for each in lists]

        def request(_: None, lists: Iterable[Arrays], *primals: np.ndarray) -> Request:
            cotangents = list(map(adapter.cotangent, lists))
            return adapter.request("vjp", *primals)._replace(cotangents=cotangents)

        return Routine("pulls", here, request, self._read_pulls, 1 + count, self._statics)

    def _read_pulls(self, found: Any) -> Pulled:
        pair, pulled = found
        outputs, _ = self._adapter.read_vjp(pair)
        return outputs, None, list(map(self._adapter.read_pull, pulled))
