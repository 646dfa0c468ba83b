"""Turns a measurement into the table that the router reads."""

import collections
import json
import re
from typing import Any

from placement._targets.families import FAMILIES
from tools.capabilities.measurement import Measurement, ffi_calls
from tools.capabilities.screening import Screening

Pairs = dict[str, list[str]]

# Without a GPU, XLA cannot reach its libraries or time its kernels, so a failure is believed
# only if it says that the operation is unsupported and names none of these. A limit of one
# generation of GPU is not believed either, since the table serves them all.
_NEEDS_A_GPU = re.compile(
    r"cudnn|cublas|solver|cusparse|cufft|autotun|executor|ffi|compute capability", re.I
)
_UNSUPPORTED = re.compile(r"unimplemented|unsupported|not supported|not implemented", re.I)


def tabulate(measurement: Measurement) -> dict[str, Any]:
    """One target's part of the table."""
    pairs = measurement.pairs()
    passed, missing, undecided = [], [], []
    excluded, refused = collections.defaultdict(list), collections.defaultdict(list)
    for pair, members in pairs.items():
        reason = _host_obstacle(measurement, members)
        (excluded[reason] if reason else passed).append(pair)
        if reason := _device_obstacle(measurement, members):
            missing.append(pair)
            refused[reason].append(pair)
        elif not any(_status(measurement, "device", name) == "ok" for name in members):
            undecided.append(pair)
    attempts = [
        (primitive, _status(measurement, "host", name))
        for (primitive, _), members in pairs.items()
        for name, screening in members.items()
        if ffi_calls(screening) and name in measurement.outcomes["host"]
    ]
    return {
        "probes": sum(map(len, pairs.values())),
        "barred_families": measurement.barred_families(),
        "compute_on": by_primitive(passed),
        "not_on_device": by_primitive(missing),
        "undecided_on_device": by_primitive(undecided),
        "why_not_compute_on": {why: by_primitive(found) for why, found in excluded.items()},
        "why_not_on_device": {why: by_primitive(found) for why, found in refused.items()},
        "ffi_attempts": dict(attempts),
    }


def dumps(value: Any, indent: str = "") -> str:
    """JSON with sorted keys and each list on one line, so that a diff shows a primitive a line."""
    if not isinstance(value, dict) or not value:
        return json.dumps(value)
    inner = indent + " "
    lines = (f"{inner}{json.dumps(key)}: {dumps(value[key], inner)}" for key in sorted(value))
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _host_obstacle(measurement: Measurement, members: dict[str, Screening]) -> str | None:
    if reason := measurement.ruled_out(members):
        return reason
    for name in members:
        outcome = measurement.outcomes["host"][name]
        if outcome.status != "ok" and measurement.counts_on_host(name):
            return _summary(outcome.status, outcome.message)
    return None


def _device_obstacle(measurement: Measurement, members: dict[str, Screening]) -> str | None:
    reasons = []
    for name, screening in members.items():
        if _status(measurement, "cpu", name) != "ok":
            return None
        if screening.device_error:
            if "translation rule" in screening.device_error:
                reasons.append("JAX has no lowering")
                continue
            status, message = "error", screening.device_error
        elif _status(measurement, "device", name) in ("error", "abort"):
            outcome = measurement.outcomes["device"][name]
            status, message = outcome.status, outcome.message
        else:
            return None
        believed = _UNSUPPORTED.search(message) and not _NEEDS_A_GPU.search(message)
        if measurement.target == "gpu" and not believed:
            return None
        reasons.append(_summary(status, message))
    return reasons[0]


def _status(measurement: Measurement, place: str, name: str) -> str | None:
    outcome = measurement.outcomes[place].get(name)
    return outcome and outcome.status


def _summary(status: str, message: str) -> str:
    """The start of a compiler's message, without the parts that differ from probe to probe."""
    line = message.removeprefix("JaxRuntimeError: ").partition("\n")[0]
    line = re.sub(r"\(\S+:\d+\) ?|\S+\.(cc|h):\d+\S*", "", line)
    line = re.split(r"%|\w+\[[\d,]*\]|[.;] ", line)[0][:140].strip(" :(.")
    return f"{status}: {line}" if line else status


def by_primitive(pairs: list[tuple[str, str]]) -> Pairs:
    grouped = collections.defaultdict(list)
    for primitive, family in sorted(pairs, key=lambda p: (p[0], -FAMILIES.index(p[1]))):
        grouped[primitive].append(family)
    return dict(grouped)
