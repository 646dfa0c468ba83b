"""`python -m placement doctor`, on a healthy machine and on broken ones."""

import os
import re
import subprocess
import sys

import pytest

BODIES = ["on_host, compute_on", "on_host, callback", "on_host.python", "on_host.effect"]
OTHERS = ["automatic placement", "LAPACK in compute_on", "host memory", "exception"]

# Runs at the start of every interpreter, whose last argument is the name of its check.
BROKEN_MACHINE = """
import os, signal, sys

check = sys.orig_argv[-1]
if "doctor" in sys.orig_argv:
    os.environ["JAX_PLATFORMS"] = "none"
    import jax
    os.environ["JAX_PLATFORMS"] = "cpu"
elif check == "on_host, compute_on":
    print("F1225 compiler.cc:1] Check failed\\n  @ 0x1 frame", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
elif check == "on_host, callback":
    import jax.numpy
    jax.numpy.abs = lambda x: 2 * x
elif check != "hardware":
    os._exit(3 if check == "host memory" else 0)
"""


def placement_command(*args, **env):
    command = [sys.executable, "-m", "placement", *args]
    env = {**os.environ, "JAX_PLATFORMS": "cpu", **env}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
@pytest.mark.cpu
def test_a_healthy_cpu_passes_every_check():
    done = placement_command("doctor")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.match(r"JAX \S+ on cpu", done.stdout)
    for name in BODIES:
        assert re.search(rf"^{name} +ok +[\d,.]+ us +[\d,.]+ us", done.stdout, re.MULTILINE)
    for name in OTHERS:
        assert re.search(rf"^{name} +ok ", done.stdout, re.MULTILINE)
    assert "On a CPU, compute_on is inline" in done.stdout
    assert done.stdout.endswith("Everything works.\n")


@pytest.mark.cpu
@pytest.mark.slow
def test_each_failure_is_reported_by_a_parent_that_has_no_backend(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_MACHINE)
    done = placement_command("doctor", PYTHONPATH=str(tmp_path))
    report = " ".join(done.stdout.split())
    assert done.returncode == 1
    assert re.search(r"compute_on FAILED - - killed by signal 9 .* Check failed on_host,", report)
    assert "callback FAILED - - RuntimeError: the loop computed wrong values" in report
    assert "host memory FAILED - - exited with status 3" in report
    assert "exception FAILED - - exited with status 0 and no result" in report
    assert "8 of 8 checks failed" in report
    assert 'python -m placement._doctor "host memory"' in report


def test_a_check_that_takes_too_long_fails():
    done = placement_command("doctor", "--timeout", "0.001")
    assert done.returncode == 1
    assert "did not finish in 0.001 s" in done.stdout


@pytest.mark.slow
def test_nothing_is_tried_where_jax_has_no_backend():
    done = placement_command("doctor", JAX_PLATFORMS="none")
    assert done.returncode == 1
    assert done.stdout.startswith("JAX cannot run on this machine")
    assert "Unable to initialize backend 'none'" in done.stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [((), "required: command"), (("doctor", "--timeout", "0"), "expected seconds, above 0")],
)
@pytest.mark.sampled(1)
def test_a_wrong_command_line_shows_the_usage(args, message):
    done = placement_command(*args)
    assert done.returncode == 2
    assert "usage: python -m placement" in done.stderr
    assert message in done.stderr
