"""Every test here runs in a subprocess that holds the compiler of its `target`: XLA can abort.

A compiler that is not installed skips its tests, unless `PLACEMENT_COMPILERS` names it.
"""

import inspect
import os
import sys
from multiprocessing import Pipe
from subprocess import Popen
from tempfile import TemporaryFile

import pytest

from tests.support import processes
from tools import compilers

TIMEOUT = 300


class Compiler(processes.Child):
    """A `Child` with the compiler's settings, and no network."""

    def __init__(self, target):
        self.link, theirs = Pipe()
        self.output = TemporaryFile("a+")  # noqa: SIM115
        with theirs:
            command = [sys.executable, "-m", processes.__name__, str(theirs.fileno())]
            self.process = Popen(
                compilers.isolated(command),
                env={**os.environ, **compilers.environment(target)},
                cwd=processes.ROOT,
                pass_fds=[theirs.fileno()],
                stdout=self.output,
                stderr=self.output,
            )


@pytest.fixture(scope="session")
def running():
    """The compilers that have been started, by target."""
    started = {}
    yield started
    for compiler in started.values():
        compiler.close()


@pytest.fixture(params=compilers.TARGETS)
def target(request):
    return request.param


@pytest.fixture(autouse=True)
def _installed(target, running):
    required = set(os.environ.get("PLACEMENT_COMPILERS", "").replace(",", " ").split())
    if unknown := required - set(compilers.TARGETS):
        pytest.fail(f"PLACEMENT_COMPILERS names {sorted(unknown)}, not among {compilers.TARGETS}")
    if not compilers.available(target):
        missing = f"the {target} compiler is not installed"
        if target in required:
            pytest.fail(f"{missing}, and PLACEMENT_COMPILERS requires it", pytrace=False)
        pytest.skip(missing)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    given = pyfuncitem.funcargs
    target, running = given["target"], given["running"]
    if target not in running:
        running[target] = Compiler(target)
    arguments = {name: given[name] for name in inspect.signature(pyfuncitem.function).parameters}
    module, name = pyfuncitem.module.__name__, pyfuncitem.originalname
    if problem := running[target].run(module, name, arguments, TIMEOUT):
        running.pop(target).close()
        pytest.fail(problem, pytrace=False)
    return True
