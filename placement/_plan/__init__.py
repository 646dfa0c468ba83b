"""The frozen summary of a partitioned program, its checks and its renderers. Free of JAX."""

from placement._plan.plan import Plan, Segment

__all__ = ["Plan", "Segment"]
