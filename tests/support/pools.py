"""Executors of each kind, and watching processes end."""

import concurrent.futures
import contextlib
import gc
import multiprocessing
import subprocess
import sys
import time

import psutil


@contextlib.contextmanager
def dask_client():
    """A cluster of two processes, which listens on the loopback address alone."""
    import distributed

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options)
    with cluster, distributed.Client(cluster) as client:
        yield client


def executor_of(kind, workers=2):
    import loky

    if kind == "threads":
        return concurrent.futures.ThreadPoolExecutor(workers)
    if kind == "loky":
        return loky.ProcessPoolExecutor(workers)
    return concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


def own_network():
    """What to put before a command to give it only a loopback of its own, if that is allowed."""
    raise_loopback = (
        "import fcntl, os, socket, struct, sys;"
        "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41));"
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )
    prefix = ["unshare", "--net", "--map-root-user", sys.executable, "-c", raise_loopback]
    with contextlib.suppress(OSError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(pids):
    deadline = time.monotonic() + 20
    while left := [pid for pid in pids if is_running(pid)]:
        assert time.monotonic() < deadline, f"{left} are still running"
        gc.collect()  # It may take several passes to free a dropped function.
        time.sleep(0.02)
