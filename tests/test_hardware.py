"""`python -m tools.hardware` itself. `nox -s hardware` runs all its scenarios on the doubles."""

import pytest

from tests.support.processes import run_script

COMMAND = "import runpy; runpy.run_module('tools.hardware', run_name='__main__')"


@pytest.mark.gpu
@pytest.mark.slow
def test_everything_passes_on_a_gpu(tmp_path):
    done = run_script(COMMAND, "--report", tmp_path / "report.md", timeout=600)
    assert "\n0 of " in done.stdout


@pytest.mark.gpu
@pytest.mark.slow
def test_the_doctor_finds_nothing_wrong():
    doctor = "import runpy; runpy.run_module('placement', run_name='__main__')"
    report = run_script(doctor, "doctor", env={"JAX_PLATFORMS": "cuda"}, timeout=600).stdout
    assert " on gpu: " in report
    assert "inline" not in report


@pytest.mark.slow
def test_without_a_gpu_nothing_is_reported(tmp_path):
    cuda = {"JAX_PLATFORMS": "cuda"}
    if not run_script("import jax; jax.devices()", env=cuda, check=False).returncode:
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
