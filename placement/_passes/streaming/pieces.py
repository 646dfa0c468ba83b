"""Primitives that read or write a piece of an array in host memory, where that array is.

Unlike JAX's own operations, they take such an array together with indices in device memory. An
index that is out of bounds means the nearest one inside. `_lower/copies.py` lowers them.

On CUDA, a write into an array that is in host memory already takes its values from device memory,
with no store before it. That compiler follows each store to its fetches, and if it reaches one
fetch twice, it moves the work after that fetch to the host.
"""

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive

from placement._compat.updates import Update

# One layer of a stack, with a first axis of size 1, and the stack with one such layer replaced.
layer_p = Primitive("read_layer")
with_layer_p = Primitive("write_layer")
layer_p.def_abstract_eval(lambda stack, _: stack.update(shape=(1, *stack.shape[1:])))
with_layer_p.def_abstract_eval(lambda stack, _, __: stack)

# The same without that first axis, as a scan slices and stacks. `step_p` has the parameter `aval`.
step_p = Primitive("read_step")
with_step_p = Primitive("write_step")
step_p.def_abstract_eval(lambda _, __, aval: aval)
with_step_p.def_abstract_eval(lambda stack, *_, **__: stack)

# Applies the `Update` in its parameter `update` to an array, in place. The next operands are those
# of that update. If one more follows, the array is a stack, and that is the index of the step.
update_p = Primitive("write_rows")
update_p.def_abstract_eval(lambda array, *_, update: array)


def update_of(write: JaxprEqn) -> Update:
    return write.params["update"]


# A copy of an array in either memory, stored in host memory in pieces along the parameter `axis`.
# Its type is the parameter `aval`.
refill_p = Primitive("store_in_pieces")
refill_p.def_abstract_eval(lambda _, axis, aval: aval)

INDEX = ShapedArray((), np.int32)
# `scale * count + offset`, from its operand `count` and its other two parameters.
index_p = Primitive("index")
index_p.def_abstract_eval(lambda _, scale, offset: INDEX)

# A value of the type in its parameter `aval`, which is overwritten before anything depends on it.
blank_p = Primitive("blank")
blank_p.def_abstract_eval(lambda aval: aval)
