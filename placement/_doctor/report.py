"""Running every check, and printing what they found.

This process never starts a backend: a GPU's memory, or a TPU, would then be taken from the checks.
"""

import textwrap

from placement._doctor import processes
from placement._doctor.checks import CHECKS, HARDWARE, TRIPS, Finding
from placement._plan.units import human_bytes, table

_COSTS = (
    "Times are for one crossing in a loop, with that many bytes each way and a trivial step on "
    "each side."
)
_INLINE = (
    "On a CPU, compute_on is inline: nothing crosses, so its row says nothing about a GPU or TPU."
)


def _row(name: str, finding: Finding) -> list[str]:
    costs = [f"{seconds * 1e6:,.1f} us" for seconds in finding.costs] or ["-"] * len(TRIPS)
    return [name, "ok" if finding.works else "FAILED", *costs, finding.note]


def examine(timeout: float) -> bool:
    """Print the report, giving each check `timeout` seconds. Returns whether all of them work."""
    hardware = processes.run(HARDWARE, timeout)
    if not hardware.works:
        print(f"JAX cannot run on this machine, so nothing else was tried: {hardware.note}")
        return False
    print(f"{hardware.note}\nRunning {len(CHECKS)} checks, each in its own process.\n", flush=True)

    findings = {name: processes.run(name, timeout) for name in CHECKS}
    sizes = [human_bytes(size) for size in TRIPS]
    rows = [_row(name, finding) for name, finding in findings.items()]
    print(table(["check", "result", *sizes, "note"], rows, right_aligned=sizes), end="\n\n")

    failed = [name for name, finding in findings.items() if not finding.works]
    notes = [_COSTS, _INLINE] if hardware.platform == "cpu" else [_COSTS]
    notes.append(
        f"{len(failed)} of {len(CHECKS)} checks failed. For the full output of one, run: "
        if failed
        else "Everything works."
    )
    print(*(textwrap.fill(note, 100) for note in notes), sep="\n")
    for name in failed:
        print(f'  python -m placement._doctor "{name}"')
    return not failed
