"""What programs with their weights in host memory need on an H100, according to its compiler.

    JAX_PLATFORMS=cpu python -m benchmarks.offloading [--devices 4]

It needs the CUDA compiler and no GPU, and runs nothing. Seconds are modelled, by `replay.py`. The
peer is the same program in plain JAX, with a `device_put` in each layer, compiled in the same run.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import placement
from benchmarks.replay import LINK, replay
from examples import large_model
from placement import on_device, on_host, to_host
from tools import compilers

SEQUENCE = 512


class Style(NamedTuple):
    """A way to write the programs."""

    jit: Callable[..., Any]
    on_device: Callable[..., Any]
    on_host: Callable[..., Any]


def _fetching(fun: Callable[..., Any], outputs: Sequence[str] = ()) -> Callable[..., Any]:
    def by_hand(*args: Any) -> Any:
        results = fun(*placement.to_device(args))
        if not outputs:
            return results
        return results[0], to_host(results[1])

    return by_hand


MARKED = Style(placement.jit, on_device, on_host)
PLAIN = Style(jax.jit, _fetching, None)


class Programs:
    """The cases, each as a jitted function and the shapes of its arguments on `devices`."""

    def __init__(self, devices: Sequence[Any], style: Style = MARKED) -> None:
        self._mesh = jax.sharding.Mesh(devices, ("gpus",))
        self._style = style

    def _shape(self, shape: Sequence[int], dtype: Any, split: int | None) -> jax.ShapeDtypeStruct:
        spec = [None] * len(shape)
        if shape and split is not None:
            spec[split] = "gpus"
        sharding = jax.NamedSharding(self._mesh, jax.P(*spec))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def _stored(self, shapes: Any) -> Any:
        return to_host(jax.tree.map(lambda x: self._shape(x.shape, x.dtype, -1), shapes))

    def _layers(self, dtype: Any) -> Any:
        init = functools.partial(large_model.init, large_model.EIGHT_BILLION, mark=lambda f: f)
        layers = jax.eval_shape(init, jax.random.key(0))["layers"]
        return self._stored(jax.tree.map(lambda x: x.update(dtype=dtype), layers))

    def _tokens(self, count: int, *batches: int) -> jax.ShapeDtypeStruct:
        shape = *batches, count // SEQUENCE, SEQUENCE, large_model.EIGHT_BILLION.width
        return self._shape(shape, jnp.bfloat16, len(batches))

    def _model(self, weights: Any, x: jax.Array) -> jax.Array:
        layer = functools.partial(large_model.layer, large_model.EIGHT_BILLION.head)
        return jax.lax.scan(jax.checkpoint(self._style.on_device(layer)), x, weights)[0]

    def _gradient(self, weights: Any, x: jax.Array) -> Any:
        return jax.grad(lambda w: self._model(w, x).astype(jnp.float32).mean())(weights)

    def _each(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        return self._style.on_host(lambda *trees: jax.tree.map(fun, *trees), outputs="host")

    def forward(self) -> tuple[Any, ...]:
        """A forward pass in bfloat16, on 16,384 tokens."""
        return self._style.jit(self._model), self._layers(jnp.bfloat16), self._tokens(16_384)

    def gradients(self) -> tuple[Any, ...]:
        """Gradients in bfloat16, on 12,288 tokens."""
        return self._style.jit(self._gradient), self._layers(jnp.bfloat16), self._tokens(12_288)

    def step(self) -> tuple[Any, ...]:
        """A step with float32 weights and clipped AdamW on the host, on 2,048 tokens."""
        update = self._style.on_host(large_model.update, outputs="host")
        weights = self._layers(jnp.float32)
        state = self._stored(jax.eval_shape(large_model.optimizer.init, weights))

        def train(weights: Any, state: Any, x: jax.Array) -> Any:
            return update(weights, state, self._gradient(weights, x))

        return self._style.jit(train, donate_argnums=(0, 1)), weights, state, self._tokens(2048)

    def microbatches(self) -> tuple[Any, ...]:
        """Four microbatches of 2,048 tokens, whose bfloat16 gradients are summed on the host."""

        def train(weights: Any, batches: jax.Array) -> Any:
            def add(total: Any, x: jax.Array) -> Any:
                return self._each(jnp.add)(total, self._gradient(weights, x)), None

            total, _ = jax.lax.scan(add, self._each(jnp.zeros_like)(weights), batches)
            return self._each(jnp.subtract)(weights, total)

        jitted = self._style.jit(train, donate_argnums=0)
        return jitted, self._layers(jnp.bfloat16), self._tokens(2048, 4)

    def checkpoint(self) -> tuple[Any, ...]:
        """Two steps in bfloat16 on 2,048 tokens, each of which may save the weights."""
        save = on_host.effect(lambda weights: None, background=True, name="save")

        def train(weights: Any, batches: jax.Array, saves: jax.Array) -> Any:
            def step(weights: Any, x: jax.Array) -> Any:
                weights = self._each(jnp.subtract)(weights, self._gradient(weights, x))
                return weights, jax.lax.cond(saves, save, lambda _: None, weights)

            return jax.lax.scan(step, weights, batches)[0]

        jitted = self._style.jit(train, donate_argnums=0)
        saves = self._shape((), bool, None)
        return jitted, self._layers(jnp.bfloat16), self._tokens(2048, 2), saves

    def decoding(self) -> tuple[Any, ...]:
        """One token of 16 sequences, with a cache of 4.3 GB in host memory."""

        def attend(key: jax.Array, cache: jax.Array, position: jax.Array) -> Any:
            cache = jax.lax.dynamic_update_slice_in_dim(cache, key, position, axis=1)
            scores = jnp.einsum("bqd,bkd->bqk", key, cache)
            return jnp.einsum("bqk,bkd->bqd", scores, cache), cache

        layer = self._style.on_device(attend, outputs=("device", "host"))

        def decode(cache: jax.Array, key: jax.Array, position: jax.Array) -> Any:
            return jax.lax.scan(lambda key, cache: layer(key, cache, position), key, cache)

        cache = to_host(self._shape((32, 16, 2048, 1024), jnp.float32, 1))
        others = self._shape((16, 1, 1024), jnp.float32, 0), self._shape((), jnp.int32, None)
        return self._style.jit(decode, donate_argnums=0), cache, *others


CASES = "forward", "gradients", "step", "microbatches", "checkpoint", "decoding"
WITH_PEER = "forward", "gradients", "decoding"


class Figures(NamedTuple):
    """What crosses for all devices together, and the memories of one, in bytes."""

    to_device: float
    to_host: float
    device_memory: float
    host_memory: float


def compiled(jitted: Any, *args: Any) -> tuple[Figures, float]:
    """The compiler's figures, and the modelled seconds."""
    executable = jitted.lower(*args).compile()
    cost = replay(executable.as_text())
    sizes = executable.memory_analysis()
    devices = args[-1].sharding.num_devices

    def memory(prefix: str) -> int:
        kinds = "argument", "output", "temp", "alias"
        *held, shared = (getattr(sizes, f"{prefix}{kind}_size_in_bytes") for kind in kinds)
        return sum(held) - shared

    figures = Figures(cost.to_device(devices), cost.to_host(devices), memory(""), memory("host_"))
    return figures, cost.seconds


def planned(jitted: Any, *args: Any) -> Figures:
    plan = placement.plan(jitted)(*args)
    return Figures(plan.bytes_to_device, plan.bytes_to_host, plan.device_bytes, plan.host_bytes)


def _row(case: str, devices: Sequence[Any]) -> list[str]:
    program = getattr(Programs(devices), case)()
    figures, seconds = compiled(*program)
    pairs = zip(figures, planned(*program))
    sizes = [f"{real / 1e9:.3g} ({estimate / 1e9:.3g})" for real, estimate in pairs]
    link = max(figures.to_device, figures.to_host) / len(devices) / LINK
    speed_up = ""
    if case in WITH_PEER:
        _, of_peer = compiled(*getattr(Programs(devices, PLAIN), case)())
        speed_up = f"{of_peer / seconds:.2f}"
    return [case, *sizes, f"{seconds:.2f}", f"{seconds / link:.2f}", speed_up]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", type=int, choices=(1, 4), default=1)
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    options = parser.parse_args()
    devices = compilers.devices("h100")[: options.devices]
    print(f"JAX {jax.__version__}. Sizes are in GB, with the plan's estimate in brackets.")
    print("case | fetched | stored | device | host | seconds | to the link alone | peer to ours")
    for case in options.cases or CASES:
        print(*_row(case, devices), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
