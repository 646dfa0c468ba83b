"""Reading the `returns` of a Python body, which gives the types of each of its calls."""

import functools
import math
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from placement import _eager, _pytrees, _source
from placement._compat import context, tracing
from placement._errors import OptionTypeError, OptionValueError, PlacementError
from placement._host import clients
from placement._host.bodies import Body, Call, Type
from placement._host.runner import BodyRunner
from placement._host.work import Request, Routine
from placement._keys import Keyed, Same
from placement._user_function import UserFunction

_PROBED = "its probed result"
# How many signatures a function remembers.
_REMEMBERED = 256


@dataclass(frozen=True)
class Signature:
    """What is known of the calls of a body with one set of argument types.

    Attributes:
        shardings: By their positions, those that are declared for its results.
        prepared: What its eager calls have set up, by the line that they are made from.
    """

    user_fun: UserFunction
    call: Call
    shardings: dict[int, jax.NamedSharding]
    prepared: dict[str, _eager.Prepared] = field(default_factory=dict)

    def result(self, arrays: Sequence[jax.Array]) -> Any:
        """The results of the call, in their declared structure and shardings."""
        if self.call.result_tree is None:
            return None
        leaves = list(arrays)
        for index, sharding in self.shardings.items():
            leaves[index] = _sharded(self.user_fun, leaves[index], sharding)
        if self.call.body.catch is None:
            return self.call.result_tree.unflatten(leaves)
        ok = leaves.pop()
        return self.call.result_tree.unflatten(leaves), ok


def _sharded(user_fun: UserFunction, x: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    """`x` with its declared sharding, or else as it is, with a warning."""
    current = jax.sharding.get_abstract_mesh()
    if current.manual_axes:
        problem = "inside `shard_map` each shard has its own result"
    elif sharding.mesh.abstract_mesh not in (current, jax.typeof(x).sharding.mesh):
        problem = "the call is not on that mesh"
    else:
        try:
            if sharding.mesh.explicit_axes:
                return jax.sharding.reshard(x, sharding)
            sharding.shard_shape(x.shape)  # JAX would refuse an uneven split only when it lowers.
            return jax.lax.with_sharding_constraint(x, sharding)
        except Exception as error:  # JAX's classes for these have no common base.
            problem = f"JAX refuses it here ({error})"
    # Tracing gives every shape a sharding on an abstract mesh, as in `jax.eval_shape`.
    if any(sharding.spec) and isinstance(sharding.mesh, jax.sharding.Mesh):
        advice = "Declare one that fits, or none."
        _warn(user_fun, f"the sharding in `returns` is not applied, since {problem}. {advice}")
    return x


class _Request(NamedTuple):
    """A call, as far as its signature depends on it. `declared` is what `returns` is or gave."""

    arguments: _pytrees.Skeleton
    in_types: tuple[Type, ...]
    settings: context.Settings
    watched: tuple[int, ...]
    declared: Any


class Returns:
    """The `returns` of one marked function."""

    def __init__(self, user_fun: UserFunction, body: Body, returns: Any) -> None:
        self._user_fun = user_fun
        self._body = body
        self._returns = returns
        self._probes = isinstance(returns, str)
        self._is_function = (
            callable(returns)
            and not isinstance(returns, type)
            and jax.tree_util.all_leaves([returns])
        )
        origin = "what `returns` gave" if self._is_function else "`returns`"
        # It does not refer to this object, so that dropping the function frees its body at once.
        self._build = functools.partial(_signature, user_fun, body, origin)
        self._remembered = functools.lru_cache(_REMEMBERED)(self._build)
        if self._probes and returns != "probe":
            problem = f'`returns="{returns}"` is unknown. Use "probe", or declare shapes.'
            raise OptionValueError(user_fun.problem(problem))
        if not self._is_function and not self._probes:
            _leaves(user_fun, body, returns, origin)

    def __reduce__(self) -> Any:
        return Returns, (self._user_fun, self._body, self._returns)  # The cache does not pickle.

    def signature(
        self, arguments: _pytrees.Skeleton, arrays: Sequence[Any], watched: tuple[int, ...]
    ) -> Signature:
        settings = clients.settings()
        shapes = tuple([(aval.shape, aval.dtype) for aval in map(jax.typeof, arrays)])
        in_types = _types_of(shapes)
        declared = self._returns
        if self._is_function:  # It may read state, so it is asked each time.
            args, kwargs = arguments.fill(in_types)
            declared = declared(*args, **kwargs)
        request = _Request(arguments, in_types, settings, watched, declared)
        if self._probes:
            return self._remembered(Keyed((arguments, shapes, settings, watched), request))
        # Other leaves than arrays could be large, or change. So could the static part of a node.
        if not context.is_untransformed() or not arguments.is_plain:
            return self._build(Keyed(None, request))
        key = arguments.tree, arguments.orders, shapes, settings, watched, _key_of(declared)
        return self._remembered(Keyed(key, request))


@functools.lru_cache(maxsize=_REMEMBERED)
def _types_of(shapes: tuple[tuple[tuple[int, ...], Any], ...]) -> tuple[Type, ...]:
    return tuple(Type(shape, dtype) for shape, dtype in shapes)


def _key_of(declared: Any) -> Hashable:
    leaves, tree = jax.tree.flatten(declared)
    keys: list[Hashable] = [tree]
    for leaf in leaves:
        if type(leaf) is Type:
            keys.append((leaf.shape, leaf.dtype, leaf.sharding))
        elif _pytrees.is_array(leaf):
            keys.append((leaf.shape, leaf.dtype, type(leaf)))
        else:
            keys.append(Same(leaf))
    return tuple(keys)


def _signature(user_fun: UserFunction, body: Body, origin: str, keyed: Keyed[Any]) -> Signature:
    request: _Request = keyed.value
    keyed.value = None  # The cache keeps its key, which must not hold the arrays of `returns`.
    declared = request.declared
    if isinstance(declared, str) and origin == "`returns`":
        declared, origin = _probe(user_fun, body, request), _PROBED
    leaves = _leaves(user_fun, body, declared, origin)
    out_types, shardings = [], {}
    for index, (name, leaf) in enumerate(leaves):
        dtype = _dtype_of(leaf, request.in_types)
        out_types.append(Type(leaf.shape, dtype))
        if not isinstance(leaf, Type):
            continue
        if dtype != leaf.dtype:
            _warn(
                user_fun,
                f"{name} is {leaf.dtype}, but results are cast to {dtype} while `jax_enable_x64` "
                f"is off. Turn that on, or declare {dtype}.",
            )
        sharding = _sharding_of(user_fun, name, leaf)
        if sharding is not None:
            shardings[index] = sharding
    if body.catch is not None:
        out_types.append(Type((), np.bool_))
    call = Call(
        body=body,
        arguments=request.arguments,
        in_types=request.in_types,
        result_tree=None if declared is None else jax.tree.structure(declared),
        out_types=tuple(out_types),
        settings=request.settings,
        watched=request.watched,
    )
    return Signature(user_fun, call, shardings)


def _warn(user_fun: UserFunction, problem: str) -> None:
    warnings.warn(user_fun.problem(problem), stacklevel=_source.depth_of_user())


def _leaves(
    user_fun: UserFunction, body: Body, declared: object, origin: str
) -> list[tuple[str, Any]]:
    """Each leaf of `declared` as something with a shape and a dtype, and its name in messages."""
    leaves = []
    for path, leaf in jax.tree.leaves_with_path(declared):
        name = origin + jax.tree_util.keystr(path)
        typed = _typed(leaf, is_probed=origin == _PROBED)
        if not (isinstance(typed, Type) or _pytrees.is_array(typed)):
            raise OptionTypeError(
                user_fun.problem(
                    f"{name} is {leaf!r:.80}, which has no shape and dtype. Use arrays, a dtype "
                    "for a scalar, or `jax.ShapeDtypeStruct(shape, dtype)`."
                )
            )
        leaves.append((name, typed))
    if not leaves and not body.effect:
        raise OptionValueError(
            user_fun.problem(
                f"{origin} holds no array, so the call would be dropped. Return arrays, or mark it "
                "`on_host.effect`."
            )
        )
    return leaves


def _typed(leaf: Any, is_probed: bool) -> Any:
    """A number or a dtype as a scalar of its type. Anything else is returned as it is."""
    # In `returns=(3, 4)` the integers were meant as a shape, not as two scalars.
    if isinstance(leaf, (bool, float, complex)) or (is_probed and isinstance(leaf, int)):
        return np.asarray(leaf)
    if is_probed or not _is_dtype(leaf):
        return leaf
    if any(leaf is kind for kind in (bool, int, float, complex)):
        return np.zeros((), jax.dtypes.canonicalize_dtype(leaf))
    return Type((), leaf)


def _dtype_of(leaf: Any, in_types: Sequence[Type]) -> Any:
    """The dtype that a result has in the program."""
    if context.allows_explicit_x64():
        # A NumPy value has 64 bits by default, so that alone does not ask for them.
        is_asked = isinstance(leaf, (Type, jax.Array))
        if is_asked or any(given.dtype == leaf.dtype for given in in_types):
            return leaf.dtype
    return jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)


def _sharding_of(user_fun: UserFunction, name: str, leaf: Type) -> jax.NamedSharding | None:
    """The sharding that a result is to be given, if its declaration asks for one."""
    sharding = leaf.sharding
    if sharding is not None and sharding.memory_kind == "pinned_host":
        problem = "is in host memory, but results arrive in device memory. Call `to_host` on it."
        _warn(user_fun, f"{name} {problem}")
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.size <= 1:
        return None
    if not isinstance(sharding.mesh, jax.sharding.Mesh) and not any(sharding.spec):
        return None  # Tracing gave it that one.
    return jax.NamedSharding(sharding.mesh, sharding.spec)


def _probe(user_fun: UserFunction, body: Body, request: _Request) -> Any:
    def on_stand_ins() -> Request:
        args, kwargs = request.arguments.fill(list(map(_stand_in, request.in_types)))
        return Request("fun", args, kwargs)

    def here() -> Any:
        _, args, kwargs, _ = on_stand_ins()
        return body.fun(*args, **kwargs)

    try:
        runner = BodyRunner(body, request.settings)
        statics = request.arguments.leaves
        routine = Routine("probe", runner.each(here), on_stand_ins, lambda x: x, statics=statics)
        return runner.whole(runner.once)(routine)
    except Exception as error:
        raise PlacementError(
            user_fun.problem(
                f'`returns="probe"` ran it on stand-in values, and it raised {error!r}. '
                "Declare the result's shapes with `returns=` instead."
            )
        ) from error


def _is_dtype(leaf: object) -> bool:
    if not isinstance(leaf, (type, np.dtype)):
        return False
    try:
        return _pytrees.is_array(np.empty(0, leaf))
    except TypeError:  # An abstract type, such as `np.floating`.
        return False


def _stand_in(declared: Type) -> np.ndarray | jax.Array:
    """Values that solvers accept: inside (0, 1), and positive definite if they are square."""
    shape, dtype = declared.shape, declared.dtype
    if tracing.is_key(declared):
        return jax.random.split(jax.random.key(0, dtype=dtype), shape)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return np.ones(shape, dtype)
    if len(shape) < 2:
        return np.linspace(0.25, 0.75, math.prod(shape)).reshape(shape).astype(dtype)
    rows, columns = np.ogrid[: shape[-2], : shape[-1]]
    matrix = 0.1 / (1.0 + abs(rows - columns)) ** 2 + (rows == columns) * (
        0.5 + 0.25 * rows / max(shape[-2], 1)
    )
    return np.array(np.broadcast_to(matrix, shape), dtype)
