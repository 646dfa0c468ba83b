"""Renders the tables as `docs/capabilities.md`."""

import collections
from pathlib import Path
from string import Template
from typing import Any

from placement._targets.families import FAMILIES
from tools.capabilities.catalogue import UNPROBED
from tools.capabilities.lapack import COLUMNS
from tools.capabilities.table import Pairs

_NAMES = {"tpu": "TPU v5e", "gpu": "CUDA, A100"}


def render(tables: dict[str, Any]) -> str:
    """`tables` has keys such as `tpu-0.12.1`."""
    newest_first = sorted(tables, key=lambda key: [-int(n) for n in key[4:].split(".")])
    by_target = {
        name: {key[4:]: tables[key] for key in newest_first if key.startswith(target)}
        for target, name in _NAMES.items()
    }
    template = Template(Path(__file__).with_name("page.md").read_text())
    return template.substitute(
        families=", ".join(f"`{name}`" for name in FAMILIES),
        unprobed="\n".join(f"- {why}: `{'`, `'.join(x.split())}`." for why, x in UNPROBED.items()),
        summary="\n".join(
            _summary(name, version, table)
            for name, versions in by_target.items()
            for version, table in versions.items()
        ),
        lapack="\n".join(
            _row(version, *(_listing(table[column]) for column in COLUMNS))
            for version, table in by_target[_NAMES["gpu"]].items()
        ),
        targets="\n\n".join(_section(*pair) for pair in by_target.items() if pair[1]),
    )


def _summary(name: str, version: str, table: dict[str, Any]) -> str:
    tools = ", ".join(f"{k} {v}" for k, v in table["measured_with"].items())
    excluded = sum(map(_count, table["why_not_compute_on"].values()))
    counts = (_count(table["compute_on"]), excluded, _count(table["not_on_device"]))
    return _row(
        name, version, tools, table["probes"], *counts, _count(table["undecided_on_device"])
    )


def _section(name: str, versions: dict[str, Any]) -> str:
    """The newest table in full, and how the others differ from it."""
    (version, newest), *older = versions.items()
    attempts = collections.Counter(newest["ffi_attempts"].values())
    tally = ", ".join(f"{status}: {count}" for status, count in sorted(attempts.items()))
    parts = [
        f"## {name}",
        f"### Takes the callback with JAX {version}",
        _reasons(newest["why_not_compute_on"]),
        f"Primitives with an FFI call that were compiled all the same, by outcome: {tally}.",
        f"### Moves to the host without a mark with JAX {version}",
        _reasons(newest["why_not_on_device"]),
    ]
    for version, table in older:
        also = {
            f"{what}: {why}": _without(pairs, newest[column].values())
            for column, what in (("why_not_compute_on", "Callback"), ("why_not_on_device", "Moved"))
            for why, pairs in table[column].items()
        }
        also = {why: pairs for why, pairs in also.items() if pairs}
        parts += [f"### What JAX {version} refuses as well", _reasons(also) if also else "Nothing."]
    return "\n\n".join(parts)


def _without(pairs: Pairs, others: Any) -> Pairs:
    left = {
        primitive: [f for f in families if not any(f in o.get(primitive, ()) for o in others)]
        for primitive, families in pairs.items()
    }
    return {primitive: families for primitive, families in left.items() if families}


def _reasons(reasons: dict[str, Pairs]) -> str:
    rows = [_row(why, _listing(pairs)) for why, pairs in reasons.items()]
    return "\n".join([_row("Why", "Primitives and families"), _row("---", "---"), *rows])


def _listing(pairs: Pairs) -> str:
    """Primitives that share their families share a line."""
    groups = collections.defaultdict(list)
    for primitive, families in pairs.items():
        groups[", ".join(families)].append(f"`{primitive}`")
    return "<br>".join(f"{', '.join(names)}: {key}" for key, names in groups.items())


def _count(pairs: Pairs) -> int:
    return sum(map(len, pairs.values()))


def _row(*cells: object) -> str:
    escaped = (str(cell).replace("|", r"\|").replace("[", r"\[") for cell in cells)
    return f"| {' | '.join(escaped)} |"
