"""`Adapter`: between flat NumPy arrays and the signatures of a Python body and of its rules."""

import functools
import itertools
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from placement import _pytrees, _source
from placement._compat import tracing
from placement._errors import ResultError
from placement._host import results
from placement._host.bodies import Call, Step, Type
from placement._host.work import Request

Arrays = Sequence[np.ndarray]
Pullback = Callable[..., Any]


class Adapter:
    """Each method calls the user's code once, and checks what comes back.

    For a call in another process, a `..._request` and a `read_...` method do the two halves.

    Args:
        call: What to run.
        batch: The leading axes of every array, if the body is vectorized.
        casts: If false, inexact results keep the precision that they came in.
    """

    def __init__(self, call: Call, batch: tuple[int, ...], casts: bool = True) -> None:
        self.call = call
        self.batch = batch
        self.body = call.body
        self._casts = casts
        self.owner = _source.describe(call.body.name, call.body.line)
        self.in_types, self.out_types = (
            [Type(batch + t.shape, t.dtype) for t in types]
            for types in (call.in_types, call.out_types)
        )
        self._ok: list[np.ndarray] = []
        if call.body.catch is not None:
            self.out_types.pop()
            self._ok.append(np.ones(batch, np.bool_))
        self._keys = [(i, t.dtype) for i, t in enumerate(call.in_types) if tracing.is_key(t)]
        self.tree = jax.tree.structure(None)
        if call.result_tree is not None:
            self.tree = call.result_tree
        self._names = results.leaf_names(self.tree, "result")
        # The same structure with a leaf for each `None`, and which of its leaves are declared.
        declared = self.tree.unflatten([True] * self.tree.num_leaves)
        self._kept, self._wider = jax.tree.flatten(declared, is_leaf=lambda node: node is None)
        self._positional = call.arguments.tree.children()[0]
        self._converters = list(map(self._converter, self.out_types, self._names))

    def _converter(self, declared: Type, name: str) -> Callable[[Any], np.ndarray]:
        """The function from what the body gave for one output to the array that crosses."""
        check = self._array
        # An axis that no argument has comes from the tangents, or from a `placement.when`.
        if self.call.kind == "joint" or not all(any(axis.mapped) for axis in self.call.batch):
            check = self._whole
        slow = functools.partial(check, declared=declared, name=name)
        return results.converter(declared, slow, self._casts)

    @functools.cached_property
    def _argument_names(self) -> Sequence[str]:
        return results.leaf_names(self._positional, "args")

    @property
    def _takes_arrays(self) -> bool:
        positional = _pytrees.positional(len(self.in_types))
        return not self._keys and self.call.arguments.tree == positional

    def _arguments(self, primals: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._keys:
            primals = list(primals)
            for i, dtype in self._keys:
                primals[i] = jax.random.wrap_key_data(primals[i], dtype=dtype)
        return self.call.arguments.fill(primals)

    def _leaves(self, result: Any, what: str, none_is_zero: bool = False) -> list[Any]:
        """One leaf for each declared output. What stands where `returns` has `None` is dropped."""
        leaves = results.leaves_of(result, self._wider, self.owner, what, none_is_zero)
        return list(itertools.compress(leaves, self._kept))

    def _array(
        self, value: Any, declared: Type, name: str, may_share: bool = False, fix: str = ""
    ) -> np.ndarray:
        """With `may_share`, a body that takes axes of size 1 may give them back."""
        shape, dtype = declared.shape, declared.dtype
        if may_share and self.body.vectorized == "expand_dims" and np.ndim(value) == len(shape):
            front = (1 if n == 1 else size for n, size in zip(np.shape(value), self.batch))
            shape = (*front, *shape[len(self.batch) :])
        if not self._casts and jnp.issubdtype(dtype, jnp.inexact):
            dtype = results.own_precision(value, dtype)
        return results.as_declared(value, Type(shape, dtype), self.owner, name, fix)

    def _whole(self, value: Any, declared: Type, name: str, fix: str = "") -> np.ndarray:
        array = self._array(value, declared, name, may_share=True, fix=fix)
        is_whole = array.shape[: len(self.batch)] == self.batch
        if is_whole:
            return array
        return np.broadcast_to(array, declared.shape).copy()

    def _linear(self, value: Any, declared: Type, name: str, fix: str = "") -> np.ndarray:
        if value is None:
            return np.zeros(declared.shape, declared.dtype if self._casts else np.float64)
        return self._whole(value, declared, name, fix)

    def outputs(self, result: Any) -> tuple[np.ndarray, ...]:
        if self.call.result_tree is None:
            results.require_done(result, self.owner)
            return ()
        leaves = self._leaves(result, "its result")
        return tuple([convert(leaf) for convert, leaf in zip(self._converters, leaves)] + self._ok)

    def request(self, rule: str, *primals: np.ndarray) -> Request:
        return Request(rule, *self._arguments(primals))

    def _value(self, *primals: np.ndarray) -> tuple[np.ndarray, ...]:
        args, kwargs = self._arguments(primals)
        return self.outputs(self.body.fun(*args, **kwargs))

    def value_step(self) -> Step:
        """The body itself."""
        step = self._unwatched_step()
        if self.call.watched:
            return functools.partial(self._warning_of_writes, step)
        return step

    def _unwatched_step(self) -> Step:
        """It goes without pytrees where the body's arguments and results have none."""
        fun, outputs = self.body.fun, self.outputs
        if not self._takes_arrays:
            return self._value
        if self.call.result_tree is None:

            def effect(*primals: np.ndarray) -> tuple[np.ndarray, ...]:
                result = fun(*primals)
                if result is None:
                    return ()
                return outputs(result)

            return effect
        if self.tree != jax.tree.structure(0) or tracing.is_key(self.out_types[0]) or self._ok:
            return lambda *primals: outputs(fun(*primals))
        shape, dtype, ndarray = self.out_types[0].shape, self.out_types[0].dtype, np.ndarray
        (convert,) = self._converters

        def value(*primals: np.ndarray) -> tuple[np.ndarray, ...]:
            result = fun(*primals)
            if type(result) is ndarray and result.dtype is dtype and result.shape == shape:
                return (result,)
            return (convert(result),)

        return value

    def _warning_of_writes(self, step: Step, *primals: np.ndarray) -> tuple[np.ndarray, ...]:
        """Run `step`, and warn if it writes to what the caller passed as a NumPy array."""
        before = [zlib.crc32(primals[i].tobytes()) for i in self.call.watched]
        outputs = step(*primals)
        after = [zlib.crc32(primals[i].tobytes()) for i in self.call.watched]
        if after != before:
            warnings.warn(
                f"{self.owner} writes to an argument that was passed as a NumPy array, but it gets "
                "a copy, so the caller will not see that. Let it close over the array. If the "
                "write is only scratch work, pass a JAX array or write to a copy.",
                stacklevel=1,
            )
        return outputs

    def _pair(self, result: Any, rule: str, second: str) -> tuple[Any, Any]:
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise ResultError(
                f"The `{rule}` of {self.owner} returned {jax.tree.structure(result)}. It must "
                f"return the pair `(output, {second})`."
            )
        return result[0], result[1]

    def jvp(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        assert self.body.jvp is not None
        _, args, kwargs, _ = self.jvp_request(*operands)
        return self.read_jvp(self.body.jvp(*args, **kwargs))

    def jvp_request(self, *operands: np.ndarray) -> Request:
        call = self.call
        primals, _, present = call.split(operands)
        args, kwargs = self._arguments(primals)
        leaves: list[Any] = [None] * len(call.arguments.leaves)
        for i, tangent in zip(call.active_in, present):
            leaves[call.arguments.slots[i]] = tangent
        tangents = self._positional.unflatten(leaves[: self._positional.num_leaves])
        return Request("jvp", (args, tangents), kwargs)

    def read_jvp(self, result: Any) -> tuple[np.ndarray, ...]:
        call = self.call
        output, tangent = self._pair(result, "jvp", "tangent")
        found = self._leaves(tangent, "its tangent", none_is_zero=True)
        arrays: list[np.ndarray] = []
        if call.kind == "joint":
            arrays += self.outputs(output)
        for i in call.active_out:
            name = f"the tangent of {self._names[i]}"
            arrays.append(self._linear(found[i], self.out_types[i], name))
        return tuple(arrays)

    def vjp(self, *primals: np.ndarray) -> tuple[Arrays, Pullback]:
        assert self.body.vjp is not None
        args, kwargs = self._arguments(primals)
        return self.read_vjp(self.body.vjp(*args, **kwargs))

    def read_vjp(self, result: Any) -> tuple[Arrays, Pullback]:
        output, pullback = self._pair(result, "vjp", "pullback")
        if not callable(pullback):
            raise ResultError(
                f"The `vjp` of {self.owner} returned {type(pullback).__name__} as its pullback. "
                "Return a function from the output's cotangent to one cotangent per argument."
            )
        return self.outputs(output), pullback

    def pull(self, pullback: Pullback, *present: np.ndarray) -> Arrays:
        """The cotangents of the active primals. Under `"expand_dims"` some axes may have size 1."""
        return self.read_pull(pullback(self.cotangent(present)))

    def cotangent(self, present: Arrays) -> Any:
        """The argument of a pullback, given the cotangents of the active outputs."""
        given = dict(zip(self.call.active_out, present))
        cotangent = [given[i] if i in given else _zeros(t) for i, t in enumerate(self.out_types)]
        return self.tree.unflatten(cotangent)

    def read_pull(self, result: Any) -> Arrays:
        call, positional = self.call, self._positional
        if not isinstance(result, (tuple, list)) or len(result) != len(positional.children()):
            raise ResultError(
                f"The pullback of {self.owner} returned {jax.tree.structure(result)}. It must "
                f"return a tuple of {len(positional.children())}: a cotangent or None for each "
                "positional argument."
            )
        found = results.leaves_of(tuple(result), positional, self.owner, "its cotangents", True)
        cotangents = []
        for i in call.active_in:
            slot, declared = call.arguments.slots[i], self.in_types[i]
            if found[slot] is None:
                cotangents.append(np.broadcast_to(np.zeros((), declared.dtype), declared.shape))
            else:
                name = f"the cotangent of {self._argument_names[slot]}"
                cotangents.append(self._array(found[slot], declared, name, may_share=True))
        return cotangents

    def dense(self, name: str, *primals: np.ndarray) -> Arrays:
        """The blocks that `jacobian=` or `hessian=` gives, in the order of `Call.blocks`."""
        args, kwargs = self._arguments(primals)
        return self.read_dense(name, getattr(self.body, name)(*args, **kwargs))

    def read_dense(self, name: str, result: Any) -> Arrays:
        call = self.call
        order = 1 if name == "jacobian" else 2
        if result is None:
            raise ResultError(
                f"The `{name}` of {self.owner} returned None. It must return what "
                f"`jax.{name}(fun, argnums)` would."
            )
        tree, slots = call.covered
        found = self._leaves(result, f"its {name}", none_is_zero=True)

        def block(out: int, *wrt: int) -> np.ndarray:
            value, declared = found[out], call.block_type(out, *wrt)
            for slot in (call.arguments.slots[i] for i in wrt):
                leaves = results.leaves_of(value, tree, self.owner, f"its {name}", True)
                value = leaves[slots.index(slot)]
            by = " and ".join(self._argument_names[call.arguments.slots[i]] for i in wrt)
            declared = Type(self.batch + declared.shape, declared.dtype)
            fix = f"As in `jax.{name}`, the axes of the result come before those of the argument."
            return self._linear(value, declared, f"the {name} of {self._names[out]} by {by}", fix)

        return [block(*indices) for indices in call.blocks(order)]


def _zeros(declared: Type) -> np.ndarray | None:
    if not jnp.issubdtype(declared.dtype, np.inexact):
        return None
    return np.zeros(declared.shape, declared.dtype)
