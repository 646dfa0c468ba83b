"""Every probe. A dtype that a primitive does not take is found out, and dropped, by tracing."""

import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives
from jax.extend.random import threefry2x32_p
from jax.lax import linalg

from tools.capabilities.probe import Operand, Probe

FLOATS = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float64")
INEXACT = (*FLOATS, "complex64", "complex128")
INTEGERS = ("int32", "uint32", "int8", "uint8", "int16", "uint16", "int64", "uint64")
NUMBERS = (*INEXACT, *INTEGERS, "bool")
FUSED = ("float32", "bfloat16", "float16", "float8_e5m2", "int32", "int8", "int64", "complex64")
KEYS = ("key:threefry2x32", "key:rbg")
EVERYTHING = (*NUMBERS, *KEYS)

SCALAR, VECTOR, MATRIX, BATCH = (Operand(s) for s in ((), (8,), (8, 8), (2, 8, 8)))
FLAG, COUNT = Operand((), "bool"), Operand((), "int32")

UNARY = """abs acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil
clz conj cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor imag is_finite lgamma
log log1p log2 log2p1 logistic neg one_minus_square population_count real round rsqrt sign sin sinh
sinpi sqrt square tan tanh tanpi"""
BINARY = """add atan2 atan2pi complex div eq ge gt igamma igamma_grad_a igammac le lt max min mul
mulhi ne nextafter polygamma pow rem shift_left shift_right_arithmetic shift_right_logical sub
zeta"""

# A compiler may rewrite 64-bit floats as pairs of 32-bit ones, in host regions too. This probe
# counts as having gone to the host only if it still holds them there.
DOUBLE_CHECK = "mul/plain/float64"
# A compiler may give a loop's buffer to an allocator that only the device has. Whether it does
# depends on the body, which the table cannot see, so this probe speaks for every loop.
LOOP_CHECK = "scan/gradient/float32"
# A compiler that stores a value as two words may abort if a region returns it unchanged. Any
# operation can simplify to that, so each of these probes speaks for its whole family.
PASS_CHECKS = {name: f"rev/passing/{name}" for name in ("complex64", "int64")}

UNPROBED = {
    "Calls, which the router looks through": (
        "call closed_call custom_jvp_call custom_lin custom_vjp_call eval_jaxpr jit remat2"
    ),
    "Collectives, since the host program has one device": (
        "all_gather all_to_all axis_index pmax pmin ppermute psum psum_invariant ragged_all_to_all"
    ),
    "Effects, tokens and references": "after_all create_token dce_sink get swap",
    "Memory and sharding annotations": "device_put sharding_constraint",
    "Randomness with hidden state, which each host program keeps for itself": "rng_uniform",
    "Operands of the family `other`": "scaled_dot",
    "Not left in a jaxpr by any public function tried": "select_and_scatter stage",
}

Function = Callable[..., Any]


@functools.cache
def probes() -> dict[str, Probe]:
    groups = (_elementwise, _shapes, _indexing, _reductions, _products, _linalg, _control, _random)
    return {
        probe.name: probe
        for group in (*groups, _pooling, _large)
        for made in group()
        for probe in made
    }


@functools.cache
def kernels() -> frozenset[str]:
    """The primitives that a device implements whole, rather than an element at a time."""
    return frozenset(
        p.primitive for group in (_products, _linalg) for made in group() for p in made
    )


def _each(
    primitive: str,
    fun: Function,
    *operands: Operand,
    variant: str = "plain",
    dtypes: Sequence[str] = NUMBERS,
) -> list[Probe]:
    return [Probe(primitive, variant, dtype, fun, operands) for dtype in dtypes]


def _late(name: str) -> Function:
    # Looked up on use, since older versions of JAX lack some of these.
    return lambda *args: getattr(lax, name)(*args)


def _anchored(fun: Function) -> Function:
    # XLA deletes a region that computes nothing, which would leave nothing to find on the host.
    return lambda *args: lax.rev(fun(*args), (0,))


def _pulled_back(fun: Function) -> Function:
    def pullback(x: Any) -> Any:
        out, back = jax.vjp(fun, x)
        return back(out)

    return pullback


def _elementwise() -> Iterator[list[Probe]]:
    for name in UNARY.split():
        yield _each(name, _anchored(_late(name)), VECTOR)
    for name in BINARY.split():
        yield _each(name, _late(name), VECTOR, VECTOR)
    for name in ("clamp", "fma", "fmuladd"):
        yield _each(name, _late(name), VECTOR, VECTOR, VECTOR)
    for name in ("and", "or", "xor"):
        yield _each(name, _late(f"bitwise_{name}"), VECTOR, VECTOR)
    for name in ("eq_to", "le_to", "lt_to"):
        yield _each(name, getattr(lax, f"{name}_p").bind, VECTOR, VECTOR)
    yield _each("not", lax.bitwise_not, VECTOR)
    yield _each("eq", jnp.equal, VECTOR, VECTOR, dtypes=KEYS)
    yield _each("ne", jnp.not_equal, VECTOR, VECTOR, dtypes=KEYS)
    yield _each("add_any", primitives.add_jaxvals_p.bind, VECTOR, VECTOR, dtypes=INEXACT)
    yield _each("regularized_incomplete_beta", lax.betainc, VECTOR, VECTOR, VECTOR)
    yield _each("polynomial", lambda x, *c: _late("polynomial")(x, c), VECTOR, *[SCALAR] * 3)
    yield _each("integer_pow", lambda x: lax.integer_pow(x, 3), VECTOR)
    yield _each("integer_pow", lambda x: x**-2, VECTOR, variant="negative", dtypes=INEXACT)
    yield _each("pow", lax.pow, VECTOR, Operand((8,), "int32"), variant="integer", dtypes=INEXACT)
    to_even = partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN)
    yield _each("round", to_even, VECTOR, variant="even", dtypes=FLOATS)
    yield _each("reduce_precision", lambda x: lax.reduce_precision(x, 3, 1), VECTOR, dtypes=FLOATS)
    for variant, which, cases in (("two", "bool", 2), ("three", "int32", 3)):
        operands = (Operand((8,), which), *[VECTOR] * cases)
        yield _each("select_n", lax.select_n, *operands, variant=variant, dtypes=EVERYTHING)
    for new in NUMBERS:
        others = [dtype for dtype in NUMBERS if dtype != new]
        convert = partial(lax.convert_element_type, new_dtype=new)
        yield _each("convert_element_type", convert, VECTOR, variant=new, dtypes=others)
    for new in ("uint8", "uint16", "uint32", "uint64", "int32", "float32"):
        cast = partial(_bitcast, new)
        others = [dtype for dtype in (*FLOATS, *INTEGERS) if dtype != new]
        yield _each("bitcast_convert_type", cast, VECTOR, variant=new, dtypes=others)


def _bitcast(new: str, x: Any) -> Any:
    ratio = jnp.dtype(new).itemsize // x.dtype.itemsize
    return lax.bitcast_convert_type(x.reshape(-1, ratio) if ratio > 1 else x, new)


def _shapes() -> Iterator[list[Probe]]:
    each = partial(_each, dtypes=EVERYTHING)
    yield each("broadcast_in_dim", lambda x: lax.broadcast(x, (4,)), VECTOR)
    yield each("broadcast_in_dim", lambda x: lax.broadcast(x, (4,)), SCALAR, variant="scalar")
    yield each("reshape", _anchored(lambda x: lax.reshape(x, (4, 16))), MATRIX)
    yield each("squeeze", _anchored(lambda x: lax.squeeze(x, (0,))), Operand((1, 8)))
    yield each("transpose", lambda x: lax.transpose(x, (2, 0, 1)), BATCH)
    yield each("rev", lambda x: lax.rev(x, (0,)), MATRIX)
    passing = lambda x: (x, x * 1, lax.rev(x, (0,)))  # noqa: E731
    yield _each("rev", passing, VECTOR, variant="passing", dtypes=tuple(PASS_CHECKS))
    yield each("slice", lambda x: lax.slice(x, (1, 0), (7, 8), (2, 1)), MATRIX)
    yield each("pad", lambda x, v: lax.pad(x, v, ((1, 2, 1), (-1, 0, 0))), MATRIX, SCALAR)
    yield each("concatenate", lambda *xs: lax.concatenate(xs, 0), MATRIX, MATRIX)
    yield each("split", lambda x: lax.split(x, (3, 5)), MATRIX)
    yield each("stack", lambda *xs: _late("stack")(xs), VECTOR, VECTOR)
    yield each("unstack", _late("unstack"), BATCH)
    yield each("tile", lambda x: _late("tile")(x, (2, 3)), MATRIX)
    yield each("copy", _anchored(lax.copy_p.bind), VECTOR)
    yield each("stop_gradient", _anchored(lambda x: lax.stop_gradient_p.bind(x)), VECTOR)
    yield each("name", _anchored(lambda x: checkpoint_name(x, "name")), VECTOR)
    yield each("optimization_barrier", _anchored(lax.optimization_barrier), VECTOR)
    yield each("empty", lambda x: lax.concatenate((x, lax.empty((8,), x.dtype)), 0), VECTOR)
    yield each("empty2", _after_empty2, VECTOR)
    yield _each("iota", lambda x: lax.concatenate((x, lax.iota(x.dtype, 8)), 0), VECTOR)


def _after_empty2(x: Any) -> Any:
    empty = primitives.empty2_p.bind(dtype=x.dtype, memory_space=jax.memory.Space.Device)
    return lax.concatenate((x, lax.broadcast(empty, (8,))), 0)


def _indexing() -> Iterator[list[Probe]]:
    rows = Operand((3, 8))
    updates = {"": "set", "-add": "add", "-sub": "subtract", "-mul": "multiply"}
    updates |= {"-min": "min", "-max": "max"}
    for index in ("int32", "int64"):
        # Wide indices decide the family only of what is less exotic than they are.
        dtypes = EVERYTHING if index == "int32" else ("float32", "int32", "bool")
        each = partial(_each, variant=index, dtypes=dtypes)
        one, many = Operand((), index), Operand((3,), index)
        yield each("dynamic_slice", lambda x, i: lax.dynamic_slice_in_dim(x, i, 3), MATRIX, one)
        overwrite = partial(lax.dynamic_update_slice_in_dim, axis=0)
        yield each("dynamic_update_slice", overwrite, MATRIX, rows, one)
        yield each("gather", lambda x, i: x[i], MATRIX, many)
        fill = partial(jnp.take_along_axis, axis=1)
        yield each("gather", fill, MATRIX, Operand((8, 2), index), variant=f"fill-{index}")
        for suffix, method in updates.items():
            yield each(f"scatter{suffix}", partial(_update, method), MATRIX, many, rows)


def _update(method: str, x: Any, index: Any, rows: Any) -> Any:
    return getattr(x.at[index], method)(rows)


def _reductions() -> Iterator[list[Probe]]:
    for name in ("sum", "prod", "max", "min", "and", "or", "xor"):
        yield _each(f"reduce_{name}", partial(getattr(lax, f"reduce_{name}"), axes=(0,)), MATRIX)
    for name in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"):
        yield _each(name, getattr(lax, name), MATRIX)
        fused = partial(_fused, getattr(lax, name))
        yield _each(name, fused, Operand((3, 3)), variant="fused", dtypes=FUSED)
    for name in ("argmax", "argmin"):
        for index, dtypes in (("int32", NUMBERS), ("int64", ("float32", "int32", "bool"))):
            find = partial(getattr(lax, name), axis=0, index_dtype=index)
            yield _each(name, find, MATRIX, variant=index, dtypes=dtypes)
    yield _each("reduce", lambda x, v: lax.reduce(x, v, _larger, (0,)), MATRIX, SCALAR)
    yield _each("sort", lax.sort, MATRIX)
    yield _each("sort", lax.sort_key_val, VECTOR, Operand((8,), "int32"), variant="pairs")
    yield _each("top_k", lambda x: lax.top_k(x, 3), MATRIX)
    yield _each("top_k", lambda x: lax.top_k(x, 3), Operand((8, 256)), variant="long")
    yield _each("approx_top_k", lambda x: lax.approx_max_k(x, 3), Operand((8, 256)), dtypes=FLOATS)

    window = {"window_dimensions": (2, 2), "window_strides": (2, 2), "padding": ((0, 0), (0, 0))}
    dense = {**window, "base_dilation": (1, 1), "window_dilation": (1, 1)}
    for name in (f"reduce_window_{kind}" for kind in ("sum", "max", "min")):
        windowed = partial(getattr(lax, f"{name}_p").bind, **dense)
        yield _each(name, windowed, MATRIX)
        yield _each(name, partial(_fused, windowed), MATRIX, variant="fused", dtypes=FUSED)
    general = partial(lax.reduce_window, computation=_larger, **window)
    yield _each("reduce_window", general, MATRIX, SCALAR)
    pool = partial(lax.reduce_window_max_p.bind, **dense)
    yield _each("select_and_scatter_add", _pulled_back(pool), MATRIX, dtypes=FLOATS)
    push = partial(_pushed_forward, pool)
    yield _each("select_and_gather_add", push, MATRIX, MATRIX, dtypes=FLOATS)


def _fused(fun: Function, x: Any) -> Any:
    # The device's passes may fuse a window with its neighbours, in a way that the host cannot run.
    return fun(x) * 3 + fun(x.T) * 3


def _pooling() -> Iterator[list[Probe]]:
    # A TPU has these for images, though not for the matrices above.
    images, window = Operand((8, 8, 8, 8)), (1, 2, 2, 1)

    def pool(x: Any) -> Any:
        ones = (1,) * x.ndim
        return lax.reduce_window_max_p.bind(
            x,
            window_dimensions=window,
            window_strides=window,
            padding=((0, 0),) * x.ndim,
            base_dilation=ones,
            window_dilation=ones,
        )

    each = partial(_each, variant="images", dtypes=FLOATS)
    yield each("select_and_scatter_add", _pulled_back(pool), images)
    yield each("select_and_gather_add", partial(_pushed_forward, pool), images, images)


def _larger(x: Any, y: Any) -> Any:
    return lax.max(x, y)


def _pushed_forward(fun: Function, x: Any, tangent: Any) -> Any:
    return jax.jvp(fun, (x,), (tangent,))


def _products() -> Iterator[list[Probe]]:
    large = Operand((256, 256))
    yield _each("dot_general", lax.dot, MATRIX, MATRIX)
    yield _each("dot_general", lax.dot, VECTOR, VECTOR, variant="vectors")
    yield _each("dot_general", lax.batch_matmul, BATCH, BATCH, variant="batch")
    # XLA's CPU backend hands only large products to a library.
    yield _each("dot_general", lax.dot, large, large, variant="large", dtypes=INEXACT)
    widen = partial(lax.dot, preferred_element_type="float32")
    yield _each("dot_general", widen, MATRIX, MATRIX, variant="widen", dtypes=FLOATS[1:5])
    yield _each("ragged_dot_general", lax.ragged_dot, MATRIX, BATCH, Operand((2,), "int32"))
    sizes, narrow = Operand((2,), "int64"), ("float32",)
    yield _each(
        "ragged_dot_general", lax.ragged_dot, MATRIX, BATCH, sizes, variant="int64", dtypes=narrow
    )
    for rank in (1, 2):
        convolve = partial(lax.conv, window_strides=(1,) * rank, padding="SAME")
        image, kernel = Operand((1, 2, *[8] * rank)), Operand((2, 2, *[3] * rank))
        yield _each("conv_general_dilated", convolve, image, kernel, variant=f"{rank}d")
    for kind in ("fft", "ifft", "rfft", "irfft", "fft2"):
        dtypes = ("float32", "float64") if kind == "rfft" else ("complex64", "complex128")
        yield _each("fft", getattr(jnp.fft, kind), MATRIX, variant=kind, dtypes=dtypes)


def _large() -> Iterator[list[Probe]]:
    # The device's passes see host regions too, and swap in kernels of their own at some sizes.
    each = partial(_each, variant="large", dtypes=("float32", "bfloat16", "int32"))
    table, index = Operand((1024, 2048)), Operand((512,), "int32")
    yield each("top_k", lambda x: lax.top_k(x, 8), table)
    yield each("top_k", lambda x: lax.top_k(x, 200), Operand((65536,)), variant="many")
    yield each("approx_top_k", lambda x: lax.approx_max_k(x, 8), table)
    yield each("sort", lax.sort, table)
    yield each("cumsum", lax.cumsum, table)
    yield each("argmax", lambda x: lax.argmax(x, 1, "int32"), table)
    yield each("gather", lambda x, i: x[i], table, index)
    yield each("scatter-add", partial(_update, "add"), table, index, Operand((512, 2048)))
    yield each("fft", jnp.fft.fft, table, dtypes=("complex64",))


def _linalg() -> Iterator[list[Probe]]:
    each = partial(_each, dtypes=("float32", "bfloat16", "float16", "float64", *INEXACT[-2:]))
    for name in ("cholesky", "eig", "eigh", "hessenberg", "lu", "qr", "schur", "svd"):
        yield each(name, getattr(linalg, name), MATRIX)
    yield each("tridiagonal", linalg.tridiagonal, MATRIX)
    yield each("eig", jnp.linalg.eigvals, MATRIX, variant="values")
    yield each("svd", partial(linalg.svd, compute_uv=False), MATRIX, variant="values")
    yield each("qr", partial(linalg.qr, pivoting=True), MATRIX, variant="pivoting")
    yield each("geqrf", partial(jnp.linalg.qr, mode="raw"), MATRIX)
    yield each("householder_product", linalg.householder_product, MATRIX, VECTOR)
    yield each("ormqr", linalg.ormqr, MATRIX, VECTOR, MATRIX)
    yield each("cholesky_update", linalg.cholesky_update, MATRIX, VECTOR)
    yield each("symmetric_product", linalg.symmetric_product, MATRIX, MATRIX)
    yield each("triangular_solve", linalg.triangular_solve, MATRIX, MATRIX)
    yield each("triangular_solve", linalg.triangular_solve, BATCH, BATCH, variant="batch")
    yield each("tridiagonal_solve", linalg.tridiagonal_solve, VECTOR, VECTOR, VECTOR, MATRIX)
    permute = partial(linalg.lu_pivots_to_permutation, permutation_size=8)
    yield _each("lu_pivots_to_permutation", permute, VECTOR, dtypes=("int32",))
    yield each("custom_linear_solve", _linear_solve, VECTOR, VECTOR)


def _linear_solve(diagonal: Any, b: Any) -> Any:
    return lax.custom_linear_solve(lambda x: diagonal * x, b, lambda _, y: y / diagonal)


def _control() -> Iterator[list[Probe]]:
    each = partial(_each, dtypes=EVERYTHING)
    flip = partial(lax.rev, dimensions=(0,))
    yield each("scan", lambda c, xs: lax.scan(lambda c, x: (flip(x), c), c, xs), VECTOR, MATRIX)
    yield each("while", lambda x, n: lax.fori_loop(0, n, lambda _, y: flip(y), x), VECTOR, COUNT)
    yield each("cond", lambda x, flag: lax.cond(flag, flip, lambda y: y, x), VECTOR, FLAG)
    yield _each("scan", jax.grad(_running_sums), MATRIX, variant="gradient", dtypes=("float32",))
    yield _each("while", _while_flag, Operand((8,)), variant="flag", dtypes=("bool",))
    yield _each("platform_index", _by_platform, VECTOR, dtypes=("float32",))


def _running_sums(rows: Any) -> Any:
    _, sums = lax.scan(lambda total, row: (total + row, total), rows[0], rows)
    return jnp.sin(sums).sum()


def _while_flag(flags: Any) -> Any:
    return lax.while_loop(jnp.all, jnp.logical_not, flags)


def _by_platform(x: Any) -> Any:
    return lax.platform_dependent(x, cpu=lax.sin, default=lax.cos)


def _random() -> Iterator[list[Probe]]:
    each = partial(_each, dtypes=(*KEYS, "key:unsafe_rbg"))
    rate = Operand((8,), "float32")
    for impl, words in (("threefry2x32", 2), ("rbg", 4)):
        seed = partial(random.key, impl=impl)
        yield _each("random_seed", seed, SCALAR, variant=impl, dtypes=("int32", "uint32", "int64"))
        wrap = _anchored(partial(random.wrap_key_data, impl=impl))
        yield _each("random_wrap", wrap, Operand((8, words)), variant=impl, dtypes=("uint32",))
    for bits in ("uint8", "uint16", "uint32", "uint64"):
        yield each(
            "random_bits", partial(random.bits, shape=(8,), dtype=bits), SCALAR, variant=bits
        )
    yield each("random_split", random.split, SCALAR)
    yield each("random_fold_in", random.fold_in, SCALAR, Operand((), "uint32"))
    yield each("random_unwrap", _anchored(random.key_data), VECTOR)
    yield each("random_clone", _anchored(random.clone), VECTOR)
    gammas = jax.vmap(random.gamma, in_axes=(None, 0))
    yield each("random_gamma", gammas, SCALAR, Operand((4, 4), "float32"), variant="batch")
    yield each("random_poisson", random.poisson, SCALAR, rate)
    for dtype in ("float32", "float64"):
        gamma = partial(random.gamma, dtype=dtype)
        yield each("random_gamma", gamma, SCALAR, Operand((8,), dtype), variant=dtype, dtypes=KEYS)
    yield _each("random_gamma_grad", _gamma_slope, VECTOR, variant="jvp", dtypes=FLOATS)
    yield _each("threefry2x32", threefry2x32_p.bind, *[VECTOR] * 4, dtypes=("uint32",))
    for bits in ("uint8", "uint16", "uint32", "uint64"):
        generate = partial(lax.rng_bit_generator, shape=(8,), dtype=bits)
        yield _each("rng_bit_generator", generate, Operand((4,)), variant=bits, dtypes=("uint32",))


def _gamma_slope(shape: Any) -> Any:
    return _pushed_forward(partial(random.gamma, random.key(0), dtype=shape.dtype), shape, shape)
