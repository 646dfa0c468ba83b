"""Runs Python on the first few GPUs only, as `CUDA_VISIBLE_DEVICES` would but through JAX.

python -m tools.launch COUNT script.py    # also `-c TEXT` or `-m MODULE`
"""

import os
import runpy
import sys

import jax


def run(first: str, *rest: str) -> None:
    """Do in this process what `python` would do with these arguments."""
    sys.argv = [first, *rest[1:]] if first in ("-c", "-m") else [first, *rest]
    if first == "-c":
        exec(compile(rest[0], "<string>", "exec"), {"__name__": "__main__"})
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(first))
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    count, *arguments = sys.argv[1:]
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(int(count)))))
    run(*arguments)
