"""Each segment becomes `compute_on` or a callback. Importing this registers the rules."""

from placement._lowering import eager, eager_python, rules

__all__ = ["eager", "eager_python", "rules"]
