"""Which of the package's modules import which."""

import ast
import graphlib
import re

import pytest

from tests.support.processes import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("placement/**/*.py")
}


def tree_of(module):
    return ast.parse(MODULES[module].read_text(encoding="utf-8"))


def imports_of(module):
    """The modules that its import statements name, but not those for type checkers alone."""
    found, tree = set(), tree_of(module)
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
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
    reached, waiting = set(), {"placement._plan.plan"}
    while waiting:
        reached.add(module := waiting.pop())
        waiting |= imports_of(module) - reached if module in MODULES else set()
    assert "placement._errors" in reached
    assert not {name.split(".")[0] for name in reached} & {"jax", "jaxlib", "numpy"}


# Each may import only from those before it.
LAYERS = """
    _errors _wording _keys _compat _source _jaxprs _pytrees _user_function _differences _options
    _targets _host _primitives _passes _lower _eager _memory _arguments _closures _shapes _plan
    _returns _python _x64 _regions _decorators _marks _calls _jit _progress _profile _wait _when
    _doctor __main__
""".split()  # noqa: SIM905


def test_imports_go_one_way():
    for module in MODULES.keys() - {"placement"}:
        allowed = LAYERS[: LAYERS.index(module.split(".")[1]) + 1]
        ours = {name for name in imports_of(module) if name.startswith("placement")}
        assert {name.partition(".")[2].split(".")[0] for name in ours} <= set(allowed), module


def test_no_two_modules_have_one_name():
    stems = [path.stem for path in MODULES.values() if path.stem != "__init__"]
    names = [stem.strip("_").removesuffix("s") for stem in stems]
    assert len(set(names)) == len(names)


def test_no_package_holds_logic():
    for module, path in MODULES.items():
        if path.stem == "__init__":
            for node in tree_of(module).body[1:]:
                assert isinstance(node, ast.ImportFrom) or ast.unparse(node).startswith("__all__")


def test_no_module_tests_the_name_of_a_platform():
    """What a platform can do is a field of it. The doctor reports on the machine by its name."""
    comparison = r'(==|!=|\bin) \(?"(cpu|gpu|cuda|rocm|tpu)"|"(cpu|gpu|cuda|rocm|tpu)" (not )?in'
    for module, path in MODULES.items():
        if not module.startswith(("placement._compat", "placement._doctor")):
            assert not re.search(comparison, path.read_text(encoding="utf-8")), module


def test_only_compat_knows_jaxs_private_names_its_version_and_its_parameters():
    ours = {
        "call",
        "call_jaxpr",
        "mark",
        "program",
        "add_bars",
        "update",
        "segment",
        "body",
        "background",
        "half",
        "source",
    }
    for module, path in MODULES.items():
        if not module.startswith("placement._compat"):
            text = path.read_text(encoding="utf-8")
            assert not re.search(r"\b_src\b|__version_info__|\bprivate\(|jax_is_before", text), (
                module
            )
            assert set(re.findall(r'params(?:\[|\.get\()"(\w+)"', text)) <= ours, module
            assert not re.search(r'primitive\.name (==|!=|in) \(?"', text), module
