"""Renders the table as `docs/capabilities.md`."""

import collections
from pathlib import Path
from string import Template
from typing import Any

from placement._targets.families import FAMILIES
from tools.capabilities.catalogue import UNPROBED
from tools.capabilities.table import Pairs

_NAMES = {"tpu": "TPU v5e", "gpu": "CUDA, A100"}


def render(table: dict[str, Any]) -> str:
    targets = [target for target in _NAMES if target in table]
    template = Template(Path(__file__).with_name("page.md").read_text())
    return template.substitute(
        families=", ".join(f"`{name}`" for name in FAMILIES),
        unprobed="\n".join(f"- {why}: `{'`, `'.join(x.split())}`." for why, x in UNPROBED.items()),
        summary="\n".join(_summary(table, target) for target in targets),
        targets="\n\n".join(_section(_NAMES[target], table[target]) for target in targets),
    )


def _summary(table: dict[str, Any], target: str) -> str:
    found = table[target]
    versions = ", ".join(f"{k} {v}" for k, v in table["measured_with"][target].items())
    excluded = sum(map(_count, found["why_not_compute_on"].values()))
    counts = (_count(found["compute_on"]), excluded, _count(found["not_on_device"]))
    return _row(_NAMES[target], versions, found["probes"], *counts)


def _section(name: str, found: dict[str, Any]) -> str:
    attempts = collections.Counter(found["ffi_attempts"].values())
    tally = ", ".join(f"{status}: {count}" for status, count in sorted(attempts.items()))
    return "\n\n".join(
        [
            f"## {name}",
            "### Takes the callback",
            _reasons(found["why_not_compute_on"]),
            f"Primitives with an FFI call that were compiled all the same, by outcome: {tally}.",
            "### Moves to the host without a mark",
            _reasons(found["why_not_on_device"]),
            "### Undecided on the device",
            "No probe compiled, but none of these is known to be unsupported. They stay in place.",
            _listing(found["undecided_on_device"], "\n", "- ") or "None.",
        ]
    )


def _reasons(reasons: dict[str, Pairs]) -> str:
    rows = [_row(why, _listing(pairs, "<br>")) for why, pairs in reasons.items()]
    return "\n".join([_row("Why", "Primitives and families"), _row("---", "---"), *rows])


def _listing(pairs: Pairs, separator: str, bullet: str = "") -> str:
    """Primitives that share their families share a line."""
    groups = collections.defaultdict(list)
    for primitive, families in pairs.items():
        groups[", ".join(families)].append(f"`{primitive}`")
    return separator.join(f"{bullet}{', '.join(names)}: {key}" for key, names in groups.items())


def _count(pairs: Pairs) -> int:
    return sum(map(len, pairs.values()))


def _row(*cells: object) -> str:
    return (
        "| "
        + " | ".join(str(cell).replace("|", r"\|").replace("[", r"\[") for cell in cells)
        + " |"
    )
