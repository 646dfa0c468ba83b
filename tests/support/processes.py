"""Running what could hang or abort in another process, with a timeout."""

import faulthandler
import importlib
import inspect
import multiprocessing.connection
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import traceback
import warnings
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[2]
# The accelerator whose double the whole test run is under, if any.
DOUBLE = os.environ.get("PLACEMENT_DOUBLE")
# Whether the default backend of the whole test run is a GPU.
ON_GPU = os.environ.get("JAX_PLATFORMS", "cpu").startswith("cuda")


def _environment(devices, double, extra):
    platforms = {"JAX_PLATFORMS": "cpu"} if double or not ON_GPU else {}
    env = {**os.environ, **platforms, **dict(extra)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    env["XLA_FLAGS"] = (
        env.get("XLA_FLAGS", "") + f" --xla_force_host_platform_device_count={devices}"
    )
    return {name: value for name, value in env.items() if value is not None}


def _python(devices, cores, double):
    python = [sys.executable]
    if double:
        python += ["-m", "tools.doubles", double]
    elif ON_GPU:
        if devices > jax.device_count():
            pytest.skip(f"it needs {devices} GPUs")
        python += ["-m", "tools.launch", str(devices)]
    if cores is None:
        return python
    if not hasattr(os, "sched_getaffinity"):
        pytest.skip("this system cannot limit a process to some cores")
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    pin = f"import os, sys; os.sched_setaffinity(0, {allowed}); os.execv(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-c", pin, *python]


def run_script(
    script, *args, devices=1, cores=None, timeout=120, env=(), check=True, double=DOUBLE, prefix=()
):
    """Run a file, or source text, in a new interpreter. A value of `None` in `env` unsets it."""
    program = [str(script)] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
    done = subprocess.run(
        [*prefix, *_python(devices, cores, double), *program, *map(str, args)],
        env=_environment(devices, double, env),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


class Child:
    """A process that runs test functions one after another, to pay for importing JAX once."""

    def __init__(self, python, env):
        ours, theirs = socket.socketpair()
        self.output = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*python, "-m", __name__, str(theirs.fileno())],
            env=env,
            cwd=ROOT,
            pass_fds=[theirs.fileno()],
            stdout=self.output,
            stderr=self.output,
        )
        theirs.close()
        self.link = multiprocessing.connection.Connection(ours.detach())

    @classmethod
    def with_devices(cls, devices, cores, double):
        return cls(_python(devices, cores, double), _environment(devices, double, ()))

    def run(self, item, timeout):
        """Returns `None` if the test passed, and otherwise what went wrong."""
        self.output.truncate(0)
        names = inspect.signature(item.function).parameters
        arguments = {name: item.funcargs[name] for name in names}
        self.link.send((item.module.__name__, item.originalname, arguments, timeout))
        try:
            problem = self.link.recv() if self.link.poll(timeout) else f"hung for {timeout} s"
        except EOFError:
            problem = f"the process died with code {self.process.wait()}"
        self.output.seek(0)
        return problem and f"{problem}\n{self.output.read()[-12000:]}"

    def close(self):
        self.process.kill()
        self.process.wait()
        self.link.close()
        self.output.close()


def _serve(link):
    while True:
        module, name, arguments, timeout = link.recv()
        faulthandler.dump_traceback_later(0.8 * timeout)  # So that a hang shows where it is.
        try:
            test = getattr(importlib.import_module(module), name)
            with warnings.catch_warnings(action="error"):
                test(**arguments)
            link.send(None)
        except BaseException:
            link.send(traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _serve(multiprocessing.connection.Connection(int(sys.argv[1])))
