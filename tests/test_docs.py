"""The documentation's code runs, prints what is shown, and its links lead somewhere.

The `python` blocks of a page run in order in one process and share their names. Each is compiled
as `example.py`, so a source line in a plan counts from the top of its block. A `text` block right
after one holds its output, in which `...` stands for anything. A section that imports a
library of the extra `models` is left out where that is not installed.
"""

import doctest
import importlib
import json
import pkgutil
import re

import pytest

import placement
from tests.support.pages import runnable
from tests.support.processes import ON_GPU, ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```$(?:\s*^```text\n(?P<shown>.*?)^```$)?", re.MULTILINE | re.DOTALL
)
RUNNER = """
import contextlib, io, json, sys, warnings

names, printed = {"__name__": "__main__"}, []
for code in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as out, warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="orbax")
        exec(compile(code, "example.py", "exec"), names)
    printed.append(out.getvalue())
print(json.dumps(printed))
"""


def examples_of(page):
    return list(EXAMPLE.finditer(runnable(page)))


def outputs_of(examples):
    code = json.dumps([example["code"] for example in examples])
    devices = 4 if ON_GPU and "jax_num_cpu_devices" in code else 1
    done = run_script(RUNNER, code, devices=devices, timeout=240)
    return json.loads(done.stdout.splitlines()[-1])


def trimmed(text):
    return "\n".join(line.rstrip() for line in text.strip("\n").splitlines())


def prose_of(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def docstring_examples():
    names = [module.name for module in pkgutil.walk_packages(placement.__path__, "placement.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith("__main__")]
    finder = doctest.DocTestFinder()
    return [test for m in modules for test in finder.find(m, globs={}) if test.examples]


@pytest.mark.parametrize("page", [*filter(examples_of, PAGES)], ids=lambda page: page.name)
@pytest.mark.sampled(4)
def test_code_prints_what_the_page_shows(page):
    examples = examples_of(page)
    for example, printed in zip(examples, outputs_of(examples), strict=True):
        if example["shown"] is not None:
            shown, printed = trimmed(example["shown"]), trimmed(printed)
            pattern = ".*".join(map(re.escape, shown.split("...")))
            assert re.fullmatch(pattern, printed, re.DOTALL), (
                f"{example['code']}\nis shown to print\n{shown}\n\nbut prints\n{printed}"
            )


@pytest.mark.parametrize("example", docstring_examples(), ids=lambda example: example.name)
def test_docstring_example_prints_what_it_shows(example):
    report = []
    failed, _ = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not failed, "".join(report)


def test_relative_links_lead_to_files_and_headings():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_files_that_the_pages_name_exist():
    named = re.compile(r"`((?:examples|benchmarks|tests|tools|placement)/[\w/.]+)`")
    paths = {path for page in PAGES for path in named.findall(prose_of(page))}
    assert {path for path in paths if not (ROOT / path).exists()} == set()


def test_the_site_lists_every_page():
    listed = re.findall(r": ([\w-]+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in PAGES[1:])


def test_the_reference_covers_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    headings = re.findall(r"^(?:## |::: placement\.)(\w+)$", reference, re.MULTILINE)
    assert set(placement.__all__) <= set(headings)
