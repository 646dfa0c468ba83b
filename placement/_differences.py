"""`placement.finite_difference`: how a Python body is differentiated by differences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.core
import numpy as np

from placement import _source
from placement._compat.tracing import PyTreeDef
from placement._errors import OptionTypeError, OptionValueError

Scheme = Literal["central", "forward"]


@dataclass(frozen=True, eq=False)
class FiniteDifference:
    """What `finite_difference` returns. The leaves of `step` are float64 arrays."""

    step: Any = None
    scheme: Scheme = "central"

    def __repr__(self) -> str:
        return f"placement.finite_difference({self.step!r}, scheme={self.scheme!r})"

    def steps_of_leaves(self, arguments: PyTreeDef) -> Sequence[np.ndarray]:
        """The step of each leaf of `arguments`. A `ValueError` if `step` is no prefix of those."""
        full = arguments.unflatten(range(arguments.num_leaves))
        return jax.tree.leaves(jax.tree.broadcast(self.step, full))


def finite_difference(step: Any = None, *, scheme: Scheme = "central") -> FiniteDifference:
    """Differences of a Python body, as the `jacobian=` or `hessian=` of `on_host.python`.

    The string `"finite_difference"` means the same with no arguments.

    Args:
        step: The absolute step: a number, or a pytree prefix of the arguments in `argnums`, whose
            leaves broadcast against them. `None` chooses one for a body that is exact up to
            rounding, and warns once if that step is lost in the body's noise.
        scheme: `"central"` takes 2n + 1 calls for a Jacobian of n numbers. `"forward"` takes n + 1,
            and is less accurate.

    Examples:
        >>> import jax, placement
        >>> rule = placement.finite_difference(0.5, scheme="forward")
        >>> square = placement.on_host.python(lambda x: x * x, returns=float, jacobian=rule)
        >>> float(jax.grad(square)(1.0))
        2.5
    """
    if not isinstance(scheme, str) or scheme not in ("central", "forward"):
        problem = f'`scheme={scheme!r:.80}` is unknown. Use "central" or "forward".'
        raise OptionValueError(_described(problem))
    if step is not None:
        step = jax.tree.map(_checked, step, is_leaf=lambda node: node is None)
    return FiniteDifference(step, scheme)


def _checked(leaf: object) -> np.ndarray:
    if isinstance(leaf, jax.core.Tracer):
        problem = "`step` is traced, but it must be known when the function is marked."
        raise OptionTypeError(_described(f"{problem} Pass a number or a NumPy array."))
    step = np.asarray(leaf)
    if step.dtype.kind not in "iuf":
        problem = f"`step` has {leaf!r:.80}, which is no real number. Pass numbers or arrays."
        raise OptionTypeError(_described(problem))
    if not (np.isfinite(step) & (step > 0)).all():
        problem = f"`step` has {leaf!r:.80}. Pass steps that are finite and above 0."
        raise OptionValueError(_described(problem))
    return step.astype(np.float64)


def _described(problem: str) -> str:
    return f"{_source.describe('placement.finite_difference', _source.current_line())}: {problem}"
