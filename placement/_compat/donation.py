"""Donation in programs that use both memories."""

import collections
from typing import Any

from jax._src.interpreters import mlir

from placement._compat.lowering import Context


def donate_within_memories(ctx: Context) -> None:
    """Pair each donated argument of the module with a result in the same memory.

    Without `out_shardings` JAX pairs them by shape and dtype alone, and a host buffer that is
    reused for a result on the device aborts the process.
    """
    if ctx.module_context.all_default_mem_kind:
        return
    main: Any = ctx.module_context.symbol_table["main"]
    arguments = [{entry.name: entry.attr for entry in attrs} for attrs in main.arg_attrs]
    results = [{entry.name: entry.attr for entry in attrs} for attrs in main.result_attrs]

    def key(kind: Any, attrs: dict[str, Any]) -> tuple[str, bool]:
        return str(kind), "host" in str(attrs.get("mhlo.memory_kind"))

    free = collections.defaultdict(collections.deque)
    for index, pair in enumerate(zip(main.type.results, results)):
        free[key(*pair)].append(index)
    name = "tf.aliasing_output"
    strays = []
    for kind, attrs in zip(main.type.inputs, arguments):
        if name in attrs and attrs[name].value in free[key(kind, attrs)]:
            free[key(kind, attrs)].remove(attrs[name].value)
        elif attrs.pop(name, None) is not None:
            strays.append((free[key(kind, attrs)], attrs))
    for candidates, attrs in strays:
        if candidates:
            attrs[name] = mlir.i32_attr(candidates.popleft())
    if strays:
        main.arg_attrs = mlir.ir.ArrayAttr.get([mlir.ir.DictAttr.get(a) for a in arguments])
