"""The scenarios on a real GPU, and on the CPU as a check of the scenarios themselves."""

import pytest

from tests.gpu import scenarios
from tests.support.processes import run_script

CUDA = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
each_scenario = pytest.mark.parametrize("name", scenarios.SCENARIOS)


@pytest.fixture(scope="module")
def on_gpu():
    """Runs source text in a new process that has a GPU and no other backend."""
    probe = run_script("import jax; jax.devices('cuda')", env=CUDA, check=False)
    if probe.returncode:
        pytest.skip("JAX finds no CUDA GPU: `jax.devices()` fails with JAX_PLATFORMS=cuda")
    return lambda script, *args: run_script(script, *args, env=CUDA, timeout=600)


@pytest.mark.gpu
@each_scenario
def test_scenario_on_a_gpu(name, on_gpu):
    on_gpu(f"from tests.gpu import scenarios; scenarios.run({name!r}, 'gpu')")


@pytest.mark.gpu
def test_the_doctor_finds_nothing_wrong(on_gpu):
    report = on_gpu("import runpy; runpy.run_module('placement', run_name='__main__')", "doctor")
    assert " on gpu: " in report.stdout
    assert "inline" not in report.stdout


@pytest.mark.isolated
@each_scenario
def test_scenario_on_the_cpu(name):
    scenarios.run(name, "cpu")
