"""`python -m tools.hardware` itself. `nox -s hardware` runs all its scenarios on the doubles."""

import pytest

from tests.support.processes import run_script

CUDA = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
COMMAND = "import runpy; runpy.run_module('tools.hardware', run_name='__main__')"


@pytest.fixture(scope="module")
def has_gpu():
    return not run_script("import jax; jax.devices('cuda')", env=CUDA, check=False).returncode


@pytest.fixture
def on_gpu(has_gpu):
    """Runs source text in a new process that has a GPU and no other backend."""
    if not has_gpu:
        pytest.skip("JAX finds no CUDA GPU: `jax.devices()` fails with JAX_PLATFORMS=cuda")
    return lambda script, *args: run_script(script, *args, env=CUDA, timeout=600)


@pytest.mark.gpu
def test_everything_passes_on_a_gpu(on_gpu, tmp_path):
    assert "\n0 of " in on_gpu(COMMAND, "--report", tmp_path / "report.md").stdout


@pytest.mark.gpu
def test_the_doctor_finds_nothing_wrong(on_gpu):
    report = on_gpu("import runpy; runpy.run_module('placement', run_name='__main__')", "doctor")
    assert " on gpu: " in report.stdout
    assert "inline" not in report.stdout


@pytest.mark.slow
def test_without_a_gpu_nothing_is_reported(has_gpu, tmp_path):
    if has_gpu:
        pytest.skip("this machine has a GPU")
    done = run_script(COMMAND, "--report", tmp_path / "report.md", check=False)
    assert done.returncode == 1 and "pass `--double`" in done.stderr
    assert not (tmp_path / "report.md").exists()


@pytest.mark.slow
def test_a_failure_is_reported_with_its_output_and_the_rest_still_run(tmp_path):
    report = tmp_path / "report.md"
    broken = """
        import tools.hardware.__main__ as command
        run = command.Runner.run
        def sabotaged(self, *arguments, **options):
            if options.get("dispatch") == "1":
                arguments = "-c", "raise SystemExit('it broke')"
            return run(self, *arguments, **options)
        command.Runner.run = sabotaged
        raise SystemExit(command.main())
    """
    options = "--double", "gpu", "--only", "stuck_body", "--report", report
    assert run_script(broken, *options, check=False).returncode == 1
    text = report.read_text()
    assert "| a_stuck_body_times_out | ok | FAILED: exit status 1 |" in text
    assert all(part in text for part in ("**Simulated**", "1 of 2 failed", "it broke"))
