"""The code of the manual's pages, for tests that run it."""

import contextlib
import functools
import importlib.util
import io
import re
import warnings

import jax

import placement
from tests.support.processes import ROOT

# The libraries that the extra `test` does not have.
_OPTIONAL = "safetensors", "orbax"
_SECTION = re.compile(r"^(?=## )", re.MULTILINE)
_CODE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def runnable(page):
    """The text of a page, without the sections that import a library which is not installed."""
    missing = [name for name in _OPTIONAL if not importlib.util.find_spec(name)]

    def can_run(section):
        return not any(f"\nimport {name}" in section for name in missing)

    return "".join(filter(can_run, _SECTION.split(page.read_text(encoding="utf-8"))))


def _no_mark(value=None, **_):
    return _no_mark if value is None else value


def _on_the_device(tree):
    def move(leaf):
        return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.device_put(leaf)

    return jax.tree.map(move, tree)


_no_mark.effect = placement.on_host.effect
_UNMARKED = {
    "on_host": _no_mark,
    "on_device": _no_mark,
    "to_host": _on_the_device,
    "to_device": _on_the_device,
}


@functools.cache
def names_on(page, marked=True):
    """The names that a page of `docs` defines. Without `marked`, all stays on the device."""
    names = {}
    for code in _CODE.findall(runnable(ROOT / "docs" / page)):
        if not marked:
            code = re.sub(r"^from placement import .*$", "", code, flags=re.MULTILINE)
            names |= _UNMARKED
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            # Orbax may use names that JAX has deprecated.
            warnings.filterwarnings("ignore", category=DeprecationWarning, module="orbax")
            exec(code, names)
    return names
