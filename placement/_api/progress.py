"""`placement.progress`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from placement._api.options import LATER, Subject, decorator
from placement._compat import jaxprs as compat
from placement._errors import OptionTypeError
from placement._marks import leaves, regions
from placement._progress.bars import Bars
from placement._progress.rewrite import add_bars

P = ParamSpec("P")
R = TypeVar("R")


@overload
def progress(fun: Callable[P, R], **tqdm_options: Any) -> Callable[P, R]: ...
@overload
def progress(**tqdm_options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def progress(fun: Any = LATER, **tqdm_options: Any) -> Any:
    """The same function, with a progress bar on each outermost loop in it.

    It finds `scan`, `fori_loop` and `while_loop` at any depth, also inside other libraries. The
    function is traced, as by a mark. Under `vmap` or `shard_map` a loop has one bar, and under
    `grad` the bar follows the forward pass. Needs the extra `progress`.

    Args:
        fun: Any function that JAX can trace.
        **tqdm_options: Passed to `tqdm.auto.tqdm`.

    Examples:
        >>> import io, jax, placement
        >>> count = lambda: jax.lax.fori_loop(0, 1000, lambda i, x: x + 1, 0)
        >>> int(placement.progress(count, file=(screen := io.StringIO()))())
        1000
        >>> "1000/1000" in screen.getvalue()
        True
    """
    return decorator(_with_bars, fun, options=tqdm_options)


def _with_bars(fun: Any, options: dict[str, Any]) -> Callable[..., Any]:
    subject = Subject("placement.progress", fun)
    try:
        bars = Bars(options, subject.line)
    except (KeyError, TypeError, ValueError) as error:
        problem = f"tqdm refuses these options ({error}). Pass only options of `tqdm.tqdm`."
        raise OptionTypeError(subject.problem(problem)) from error
    rewrite = functools.partial(add_bars, bars=bars)

    def with_bars(*args: Any, **kwargs: Any) -> Any:
        arrays, skeleton = leaves.split((args, kwargs))

        def body(*inputs: Any) -> Any:
            args, kwargs = skeleton.fill(inputs)
            return fun(*args, **kwargs)

        origin = compat.origin(subject.mark, subject.name)
        return regions.call(regions.progress_p, body, arrays, origin, add_bars=rewrite)[0]

    return subject.dress(with_bars)
