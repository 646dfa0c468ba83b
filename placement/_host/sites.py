"""Which `Site` runs the calls of a body that has `processes=` or `executor=`."""

import concurrent.futures
import importlib.util
import os
import weakref

from placement._host import executors, jobs
from placement._host.bodies import Body
from placement._host.chunks import Site

_sites = weakref.WeakKeyDictionary[Body, Site]()
jobs.after_fork(_sites.clear)


def is_on_threads(body: Body) -> bool:
    """Whether it has an executor that runs it in this interpreter."""
    if body.executor is None:
        return False  # Naming the class below imports it, which fails while Python exits.
    elsewhere = getattr(concurrent.futures, "InterpreterPoolExecutor", ())
    is_pool = isinstance(body.executor, concurrent.futures.ThreadPoolExecutor)
    return is_pool and not isinstance(body.executor, elsewhere)


def is_pickled(body: Body) -> bool:
    return body.is_sent and not is_on_threads(body)


def lacking(body: Body) -> str:
    """What this installation lacks to run `body`, and the fix. Empty if it has everything."""
    if not is_pickled(body):
        return ""
    option, packages = "executor", ["cloudpickle"]
    if body.processes is not None:
        if not hasattr(os, "setsid"):
            return "`processes=` needs Linux or macOS. Pass a process pool as `executor=`."
        option, packages = "processes", ["cloudpickle", "loky", "pebble", "psutil"]
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if not missing:
        return ""
    return (
        f"`{option}=` needs {' and '.join(missing)}. Install the extra: "
        f'`pip install ".[processes]"` in a checkout, or `pip install {" ".join(missing)}`.'
    )


def prepare(body: Body) -> None:
    """Import what `body` needs. Once the main thread has ended, Python refuses to import pools."""
    if body.processes is not None:
        importlib.import_module("placement._host.processes")


def of(body: Body) -> Site:
    site = _sites.get(body)
    if site is None:
        site = _sites.setdefault(body, _new(body))
    return site


def _new(body: Body) -> Site:
    if body.executor is not None:
        return executors.ExecutorSite(body.executor, body.workers, is_on_threads(body))
    from placement._host import processes  # It imports the extra.

    return processes.ProcessSite(body)
