"""Generated programs for the rewrites that stream. A number gives the same program everywhere.

All values are small whole numbers, which every dtype holds exactly. So the results must be equal.
"""

import contextlib
import dataclasses
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import placement
from placement import on_device, on_host
from tests.support import everything_is_large
from tests.support.processes import ON_GPU

# fmt: off
NUMBERS = (
    "float32", "float32", "float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "uint16",
    "int32", "uint32", "int64", "float64", "complex64", "int4",
)
STORED = (*NUMBERS, "bool", "uint4", "float8_e8m0fnu", "float8_e5m2", "float4_e2m1fn", "key")
INDICES = "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"
# fmt: on
WIDE = "int64", "uint64", "float64"
ROWS, COLUMNS = 8, 128


@dataclasses.dataclass
class Program:
    """`fun(*args)`, and for each argument its memory and how it is split over several devices."""

    fun: object
    args: list
    memories: list
    specs: list
    outputs: tuple
    description: str


def _array(rng, shape, dtype):
    values = np.random.default_rng(rng.randrange(1000)).integers(0, 4, shape)
    if dtype == "key":
        return jax.random.split(jax.random.key(int(values.sum())), shape)
    if dtype == "float8_e8m0fnu":
        values = 2**values
    return values.astype(np.float32).astype(jnp.dtype(dtype))


def _spread(rng, value, shape):
    """A function that broadcasts an array like `value` to `shape`, along any axes that fit."""
    choices = [()]
    for size in value.shape:
        choices = [
            (*axes, axis)
            for axes in choices
            for axis in range(axes[-1] + 1 if axes else 0, len(shape))
            if size in (1, shape[axis])
        ]
    if not choices:
        return None
    axes = rng.choice(choices)
    return lambda x: lax.broadcast_in_dim(x, shape, axes)


def _small(x):
    """`x` as whole numbers from 0 to 3."""
    whole = x.real.astype(np.int32)
    return lax.rem(lax.abs(whole), np.int32(4)).astype(x.dtype)


def _step(rng, values, stack, is_elementwise):
    """The name of a random operation, and a function from the values so far to its result."""
    i, j = rng.randrange(len(values)), rng.randrange(len(values))
    matrices = [n for n, value in enumerate(values) if value.shape == stack[::2]]
    if is_elementwise and rng.random() < 0.6:
        i, j = rng.choice(matrices), rng.choice(matrices)
    a, b = values[i], values[j]
    shape = rng.choice([stack, a.shape])
    first, second = _spread(rng, a, shape), _spread(rng, b, shape)
    binary = rng.choice([lax.add, lax.mul])
    axes = tuple(sorted(rng.sample(range(a.ndim), rng.randint(0, a.ndim))))
    dtype, seed = rng.choice([value.dtype for value in values]), rng.randrange(99)

    def combined(v):
        return _small(binary(first(v[i]), second(v[j].real).astype(a.dtype)))

    def read_two_ways(v):
        """Two values of one shape: every layer reads all of one, and its row of the other."""
        whole = lax.broadcast_in_dim(v[i], stack, (1, 2))
        by_layer = lax.broadcast_in_dim(v[j], stack, (0, 2)).real.astype(a.dtype)
        return _small(whole + by_layer + v[0].real.astype(a.dtype))

    def reduced(v):
        total = lax.reduce_sum(v[i].real.astype(np.float32), axes)
        return _small(total).astype(a.dtype)

    def drawn(v):
        bits = jax.random.randint(jax.random.key(seed), a.shape, 0, 4, np.int32)
        return _small(v[i] + bits.astype(a.dtype))

    def chosen(v):
        test = v[j].real.astype(np.float32).sum() % 2 == 0
        return lax.cond(test, lambda x: _small(x * x), lambda x: _small(x + x), v[i])

    def through_host_memory(v):
        stored = jax.device_put((v[i], v[j]), jax.memory.Space.Host)
        return jax.device_put(stored, jax.memory.Space.Device)[0]

    steps = [
        *[("read two ways", read_two_ways)] * 30 * (a.shape == b.shape == stack[1:] == stack[::2]),
        *[("combined", combined)] * 12 * bool(first and second),
        *[("doubled", lambda v: _small(v[i] + v[i]))] * 4,
        *[("reduced", reduced)] * 2,
        ("maximum", lambda v: lax.reduce_max(v[i].real, axes).astype(a.dtype)),
        ("cast", lambda v: v[i].real.astype(dtype)),
        ("reshaped", lambda v: v[i].reshape(*a.shape[:1], -1).reshape(a.shape)),
        ("reversed", lambda v: lax.rev(v[i], axes)),
        ("swapped", lambda v: v[i].swapaxes(0, 1) if a.ndim > 1 else v[i]),
        ("drawn", drawn),
        ("chosen", chosen),
        ("through host memory", through_host_memory),
    ]
    name, step = rng.choice(steps[:-10] if is_elementwise else steps)
    return f"{name}({i}, {j})", step


def _update(rng, dtypes):
    """Work on stacks of layers. Other sizes often equal the number of layers."""
    layers = rng.choice([2, 4, ROWS, ROWS])
    stack = layers, ROWS, COLUMNS
    others = stack, stack, stack[1:], (layers, COLUMNS), (layers,), (layers, 1, 1), (COLUMNS,), ()
    shapes = [stack, *rng.choices(others, k=rng.randint(1, 4))]
    # Other operations mostly keep a region from running by layer.
    is_elementwise = rng.random() < 0.5
    if is_elementwise:
        shapes.append((layers, COLUMNS))
    args = [_array(rng, shape, rng.choice(dtypes)) for shape in shapes]
    values, steps, names = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args], [], []
    for _ in range(rng.randint(2, 8)):
        name, step = _step(rng, values, stack, is_elementwise)
        values.append(jax.eval_shape(lambda v, step=step: step(v), values))
        steps.append(step), names.append(name)
    made = range(len(args), len(values))
    results = rng.sample(made, rng.randint(1, len(made)))

    def fun(*given):
        found = list(given)
        for step in steps:
            found.append(step(found))
        return tuple(found[i] for i in results)

    split = rng.choice([P(), P(None, "x"), P(None, None, "x"), P("x") if layers > 2 else P()])
    return Program(
        fun,
        args,
        ["host", *rng.choices(["host", "device"], k=len(args) - 1)],
        [split if shape == stack else P() for shape in shapes],
        tuple(rng.choices(["host", "device"], k=len(results))),
        f"{names} gives {results}",
    )


def _indices(rng, dtype, size, count):
    """Different indices: inside an axis of `size`, at its ends, and far outside it."""
    bounds = np.iinfo(dtype)
    ends = 0, size - 1, size, size // 4, -1, -size - 1, bounds.min, bounds.max, 2**31, 2**32 + 1
    choices = {*ends, *(rng.randrange(3, min(size, 127)) for _ in range(4))}
    fitting = sorted(x for x in {*choices, 1, 2} if bounds.min <= x <= bounds.max)
    return np.array(rng.sample(fitting, min(count, len(fitting))), dtype)


def _rows(rng, dtypes, index_type):
    """Reading or updating a few rows of a table."""
    shape = rng.choice([(256, 16), (64, 64), (64, 8, 4)])
    dtype, zero = dtypes[0], np.zeros((), index_type)
    ids, start = _indices(rng, index_type, shape[0], 6), rng.randrange(shape[0] - 20)
    table, new = _array(rng, shape, dtype), _array(rng, (len(ids), *shape[1:]), dtype)
    mode, rest = rng.choice(["clip", "fill"]), [zero] * (len(shape) - 1)
    if index_type == "int64" and mode == "fill":
        # JAX's own gather wraps a larger one around, where it should fill.
        ids = ids.clip(-(2**31), 2**31 - 1)
    reads = {
        "take": lambda t, i, _: jnp.take(t, i, axis=0, mode="clip" if dtype == "key" else mode),
        "index": lambda t, i, _: t[i],
        "elements": lambda t, i, _: t[i, i[::-1]],
        "slice": lambda t, *_: t[start : start + 20],
        "strided": lambda t, *_: t[start : start + 20 : 3],
        "window": lambda t, i, _: lax.dynamic_slice(t, (i[0], *rest), (5, *shape[1:])),
    }
    updates = {
        "write window": lambda t, i, x: lax.dynamic_update_slice(t, x, (i[0], *rest)),
        "set": lambda t, i, x: t.at[i[:1]].set(x[:1], mode=mode),
    }
    if dtype in NUMBERS:
        updates["add"] = lambda t, i, x: t.at[i].add(_small(x * x + x), mode="drop")
    chosen, update = ["take", *rng.sample(list(reads), 2)], rng.choice([None, None, *updates])

    def fun(table, ids, new):
        if update is not None:
            table = updates[update](table, ids, new)
        found = [reads[read](table, ids, new) for read in chosen]
        return (found,) if update is None else (found, table)

    outputs = ("device",) if update is None else ("device", "host")
    specs = [rng.choice([P("x"), P("x"), P(None, "x"), P()]), P(), P()]
    description = f"{update}, then {chosen} with {mode} at {ids!r}"
    return Program(
        fun, [table, ids, new], ["host", "device", "device"], specs, outputs, description
    )


def _bits(x):
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(placement.to_device(x))
    x = np.array(x.block_until_ready())
    if (x != x).any():
        x[x != x] = np.nan  # A GPU has other bits for it than a CPU.
    return x.shape, x.dtype, x.tobytes()


def check(number):
    """Run a program with and without its mark, and compare. Returns the plan of the marked one."""
    rng = random.Random(number)
    is_update, index_type = number % 2 == 0, rng.choice(INDICES)
    dtypes = rng.choices(NUMBERS if is_update else STORED, k=rng.choice([1, 1, 2]))
    devices, is_strict = rng.choice([1, 4] if is_update else [1, 4, 4]), rng.random() < 0.3
    mark, rehearse = rng.choice([on_device, on_device, on_host]), rng.choice([None, "gpu", "tpu"])
    donated = rng.choice([(), (0,)])
    if ON_GPU and dtypes[0] == "float8_e8m0fnu":
        devices = 1  # NCCL refuses this type, with or without marks.
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(not {*WIDE}.isdisjoint([*dtypes, index_type])))
        stack.enter_context(everything_is_large(size=rng.choice([256, 2048]), LEAST_TABLE=64))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        program = _update(rng, dtypes) if is_update else _rows(rng, dtypes, index_type)
        print(
            number,
            program.description,
            dtypes,
            program.specs,
            mark,
            devices,
            rehearse,
            is_strict,
            donated,
            flush=True,
        )
        if is_strict:
            stack.enter_context(jax.numpy_rank_promotion("raise"))
            stack.enter_context(jax.numpy_dtype_promotion("strict"))
        wanted = jax.jit(program.fun)(*program.args)

        mesh, args = jax.sharding.Mesh(jax.devices()[:devices], ("x",)), []
        for array, memory, spec in zip(program.args, program.memories, program.specs):
            array = jax.device_put(array, jax.NamedSharding(mesh, spec))
            args.append(placement.to_host(array) if memory == "host" else array)
        marked = mark(program.fun, outputs=program.outputs)
        jitted = placement.jit(marked, rehearse=rehearse, donate_argnums=donated)
        plan = jitted.plan(*args)
        assert jax.tree.map(_bits, jitted(*args)) == jax.tree.map(_bits, wanted), plan
    return plan
