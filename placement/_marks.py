"""The marks, as users see them. `_regions` and `_python` apply them."""

from collections.abc import Callable
from typing import Any

from placement import _python, _regions
from placement._decorators import python_mark, traced_mark
from placement._options import DeviceOptions, EffectOptions, HostOptions, PythonOptions
from placement._primitives.definitions import Mark
from placement._user_function import UserFunction

Function = Callable[..., Any]


@traced_mark("on_host", HostOptions)
def region(user_fun: UserFunction, options: HostOptions) -> Function:
    """Run JAX code on the host.

    The function is traced like the rest of the program, so it needs no declared shapes, and
    its derivative and its batched form run on the host too. Arrays among its arguments
    cross, from either memory. Other leaves reach it as they are. A collective or an effect
    inside it is cut out, and stays on the device.

    Examples:
        >>> import jax.numpy as jnp
        >>> from placement import on_host
        >>> on_host(jnp.linalg.eigvals)(jnp.diag(jnp.array([2.0, 3.0]))).real.tolist()
        [2.0, 3.0]
    """
    mark = Mark(user_fun.name, "host", options.via, user_fun.line, options.background)
    return _regions.marked(user_fun, mark, options.outputs, options.x64)


@python_mark("on_host.python", PythonOptions)
def python(user_fun: UserFunction, options: PythonOptions) -> Function:
    """Run Python that computes a value: NumPy, SciPy, or JAX with Python control flow.

    It runs anew in every call of the program, so it may read state that changes between
    calls, and it may raise. Within a call it must be a function of its arguments, since it
    may be dropped, merged or run again. It gets NumPy arrays that it may write to and keep.

    Examples:
        >>> import jax, jax.numpy as jnp, numpy as np
        >>> from placement import on_host
        >>> sort = on_host.python(np.sort, returns=lambda x: x)
        >>> jax.jit(sort)(jnp.array([3, 1, 2])).tolist()
        [1, 2, 3]
    """
    return _python.function(user_fun, options)


@python_mark("on_host.effect", EffectOptions)
def effect(user_fun: UserFunction, options: EffectOptions) -> Function:
    """Run Python for its side effect, in program order, once each time that it is reached.

    Under `vmap` it runs once for each element if any argument is batched. Where JAX cannot
    promise the count, tracing fails: in a vmapped `cond`, in a `while_loop` with a batched
    predicate, and in `remat` under `grad`. `placement.when` runs it for some elements only.
    Its results carry no derivative.

    Examples:
        >>> import jax.numpy as jnp, placement
        >>> log = placement.on_host.effect(lambda x: print("got", x))
        >>> placement.jit(log)(jnp.arange(3))
        got [0 1 2]
    """
    return _python.effect(user_fun, options)


@traced_mark("on_device", DeviceOptions)
def on_device(user_fun: UserFunction, options: DeviceOptions) -> Function:
    """Run JAX code on the accelerator. No pass moves it, and it cuts a host region in two.

    Arguments in host memory are fetched, so state can be stored on the host and updated on the
    device. Calling it inside a Python body is a `PlacementError`.

    Examples:
        >>> import jax.numpy as jnp, placement
        >>> halve = placement.on_device(lambda x: x / 2, outputs="host")
        >>> halve(placement.to_host(jnp.ones(2))).sharding.memory_kind
        'pinned_host'
    """
    mark = Mark(user_fun.name, "device", line=user_fun.line)
    return _regions.marked(user_fun, mark, options.outputs, x64=False)


class OnHost:
    """The type of `on_host`, which is a mark itself and has the marks for Python as attributes."""

    __call__ = region
    python = python
    effect = effect

    def __repr__(self) -> str:
        return "placement.on_host"

    def __reduce__(self) -> str:
        return "on_host"


on_host = OnHost()
on_host.__doc__ = region.__doc__
vars(on_host)["__signature__"] = vars(region)["__signature__"]
