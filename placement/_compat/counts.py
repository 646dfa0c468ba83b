"""Recognising the transformations under which JAX would lose count of an effect."""

import sys
from types import FrameType

from jax._src.interpreters import partial_eval as pe


def _frames_since_hoisting() -> list[FrameType] | None:
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name in ("_scan_known_hoisting", "_scan_partial_eval_custom"):
            return frames
        frames.append(frame)
    return None


def scan_is_hoisting() -> bool:
    """Whether `grad` of a scan is looking for loop-invariant work, to run it once.

    It takes for invariant whatever partial evaluation does not stage, effects included. Staging
    an effect in all partial evaluation would break `custom_jvp` and `linearize` of `while_loop`,
    and nothing but the stack tells this use from those.
    """
    return _frames_since_hoisting() is not None


def _miscounting_construct() -> str | None:
    """The enclosing construct, if any, in which a hoisting scan would lose count of an effect.

    A loop or a custom derivative with known operands is hoisted whatever is in it. A `cond` with
    a known predicate is staged, but then dropped if it has no unknown result.
    """
    constructs = {
        "_cond_partial_eval": "cond",
        "_while_partial_eval": "while_loop",
        "process_custom_jvp_call": "custom_jvp",
        "process_custom_vjp_call": "custom_vjp",
    }
    for frame in _frames_since_hoisting() or ():
        construct = constructs.get(frame.f_code.co_name)
        names = frame.f_locals if construct else {}
        if isinstance(names.get("self", names.get("trace")), pe.JaxprTrace):
            tracers = names["tracers"][: 1 if construct == "cond" else None]
            if all(tracer.is_known() for tracer in tracers):
                return construct
    return None


def hoisting_problem() -> str | None:
    """What to tell the user, if an effect is being handled where a scan would lose count of it."""
    construct = _miscounting_construct()
    what = "predicate is" if construct == "cond" else "operands are"
    return construct and (
        f"is an effect inside a `{construct}` whose {what} the same in every step of a scan. Under "
        "`grad`, JAX would not run it once per step. Move the effect out of the "
        f"`{construct}`, or make that depend on the step."
    )


def is_refusal(error: BaseException) -> bool:
    """Whether JAX raised `error` because a transformation cannot keep an effect's count."""
    texts = (
        "IO effect not supported in vmap-of-cond",
        "IO effects not supported in while_loop",
        "Effects not supported in partial-eval of `checkpoint`",
        "Effects not supported in AD of `checkpoint`",
    )
    return any(text in str(error) for text in texts)
