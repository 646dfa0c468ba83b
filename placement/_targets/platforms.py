"""What differs between platforms. The passes and the runtime read these fields, not its name."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Literal

Name = Literal["cpu", "gpu", "tpu"]


@dataclass(frozen=True, kw_only=True)
class Platform:
    """One kind of device. Each default is the answer that needs no special care."""

    jax_name: str
    # What users call it in `rehearse=` and `target=`.
    name: Name
    # False if device and host are one. Then `compute_on` runs inline and supports everything, a
    # callback gets its own copies of its operands, and the compiler ignores barriers.
    is_accelerator: bool = False
    # The prefix of its files in `tables`. Without any, nothing is known to work in a host region.
    table: str = ""
    # Decompositions that it has, but not with this algorithm, or not with pivoting.
    missing_variants: frozenset[tuple[str, object]] = frozenset()
    # The XLA flag that says how long a device waits in a collective before it aborts the process.
    collective_timeout_flag: str = ""

    # A program may go on with undefined values after a callback has raised.
    ignores_exceptions: bool = False
    # A callback's exception frees buffers that a host region or a copy may still be using.
    raises_unsafely: bool = False
    # A program's host work runs from the thread that calls it, so the call blocks until then.
    calls_back_from_caller: bool = False
    # Its client refuses to be used from the thread of one of its callbacks.
    bars_callback_threads: bool = False
    # The compiler fuses a callback with a slice or an update beside it, and aborts on its token.
    fuses_callbacks: bool = False
    # Values narrower than a byte do not cross correctly.
    loses_sub_byte_values: bool = False
    # Complex and 64-bit values do not cross correctly.
    loses_wide_values: bool = False
    # It converts a 2-bit array only if the last two sizes of that are multiples of this.
    two_bit_tile: int = 0
    # How many host transfers one program may hold, or 0 for any number.
    most_transfers: int = 0

    # jaxlib's LAPACK kernels can be registered for its host regions.
    takes_lapack: bool = False
    # Primitives and families that compile in a host region, but lose a NaN there.
    loses_nan_in: frozenset[tuple[str, str]] = frozenset()
    # A host region keeps pinned copies of its operands and results while its program is loaded.
    pins_region_buffers: bool = False
    # The operands of a host region must be row-major, and sharded alike.
    needs_plain_operands: bool = False
    # Host code needs the edits of `repairs.ask_for_host_code`.
    miscompiles_host_code: bool = False
    # The compiler option without which no device work runs beside a host region or a copy.
    overlap_option: str = ""
    # The pass that then holds large copies back until the work that they should run beside is over.
    pass_against_overlap: str = ""

    # It copies any window of an array in host memory, in place and beside its other work.
    copies_windows: bool = False
    # A region's result goes straight to host memory only if the program returns it directly.
    detours_results: bool = False
    # Model code is cut into phases like an optimizer. Its figures were measured that way.
    streams_models: bool = False
    # It slices a stack in host memory only into whole tiles.
    slices_only_tiles: bool = False
    # The compiler fails if one value is returned into two donated buffers.
    fails_on_equal_donations: bool = False


CPU = Platform(
    jax_name="cpu",
    name="cpu",
    collective_timeout_flag="xla_cpu_collective_call_terminate_timeout_seconds",
)

TPU = Platform(
    jax_name="tpu",
    name="tpu",
    is_accelerator=True,
    table="tpu",
    missing_variants=frozenset(
        {("qr", True), ("eigh", "QR"), ("svd", "QR"), ("svd", "DIVIDE_AND_CONQUER")}
    ),
    ignores_exceptions=True,
    bars_callback_threads=True,
    loses_sub_byte_values=True,
    loses_wide_values=True,
    two_bit_tile=128,
    most_transfers=65_535,
    streams_models=True,
    slices_only_tiles=True,
    fails_on_equal_donations=True,
)

# What holds for XLA's GPU runtime, whoever makes the GPU.
_ANY_GPU = Platform(
    jax_name="gpu",
    name="gpu",
    is_accelerator=True,
    collective_timeout_flag="xla_gpu_first_collective_call_terminate_timeout_seconds",
    raises_unsafely=True,
    calls_back_from_caller=True,
    fuses_callbacks=True,
    loses_sub_byte_values=True,
    pins_region_buffers=True,
)

CUDA = dataclasses.replace(
    _ANY_GPU,
    jax_name="cuda",
    table="gpu",
    takes_lapack=True,
    # `tests/gpu/test_special_values.py` finds such operations.
    loses_nan_in=frozenset({("pow", "complex64"), ("pow", "complex128")}),
    needs_plain_operands=True,
    miscompiles_host_code=True,
    overlap_option="xla_gpu_enable_latency_hiding_scheduler",
    pass_against_overlap="scheduler-memory-fencing",
    copies_windows=True,
    detours_results=True,
)

_KNOWN = CPU, CUDA, TPU
# The platform that a user means by each name, unless another with that name is at hand.
BY_USERS_NAME = {platform.name: platform for platform in (CPU, CUDA, TPU)}
CHOICES = (*BY_USERS_NAME, None)


@functools.cache
def named(jax_name: str) -> Platform:
    """The platform that JAX lowers for under this name. An unknown one is taken for a GPU."""
    for platform in _KNOWN:
        if platform.jax_name == jax_name:
            return platform
    return dataclasses.replace(_ANY_GPU, jax_name=jax_name)
