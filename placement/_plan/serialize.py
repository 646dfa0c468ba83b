"""A plan as JSON, in the format that docs/plan-json.md describes."""

import json

from placement._plan.segment import PlanView

FORMAT_VERSION = 1


def render_json(plan: PlanView, function: str) -> str:
    """The whole plan, unfolded, one value to a line so that snapshots make small diffs."""
    # The keys are spelled out so that a change to the dataclasses cannot change the format.
    document = {
        "format_version": FORMAT_VERSION,
        "function": function,
        "target": plan.target,
        "crossings": plan.crossings,
        "bytes_to_host": plan.bytes_to_host,
        "bytes_to_device": plan.bytes_to_device,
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
