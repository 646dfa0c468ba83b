"""Takes in the installed release of JAX. `nox -s release -- VERSION` installs one and runs this.

It names what has changed among JAX's unstable names that we use, measures the capability table of
each compiler that is installed, and runs the whole suite. If that passes, it records the release.
"""

import argparse
import ast
import contextlib
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

import jax
from packaging.version import Version

from tools import compilers

ROOT = Path(__file__).parents[1]
PROJECT = ROOT / "pyproject.toml"
# The signatures that the names had in the release that was last taken in.
RECORD = ROOT / "tools" / "jax_names.json"
# These modules are public, but JAX changes them with no period of deprecation.
UNSTABLE = "jax.core.", "jax.extend.", "jax.interpreters."

# For each name, its signature, or `None` if this JAX lacks it.
Signatures = dict[str, str | None]


def supported() -> dict[str, str]:
    """The supported releases, oldest first, each with the Python that it is tested on."""
    return tomllib.loads(PROJECT.read_text())["tool"]["placement"]["releases"]


def _unstable_names_in(path: Path) -> Iterator[str]:
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = {"jax": "jax"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
    names = list(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and re.fullmatch(r"[\w.]+", text := ast.unparse(node)):
            first, _, rest = text.partition(".")
            names.append(f"{imported.get(first)}.{rest}")
    return (name for name in names if name.startswith(UNSTABLE))


def _signature(value: object) -> str:
    """Its parameters, without annotations or the values of defaults. Else its kind."""
    if inspect.ismodule(value) or not callable(value):
        return type(value).__name__
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return "built in"
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else 0)
        for each in parameters
    ]
    text = str(inspect.Signature(bare)).replace("=0", "=...")
    return "built in" if text == "(*args, **kwargs)" else text  # As some Pythons show those.


def public_signatures() -> Signatures:
    """Found without importing the package, which fails if one of these has gone."""
    found: Signatures = {}
    for path in ROOT.glob("placement/**/*.py"):
        for name in _unstable_names_in(path):
            found[name] = None
            with contextlib.suppress(ImportError, AttributeError):
                found[name] = _signature(pkgutil.resolve_name(name))
    return found


def hook_signatures() -> Signatures:
    from placement._compat import hooks

    present = {name: _signature(hook.value) for name, hook in hooks.declared.items()}
    return present | dict.fromkeys(hooks.missing())


def changes(before: Signatures, now: Signatures) -> list[str]:
    """One line for each name that has gone, or has another signature."""
    lines = []
    for name, signature in sorted(now.items()):
        if signature is None:
            lines.append(f"gone: {name}")
        elif before.get(name, signature) != signature:
            lines.append(f"changed: {name}\n  from {before[name]}\n  to   {signature}")
    return lines


def with_release(project: str, version: str, python: str) -> str:
    """The text of `pyproject.toml`, with `version` among the releases and within its bounds."""
    releases = tomllib.loads(project)["tool"]["placement"]["releases"]
    releases.setdefault(version, python)
    ordered = sorted(releases, key=Version)
    table = "".join(f'"{each}" = "{releases[each]}"\n' for each in ordered)
    newest = Version(ordered[-1])
    project = re.sub(r'(?<=\[tool\.placement\.releases\]\n)(".*\n)+', table, project)
    project = re.sub(r'"jax<=[\d.]+"', f'"jax<={newest}"', project)
    next_minor = f"{newest.major}.{newest.minor + 1}"
    return re.sub(r'("jax(?:lib)?>=[\d.]+,<)[\d.]+"', rf'\g<1>{next_minor}"', project)


def _report() -> Signatures:
    record = json.loads(RECORD.read_text())
    print(f"JAX {jax.__version__}, against JAX {record['jax']}:", flush=True)
    now = public_signatures()
    try:
        now |= hook_signatures()
    finally:
        print(*changes(record["names"], now) or ["no name has gone or changed"], sep="\n")
    return now


def _python(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT).returncode:
        sys.exit(f"`{arguments[0]}` failed, so JAX {jax.__version__} was not taken in.")


def _record(names: Signatures) -> None:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    PROJECT.write_text(with_release(PROJECT.read_text(), jax.__version__, python))
    if jax.__version__ == list(supported())[-1]:
        record = {"jax": jax.__version__, "names": names}
        RECORD.write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")
    print(f"JAX {jax.__version__} is taken in. Commit the changes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report-only", action="store_true", help="only name what has changed")
    options = parser.parse_args()
    # JAX loads libtpu wherever it is installed, and without these that looks for a cloud server.
    os.environ.update(compilers.environment("tpu"))
    names = _report()
    if options.report_only:
        return
    for target in compilers.TARGETS:
        if compilers.available(target):
            _python("tools.measure_capabilities", target)
        else:
            print(f"No {target} compiler is installed, so an older table serves.", flush=True)
    _python("pytest", "-n", "2", "-m", "")
    _record(names)


if __name__ == "__main__":
    main()
