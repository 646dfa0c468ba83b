"""Running a part of a streamed region one layer at a time, where its arrays are stacks of layers.

The loop writes each result over an input that is no longer needed. Host work in it reads its layer
of a stack in host memory where that is. But its results come back through the device: the TPU
compiler leaves a result of host work in host memory only if the program returns it directly.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from placement import _jaxprs
from placement._compat import equations, tracing
from placement._compat.tracing import Atom, Jaxpr, array_type
from placement._passes.ir import Block, Shardings, Unit, eqns_of, inputs_of
from placement._passes.streaming import limits
from placement._primitives.definitions import inline_p

# One layer of a stack, and the stack with one layer replaced. Unlike JAX's own operations, they
# take a stack in host memory together with an index in device memory.
layer_p, with_layer_p = Primitive("read_layer"), Primitive("write_layer")
layer_p.def_abstract_eval(lambda stack, _: stack.update(shape=(1, *stack.shape[1:])))
with_layer_p.def_abstract_eval(lambda stack, _, __: stack)


def by_layer(
    part: list[Unit], wanted: Sequence[Var], spent: Sequence[Var], shardings: Shardings
) -> list[Unit]:
    """`part`, with loops in place of its device work on huge stacks.

    Args:
        part: Its units.
        wanted: Those of its results that later work reads.
        spent: Those of its inputs that no later work reads.
        shardings: With several devices, a stack must be known not to be split by layer.
    """
    eqns = eqns_of(part)
    stack = max(_values(eqns), key=_size)
    if not _is_worth_a_loop(part, stack):
        return part
    obstacle = _obstacle(part, stack, shardings)
    if obstacle:
        return [unit.noting(f"not streamed by layer: {obstacle}") for unit in part]
    count = array_type(stack).shape[0]

    # A stack that is too small to slice moves whole, before or after the loop.
    before, inside, after = [], [], []
    for unit in _with_stores_apart(part):
        is_move = not unit.host and _jaxprs.is_transfer(unit.eqns[0])
        if not is_move or _is_sliceable(unit.outputs[0], count):
            inside.append(unit)
        elif _is_store(unit.eqns[0]):
            after.append(unit)
        else:
            before.append(unit)
    if not inside:
        return part
    later = {*wanted, *inputs_of(after)}
    return [*before, *_loop(inside, count, later, spent), *after]


def _values(eqns: Sequence[JaxprEqn]) -> list[Atom]:
    return [atom for eqn in eqns for atom in (*eqn.invars, *eqn.outvars)]


def _is_worth_a_loop(part: Sequence[Unit], stack: Atom) -> bool:
    if len(getattr(stack.aval, "shape", ())) < 3:
        return False
    size = _size(stack) // part[0].scope.devices
    if any(unit.host for unit in part):
        return size >= limits.HUGE_FOR_HOST
    return size >= limits.HUGE_VALUE and any(map(_jaxprs.is_transfer, eqns_of(part)))


def _with_stores_apart(part: Sequence[Unit]) -> list[Unit]:
    """`part`, with each store of host work as a unit on the device, which that result passes."""
    units = []
    for unit in part:
        if not unit.host:
            units.append(unit)
            continue
        work = [eqn for eqn in unit.eqns if not _is_store(eqn)]
        if work:
            units.append(dataclasses.replace(unit, eqns=work))
        units += [Unit((eqn,), unit.scope) for eqn in unit.eqns if _is_store(eqn)]
    return units


def _is_store(eqn: JaxprEqn) -> bool:
    return _jaxprs.is_transfer(eqn) and _jaxprs.in_host_memory(eqn.outvars[0].aval)


def _size(atom: Atom) -> int:
    return _jaxprs.nbytes(atom.aval)


def _obstacle(part: Sequence[Unit], stack: Atom, shardings: Shardings) -> str:
    shape = array_type(stack).shape
    if not isinstance(shape[0], int) or not _is_sliceable(stack, shape[0]):
        return f"{array_type(stack).str_short()} is not a stack of layers of whole 8x128 tiles"
    if any(unit.route == "callback" for unit in part):
        return "a callback takes whole arrays"
    if part[0].scope.devices > 1:
        known = [x.spec for var, x in shardings.items() if array_type(var).shape == shape]
        if not known or any(spec and spec[0] for spec in known):
            return "the stack may be sharded by layer"
    makers: dict[Var, JaxprEqn] = {}
    for eqn in eqns_of(part):
        problem = _problem_with(eqn, shape[0], makers)
        if problem:
            return problem
        makers.update(dict.fromkeys(eqn.outvars, eqn))
    return ""


def _problem_with(eqn: JaxprEqn, count: int, makers: Mapping[Var, JaxprEqn]) -> str:
    """Why `eqn` is not known to give the same values layer by layer, or nothing."""
    name = eqn.primitive.name
    layered = equations.by_first_axis(eqn, count)
    if layered is None:
        return f"{name} mixes the layers"
    known_types = limits.VALUE_TYPES
    if equations.reduces_first_axis(eqn):
        known_types = limits.REDUCIBLE_TYPES
    unknown = limits.first_unknown_type(_values([eqn]), known_types)
    if unknown:
        return f"{name} on {unknown} is not known to be safe"
    for operand, is_sliced in zip(eqn.invars, layered.is_sliced):
        if not isinstance(operand, Var) or operand not in makers:
            continue
        # What the loop computes exists only by layer, and a sum over layers only after the loop.
        if not is_sliced or equations.reduces_first_axis(makers[operand]):
            return f"{name} mixes the layers"
        if _is_store(makers[operand]):
            return "it reads back what it has stored in host memory"
    return ""


def _is_sliceable(atom: Atom, count: int) -> bool:
    """Whether one layer is worth moving between the memories, and every compiler can do that."""
    shape = array_type(atom).shape
    if len(shape) < 3 or shape[0] != count or count < 2:
        return False
    return limits.is_whole_tiles(shape) and _size(atom) // count >= limits.LEAST_LAYER


def _operands(eqns: Sequence[JaxprEqn], count: int, sliced: bool) -> list[Var]:
    """The variables that `eqns` read one layer of, or else those that they read whole."""
    found = []
    for eqn in eqns:
        pairs = zip(eqn.invars, _layered(eqn, count).is_sliced)
        found += _jaxprs.variables(atom for atom, is_sliced in pairs if is_sliced == sliced)
    return found


def _layered(eqn: JaxprEqn, count: int) -> equations.Layered:
    layered = equations.by_first_axis(eqn, count)
    assert layered is not None, "`_obstacle` has checked each equation"
    return layered


def _loop(work: list[Unit], count: int, later: set[Var], spent: Sequence[Var]) -> list[Unit]:
    eqns = eqns_of(work)
    inputs = _jaxprs.free_variables(eqns)
    outputs = [var for eqn in eqns for var in eqn.outvars if var in later]
    partial = {eqn.outvars[0]: eqn for eqn in eqns if equations.reduces_first_axis(eqn)}
    # Every step needs all of an input that is read whole, so no result may be written over that.
    read_whole = set(_operands(eqns, count, sliced=False))
    free = [var for var in spent if var in inputs and var not in read_whole]
    reused = _reused(eqns, [var for var in outputs if var not in partial], free)
    stacked = [var for var in outputs if var not in reused]
    stores = {eqn.outvars[0]: eqn.invars[0] for eqn in filter(_is_store, eqns)}
    needed = later.union(*(unit.inputs for unit in work))
    host_work: dict[Jaxpr, Unit] = {}

    def loop(*operands: jax.Array) -> list[jax.Array]:
        given = dict(zip(inputs, operands))

        def step(carry: tuple[jax.Array, list[jax.Array]], _: None) -> Any:
            index, kept = carry
            layer = _Layer(count, index, {**given, **dict(zip(reused.values(), kept))})
            for unit in work:
                if unit.host:
                    host_work[layer.run_on_host(unit, needed)] = unit
                elif not _is_store(unit.eqns[0]):
                    layer.run(unit.eqns[0])

            def result(var: Var, squeezed: bool) -> jax.Array:
                # A store must come right before the write into the stack.
                value = layer.read(stores.get(var, var), True)
                value = jnp.squeeze(value, 0) if squeezed else value
                return jax.device_put(value, jax.memory.Space.Host) if var in stores else value

            kept = [with_layer_p.bind(x, result(var, False), index) for x, var in zip(kept, reused)]
            return (index + 1, kept), [result(var, var not in partial) for var in stacked]

        start = jnp.int32(0), [given[var] for var in reused.values()]
        (_, kept), stacks = jax.lax.scan(step, start, length=count)
        results = {**dict(zip(reused, kept)), **dict(zip(stacked, stacks))}
        for var in partial.keys() & results:
            results[var] = equations.reduced_like(partial[var], results[var])
        return [results[var] for var in outputs]

    def unit_of(eqn: JaxprEqn) -> Unit:
        inside = equations.subjaxprs(eqn)
        if eqn.primitive is inline_p:
            spliced = _jaxprs.spliced(inside[0], eqn.invars, eqn.outvars)
            return dataclasses.replace(host_work[inside[0]], eqns=spliced, notes=("by layer",))
        blocks = [
            Block(body.invars, body.outvars, list(map(unit_of, body.eqns))) for body in inside
        ]
        return Unit((eqn,), scope, blocks=blocks)

    scope = next((unit.scope for unit in work if unit.scope.mark), work[0].scope)
    scope = dataclasses.replace(scope, mark=None) if scope.on_host else scope
    with eqns[0].ctx.manager, source_info_util.user_context(eqns[0].source_info.traceback):
        jaxpr = tracing.trace(loop, [var.aval for var in inputs])
    return list(map(unit_of, _jaxprs.spliced(jaxpr, inputs, outputs)))


@dataclasses.dataclass
class _Layer:
    """Evaluates equations on layer number `index` of `stacks`. It keeps a first axis of size 1."""

    count: int
    index: jax.Array
    stacks: dict[Var, jax.Array]
    values: dict[Var, jax.Array] = dataclasses.field(default_factory=dict)

    def read(self, atom: Atom, is_sliced: bool) -> jax.Array:
        if isinstance(atom, Literal):
            return layer_p.bind(atom.val, self.index) if is_sliced else atom.val
        if is_sliced and atom not in self.values:
            self.values[atom] = layer_p.bind(self.stacks[atom], self.index)
        return self.values[atom] if is_sliced else self.stacks[atom]

    def run(self, eqn: JaxprEqn) -> None:
        layered = _layered(eqn, self.count)
        operands = map(self.read, eqn.invars, layered.is_sliced)
        outs = eqn.primitive.bind(*operands, **layered.params)
        self.values.update(zip(eqn.outvars, outs if eqn.primitive.multiple_results else [outs]))

    def run_on_host(self, unit: Unit, wanted: set[Var]) -> Jaxpr:
        """Run `unit` as one call, whose jaxpr is returned. It slices host memory for itself."""
        inputs, outputs = unit.inputs, [var for var in unit.outputs if var in wanted]
        for var in _operands(unit.eqns, self.count, sliced=True):
            if var in inputs and not _jaxprs.in_host_memory(var.aval):
                self.read(var, True)
        sliced = {var: self.values[var] for var in inputs if var in self.values}
        whole = {var: self.stacks[var] for var in inputs if var in self.stacks}

        def call(index: jax.Array, *args: jax.Array) -> list[jax.Array]:
            inner = _Layer(self.count, index, dict(zip(whole, args)))
            inner.values.update(zip(sliced, args[len(whole) :]))
            for eqn in unit.eqns:
                inner.run(eqn)
            return [inner.values[var] for var in outputs]

        args = self.index, *whole.values(), *sliced.values()
        jaxpr = tracing.trace(call, [jax.typeof(arg) for arg in args])
        self.values.update(zip(outputs, inline_p.bind(*args, call_jaxpr=jaxpr)))
        return jaxpr


def _reused(
    eqns: Sequence[JaxprEqn], outputs: Sequence[Var], spent: Sequence[Var]
) -> dict[Var, Var]:
    """For each output, the nearest spent input of its type that it is computed from, if any."""
    maker = {var: eqn for eqn in eqns for var in eqn.outvars}
    free, reused = list(spent), {}
    for output in outputs:
        nearest = [output]
        for var in nearest:
            if var in free and var.aval == output.aval:
                free.remove(reused.setdefault(output, var))
                break
            sources = _jaxprs.variables(maker[var].invars) if var in maker else ()
            nearest += [source for source in sources if source not in nearest]
    return reused
