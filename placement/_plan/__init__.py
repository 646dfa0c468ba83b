"""`placement.plan`, and the `Plan` that it returns, with its checks and its renderers."""

from placement._plan.plan import Plan
from placement._plan.segment import Segment

__all__ = ["Plan", "Segment"]
