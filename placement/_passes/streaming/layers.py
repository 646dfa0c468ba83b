"""Running a part of a streamed region one layer at a time, where its arrays are stacks of layers.

The loop writes each result over an input that is no longer needed. Host work in the loop reads its
layer straight from a stack in host memory. But its results come back through the device: the
compilers leave a result of host work in host memory only if the program returns it directly.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from placement import _jaxprs
from placement._compat import equations, tracing
from placement._compat.tracing import Atom, Jaxpr, array_type
from placement._passes.ir import Block, Scope, Shardings, Unit, eqns_of, inputs_of, specs_of_shape
from placement._passes.streaming import limits
from placement._passes.streaming.pieces import layer_p, with_layer_p
from placement._primitives.definitions import inline_p
from placement._targets.platforms import Platform

# What the loop over layers carries: the index of the layer, and the stacks that it writes over.
_Carry = tuple[jax.Array, list[jax.Array]]


def by_layer(
    part: list[Unit],
    wanted: Sequence[Var],
    spent: Sequence[Var],
    shardings: Shardings,
    platform: Platform,
    any_shape: bool,
) -> list[Unit]:
    """`part`, with loops in place of its device work on huge stacks.

    Args:
        part: Its units.
        wanted: Those of its results that later work reads.
        spent: Those of its inputs that no later work reads.
        shardings: With several devices, a stack must be known not to be split by layer.
        any_shape: Whether the layers need not be whole tiles.
    """
    stack = _largest(part)
    obstacle = _obstacle(part, stack, shardings, any_shape)
    if obstacle:
        return [unit.noting(f"not streamed by layer: {obstacle}") for unit in part]
    count = array_type(stack).shape[0]

    # A stack that is too small to slice moves whole, before or after the loop.
    before: list[Unit] = []
    inside: list[Unit] = []
    after: list[Unit] = []
    for unit in with_stores_apart(part, lambda _: True):
        if not unit.is_transfer or _is_sliceable(unit.outputs[0], count, any_shape):
            inside.append(unit)
        elif _is_store(unit.eqns[0]):
            after.append(unit)
        else:
            before.append(unit)
    if not inside:
        return part
    later = {*wanted, *inputs_of(after)}
    return [*before, *_Loop(inside, count, later, spent, platform).units(), *after]


def _values(eqns: Sequence[JaxprEqn]) -> list[Atom]:
    return [atom for eqn in eqns for atom in (*eqn.invars, *eqn.outvars)]


def _largest(part: Sequence[Unit]) -> Atom:
    return max(_values(eqns_of(part)), key=_size)


def is_worth_a_loop(part: Sequence[Unit], least: float | None) -> bool:
    """Whether `part` has a stack of the `least` size on each device, or else of the usual size."""
    stack = _largest(part)
    if len(getattr(stack.aval, "shape", ())) < 3:
        return False
    size = _size(stack) // part[0].scope.devices
    if least is not None:
        return size >= least
    if any(unit.host for unit in part):
        return size >= limits.HUGE_FOR_HOST
    return size >= limits.HUGE_VALUE and any(map(_jaxprs.is_transfer, eqns_of(part)))


def with_stores_apart(part: Sequence[Unit], is_chosen: Callable[[Var], bool]) -> list[Unit]:
    """`part`, with the store of each chosen value taken out of its host work, as device work.

    The result of the host work then passes through the device on its way to host memory.
    """
    units = []
    for unit in part:
        if not unit.host:
            units.append(unit)
            continue
        stores = [eqn for eqn in unit.eqns if _is_store(eqn) and is_chosen(eqn.outvars[0])]
        work = [eqn for eqn in unit.eqns if eqn not in stores]
        if work:
            units.append(dataclasses.replace(unit, eqns=work))
        units += [Unit((eqn,), unit.scope) for eqn in stores]
    return units


def _is_store(eqn: JaxprEqn) -> bool:
    return _jaxprs.is_transfer(eqn) and _jaxprs.in_host_memory(eqn.outvars[0].aval)


def _size(atom: Atom) -> int:
    return _jaxprs.nbytes(atom.aval)


def _obstacle(part: Sequence[Unit], stack: Atom, shardings: Shardings, any_shape: bool) -> str:
    shape = array_type(stack).shape
    if not isinstance(shape[0], int) or not _is_sliceable(stack, shape[0], any_shape):
        wanted = "large layers" if any_shape else "layers of whole 8x128 tiles"
        return f"{array_type(stack).str_short()} is not a stack of {wanted}"
    if any(unit.route == "callback" for unit in part):
        return "a callback takes whole arrays"
    if part[0].scope.devices > 1:
        known = specs_of_shape(shardings, shape)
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
    """Why `eqn` is not known to give the same values layer by layer, or `""` if it is."""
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


def _is_sliceable(atom: Atom, count: int, any_shape: bool) -> bool:
    """Whether one layer is worth moving between the memories, and the compiler can do that."""
    shape = array_type(atom).shape
    if len(shape) < 3 or shape[0] != count or count < 2:
        return False
    is_possible = any_shape or limits.is_whole_tiles(shape)
    return is_possible and _size(atom) // count >= limits.LEAST_LAYER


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


class _Loop:
    """A scan that does `work` on one of `count` layers in each step.

    Args:
        later: The values that work after the loop reads.
        spent: The inputs that no later work reads, which results may be written over.
    """

    def __init__(
        self,
        work: list[Unit],
        count: int,
        later: set[Var],
        spent: Sequence[Var],
        platform: Platform,
    ) -> None:
        eqns = eqns_of(work)
        self._platform = platform
        self._work = work
        self._count = count
        self._scope = _scope_of_loop(work)
        self._inputs = _jaxprs.free_variables(eqns)
        self._outputs = [var for eqn in eqns for var in eqn.outvars if var in later]
        self._needed = later.union(*(unit.inputs for unit in work))
        # For each result in host memory, the value that is stored there.
        self._stores = {eqn.outvars[0]: eqn.invars[0] for eqn in filter(_is_store, eqns)}
        # The reductions over layers. Each step yields a partial result, to reduce after the loop.
        self._partial = {eqn.outvars[0]: eqn for eqn in eqns if equations.reduces_first_axis(eqn)}
        # Every step needs all of an input that is read whole, so no result may be written over it.
        read_whole = set(_operands(eqns, count, sliced=False))
        free = [var for var in spent if var in self._inputs and var not in read_whole]
        # Each output is either written over an input, or stacked by the scan.
        layered = [var for var in self._outputs if var not in self._partial]
        self._reused = _reused(eqns, layered, free)
        self._stacked = [var for var in self._outputs if var not in self._reused]
        # For each call in the traced loop, the unit of host work that it stands for.
        self._host_work: dict[Jaxpr, Unit] = {}

    def units(self) -> list[Unit]:
        """Trace the loop, and return the units that take the place of `work`."""
        first = self._work[0].eqns[0]
        with first.ctx.manager, source_info_util.user_context(first.source_info.traceback):
            jaxpr = tracing.trace(self._run, [var.aval for var in self._inputs])
        return [self._unit_of(eqn) for eqn in _jaxprs.spliced(jaxpr, self._inputs, self._outputs)]

    def _run(self, *operands: jax.Array) -> list[jax.Array]:
        given = dict(zip(self._inputs, operands))

        def step(carry: _Carry, _: None) -> tuple[_Carry, list[jax.Array]]:
            return self._step(given, *carry)

        start = jnp.int32(0), [given[var] for var in self._reused.values()]
        (_, kept), stacks = jax.lax.scan(step, start, length=self._count)
        results = dict(zip(self._reused, kept))
        results.update(zip(self._stacked, stacks))
        for var in self._partial.keys() & results:
            results[var] = equations.reduced_like(self._partial[var], results[var])
        return [results[var] for var in self._outputs]

    def _step(
        self, given: Mapping[Var, jax.Array], index: jax.Array, kept: list[jax.Array]
    ) -> tuple[_Carry, list[jax.Array]]:
        stacks = dict(given)
        stacks.update(zip(self._reused.values(), kept))
        layer = _Layer(self._count, index, stacks)
        for unit in self._work:
            if unit.host:
                call = layer.run_on_host(unit, self._needed)
                self._host_work[call] = unit
            elif not _is_store(unit.eqns[0]):
                layer.run(unit.eqns[0])

        written = []
        for stack, var in zip(kept, self._reused):
            if self._platform.copies_windows:
                value = layer.read(self._stores.get(var, var), True)
            else:
                value = self._result(layer, var, squeezed=False)
            written.append(with_layer_p.bind(stack, value, index))
        carry = (index + 1, written)
        results = [self._result(layer, var, var not in self._partial) for var in self._stacked]
        return carry, results

    def _result(self, layer: "_Layer", var: Var, squeezed: bool) -> jax.Array:
        """The value of the output `var` for one layer, in the memory that `var` is in."""
        value = layer.read(self._stores.get(var, var), True)
        if squeezed:
            value = jnp.squeeze(value, 0)
        if var in self._stores:
            # A store must come right before the write into the stack.
            value = jax.device_put(value, jax.memory.Space.Host)
        return value

    def _unit_of(self, eqn: JaxprEqn) -> Unit:
        """The unit for an equation of the traced loop. A call of host work is host work again."""
        inside = equations.subjaxprs(eqn)
        if eqn.primitive is inline_p:
            spliced = _jaxprs.spliced(inside[0], eqn.invars, eqn.outvars)
            original = self._host_work[inside[0]]
            return dataclasses.replace(original, eqns=spliced, notes=("by layer",))
        blocks = []
        for body in inside:
            units = [self._unit_of(inner) for inner in body.eqns]
            blocks.append(Block(body.invars, body.outvars, units))
        return Unit((eqn,), self._scope, blocks=blocks)


def _scope_of_loop(work: Sequence[Unit]) -> Scope:
    """The scope of the first marked `work`, but without a host mark: the device runs the loop."""
    scope = next((unit.scope for unit in work if unit.scope.mark), work[0].scope)
    if scope.on_host:
        return dataclasses.replace(scope, mark=None)
    return scope


@dataclasses.dataclass
class _Layer:
    """Evaluates equations on layer number `index` of `stacks`. It keeps a first axis of size 1."""

    count: int
    index: jax.Array
    stacks: dict[Var, jax.Array]
    values: dict[Var, jax.Array] = dataclasses.field(default_factory=dict)

    def read(self, atom: Atom, is_sliced: bool) -> jax.Array:
        if isinstance(atom, Literal):
            if is_sliced:
                return layer_p.bind(atom.val, self.index)
            return atom.val
        if not is_sliced:
            return self.stacks[atom]
        if atom not in self.values:
            self.values[atom] = layer_p.bind(self.stacks[atom], self.index)
        return self.values[atom]

    def run(self, eqn: JaxprEqn) -> None:
        layered = _layered(eqn, self.count)
        operands = map(self.read, eqn.invars, layered.is_sliced)
        outs = eqn.primitive.bind(*operands, **layered.params)
        if not eqn.primitive.multiple_results:
            outs = [outs]
        self.values.update(zip(eqn.outvars, outs))

    def run_on_host(self, unit: Unit, wanted: set[Var]) -> Jaxpr:
        """Run `unit` as one call, and return the jaxpr of that call.

        A stack in device memory is sliced before the call, and one in host memory inside it.
        """
        inputs = unit.inputs
        outputs = [var for var in unit.outputs if var in wanted]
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
    free = list(spent)
    reused: dict[Var, Var] = {}
    for output in outputs:
        # This is a breadth-first search: the list grows while the loop goes through it.
        nearest = [output]
        for var in nearest:
            if var in free and _kind(var) == _kind(output):
                reused[output] = var
                free.remove(var)
                break
            if var in maker:
                sources = _jaxprs.variables(maker[var].invars)
                nearest += [source for source in sources if source not in nearest]
    return reused


def _kind(var: Var) -> tuple[object, ...]:
    """The type of `var` but for its mesh, which a value that is made from nothing does not have."""
    aval = array_type(var)
    return tracing.bare(aval), aval.memory_space, aval.sharding.spec, tracing.varying_axes(aval)
