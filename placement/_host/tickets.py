"""Background segments on the callback route: one callback starts a job, and another awaits it.

The first hands the second the job's ticket, as a value in the program.
"""

import functools
from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray

from placement._host import jobs, workers
from placement._host.bodies import Step
from placement._host.crossing import Crossing, claim, finished

TICKET = ShapedArray((), np.int32)
# Once its program has failed, how long a job may go on before it is stopped.
_GRACE_SECONDS = 1.0


def starting(crossing: Crossing, step: Step, count: int) -> Step:
    """The step that starts `step` on its first `count` operands, and returns a ticket.

    Its other operands are the tickets of the runs in flight that have a body in common with it.
    """
    jobs.reserve()

    def start(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
        others = (jobs.find(int(ticket)) for ticket in operands[count:])
        rivals = [other for other in others if other is not None]
        job = jobs.Job()
        ticket = job.ticket(crossing)
        work = functools.partial(step, *operands[:count])
        workers.start_in_turn(job, work, crossing.bodies, rivals)
        return (np.array(ticket, np.int32),)

    return start


def awaiting(results: Sequence[ShapedArray]) -> Step:
    """The step from the failure flag so far and a ticket to the results of that job."""

    def wait(flag: np.ndarray, ticket: np.ndarray, *_: np.ndarray) -> tuple[np.ndarray, ...]:
        if not flag:
            job = claim(int(ticket))
            finished(job, None)
            return job.result()
        # The program has failed, perhaps before this job was to start.
        job = jobs.claim(int(ticket))
        if job is not None and not finished(job, _GRACE_SECONDS):
            job.stop()
        return tuple(np.zeros(aval.shape, aval.dtype) for aval in results)

    return wait
