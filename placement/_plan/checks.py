"""`Plan.check`: limits on a plan, and the error that names the segments that break them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from numbers import Real
from typing import TYPE_CHECKING

from placement._errors import PlacementError
from placement._plan.phrases import INEXACT, runs_of
from placement._plan.segment import Segment
from placement._wording import count, human_bytes, printable

if TYPE_CHECKING:
    from placement._plan.plan import Plan

_MOST_LISTED = 8


def check_limits(
    plan: Plan,
    function: str,
    max_crossings: int | None,
    max_bytes: int | None,
    allow_callback: bool,
    max_device_bytes: int | None,
) -> None:
    """Raises one `PlacementError` for all the limits that the plan breaks."""
    max_crossings = _limit("max_crossings", max_crossings)
    max_bytes = _limit("max_bytes", max_bytes)
    max_device_bytes = _limit("max_device_bytes", max_device_bytes)
    if not isinstance(allow_callback, bool):
        raise TypeError(f"allow_callback must be True or False, not {allow_callback!r}.")

    broken = []
    if max_crossings is not None and plan.crossings > max_crossings:
        broken.append(_too_many_crossings(plan, max_crossings))
    if max_bytes is not None and plan.bytes_to_host + plan.bytes_to_device > max_bytes:
        broken.append(_too_many_bytes(plan, max_bytes))
    if max_device_bytes is not None and plan.device_bytes > max_device_bytes:
        broken.append(_too_much_memory(plan, max_device_bytes))
    callbacks = [segment for segment in plan.segments if segment.route == "callback"]
    if callbacks and not allow_callback:
        broken.append(_forbidden_callbacks(callbacks))
    if not broken:
        return

    limits = count(len(broken), "limit")
    blocks = [[f"The plan of {function} on {plan.target} breaks {limits}."], *broken]
    if not plan.exact:
        blocks.append([INEXACT])
    if plan.advice:
        blocks.append(["Advice:", *(f"- {item}" for item in plan.advice)])
    raise PlacementError("\n\n".join("\n".join(map(printable, block)) for block in blocks))


def _limit(name: str, value: object) -> int | None:
    """The limit as an integer. Whole floats pass, since `1e6` is a natural way to write one."""
    if value is None:
        return None
    problem = f"{name} must be a whole number, 0 or more, or None for no limit, not {value!r}."
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(problem)
    if value < 0 or not float(value).is_integer():
        raise ValueError(problem)
    return int(float(value))


def _too_many_crossings(plan: Plan, limit: int) -> list[str]:
    shares = _shares(plan.host_segments, runs_of)
    return [
        f"max_crossings={limit}, but a call makes {count(plan.crossings, 'crossing')}:",
        *_listing(shares, lambda n: count(n, "crossing")),
        "To cross less often, move host work out of loops, or mark one function around "
        "neighbouring host regions so that they cross together.",
    ]


def _too_many_bytes(plan: Plan, limit: int) -> list[str]:
    total = plan.bytes_to_host + plan.bytes_to_device
    shares = _shares(plan.host_segments, _traffic)
    if shares.total() < total:
        # The other bytes are those that device segments fetch from host memory or store in it.
        shares = _shares(plan.segments, _traffic)
    return [
        f"max_bytes={limit}, but a call moves {count(total, 'byte')} "
        f"({human_bytes(plan.bytes_to_host)} to host, {human_bytes(plan.bytes_to_device)} back):",
        *_listing(shares, human_bytes),
        "To move less, slice or reduce arrays before they cross, or keep results that the device "
        'does not need in host memory with outputs="host".',
    ]


def _too_much_memory(plan: Plan, limit: int) -> list[str]:
    return [
        f"max_device_bytes={limit}, but a call needs about {count(plan.device_bytes, 'byte')} "
        f"({human_bytes(plan.device_bytes)}) on one device.",
        "To need less, donate the arguments that a call replaces, or keep weights and state in "
        'host memory with to_host and outputs="host".',
    ]


def _forbidden_callbacks(callbacks: list[Segment]) -> list[str]:
    shares: Counter[str] = Counter()
    for segment in callbacks:
        place = _place(segment)
        if segment.reason:
            place += f": {segment.reason}"
        shares[place] += 1
    return [
        f"allow_callback=False, but the callback carries {count(len(callbacks), 'segment')}:",
        *_listing(shares, lambda n: count(n, "segment")),
        "To avoid the callback, replace what each reason names or move it out of the host region. "
        'Python bodies, effects and via="callback" always take it.',
    ]


def _traffic(segment: Segment) -> int:
    return runs_of(segment) * (segment.bytes_in + segment.bytes_out)


def _place(segment: Segment) -> str:
    place = segment.name
    if segment.source:
        place += f" at {segment.source}"
    if segment.path:
        place += f" in {segment.path}"
    return place


def _shares(segments: Iterable[Segment], cost: Callable[[Segment], int]) -> Counter[str]:
    """The total cost of the segments at each place in the code."""
    shares: Counter[str] = Counter()
    for segment in segments:
        place = _place(segment)
        if segment.runs is None:
            place += " (each time)"
        shares[place] += cost(segment)
    return +shares  # Unary plus drops the places that cost nothing.


def _listing(shares: Counter[str], spell: Callable[[int], str]) -> list[str]:
    """The largest shares, one to a line."""
    lines = [f"  {spell(share)}: {place}" for place, share in shares.most_common(_MOST_LISTED)]
    if len(shares) > _MOST_LISTED:
        lines.append(f"  and {len(shares) - _MOST_LISTED:,} more; print the plan to see them")
    return lines
