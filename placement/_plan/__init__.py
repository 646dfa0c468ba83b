"""The frozen summary of a partitioned program, its checks and its renderers. Free of JAX."""

from placement._plan.plan import Plan
from placement._plan.segment import Segment

__all__ = ["Plan", "Segment"]
