"""Calls of JAX's own functions: the name of each, and its arguments."""

import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import jax.scipy
import numpy as np
from jax import lax

_random = np.random.default_rng(0)
V = _random.uniform(0.1, 0.9, 6).astype(np.float32)
W = _random.normal(size=6).astype(np.float32)
M = _random.normal(size=(4, 4)).astype(np.float32)
TALL = _random.normal(size=(4, 3)).astype(np.float32)
IMAGE = _random.normal(size=(1, 2, 4, 4)).astype(np.float32)
SPD = M @ M.T + 4 * np.eye(4, dtype=np.float32)
Z = (V + 1j * W).astype(np.complex64)
INTS = np.array([3, 1, 4, 1, 5, 0], np.int32)
MASK = W > 0
ODD = np.array([np.nan, np.inf, -np.inf, -0.0, 1.5, -2.5], np.float32)
EMPTY = np.zeros((0, 3), np.float32)
KEY = jax.random.key(7)
WEAK = jnp.asarray(0.5)


@dataclass(frozen=True)
class Call:
    name: str
    args: tuple
    kwargs: dict = field(default_factory=dict)

    @property
    def function(self):
        return functools.reduce(getattr, self.name.split("."), jax)


def _each(module, names, *args, **kwargs):
    return [Call(f"{module}.{name}", args, kwargs) for name in names.split()]


_numpy, _linalg, _lax, _nn, _draw, _special, _scipy = (
    functools.partial(_each, module)
    for module in ("numpy", "numpy.linalg", "lax", "nn", "random", "scipy.special", "scipy")
)

CALLS = [
    *_numpy("sin arccos log1p sqrt sinc i0 cumsum cumprod diff sort argsort flip median", V),
    *_numpy("exp negative square tanh asarray", WEAK),
    *_numpy("cos floor", 2.5),
    *_numpy("multiply maximum", WEAK, 3),
    *_numpy("add power", V.astype(np.float16), WEAK),
    *_numpy("mean prod", V.astype(jnp.bfloat16)),
    *_numpy("isnan isfinite signbit nan_to_num nanmax nanargmin rint", ODD),
    *_numpy("abs angle conj real var", Z),
    *_numpy("frexp modf gradient", W),
    *_numpy("arctan2 logaddexp outer convolve dot polyval cov", V, W),
    *_numpy("divmod gcd left_shift true_divide isin", INTS, INTS[::-1] + 1),
    *_numpy("invert bitwise_count unpackbits", INTS.astype(np.uint8)),
    *_numpy("any count_nonzero packbits logical_not", MASK),
    *_numpy("trace tril diag transpose ravel zeros_like", M),
    *_numpy("sum", EMPTY, axis=0),
    *_numpy("copy", EMPTY),
    *_numpy("argmax std", M, axis=1, keepdims=True),
    *_numpy("matmul kron", M, TALL),
    *_numpy("concatenate stack", [V, W]),
    *_numpy("split repeat roll partition", W, 2),
    *_numpy("unique nonzero", INTS, size=4),
    *_numpy("bincount", INTS, length=6),
    *_numpy("histogram", V, bins=3),
    *_numpy("einsum", "ij,jk->ki", M, TALL),
    *_numpy("where", MASK, V, 0),
    *_numpy("take", V, INTS),
    *_numpy("searchsorted", np.sort(V), W),
    *_numpy("interp", W, np.sort(V), V),
    *_numpy("pad", V, 2, mode="reflect"),
    *_numpy("astype", V * 100, np.int8),
    *_numpy("meshgrid", V, W),
    *_numpy("arange eye", 3),
    *_numpy("linspace", WEAK, 1, 5),
    *_numpy("full", (2, 2), 1.5),
    *_numpy("fft.fft fft.irfft", Z),
    *_numpy("fft.rfft2", M),
    *_linalg("cholesky eigh inv slogdet", SPD),
    *_linalg("eig eigvals det norm", M),
    *_linalg("qr svd pinv", TALL),
    *_linalg("solve lstsq", SPD, TALL),
    *_special("erf erfinv gammaln digamma logit ndtr i1e entr logsumexp", V),
    *_special("xlogy rel_entr", V, V + 1),
    *_scipy("linalg.expm linalg.lu linalg.schur linalg.hessenberg linalg.sqrtm", SPD / 8),
    *_scipy("linalg.solve_triangular linalg.block_diag", SPD, TALL),
    *_scipy("linalg.toeplitz fft.dct integrate.trapezoid stats.rankdata", W),
    *_scipy("stats.norm.logpdf stats.cauchy.cdf stats.laplace.pdf", W),
    *_scipy("stats.poisson.logpmf", INTS, 2.0),
    *_scipy("stats.multivariate_normal.logpdf", M[0], M[1], SPD),
    *_scipy("signal.convolve2d signal.fftconvolve", M, TALL),
    *_scipy("ndimage.map_coordinates", M, [3 * V, V], order=1),
    *_scipy("sparse.linalg.cg", SPD, M[0]),
    *_lax("rsqrt cummax cumlogsumexp stop_gradient optimization_barrier", V),
    *_lax("neg", WEAK),
    *_lax("clz population_count", INTS),
    *_lax("complex nextafter rem sort_key_val", V, W),
    *_lax("top_k approx_max_k integer_pow", W, 3),
    *_lax("bitcast_convert_type convert_element_type", V * 9, np.uint8),
    *_lax("reduce_precision", W, 5, 4),
    *_lax("iota", np.int16, 4),
    *_lax("clamp select_n", INTS % 2, INTS, INTS + 1),
    *_lax("dynamic_slice", M, (INTS[1], 2), (2, 2)),
    *_lax("dynamic_update_slice", M, TALL[:2], (INTS[1], 0)),
    *_lax("conv", IMAGE, IMAGE[..., :2, :2], (1, 1), "SAME"),
    *_lax("reduce_window", M, -np.inf, lax.max, (2, 2), (1, 1), "VALID"),
    *_lax("associative_scan", jnp.add, W),
    *_lax("map", jnp.sum, M),
    *_lax("scan", lambda total, x: (total + x, total), 0.0, W),
    *_lax("fori_loop", 0, INTS[0], lambda i, x: x * 2 + i, WEAK),
    *_lax("while_loop", lambda x: x.sum() < 50, lambda x: x * 2, V),
    *_lax("cond", MASK[0], jnp.sin, jnp.cos, WEAK),
    *_lax("switch", INTS[1], [jnp.sin, jnp.cos, jnp.exp], V),
    *_lax("linalg.tridiagonal linalg.lu", SPD),
    *_nn("relu relu6 gelu silu elu selu softplus sigmoid log_sigmoid leaky_relu mish glu", W),
    *_nn("softmax log_softmax standardize", M, axis=0),
    *_nn("hard_tanh squareplus", WEAK),
    *_nn("one_hot", INTS, 6),
    *_nn("dot_product_attention", IMAGE, IMAGE, IMAGE, is_causal=True),
    *_draw("key PRNGKey", INTS[0]),
    *_draw("split key_data clone", KEY),
    *_draw("fold_in permutation", KEY, 5),
    *_draw("bits uniform normal exponential gumbel laplace cauchy rademacher", KEY, (5,)),
    *_draw("logistic", jax.random.key(7, impl="rbg"), (5,)),
    *_draw("triangular", jax.random.PRNGKey(7), 0.0, V, 1.0),
    *_draw("bernoulli categorical geometric rayleigh choice", KEY, V),
    *_draw("randint", KEY, (5,), 0, 100),
    *_draw("truncated_normal", KEY, -V, V),
    *_draw("multivariate_normal", KEY, M[0], SPD),
]
