"""`Plan`: what runs where, why, and at what cost. It and its renderers are free of JAX."""

import json
from dataclasses import dataclass
from typing import Literal

from placement._plan.checks import check_limits
from placement._plan.page import render_fragment, render_page
from placement._plan.segment import Segment
from placement._plan.text import render_text

# The version of the JSON format, which docs/plan-json.md describes.
_FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """What runs where in one call of a program, why, and what crosses between the two sides.

    Get one from `placement.plan(fun)(*args)`, or from `.plan(*args)` on a `placement.jit`
    function. Printing it gives a verdict, a table of segments and any advice. A notebook shows it
    as a picture.

    Attributes:
        target: The platform whose abilities decided the routes.
        segments: The segments of both sides, in execution order.
        crossings: Runs of host segments in one call, with trip counts multiplied in.
        bytes_to_host: Bytes that cross to the host in one call.
        bytes_to_device: Bytes that cross to the device in one call.
        exact: False where a `while` or a `cond` decides the totals. They then count one trip of
            each `while` and the most expensive branch of each `cond`.
        blocks: Whether a call waits for its Python bodies before it returns.
        advice: What to change and what it would save, each with its line. Empty for a good plan.
        device_bytes: An estimate of the peak memory of one device, with arguments and results.
        host_bytes: An estimate of the most that is held in host memory for one device.
    """

    target: Literal["cpu", "gpu", "tpu"]
    segments: tuple[Segment, ...]
    crossings: int
    bytes_to_host: int
    bytes_to_device: int
    exact: bool
    blocks: bool
    advice: tuple[str, ...]
    device_bytes: int = 0
    host_bytes: int = 0
    _function: str = "the program"
    _other_crossings: tuple[str, ...] = ()
    _waits_for_crossings: bool = False

    @property
    def host_segments(self) -> tuple[Segment, ...]:
        """The segments that run on the host, in execution order."""
        return tuple(segment for segment in self.segments if segment.side == "host")

    def check(
        self,
        *,
        max_crossings: int | None = None,
        max_bytes: int | None = None,
        allow_callback: bool = True,
        max_device_bytes: int | None = None,
    ) -> None:
        """Holds the plan to limits, so that a test fails when a change makes the program cost more.

        The limits apply to the plan's totals. Where `exact` is false those count one trip of each
        `while`, so a real call can exceed a limit that the plan meets.

        Args:
            max_crossings: The most crossings that one call may make.
            max_bytes: The most bytes that one call may move, both directions together.
            allow_callback: Whether a segment may take the callback route.
            max_device_bytes: The most memory that `device_bytes` may estimate.

        Raises:
            PlacementError: A limit is broken. The message names the segments responsible.
            TypeError: A limit is not a number, or `allow_callback` is not a `bool`.
            ValueError: A limit is negative or not whole.
        """
        check_limits(
            self, self._function, max_crossings, max_bytes, allow_callback, max_device_bytes
        )

    def to_json(self) -> str:
        """Describes the plan for snapshots and tools.

        Returns:
            A JSON document with a `format_version` and every segment. Equal plans give equal text.
        """
        return _render_json(self, self._function)

    def to_html(self) -> str:
        """Draws the plan: a device lane, a host lane, the table of segments and any advice.

        Returns:
            A self-contained HTML page, light or dark as the reader prefers. It needs no network
            and no script.
        """
        return render_page(self, self._function)

    def _repr_html_(self) -> str:
        return render_fragment(self, self._function)

    def __repr__(self) -> str:
        return render_text(self)


def _render_json(plan: Plan, function: str) -> str:
    """The whole plan, unfolded, one value to a line so that snapshots make small diffs."""
    # The keys are spelled out so that a change to the dataclasses cannot change the format.
    document = {
        "format_version": _FORMAT_VERSION,
        "function": function,
        "target": plan.target,
        "crossings": plan.crossings,
        "bytes_to_host": plan.bytes_to_host,
        "bytes_to_device": plan.bytes_to_device,
        "device_bytes": plan.device_bytes,
        "host_bytes": plan.host_bytes,
        "exact": plan.exact,
        "blocks": plan.blocks,
        "segments": [
            {
                "name": segment.name,
                "side": segment.side,
                "route": segment.route,
                "reason": segment.reason,
                "path": segment.path,
                "source": segment.source,
                "runs": segment.runs,
                "bytes_in": segment.bytes_in,
                "bytes_out": segment.bytes_out,
                "primitives": segment.primitives,
            }
            for segment in plan.segments
        ],
        "advice": plan.advice,
    }
    return json.dumps(document, indent=2)
