"""Killing a worker process, and all the programs that it has started.

As a script, it does that to the worker in its argument once its standard input is closed. So it
works when the parent is killed, and while the worker is in C code that holds the GIL.
"""

import contextlib
import os
import signal
import sys

import psutil


def kill_family(worker: psutil.Process) -> None:
    """The worker leads a process group. That has its orphans, and psutil finds those who left."""
    if not worker.is_running() and psutil.pid_exists(worker.pid):
        return  # Its number has gone to another process.
    family = [worker]
    with contextlib.suppress(psutil.Error):
        worker.suspend()  # Or it could start one more.
        family += worker.children(recursive=True)
    with contextlib.suppress(OSError):
        os.killpg(worker.pid, signal.SIGKILL)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    with contextlib.suppress(psutil.NoSuchProcess):
        guarded = psutil.Process(int(sys.argv[1]))
        sys.stdin.read()
        kill_family(guarded)
