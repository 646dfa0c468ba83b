"""The programs of every example compile to what their plans promise."""

import runpy

import jax
import pytest

from placement import PlacementError
from tests.compilers.compiling import compile_as_planned, each_count
from tests.support.examples import FOLDER, each_example

pytestmark = pytest.mark.compiler

# The programs that are refused for several TPU chips. See docs/limits.md.
TRAINED_IN_HOST_MEMORY = {("large_model", 0), ("finetune_and_generate", 0)}


# That one needs two processes, and a compiler without hardware has one.
@each_example("two_processes")
@each_count
def test_example_compiles_as_planned(name, count, machine):
    x64 = jax.config.read("jax_enable_x64")
    try:
        programs = runpy.run_path(str(FOLDER / f"{name}.py"))["programs"]()
        assert programs
        for number, (fun, args) in enumerate(programs):
            if (machine, count) == ("v5e", 4) and (name, number) in TRAINED_IN_HOST_MEMORY:
                with pytest.raises(PlacementError, match="would not finish"):
                    compile_as_planned(fun, args, machine, count)
            else:
                compile_as_planned(fun, args, machine, count, by_name=count > 1)
    finally:
        jax.config.update("jax_enable_x64", x64)
