"""How marks appear in a jaxpr, and how they stay there under transformations."""

from placement._marks import derivatives

__all__ = ["derivatives"]
