"""The command line: `python -m placement doctor`."""

import argparse
import math
import sys

from placement import _doctor


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"expected seconds, above 0 and up to a day; got {text!r}")
    return seconds


def main() -> int:
    """Run the command in `sys.argv`. Returns its exit status."""
    parser = argparse.ArgumentParser(prog="python -m placement")
    summary = "try each route on this machine's hardware, and measure what a crossing costs"
    commands = parser.add_subparsers(required=True, dest="command")
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument(
        "--timeout",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="how long each check may take (default: %(default)g)",
    )
    arguments = parser.parse_args()
    everything_works = _doctor.examine(arguments.timeout)
    return 0 if everything_works else 1


if __name__ == "__main__":
    sys.exit(main())
