"""The precision of matrix products on the host, which lacks most dot algorithms."""

from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

# The algorithms that compile in a host region.
_IN_A_REGION = frozenset({"BF16_BF16_F32", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6"})
# The algorithms that change what a CPU computes.
_ON_A_CPU = _IN_A_REGION | {"F16_F16_F16", "F64_F64_F64"}


def precision_on_host(precision: object) -> object:
    """An equation's `precision`, or full precision in place of an algorithm that a CPU lacks."""
    is_algorithm = isinstance(precision, (DotAlgorithm, DotAlgorithmPreset))
    if is_algorithm and getattr(precision, "name", None) not in _ON_A_CPU:
        return Precision.HIGHEST, Precision.HIGHEST
    return precision


def default_precision_on_host(setting: str | None) -> str | None:
    """The same for a value of `jax.default_matmul_precision`."""
    if setting in DotAlgorithmPreset.__members__ and setting not in _ON_A_CPU:
        return "highest"
    return setting


def works_under_compute_on(precision: object) -> bool:
    if not isinstance(precision, DotAlgorithmPreset):
        return True
    return precision.name in _IN_A_REGION or precision.name not in _ON_A_CPU
