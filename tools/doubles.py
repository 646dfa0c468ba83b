"""Test doubles of the GPU's and the TPU's callback runtime, on a CPU.

    python -m tools.doubles tpu script.py    # also `-c TEXT` or `-m MODULE`

With a double installed, `placement` takes the CPU for that accelerator, and callbacks run under the
accelerator's rules. The rules were read from the source of JAX and XLA, not seen on hardware.

| Rule | GPU | TPU |
| --- | --- | --- |
| thread | the caller's, unless `PJRT_GPU_ENABLE_ASYNC_DISPATCH=1` | one of the runtime's |
| the call returns | after the last callback, unless that is set | at once |
| arguments | copies that cannot be made writable | the same |
| results | must have exactly their types | the same, after JAX has narrowed 64-bit ones |
| a raise | fails the program, or aborts beside a host region | is ignored: results are garbage |
| types narrower than a byte | an odd last element is garbage | refused |
| complex or 64-bit operands | cross | refused inside `shard_map` |
| JAX's own CPU backend | absent | absent |
"""

import functools
import operator
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import jax.extend.backend
import numpy as np
from jax._src import compiler, xla_bridge  # noqa: TID251
from jax._src.interpreters import mlir  # noqa: TID251
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir as public_mlir

from placement._compat import lowering, wrappers
from placement._host import clients, interrupts
from placement._targets.target import Target
from tools import hidden_callbacks, launch

KINDS = {"gpu": "cuda", "tpu": "tpu"}
RUNTIME_THREAD = "tpu-runtime"
installed: str | None = None
# The exceptions that the TPU's double has ignored.
ignored: list[BaseException] = []

_type_of = operator.attrgetter("shape", "dtype")

Callback = Callable[..., Sequence[Any]]


def install(kind: str) -> None:
    """Call it before JAX has started a backend. It lasts for the life of the process."""
    global installed
    installed = kind
    # As on the hardware, `JAX_PLATFORMS=cuda,cpu` keeps the CPU backend.
    keeps_cpu = os.environ.get("JAX_PLATFORMS", "").endswith(",cpu")
    # The library finds a TPU by the name of its backend.
    name = "tpu" if kind == "tpu" else "double"
    jax.extend.backend.register_backend_factory(name, xla_bridge.make_cpu_client)
    jax.config.update("jax_platforms", f"{name},cpu" if keeps_cpu else name)
    is_async = kind == "tpu" or os.environ.get("PJRT_GPU_ENABLE_ASYNC_DISPATCH") == "1"
    jax.config.update("jax_cpu_enable_async_dispatch", is_async)

    wrappers.prepare_for_marks()  # The double must see a module as the library leaves it.
    resolve, emit, lower = (
        Target.resolve,
        public_mlir.emit_python_callback,
        mlir.lower_jaxpr_to_module,
    )
    results_of: dict[int, dict[int, Sequence[Any]]] = {}

    def resolving(real: str, rehearse: str | None = None) -> Target:
        # JAX code in a Python body does run on a CPU.
        is_double = real == "cpu" and not clients.current_depth()
        return resolve(KINDS[kind] if is_double else real, rehearse)

    def emitting(
        ctx: Any, fun: Any, token: Any, args: Any, ins: Any, outs: Any, **rest: Any
    ) -> Any:
        if clients.current_depth():
            return emit(ctx, fun, token, args, ins, outs, **rest)
        if kind == "tpu":
            return _emit_for_tpu(emit, ctx, fun, token, args, ins, outs, **rest)
        values, token_out, wrapper = emit(ctx, fun, token, args, ins, outs, **rest)
        registered = ctx.module_context.host_callbacks
        results_of.setdefault(id(registered), {})[len(registered) - 1] = bool(token), outs
        return values, token_out, wrapper

    def lowering_a_module(*args: Any, **options: Any) -> Any:
        lowered = lower(*args, **options)
        registered = lowered.host_callbacks
        found = results_of.pop(id(registered), {})
        racing = _beside_regions(lowered.module) if found else ()
        for index, (has_token, outs) in found.items():
            rules = index in racing, registered[index], has_token, [*map(_type_of, outs)]
            registered[index] = functools.partial(_on_gpu, *rules)
        return lowered

    Target.resolve = resolving
    compiler.backend_compile_and_load = functools.partial(
        _compile, compiler.backend_compile_and_load
    )
    public_mlir.emit_python_callback, mlir.lower_jaxpr_to_module = emitting, lowering_a_module
    for _ in range(8 * (kind == "tpu")):
        # Some Pythons start no thread at exit, when callbacks may still be pending.
        threading.Thread(target=_serve, name=RUNTIME_THREAD, daemon=True).start()


# An operand that no callback is given.
_BALLAST = jax.core.ShapedArray((2048,), np.float32)


def _emit_for_tpu(
    emit: Any, ctx: Any, fun: Any, token: Any, args: Any, ins: Any, outs: Any, **rest: Any
) -> Any:
    """As on a TPU, JAX's wrapper stays around `fun`, and each result is received by itself."""
    _check_tpu_types(ins, outs, bool(lowering.manual_axes(ctx)))
    # A CPU client runs a program on the caller's thread unless it has a thousand operations.
    steps = stablehlo.iota(ir.RankedTensorType.get(_BALLAST.shape, ir.F32Type.get()), 0)
    args, avals = [*args, stablehlo.multiply(steps, steps)], [*ins, _BALLAST]
    inner = ctx.replace(avals_in=avals)
    values, token_out, wrapper = emit(inner, fun, token, args, avals, outs, **rest)
    ctx.module_context.host_callbacks[-1] = _hidden
    block = ir.InsertionPoint.current.block
    call = block.operations[len(block.operations) - 1]
    tokens = [None] * bool(token)
    operands, results = list(map(_type_of, ins)), list(map(_type_of, outs))
    run = functools.partial(_on_tpu, wrapper, bool(token), results)
    hidden_callbacks.redirect(call, run, [*tokens, *operands], [*tokens, *results])
    pairs = [stablehlo.OptimizationBarrierOp([x, stablehlo.create_token()]) for x in values]
    return [pair.results[0] for pair in pairs], token_out, None


def _hidden() -> None:
    """Stands for a callback in a module's list of them, so that JAX awaits the program's token."""


def _compile(original: Any, backend: Any, module: Any, on: Any, options: Any, calls: Any) -> Any:
    are_hidden = all(callback is _hidden for callback in calls)
    return original(backend, module, on, options, () if are_hidden else calls)


# How many elements fit in a byte, for the types of which more than one does.
_PER_BYTE = {"int2": 4, "uint2": 4, "int4": 2, "uint4": 2, "float4_e2m1fn": 2}
_PER_BYTE = {np.dtype(getattr(jax.numpy, name)): count for name, count in _PER_BYTE.items()}


# The shielded functions stand for native code, in which Python cannot raise `KeyboardInterrupt`.
@interrupts.shielded
def _copied(x: np.ndarray) -> np.ndarray:
    if x.size % _PER_BYTE.get(x.dtype, 1):
        x = x.copy()
        x.reshape(-1)[-1] = x.reshape(-1)[-1] == 0
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


@interrupts.shielded
def _called(fun: Callback, has_token: bool, types: Sequence[Any], args: Sequence[Any]) -> Any:
    results = fun(*args[:has_token], *map(_copied, args[has_token:]))
    if (found := list(map(_type_of, results[has_token:]))) != types:
        _abort(f"a callback returned {found} for {types}")
    return *results[:has_token], *map(_copied, results[has_token:])


@interrupts.shielded
def _on_gpu(racing: bool, fun: Callback, has_token: bool, types: Any, *args: Any) -> Any:
    try:
        return _called(fun, has_token, types, args)
    except BaseException as error:
        if racing:
            _abort(f"a callback raised {error!r} while a host region may be running")
        raise


_jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()


def _serve() -> None:
    while True:
        job, answers = _jobs.get()
        try:
            answers.put(job())
        except BaseException as error:
            ignored.append(error.with_traceback(None))
            answers.put(None)
        del job


@interrupts.shielded
def _on_tpu(fun: Callback, has_token: bool, types: Sequence[Any], *args: Any) -> Any:
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
    _jobs.put((functools.partial(_called, fun, has_token, types, args), answers))
    if (results := answers.get()) is not None:
        return results
    return *args[:has_token], *(np.full(shape, -77).astype(dtype) for shape, dtype in types)


def _check_tpu_types(operands: Sequence[Any], results: Sequence[Any], is_manual: bool) -> None:
    for aval in (*operands, *results):
        if aval.dtype in _PER_BYTE:
            raise RuntimeError(f"The TPU compiler aborts on a host transfer of {aval}.")
    for aval in operands if is_manual else ():
        if aval.dtype.kind == "c" or aval.dtype.itemsize == 8:
            raise RuntimeError(f"The TPU compiler crashes on a send of {aval} in `shard_map`.")


def _abort(problem: str) -> None:
    print(f"The double aborts: {problem}", file=sys.stderr, flush=True)
    os.abort()


def _beside_regions(module: Any) -> set[int]:
    """The callbacks that XLA is free to run between the start and the end of a host region."""
    functions, racing = mlir.ir.SymbolTable(module.operation), set()

    def blocks_of(op: Any) -> Iterator[Any]:
        holder = functions[op.attributes["callee"].value] if op.name == "func.call" else op
        return (block for region in holder.regions for block in region.blocks)

    def visit(block: Any) -> tuple[bool, set[int], set[Any]]:
        """Whether it has a region, its callbacks, and all the values that it reads."""
        ops, maker, read = [], {}, set()
        for number, view in enumerate(block.operations):
            op, text = view.operation, _attributes(view.operation)
            is_region = op.name == "func.call" and '_xla_compute_type = "host"' in text
            inner = [visit(nested) for nested in blocks_of(op)]
            calls = set().union(*(found for _, found, _ in inner))
            if "python_cpu_callback" in text:
                calls.add(op.attributes["mhlo.backend_config"]["index"].value)
            operands = set(op.operands).union(*(values for _, _, values in inner))
            before = 1 << number
            for value in operands & maker.keys():
                before |= maker[value]
            maker.update(dict.fromkeys(op.results, before))
            ops.append((number, before, is_region or any(found for found, _, _ in inner), calls))
            read |= operands
        regions = [(number, before) for number, before, has_region, _ in ops if has_region]
        for number, before, _, calls in ops:
            if calls and any(
                not (before >> n & 1 or theirs >> number & 1) for n, theirs in regions
            ):
                racing.update(calls)
        return bool(regions), set().union(*(calls for *_, calls in ops)), read

    with module.context:
        visit(functions["main"].entry_block)
    return racing


def _attributes(op: Any) -> str:
    names = ("mhlo.frontend_attributes", "call_target_name")
    return "".join(str(op.attributes[name]) for name in names if name in op.attributes)


def main() -> None:
    kind, *arguments = sys.argv[1:]
    # Those who import this module must see the state of the one that is running.
    from tools import doubles

    doubles.install(kind)
    launch.run(*arguments)


if __name__ == "__main__":
    main()
