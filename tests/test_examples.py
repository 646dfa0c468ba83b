"""Every example checks its own results, so running it is the test."""

import importlib.metadata
import runpy
import subprocess

import pytest

from tests.support.examples import FOLDER, each_example
from tests.support.pools import own_network
from tests.support.processes import run_script
from tests.support.stored import needs

# The benchmark runs all 100 rounds.
ARGUMENTS = {"eig_loop": [3]}


@each_example("finetune_and_generate")
@pytest.mark.sampled(1)
def test_example_runs_and_reports(name):
    done = run_script(FOLDER / f"{name}.py", *ARGUMENTS.get(name, []), timeout=240)
    assert done.stdout.strip()


@pytest.mark.slow
@pytest.mark.cpu
@needs("huggingface_hub", "safetensors", "tokenizers")
def test_a_pretrained_model_is_fine_tuned_and_then_answers_as_it_was_taught():
    path = FOLDER / "finetune_and_generate.py"
    example = runpy.run_path(str(path))
    try:
        folder = example["folder_of"](example["MODEL"])
    except OSError as error:
        pytest.skip(f"{example['MODEL']} cannot be downloaded: {error}")
    # Unlike the suite's tiny programs, this one gains from LLVM's optimisations.
    done = run_script(path, folder, env={"XLA_FLAGS": ""}, timeout=400)
    before, _, after, verdict = done.stdout.splitlines()
    assert "penguins are" in before.lower() and "lives in host memory" in after
    assert "same losses and text" in verdict


@pytest.mark.slow
def test_the_calibration_also_runs_on_dask():
    done = run_script(FOLDER / "calibration.py", "dask", timeout=240, prefix=own_network())
    assert "estimate" in done.stdout


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.sampled(1)
def test_queued_callbacks_finish(cores):
    done = run_script(FOLDER / "no_deadlock.py", cores=cores)
    assert "finished, with 40 callbacks" in done.stdout


@pytest.mark.skipif(
    importlib.metadata.version("jax") != "0.10.2", reason="shows the fault in the oldest JAX"
)
@pytest.mark.slow
def test_the_same_program_hangs_with_pure_callback():
    with pytest.raises(subprocess.TimeoutExpired) as hung:
        run_script(FOLDER / "no_deadlock.py", "pure_callback", cores=1, timeout=30)
    assert hung.value.stdout.split() == [b"compiled"]
