"""The sentences and the rows that a plan's text, page and checks share."""

from __future__ import annotations

from typing import TYPE_CHECKING

from placement._plan.segment import Segment
from placement._wording import count, human_bytes

if TYPE_CHECKING:
    from placement._plan.plan import Plan

HEADER: tuple[str, ...] = ("segment", "where", "runs", "in", "out", "source", "reason")
NUMERIC: tuple[int, ...] = (2, 3, 4)

INEXACT = (
    "A while or a cond decides at run time how often some segments run, so the totals count one "
    "trip of each while and the dearest branch of each cond."
)


def _dispatch(plan: Plan) -> str:
    if plan.blocks:
        return "blocks"
    if plan._waits_for_crossings and plan.host_segments:
        return "blocks until its last crossing"
    return "async"


def verdict(plan: Plan) -> str:
    """What one call costs, in a line."""
    traffic = f"{human_bytes(plan.bytes_to_host)} to host, {human_bytes(plan.bytes_to_device)} back"
    exactness = "exact" if plan.exact else "inexact"
    manner = f"{exactness}; {_dispatch(plan)}"
    counts = []
    if plan.host_segments:
        routes = "+".join(sorted({segment.route or "" for segment in plan.host_segments}))
        counts.append(f"{count(plan.crossings, 'crossing')}/call ({routes})")
    on_device = [segment for segment in plan.segments if segment.side == "device"]
    fetches = sum(runs_of(segment) for segment in on_device if segment.bytes_in)
    stores = sum(runs_of(segment) for segment in on_device if segment.bytes_out)
    if fetches == 1:
        counts.append("1 fetch")
    elif fetches:
        counts.append(f"{fetches:,} fetches")
    if stores:
        counts.append(count(stores, "store"))
    if counts:
        return f"{plan.target}: {', '.join(counts)}, {traffic}; {manner}"
    if plan._other_crossings:
        others = ", ".join(plan._other_crossings)
        return f"{plan.target}: no crossings other than those of {others}"
    return f"{plan.target}: no crossings, everything runs on the device"


def runs_of(segment: Segment) -> int:
    """How often the segment runs, or 1 where a `while` or a `cond` decides."""
    if segment.runs is None:
        return 1
    return segment.runs


def memory(plan: Plan) -> str:
    """The estimate of memory as a sentence, or nothing if the program uses none."""
    if not plan.device_bytes and not plan.host_bytes:
        return ""
    device, host = human_bytes(plan.device_bytes), human_bytes(plan.host_bytes)
    return f"Estimated peak memory per device: {device}, and {host} on the host."


def cells(segment: Segment) -> tuple[str, ...]:
    """A segment's row, in the order of `HEADER`."""
    bytes_in = human_bytes(segment.bytes_in)
    bytes_out = human_bytes(segment.bytes_out)
    if segment.side == "host":
        where = f"host {segment.route}"
    else:
        where = "device"
        if not segment.bytes_in:
            bytes_in = "-"
        if not segment.bytes_out:
            bytes_out = "-"
    runs = "?" if segment.runs is None else f"{segment.runs:,}"
    return segment.name, where, runs, bytes_in, bytes_out, segment.source, segment.reason
