"""Running a check in a process of its own, since it could hang or abort."""

import dataclasses
import json
import re
import signal
import subprocess
import sys

from placement._doctor.checks import Finding

# Drivers and plugins write to the standard output too.
_PREFIX = "placement finding: "
_CAUSE = re.compile(r"^(?:[\w.]+(?:Error|Exception|Timeout): |F\d{4} ).*", re.MULTILINE)
_LONGEST_CAUSE = 300


def encode(finding: Finding) -> str:
    return f"\n{_PREFIX}{json.dumps(dataclasses.asdict(finding))}"


def run(name: str, timeout: float) -> Finding:
    """The finding of the check `name`, or a failed one that says how its process ended."""
    command = [sys.executable, "-m", "placement._doctor", name]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return Finding(f"did not finish in {timeout:g} s", works=False)
    _, found, rest = done.stdout.rpartition(_PREFIX)
    if found and done.returncode == 0:
        return Finding(**json.loads(rest.splitlines()[0]))
    return Finding(_ending(done.returncode, done.stderr), works=False)


def _ending(status: int, errors: str) -> str:
    # A Python exception may be followed by notes, and XLA's fatal message by a stack trace.
    causes = _CAUSE.findall(errors) or errors.strip().splitlines()
    cause = causes[-1][:_LONGEST_CAUSE] if causes else ""
    if status < 0:
        return f"killed by signal {-status} ({signal.strsignal(-status)}). {cause}".strip()
    return cause or f"exited with status {status} and no result"
