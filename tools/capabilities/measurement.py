"""Decides which probes to compile, and in which batches."""

import collections
import dataclasses
import json
import sys
from collections.abc import Iterable
from pathlib import Path

from placement._targets.families import family
from tools.capabilities.catalogue import DOUBLE_CHECK, LOOP_CHECK, PASS_CHECKS, kernels, probes
from tools.capabilities.probe import DOUBLE
from tools.capabilities.screening import Screening, screen
from tools.capabilities.supervisor import Compiler, Outcome

BATCH = 48
HOLDS_FFI_CALL = "its CPU lowering holds an FFI call"


class Measurement:
    """The findings for one target. They are appended to a journal, from which a run resumes."""

    def __init__(self, target: str, journal: Path) -> None:
        self.target = target
        self.screenings: dict[str, Screening | None] = {}
        self.outcomes: dict[str, dict[str, Outcome]] = {"host": {}, "device": {}, "cpu": {}}
        self._journal = journal
        for line in journal.read_text().splitlines() if journal.exists() else ():
            place, name, fields = json.loads(line)
            if place == "screening":
                self.screenings[name] = fields and Screening(**fields)
            else:
                self.outcomes[place][name] = Outcome(**fields)

    def pairs(self) -> dict[tuple[str, str], dict[str, Screening]]:
        """The valid probes of each primitive and family."""
        pairs = collections.defaultdict(dict)
        for name, probe in probes().items():
            if screening := self.screenings.get(name):
                pairs[probe.primitive, screening.family][name] = screening
        return dict(pairs)

    def barred_families(self) -> list[str]:
        """The families of which no value may be in a region, whatever else its equation has."""
        outcomes = self.outcomes["host"]
        return [name for name, check in PASS_CHECKS.items() if outcomes[check].status != "ok"]

    def counts_on_host(self, name: str) -> bool:
        """False for a probe that has a value of a barred family, which says nothing of its pair."""
        found = {family([dtype]) for dtype in probes()[name].dtypes()}
        return found.isdisjoint(self.barred_families())

    def ruled_out(self, members: dict[str, Screening]) -> str | None:
        """Why a pair cannot take `compute_on` whatever its own probes would show."""
        if any(map(ffi_calls, members.values())):
            return HOLDS_FFI_CALL
        emulated = self.outcomes["host"][DOUBLE_CHECK].status != "ok"
        if emulated and any(probes()[name].double for name in members):
            return "64-bit floats become pairs of 32-bit floats"
        if next(iter(members.values())).family in self.barred_families():
            return "a region that returns such a value unchanged does not compile"
        loop = probes()[next(iter(members))].primitive in ("scan", "while")
        if loop and self.outcomes["host"][LOOP_CHECK].status != "ok":
            return "some loops do not compile, such as the gradient of a `scan`"
        return None

    def run(self, compiler: Compiler) -> None:
        for name, probe in probes().items():
            if name not in self.screenings:
                self.screenings[name] = screen(probe, self.target)
                self._record("screening", name, self.screenings[name])
        self._measure_host(compiler)
        self._measure_device(compiler)

    def _measure_host(self, compiler: Compiler) -> None:
        self._compile(compiler, "host", [DOUBLE_CHECK, LOOP_CHECK, *PASS_CHECKS.values()], size=1)
        first, rest = {}, []
        for (primitive, _), members in self.pairs().items():
            first.setdefault(primitive, next(iter(members)))
            if not self.ruled_out(members):
                rest.extend(members)
        # One probe of each primitive is compiled alone, in case company hides a fault.
        self._compile(compiler, "host", first.values(), size=1)
        self._compile(compiler, "host", rest)

    def _measure_device(self, compiler: Compiler) -> None:
        done = self.outcomes["device"]
        pairs = self.pairs()
        # One probe that is not refused keeps its pair on the device, so most are never compiled.
        while True:
            untried = [
                next((n for n, s in members.items() if not s.device_error and n not in done), None)
                for members in pairs.values()
                if all(done[n].status in ("error", "abort") for n in members if n in done)
            ]
            if not any(untried):
                break
            names = [name for name in untried if name]
            # These are the likeliest to be refused, so no slow neighbour may use up their time.
            alone = [n for n in names if probes()[n].double and probes()[n].primitive in kernels()]
            self._compile(compiler, "device", alone, size=1)
            self._compile(compiler, "device", names)
        refused = [
            name
            for members in pairs.values()
            if all(done[n].status in ("error", "abort") for n in members if n in done)
            for name in members
        ]
        self._compile(compiler, "cpu", refused)

    def _compile(
        self, compiler: Compiler, place: str, names: Iterable[str], size: int = BATCH
    ) -> None:
        groups = collections.defaultdict(list)
        for name in names:
            if name not in self.outcomes[place]:
                groups[probes()[name].wide, probes()[name].dtype].append(name)
        for (_, dtype), group in sorted(groups.items()):
            print(f"{self.target} {place}: {len(group)} probes of {dtype}", file=sys.stderr)
            # A TPU emulates 64-bit floats, which takes about a second a probe to compile.
            # What it cannot emulate it refuses at once, and refusals are all that is needed.
            emulated = dtype in DOUBLE and (self.target, place) == ("tpu", "device")
            for start in range(0, len(group), size):
                batch = group[start : start + size]
                for name, outcome in compiler.outcomes(place, batch, hurry=emulated):
                    self.outcomes[place][name] = outcome
                    self._record(place, name, outcome)

    def _record(self, place: str, name: str, finding: Screening | Outcome | None) -> None:
        with self._journal.open("a") as journal:
            print(json.dumps([place, name, finding and dataclasses.asdict(finding)]), file=journal)


def ffi_calls(screening: Screening) -> list[str]:
    """The calls into LAPACK, BLAS and JAX's other CPU kernels in a probe's CPU lowering."""
    return [call for call in screening.cpu_calls if "ffi" in call or "lapack" in call]
