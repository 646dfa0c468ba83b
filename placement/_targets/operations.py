"""What holds for an operation on every platform."""

import jax

from placement._compat import jaxprs as compat
from placement._compat.jaxprs import Equation

# fmt: off
ELEMENTWISE = frozenset({
    "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh",
    "broadcast_in_dim", "cbrt", "ceil", "clamp", "complex", "conj", "convert_element_type", "copy",
    "cos", "cosh", "div", "eq", "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt", "imag",
    "integer_pow", "is_finite", "le", "log", "log1p", "log2", "logistic", "lt", "max", "min", "mul",
    "name", "ne", "neg", "not", "one_minus_square", "or", "pow", "real", "reduce_precision", "rem",
    "round", "rsqrt", "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical",
    "sign", "sin", "sinh", "sqrt", "square", "stage", "stop_gradient", "sub", "tan", "tanh", "xor",
})

# One pass over the data, which costs the host about as much as receiving it.
CHEAP = ELEMENTWISE | {
    "argmax", "argmin", "bitcast_convert_type", "concatenate", "dynamic_slice",
    "dynamic_update_slice", "expand_dims", "gather", "iota", "pad", "reduce_and", "reduce_max",
    "reduce_min", "reduce_or", "reduce_prod", "reduce_sum", "reshape", "rev", "slice", "split",
    "squeeze", "stack", "tile", "transpose", "unstack",
}

_ANNOTATIONS = frozenset({
    "layout_constraint", "mesh_cast", "pvary", "reduced_vary_cast", "reshard",
    "sharding_constraint",
})

_BOUND_TO_DEVICE = frozenset({
    "buffer_callback", "compute_on", "custom_partitioning", "device_put", "dim_as_value",
    "pallas_call", "placement_python", "pure_callback", "shard_alike", "shard_map",
})
# fmt: on


def is_annotation(eqn: Equation) -> bool:
    """Whether `eqn` returns its operands and only says where they are. The host ignores that."""
    if eqn.primitive.name == "device_put":
        return all(d is None or isinstance(d, jax.memory.Space) for d in eqn.params["devices"])
    return eqn.primitive.name in _ANNOTATIONS


def is_bound_to_device(eqn: Equation) -> bool:
    """Whether `eqn` needs the running program: an effect, a collective, a kernel, a token."""
    if is_annotation(eqn):
        return False
    return (
        bool(eqn.effects)
        or eqn.primitive.name in _BOUND_TO_DEVICE
        or "axis_name" in eqn.params
        or not all(compat.is_array(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    )
