"""Background segments on the callback route: one callback starts the work, and another awaits it.

The first hands the second a *ticket*, a random number that names the run.
"""

import threading
from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray

from placement._host import interrupts, threads
from placement._host.bodies import Step
from placement._host.crossing import random_number

TICKET = ShapedArray((), np.int32)
# Once its program has failed, how long a run may go on before it is abandoned.
_GRACE_SECONDS = 1.0


class Tickets:
    """The runs of one block's background segments that have started and not been awaited."""

    def __init__(self) -> None:
        self._runs: dict[int, tuple[threads.Job, threading.Event]] = {}

    def starting(self, step: Step, count: int) -> Step:
        """The step that starts `step` on its first `count` operands, and returns a ticket.

        Its other operands are the tickets of runs that must end first.
        """
        threads.prepare_worker()

        def start(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            earlier = [pair[1] for x in operands[count:] if (pair := self._runs.get(int(x)))]
            ticket, ended = random_number(), threading.Event()

            def run() -> tuple[np.ndarray, ...]:
                try:
                    for other in earlier:
                        other.wait()
                    return step(*operands[:count])
                finally:
                    ended.set()

            self._runs[ticket] = threads.Job().start(run), ended
            return (np.array(ticket, np.int32),)

        return start

    def awaiting(self, results: Sequence[ShapedArray]) -> Step:
        """The step from the failure flag so far and a ticket to the results of that run."""

        def wait(flag: np.ndarray, ticket: np.ndarray, *_: np.ndarray) -> tuple[np.ndarray, ...]:
            job, _ended = self._runs.pop(int(ticket), (None, None))
            if job and job.wait(_GRACE_SECONDS if flag else None) and not flag:
                return job.result()
            if job:
                job.abandon()
            return tuple(np.zeros(aval.shape, aval.dtype) for aval in results)

        return wait

    def tidying(self, callback: Step) -> Step:
        """The callback around `awaiting`, which also gives up a run that Ctrl-C keeps it from."""

        @interrupts.shielded
        def tidy(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            outs = callback(*operands)
            if outs[0] > 0 and (run := self._runs.pop(int(operands[2]), None)):
                run[0].abandon()
            return outs

        return tidy
