"""Generated programs that mix features. A number gives the same program everywhere.

A program is a tree of tuples, so that a failing one prints well. Each node maps a float32 array of
shape `(n, 8, 8)` to another, with values near 1.
"""

import dataclasses
import itertools
import random as chance
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax, random

import placement
from placement import on_device, on_host
from tests.support import assert_same

SHAPE = (4, 8, 8)
KERNEL = np.linspace(-0.2, 0.2, 8 * 8 * 3, dtype=np.float32).reshape(8, 8, 3)
LOWER = np.tril(np.full((8, 8), 0.1, np.float32)) + np.eye(8, dtype=np.float32)


def _gram(x):
    return x @ x.mT / 8 + jnp.eye(8)


OPERATIONS = {
    "sin": jnp.sin,
    "scale": lambda x: 0.5 * x + 0.25,
    "matmul": lambda x: jnp.tanh(x @ x.mT / 4),
    "conv": lambda x: lax.conv(x, KERNEL, (1,), "SAME"),
    "cumsums": lambda x: (jnp.cumsum(x, 1) + jnp.cumsum(x.mT, 1)) / 8,
    "argmaxes": lambda x: x + (x.argmax(1) + x.mT.argmax(1))[:, None] / 64,
    "sort": jnp.sort,
    "centre": lambda x: x - x.mean(0),
    "gather": lambda x: x[:, np.array([3, 1, 4, 1, 5, 2, 6, 0])],
    "fft": lambda x: jnp.fft.fft(x).real / 4,
    "cholesky": lambda x: jnp.linalg.cholesky(_gram(x)) / 2,
    "softmax": jax.nn.softmax,
}
DRAWS = {
    "normal": lambda key, shape: random.normal(key, shape),
    "randint": lambda key, shape: random.randint(key, shape, 0, 3),
    "splits": lambda key, shape: random.uniform(random.split(random.split(key)[0])[1], shape),
    "permutation": lambda key, shape: random.permutation(random.fold_in(key, 1), 8) / 8,
    "gamma": lambda key, shape: random.gamma(key, 2.0, (8,)),
    "rbg": lambda key, shape: random.uniform(_rbg(key), (8,)),
}
# Each gives an array that an accelerator's compiler does not lay out in row-major order.
PRODUCERS = {
    "einsum": lambda x: jnp.einsum("abc,acd->dba", x, x) / 8,
    "conv": lambda x: lax.conv(x[:, None], KERNEL[None, None, :3, 0], (1, 1), "SAME")[:, 0].T,
    "solve": lambda x: lax.linalg.triangular_solve(LOWER + 0 * x, x, lower=True).T,
    "transpose": lambda x: x.T,
}
# fmt: off
DTYPES = (
    "bool", "int8", "uint16", "int32", "uint32", "int64", "uint64", "int4", "uint4", "int2",
    "uint2", "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float64",
    "complex64", "complex128", "key",
)
# fmt: on
WIDE = ("int64", "uint64", "float64", "complex128")
TWO_BITS = ("int2", "uint2")
MARKS = ("auto", "auto", "callback", "python", "effect", "device")
# Each option, and the marks that take it.
OPTIONS = {
    "background": (True, ("auto", "callback", "python", "log")),
    "x64": (True, ("auto", "callback")),
    "workers": (2, ("python",)),
    "jacobian": ("finite_difference", ("python",)),
}
# The shapes that a scan stacks in host memory.
STACKED = {"scalar": jnp.sum, "row": lambda x: x.sum((0, 1)), "whole": lambda x: x}


def _rbg(key):
    return random.wrap_key_data(jnp.tile(random.key_data(key), 2), impl="rbg")


@dataclasses.dataclass(frozen=True)
class Mixed:
    """A tree, and how it is called.

    Attributes:
        results: How the result is returned.
        state: The mark that updates a second argument, which is in host memory.
        options: The names of those that its marks get in turn, with `None` for a plain mark.
    """

    tree: tuple
    transform: str
    devices: int
    plain_jit: bool
    donates: bool
    results: str
    state: str | None
    options: tuple

    def has(self, dtypes):
        return any(f"'{dtype}'" in repr(self.tree) for dtype in dtypes)


def generate(number):
    rng = chance.Random(number)
    transform = rng.choice(["plain", "plain", "plain", "grad", "vmap"])
    devices = rng.choice([1, 1, 4])

    def node(depth, on_host=False, exact=True, manual=False):
        def inner(**changes):
            return node(
                depth - 1, **{"on_host": on_host, "exact": exact, "manual": manual, **changes}
            )

        def mark():
            return rng.choice([m for m in MARKS if exact or m != "effect"])

        leaves = {
            "op": lambda: (rng.choice(list(OPERATIONS)),),
            "draw": lambda: (rng.choice(list(DRAWS)), rng.choice(["auto", "callback"])),
            "typed": lambda: (rng.choice(DTYPES), mark()),
            "layout": lambda: (rng.choice(list(PRODUCERS)), mark()),
            "sliced": lambda: (rng.choice(["static", "dynamic", "mapped"]), mark()),
            "log": lambda: (exact and rng.random() < 0.8,),
            "stored": lambda: (rng.choice(["auto", "callback", "device", "put"]), mark()),
            "stacked": lambda: (rng.choice(list(STACKED)), rng.choice(["auto", "device", "put"])),
        }
        # Under `vmap` a predicate is batched, and under `grad` a remat runs twice.
        counted = exact and transform != "vmap"
        branches = {
            "host": lambda: (rng.choice(["auto", "auto", "callback"]), inner(on_host=True)),
            "then": lambda: (inner(), inner()),
            "both": lambda: (inner(), inner()),
            "twice": lambda: (rng.choice(["in turn", "side by side", "jitted"]), inner()),
            "scan": lambda: (inner(),),
            "cond": lambda: (inner(exact=counted), inner(exact=counted)),
            "remat": lambda: (inner(exact=exact and transform != "grad"),),
        }
        if transform != "grad":
            branches["while"] = lambda: (rng.random() < 0.3, inner(exact=counted))
        if devices > 1 and not manual and not on_host:
            branches["shard_map"] = lambda: (rng.random() < 0.5, inner(manual=True))
        kinds = leaves if depth <= 0 or rng.random() < 0.15 else branches
        kind = rng.choice([*kinds, *["op"] * 4 * (on_host and kinds is leaves)])
        return (kind, *kinds[kind]())

    return Mixed(
        tree=("then", node(rng.choice([1, 2, 2])), node(rng.choice([0, 1, 2]))),
        transform=transform,
        devices=devices,
        plain_jit=rng.random() < 0.2,
        donates=rng.random() < 0.5,
        results=rng.choice(["once", "twice", "twice from the host", "in both memories"]),
        state=rng.choice([None, "auto", "callback", "device"]),
        options=tuple(rng.choices([None, *OPTIONS], k=3)) if rng.random() < 0.5 else (None,),
    )


class _Builder:
    """Turns nodes into functions. Each mark gets a name of its own."""

    def __init__(self, marked, mesh, options):
        self.marked, self.mesh, self.count = marked, mesh, 0
        self._options = itertools.cycle(options)

    def option(self, kind, unless=()):
        name = next(self._options)
        if name == "x64" and jax.enable_x64.value:
            return {}  # Its results would stay in 64 bits, unlike the unmarked ones.
        value, kinds = OPTIONS.get(name, (None, ()))
        return {name: value} if kind in kinds and name not in unless else {}

    def mark(self, kind, fun, unless=(), **options):
        """`fun` under a mark. It is written so that NumPy arrays and tracers both suit it."""
        self.count += 1
        name, option = f"mark{self.count}_", self.option(kind, unless)
        stops = kind in ("python", "effect") and "jacobian" not in option
        operand = lax.stop_gradient if stops else lambda x: x
        if not self.marked:
            return (lambda x: operand(fun(x))) if stops else fun
        if kind == "put":
            return lambda x: placement.to_host(fun(x))
        if kind == "device":
            return on_device(fun, name=name, **options)
        if kind in ("python", "effect"):
            body = getattr(on_host, kind)(fun, returns=lambda x: x, name=name, **option)
            return lambda x: body(operand(self.fetched(x)))
        return on_host(fun, via=kind, name=name, **options, **option)

    def fetched(self, x):
        return placement.to_device(x) if self.marked else x

    def build(self, node):
        kind, *rest = node
        return getattr(self, f"_{kind}")(*rest)

    def _op(self, name):
        return lambda key, x: OPERATIONS[name](x).astype(x.dtype)

    def _draw(self, name, via):
        def draw(key, x):
            return x + DRAWS[name](key, x.shape).astype(x.dtype) / 4

        return self.mark(via, draw, unless=["x64"])  # In 64 bits it would draw other numbers.

    def _typed(self, dtype, kind):
        # A TPU cannot compute with so few 2-bit numbers, with or without marks.
        kind = "auto" if kind == "device" and dtype in TWO_BITS else kind
        flip = self.mark(kind, lambda y: y[::-1])

        def typed(key, x):
            # An odd number of elements, which types narrower than a byte do not pack evenly.
            row = lax.stop_gradient(x[0, 0, :3])
            if dtype == "key":
                y = random.key_data(flip(random.split(key, 3)))[:, 0] % 2
            elif dtype == "complex128":
                # The TPU compiler of JAX 0.10 aborts on a cast to it, with or without marks.
                y = flip(lax.complex(*[row.astype(np.float64)] * 2))
            else:
                y = flip(jnp.floor(jnp.tanh(row) + 1).astype(dtype))
            return x.at[0, 0, :3].add(y.real.astype(x.dtype) / 4)

        return typed

    def _layout(self, producer, kind):
        halve = self.mark(kind, lambda y: y / 2)
        return lambda key, x: halve(PRODUCERS[producer](x)).T

    def _sliced(self, how, kind):
        halve = self.mark(kind, lambda y: y / 2)

        def sliced(key, x):
            if how == "mapped":
                return lax.map(halve, x)
            i = 0 if how == "static" else (x[0, 0, 0] > 0.2171).astype(np.int32)
            return x.at[i].set(halve(x[i]))

        return sliced

    def _log(self, exact):
        mark = on_host.effect(exact=exact, **self.option("log"))
        log = mark(lambda x: None) if self.marked else lambda x: None
        return lambda key, x: (log(x), x)[1]

    def _stored(self, first, second):
        store, use = self.mark(first, jnp.sin, outputs="host"), self.mark(second, lambda y: y / 2)
        return lambda key, x: use(store(x))

    def _stacked(self, shape, kind):
        store = self.mark(kind, STACKED[shape], outputs="host")

        def stacked(key, x):
            x, stack = lax.scan(lambda c, _: (jnp.sin(c), store(c)), x, length=3)
            return lax.scan(lambda c, y: (c + self.fetched(y) / 64, None), x, stack)[0]

        return stacked

    def _host(self, via, inner):
        return self.mark(via, self.build(inner), unless=["x64"])

    def _then(self, first, second):
        first, second = self.build(first), self.build(second)
        return lambda key, x: second(key, first(key, x))

    def _both(self, first, second):
        first, second = self.build(first), self.build(second)
        return lambda key, x: (first(key, x) + second(key, jnp.cos(x))) / 2

    def _twice(self, how, inner):
        fun = jax.jit(self.build(inner)) if how == "jitted" else self.build(inner)
        if how == "side by side":
            return lambda key, x: (fun(key, x) + fun(random.fold_in(key, 1), x / 2)) / 2
        return lambda key, x: fun(random.fold_in(key, 1), jnp.tanh(fun(key, x) @ x))

    def _scan(self, inner):
        fun = self.build(inner)
        return lambda key, x: lax.scan(lambda c, k: (fun(k, c), None), x, random.split(key, 3))[0]

    def _cond(self, first, second):
        first, second = self.build(first), self.build(second)
        return lambda key, x: lax.cond(x[0, 0, 0] > 0.3137, first, second, key, x)

    def _while(self, asks_the_host, inner):
        fun = self.build(inner)
        ask = self.mark("python", lambda i: i + 0) if asks_the_host else lambda i: i

        def loop(key, x):
            start = (x[0, 0, 1] > 0.2171).astype(np.int32), x
            step = lambda s: (s[0] + 1, fun(random.fold_in(key, s[0]), s[1]))  # noqa: E731
            return lax.while_loop(lambda s: ask(s[0]) < 3, step, start)[1]

        return loop

    def _remat(self, inner):
        return jax.checkpoint(self.build(inner))

    def _shard_map(self, check_vma, inner):
        fun = self.build(inner)

        def shard(key, x):
            y = fun(key, x)
            return (y + lax.pmean(y, "data")) / 2

        specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
        return jax.shard_map(shard, mesh=self.mesh, check_vma=check_vma, **specs)


def check(program):
    """Run a program with and without its marks. Compares the values, and checks each memory."""

    def run(marked):
        jitted, args = build(program, jax.devices(), jax.device_put, marked)
        types = jitted.trace(*args).jaxpr.out_avals
        return types, jax.block_until_ready(jitted(*args))

    print(program, flush=True)
    with jax.enable_x64(program.has(WIDE)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        (types, got), (_, wanted) = run(True), run(False)
        assert_same(*(jax.tree.map(np.asarray, results) for results in (got, wanted)), 1e-3)
    in_host_memory = [aval.memory_space == jax.memory.Space.Host for aval in types]
    assert [x.sharding.memory_kind == "pinned_host" for x in got] == in_host_memory


def build(program, devices, put, marked=True):
    """The jitted function of a program, and its arguments, with `put(array, sharding)` for each."""
    mesh = jax.sharding.Mesh(devices[: program.devices], ("data",))
    builder = _Builder(marked, mesh, program.options)
    fun = builder.build(program.tree)
    transformed = {
        "plain": fun,
        "grad": jax.grad(lambda key, x: jnp.sum(fun(key, x) ** 2) / 16, argnums=1),
        "vmap": lambda key, x: jax.vmap(fun, (None, 0))(key, jnp.stack([x, x.mT])).mean(0),
    }[program.transform]
    last = builder.mark("auto", jnp.add)
    keep = builder.mark("auto", jnp.add, outputs="host")
    update = builder.mark(program.state or "auto", lambda s, y: s / 2 + y, outputs="host")

    def step(x, other, state, key):
        y = transformed(key, x)
        results = {
            "once": lambda: (y, other + 1),
            "twice": lambda: (last(y, other),) * 2,
            "twice from the host": lambda: (keep(y, other),) * 2,
            "in both memories": lambda: (z := keep(y, other), builder.fetched(z)),
        }[program.results]()
        return *results, update(state, y) if program.state else state

    def placed(array, spec, kind="device"):
        return put(array, jax.NamedSharding(mesh, spec, memory_kind=kind if marked else "device"))

    x = np.random.default_rng(0).uniform(-1, 1, SHAPE).astype(np.float32)
    args = [placed(x, P("data")), placed(2 * x, P("data")), placed(x / 2, P("data"), "pinned_host")]
    jit = jax.jit if program.plain_jit or not marked else placement.jit
    donated = (0, 1, 2) if program.donates else ()
    return jit(step, donate_argnums=donated), [*args, placed(random.key(0), P())]
