"""Measures what a target can compile, and rewrites its part of the table and the docs page.

python -m tools.measure_capabilities tpu    # needs libtpu
python -m tools.measure_capabilities gpu    # needs JAX's CUDA plugin
python -m tools.measure_capabilities        # only the page, from the table
"""

import argparse
import contextlib
import json
import platform
import tempfile
from pathlib import Path
from typing import Any

import jax

from tools import compilers
from tools.capabilities.measurement import Measurement
from tools.capabilities.page import render
from tools.capabilities.supervisor import ROOT, Compiler
from tools.capabilities.table import dumps, tabulate

TABLE = ROOT / "placement" / "_targets" / "capabilities.json"
PAGE = ROOT / "docs" / "capabilities.md"


def measure(target: str, journal: Path | None, timeout: float) -> dict[str, Any]:
    # Only the worker may load an accelerator's plugin.
    jax.config.update("jax_platforms", "cpu")
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Compiler(target, timeout)) as compiler,
    ):
        measurement = Measurement(target, journal or Path(scratch, "journal"))
        measurement.run(compiler)
    return tabulate(measurement)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", nargs="?", choices=compilers.TARGETS)
    parser.add_argument("--journal", type=Path, help="keep each probe's result here, and resume")
    parser.add_argument("--timeout", type=float, default=10, help="seconds for a lone probe")
    options = parser.parse_args()

    table = json.loads(TABLE.read_text()) if TABLE.exists() else {"measured_with": {}}
    if target := options.target:
        if not compilers.available(target):
            parser.error(f"the {target} compiler is not installed")
        table[target] = measure(target, options.journal, options.timeout)
        table["measured_with"][target] = {
            "jax": jax.__version__,
            "machine": f"{platform.system()} {platform.machine()}",
            "timeout": f"{options.timeout:g} s",
            **compilers.versions(target),
        }
        TABLE.write_text(dumps(table) + "\n")
    PAGE.write_text(render(json.loads(dumps(table))))


if __name__ == "__main__":
    main()
