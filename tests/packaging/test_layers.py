"""Which of the package's modules import which."""

import ast
import graphlib

import pytest

from tests.support.processes import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("placement/**/*.py")
}


def imports_of(module):
    """The modules that its import statements name, including those inside functions."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in names}
    return found


@pytest.mark.parametrize("depth", [None, 2], ids=["modules", "subpackages"])
def test_there_is_no_import_cycle(depth):
    def group(module):
        return ".".join(module.split(".")[:depth])

    graph = graphlib.TopologicalSorter()
    for module in MODULES:
        graph.add(group(module), *{group(name) for name in imports_of(module)} - {group(module)})
    order = list(graph.static_order())  # Raises `CycleError`, which lists the cycle.
    assert order.index("placement._errors") < order.index("placement")


def test_plans_import_no_jax_even_indirectly():
    reached, waiting = set(), {name for name in MODULES if name.startswith("placement._plan")}
    while waiting:
        reached.add(module := waiting.pop())
        waiting |= imports_of(module) - reached if module in MODULES else set()
    assert "placement._errors" in reached
    assert not {name.split(".")[0] for name in reached} & {"jax", "jaxlib", "numpy"}
