"""Generated scans over stacks in host memory, with the schedule of a GPU.

A number gives the same program everywhere. Each is a function of its marks, so that it also runs
without them.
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

BATCH, POSITIONS, WIDTH = 4, 16, 8


class Marks:
    device, host = staticmethod(on_device), staticmethod(on_host)
    store, fetch = staticmethod(placement.to_host), staticmethod(placement.to_device)

    @staticmethod
    def effect(fun, **options):
        return on_host.effect(fun, **options)


class NoMarks:
    device = host = store = fetch = staticmethod(lambda value, **_: value)

    @staticmethod
    def effect(fun, **_):
        return lambda *args: jax.debug.callback(fun, *args, ordered=True)


@dataclasses.dataclass
class Program:
    """`make(marks, log)(stored, *others)`. The leaves of `stored` are split as `spec` says."""

    make: object
    stored: object
    others: tuple
    spec: object
    description: tuple


def _normal(rng, *shape):
    return np.random.default_rng(rng.randrange(1000)).standard_normal(shape, np.float32) / 3


def _scan_options(rng):
    return {"reverse": rng.random() < 0.3, "unroll": rng.choice([1, 1, 1, 2])}


def _loss(rng, length):
    """A function from marks and a log to the loss of a model, and what was chosen for it."""
    options = _scan_options(rng)
    style = rng.choice(["mark", "mark", "by hand", "two marks", "stores its input", "may skip"])
    is_checkpointed, logs = rng.random() < 0.6, rng.random() < 0.3

    def make(marks, log):
        def first(x, w):
            return jnp.tanh(x @ w["a"] + w["bias"])

        def second(x, w):
            return x + x @ w["b"].astype(jnp.float32)

        def both(x, w):
            return second(first(x, w), w)

        def may_skip(x, w):
            return lax.cond(x[0, 0] > 0, both, lambda x, w: -x, x, w)

        def layer(x, w):
            if style == "by hand":
                return both(x, marks.fetch(w))
            if style == "two marks":
                return marks.device(second)(marks.device(first)(x, w), w)
            if style == "may skip":
                return marks.device(may_skip)(x, w)
            return marks.device(both)(x, w)

        def step(x, w):
            if logs:
                marks.effect(lambda x: log.append(np.array(x)))(lax.stop_gradient(x))
            if style == "stores its input":
                x = marks.store(x)
            x = (jax.checkpoint(layer) if is_checkpointed else layer)(x, w)
            return x, x.mean()

        def loss(w, x):
            x, means = lax.scan(step, x, w, **options)
            return jnp.square(x).mean() + (means * jnp.arange(length)).sum()

        return loss

    return make, (style, is_checkpointed, logs, options)


def _model(rng, length):
    make_loss, choices = _loss(rng, length)
    use = rng.choice(["forward", "gradient", "of the input", "update", "accumulate", "save"])
    background, starts_on_device = rng.random() < 0.5, rng.random() < 0.5
    weights = {name: _normal(rng, length, WIDTH, WIDTH) for name in "ab"}
    weights["bias"] = _normal(rng, length, WIDTH)
    if use in ("forward", "of the input"):
        weights["b"] = weights["b"].astype(jnp.bfloat16)

    def make(marks, log):
        loss = make_loss(marks, log)

        def each(fun):
            return marks.host(lambda *trees: jax.tree.map(fun, *trees), outputs="host")

        def update(w, x):
            return each(lambda w, g: w - 0.1 * g)(w, jax.grad(loss)(w, x))

        def accumulate(w, x):
            def add(total, scale):
                return each(jnp.add)(total, jax.grad(loss)(w, scale * x)), None

            start = each(jnp.ones_like)(w)
            if starts_on_device:
                start = marks.store(jax.tree.map(lambda w: jnp.ones(w.shape), w))
            total, _ = lax.scan(add, start, jnp.arange(1.0, 3))
            return each(jnp.subtract)(w, total)

        def save(w, x):
            def keep(w):
                log.extend(np.array(leaf) for leaf in jax.tree.leaves(w))

            saving = marks.effect(keep, background=background and not choices[2])

            def step(w, number):
                w = update(w, x)
                return w, lax.cond(number != 1, saving, lambda w: None, w)

            return lax.scan(step, w, jnp.arange(3))[0]

        uses = {"forward": loss, "update": update, "accumulate": accumulate, "save": save}
        uses |= {"gradient": jax.value_and_grad(loss), "of the input": jax.grad(loss, 1)}
        return uses[use]

    spec = rng.choice([P(), P(None, "x")])
    return Program(make, weights, (_normal(rng, BATCH, WIDTH),), spec, (use, *choices))


def _by_sequence(cache, new, at):
    def write(rows, row, at):
        return lax.dynamic_update_slice_in_dim(rows, row, at, 0)

    return jax.vmap(write)(cache, new, at)


WRITES = {
    "slice": lambda c, new, at: lax.dynamic_update_slice_in_dim(c, new, at[0], 1),
    "set": lambda c, new, at: c.at[:, at[0]].set(new[:, 0]),
    "constant": lambda c, new, at: lax.dynamic_update_slice_in_dim(c, new, 99, 1),
    "add": lambda c, new, at: c.at[:, at[:2]].add(new),
    "max": lambda c, new, at: c.at[:, at[1]].max(new[:, 0], mode="clip"),
    "each sequence": lambda c, new, at: c.at[jnp.arange(BATCH), at].set(new[:, 0]),
    "vmap": _by_sequence,
    "twice": lambda c, new, at: c.at[:, at[0]].set(new[:, 0]).at[:, at[1]].add(1),
}
READS = {
    "all": lambda old, new, at: new.sum(1, keepdims=True),
    "window": lambda old, new, at: lax.dynamic_slice_in_dim(new, at[0], 4, 1).sum(1, keepdims=True),
    "the old": lambda old, new, at: old.sum(1, keepdims=True),
    "old and new": lambda old, new, at: old[:, 2:3] + new[:, 3:4],
    "nothing": lambda old, new, at: jnp.ones_like(new[:, :1]),
}


def _cache(rng, length):
    write, read = rng.choice([*WRITES]), rng.choice([*READS])
    side = rng.choice(["device", "device", "host"])
    form = rng.choice(["stack", "stack", "tokens", "carry", "read only", "branch", "maybe"])
    dtype, options = rng.choice(["float32", "bfloat16", "int32"]), _scan_options(rng)
    cache = np.abs(6 * _normal(rng, length, BATCH, POSITIONS, WIDTH)).round().astype(dtype)
    x = np.ones((BATCH, 1, WIDTH), dtype)
    at = np.array([rng.choice([0, 3, 15, 16, 40, -1]) for _ in range(BATCH)], np.int32)

    outputs = "device", "host"

    origin = rng.choice(["argument", "argument", "device", "host", "constant"])

    def make(marks, _):
        def made(cache):
            if origin == "constant":
                return marks.store(jnp.ones(cache.shape, dtype))
            if origin == "argument":
                return cache
            return getattr(marks, origin)(lambda cache: cache + 1, outputs="host")(cache)

        decode = make_decoder(marks)
        return lambda cache, x, at: decode(made(cache), x, at)

    def make_decoder(marks):
        def attend(x, old, at):
            new = WRITES[write](old, x, at)
            return READS[read](old, new, at).astype(dtype) % 4, new

        marked = getattr(marks, side)(attend, outputs=outputs)

        def stack(cache, x, at):
            return lax.scan(lambda x, c: marked(x, c, at), x, cache, **options)

        def branch(cache, x, at):
            def layer(x, cache):
                other = getattr(marks, side)(lambda x, c, at: attend(x + 1, c, at), outputs=outputs)
                return lax.cond(x.sum() > 40, marked, other, x, cache, at)

            return lax.scan(layer, x, cache, **options)

        def tokens(cache, x, at):
            return lax.fori_loop(0, 3, lambda i, s: stack(s[1], s[0], at + i), (x, cache))

        def maybe(cache, x, at):
            def token(state, number):
                return lax.cond(
                    number != 1, lambda x, c: stack(c, x, at), lambda *s: s, *state
                ), None

            return lax.scan(token, (x, cache), jnp.arange(3))[0]

        def carry(cache, x, at):
            def write_layer(x, cache, number):
                cache = lax.dynamic_update_slice(cache, x[None], (number, 0, at[0], 0))
                return READS[read](cache[number], cache[number], at).astype(dtype) % 4, cache

            layer = getattr(marks, side)(write_layer, outputs=outputs)
            numbers = jnp.arange(length, dtype=jnp.int32)
            return lax.scan(lambda s, number: (layer(*s, number), None), (x, cache), numbers)[0]

        def read_only(cache, x, at):
            look = getattr(marks, side)(lambda x, c: (x + READS[read](c, c, at)).astype(dtype) % 4)
            return lax.scan(lambda x, c: (look(x, c), None), x, cache, **options)[0]

        if form == "carry" and length:
            return carry
        forms = {"tokens": tokens, "read only": read_only, "branch": branch, "maybe": maybe}
        return forms.get(form, stack)

    spec = rng.choice([P(), P(None, "x"), P(None, None, "x")])
    return Program(
        make, cache, (x, at), spec, (write, read, side, form, origin, dtype, at, options)
    )


def _with_the_schedule_of_a_gpu(fun, way, donated):
    if way == "placement":
        return placement.jit(fun, rehearse=None if ON_GPU else "gpu", donate_argnums=donated)
    if ON_GPU:
        return jax.jit(fun, donate_argnums=donated)
    # One program that rehearses decides for all the marks around it.
    rehearsing = placement.jit(lambda x: x + 0, rehearse="gpu")
    return jax.jit(lambda w, x, *rest: fun(w, rehearsing(x), *rest), donate_argnums=donated)


def _settled(fun, *args):
    results = jax.block_until_ready(fun(*args))
    jax.effects_barrier()
    placement.wait()
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float32), results)


def check(number):
    """Run a program with and without its marks, and compare. Returns the plan of the marked one."""
    rng = random.Random(number)
    length, devices = rng.choice([0, 1, 2, 4, 4, 5, 6]), rng.choice([1, 1, 4])
    way, donated = rng.choice(["placement", "jax"]), rng.choice([(), (0,)])
    program = (_cache if number % 2 else _model)(rng, length)
    print(number, length, devices, way, donated, program.spec, program.description, flush=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(everything_is_large(size=rng.choice([64, 256]), LEAST_TABLE=64))
        stack.enter_context(jax.default_matmul_precision("highest"))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        wanted_log, log = [], []
        unmarked = jax.jit(program.make(NoMarks, wanted_log))
        on_cpu = jax.device_put((program.stored, *program.others), jax.devices("cpu")[0])
        wanted = _settled(unmarked, *on_cpu)

        mesh = jax.sharding.Mesh(jax.devices()[:devices], ("x",))
        stored = jax.device_put(program.stored, jax.NamedSharding(mesh, program.spec))
        args = placement.to_host(stored), *program.others
        jitted = _with_the_schedule_of_a_gpu(program.make(Marks, log), way, donated)
        plan = placement.plan(jitted)(*args)
        found = _settled(jitted, *args), log

    def compare(got, expected):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, err_msg=str(plan))

    jax.tree.map(compare, found, (wanted, wanted_log))
    return plan
