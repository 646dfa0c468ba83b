"""`placement.progress`: each outermost loop runs in chunks, and the host draws a bar between them.

A callback inside the loop, even under a `cond`, would keep XLA from compiling it as one kernel.
"""

import functools
import io
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from placement import _jaxprs, _pytrees
from placement._compat import effects, equations, tracing, transforms
from placement._compat.tracing import Jaxpr
from placement._errors import OptionTypeError, PlacementError
from placement._host import clients
from placement._host.bodies import Body, Call, Type
from placement._primitives.definitions import bind_traced, progress_p
from placement._primitives.rules import bind_python
from placement._user_function import LATER, UserFunction, decorator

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


def _with_bars(fun: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    user_fun = UserFunction("placement.progress", fun)
    clients.require_hooks()
    transforms.TRANSPOSES.require()
    try:
        bars = _Bars(options, user_fun.line)
    except (KeyError, TypeError, ValueError) as error:
        problem = f"tqdm refuses these options ({error}). Pass only options of `tqdm.tqdm`."
        raise OptionTypeError(user_fun.problem(problem)) from error
    rewrite = functools.partial(_add_bars, bars=bars)

    def with_bars(*args: Any, **kwargs: Any) -> Any:
        arrays, skeleton = _pytrees.split((args, kwargs))

        def body(*inputs: Any) -> Any:
            args, kwargs = skeleton.fill(inputs)
            return fun(*args, **kwargs)

        return bind_traced(progress_p, body, arrays, user_fun.origin, add_bars=rewrite)[0]

    return user_fun.dress(with_bars)


# A chunk is sized to take this long, so the cost of bars does not depend on the cost of a step.
_SECONDS_PER_CHUNK = 0.1
_MOST_GROWTH = 16
_LONGEST_CHUNK = 2**30
_STATE = (Type((2,), np.int32),)


@dataclass
class _OpenBar:
    bar: Any
    since: float


class _Bars:
    """The open bars of one function.

    The loop carries a state, `[number of its bar, steps in the next chunk]`, and each call takes
    the state from the call before. That orders the calls without JAX's effect tokens. A shard that
    draws no bar has the number 0.
    """

    def __init__(self, options: dict[str, Any], line: str) -> None:
        self.line = line
        try:
            import tqdm.auto
        except ImportError as error:
            raise ImportError(
                '`placement.progress` needs tqdm. Install the extra: `pip install ".[progress]"` '
                "in a checkout, or `pip install tqdm`."
            ) from error
        # A bar that nobody sees is made now, so that tqdm refuses bad options before any loop runs.
        shared = {name: value for name, value in options.items() if name not in ("display", "gui")}
        tqdm.std.tqdm(**{**shared, "file": io.StringIO(), "position": None}).close()
        self._tqdm = tqdm.auto
        self._options = options
        self._running: dict[int, _OpenBar] = {}
        self._numbers = itertools.count(1)
        self._bodies = {
            fun: Body(
                fun=fun, name="progress", line=line, effect="inexact", close_bars=self._close_all
            )
            for fun in (self._open, self._update, self._close)
        }

    def _call(self, fun: Callable[..., np.ndarray], *args: object) -> jax.Array:
        arrays, arguments = _pytrees.split((args, {}))
        call = Call(
            body=self._bodies[fun],
            arguments=arguments,
            in_types=tuple(Type(aval.shape, aval.dtype) for aval in map(jax.typeof, arrays)),
            result_tree=jax.tree.structure(0),
            out_types=tuple(_STATE),
            settings=clients.settings(),
        )
        return bind_python(call, arrays)[0]

    def open(self, total: int | None, shard: jax.Array) -> jax.Array:
        return self._call(self._open, total, shard)

    def update(self, state: jax.Array, steps: jax.Array) -> jax.Array:
        return self._call(self._update, state, steps)

    def close(self, state: jax.Array) -> None:
        self._call(self._close, state)

    def _open(self, total: int | None, shard: np.ndarray) -> np.ndarray:
        if shard:
            return np.array([0, _LONGEST_CHUNK], np.int32)
        number = next(self._numbers)
        bar = self._tqdm.tqdm(**{"total": total, **self._options})
        self._running[number] = _OpenBar(bar, time.perf_counter())
        return np.array([number, 1], np.int32)

    def _update(self, state: np.ndarray, steps: np.ndarray) -> np.ndarray:
        running = self._running.get(int(state[0]))
        if running is None:
            return state
        seconds = max(time.perf_counter() - running.since, 1e-9)
        growth = min(_SECONDS_PER_CHUNK / seconds, _MOST_GROWTH)
        steps_done = int(steps)
        next_steps = max(int(steps_done * growth), 1)
        state[1] = min(next_steps, _LONGEST_CHUNK)
        running.bar.update(steps_done)
        running.since = time.perf_counter()
        return state

    def _close(self, state: np.ndarray) -> np.ndarray:
        self._finish(int(state[0]))
        return state

    def _close_all(self) -> None:
        for number in list(self._running):
            self._finish(number)

    def _finish(self, number: int) -> None:
        running = self._running.pop(number, None)
        if running is None:
            return
        if running.bar.total is None:
            running.bar.total = running.bar.n
        running.bar.close()


def _add_bars(jaxpr: Jaxpr, bars: _Bars) -> Jaxpr:
    eqns = [_rewritten(eqn, bars) for eqn in jaxpr.eqns]
    if all(new is old for new, old in zip(eqns, jaxpr.eqns)):
        return jaxpr
    return tracing.with_eqns(jaxpr, eqns)


def _rewritten(eqn: JaxprEqn, bars: _Bars) -> JaxprEqn:
    name = eqn.primitive.name
    if equations.is_backward(eqn) or eqn.primitive is progress_p:
        return eqn
    if name in equations.LOOPS:
        run_in_chunks = _scan if name == equations.SCAN else _while
        loop = functools.partial(run_in_chunks, eqn, bars)
        with eqn.ctx.manager:
            chunked = tracing.trace(loop, [atom.aval for atom in eqn.invars])
        params = {"call_jaxpr": chunked, "add_bars": None}
        return eqn.replace(primitive=progress_p, params=params, effects=chunked.effects)
    if name not in equations.CONTROL_FLOW and not equations.callee(eqn, ""):
        return eqn
    before = equations.subjaxprs(eqn)
    with equations.inside(eqn):
        after = [_add_bars(jaxpr, bars) for jaxpr in before]
    if all(new is old for new, old in zip(after, before)):
        return eqn
    return equations.with_subjaxprs(eqn, after).replace(effects={*eqn.effects, *effects.INEXACT})


def _in_chunks(
    going: Callable[[Any], Any],
    step: Callable[[Any], Any],
    start: Any,
    bars: _Bars,
    total: int | None,
) -> Any:
    """`while_loop(going, step, start)` with a bar. `going` may be called any number of times."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if axes:
        shard = lax.axis_index(axes)
    else:
        shard = jnp.int32(0)
    bar = bars.open(total, shard)

    def chunk(carry: Any) -> Any:
        bar, state = carry
        steps, state = lax.while_loop(
            lambda inner: (inner[0] < bar[1]) & going(inner[1]),
            lambda inner: (inner[0] + 1, step(inner[1])),
            (jnp.zeros_like(bar[1]), state),
        )
        return bars.update(bar, steps), state

    def has_steps_left(carry: Any) -> Any:
        bar, state = carry
        # The test of the bar's number is always true. It makes the predicate's type say that shards
        # may run different numbers of chunks, so that none waits for another inside this loop.
        return going(state) & (bar[0] >= 0)

    bar, state = lax.while_loop(has_steps_left, chunk, (bar, start))
    bars.close(bar)
    return state


def _scan(eqn: JaxprEqn, bars: _Bars, *operands: jax.Array) -> Sequence[jax.Array]:
    scan = equations.Loop(eqn)
    _, consts, carry, xs = scan.split(operands)
    length = scan.length
    carried = len(carry)
    if any(_jaxprs.in_host_memory(var.aval) for var in eqn.outvars[carried:]):
        raise PlacementError(
            f"`placement.progress` ({bars.line}) cannot put a bar on a scan that stacks its "
            "results in host memory. Put the bar on a loop around that scan, or leave it out."
        )
    ys = [ad.zeros_like_aval(var.aval) for var in eqn.outvars[carried:]]
    if length == 0:
        return _in_chunks(lambda _: False, lambda state: state, [*carry, *ys], bars, 0)

    def step(state: Any) -> Any:
        done, carry, ys = state
        if scan.reverse:
            i = length - 1 - done
        else:
            i = done
        options = {"axis": 0, "allow_negative_indices": False}
        slices = [lax.dynamic_index_in_dim(x, i, keepdims=False, **options) for x in xs]
        outs = tracing.evaluate(scan.body, *consts, *carry, *slices)
        ys = [
            lax.dynamic_update_index_in_dim(y, out, i, **options)
            for y, out in zip(ys, outs[carried:])
        ]
        return done + 1, outs[:carried], ys

    start = jnp.int32(0), list(carry), ys
    _, carry, ys = _in_chunks(lambda state: state[0] < length, step, start, bars, length)
    return [*carry, *ys]


def _while(eqn: JaxprEqn, bars: _Bars, *operands: jax.Array) -> Sequence[jax.Array]:
    # The predicate's value is carried, so that effects in it run as often as without a bar.
    going, step, start = _jaxprs.with_test_in_body(eqn, operands, tracing.evaluate)
    _, carry = _in_chunks(going, step, start, bars, None)
    return carry
