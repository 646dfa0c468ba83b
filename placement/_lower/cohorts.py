"""Finding out how the arrays in host memory must be sharded, from the program's arguments.

No collective can run on the host. So two such arrays that meet in a host region must be sharded
alike, and so must an array and what a write, a loop or a call makes of it. Such arrays are a
*cohort*, and a cohort with an argument in it has the sharding of that argument. In this way a
gradient gets the sharding of the weight that it updates.

A cohort without an argument may be sharded in any way. It takes the sharding that the user has
asked for a result in it. Or else, if it has a stack that is used step by step, it takes that of
the arguments that it meets on the device, so that their shards need not be exchanged.
"""

import itertools
from collections.abc import Container, Iterable, Sequence
from typing import TypeGuard

import jax
from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs, _source
from placement._compat import equations
from placement._compat.tracing import Atom, Jaxpr, array_type
from placement._errors import PlacementError
from placement._passes.ir import Block, DisjointSets, HostSegment, Shardings, Unit, await_p
from placement._passes.streaming import pieces

# Each of their results is the operand at the same position, or a new version of it.
_KEEPING = await_p, jax.lax.optimization_barrier_p, pieces.refill_p, pieces.update_p


def meetings(body: Jaxpr, apart: Container[Var] = ()) -> tuple[DisjointSets[Var], set[Var]]:
    """The sets of values that are combined element by element, and those that are broadcast.

    The values in `apart` are not joined to what is computed from them.
    """
    sets: DisjointSets[Var] = DisjointSets()
    stretched: set[Var] = set()
    for eqn in body.eqns:
        if eqn.primitive is jax.lax.optimization_barrier_p:
            for atom, result in zip(eqn.invars, eqn.outvars):
                if isinstance(atom, Var):
                    sets.join(atom, result)
            continue
        result = eqn.outvars[0]
        is_slice = eqn.primitive in (pieces.layer_p, pieces.step_p)
        for var in _jaxprs.variables(eqn.invars):
            if not array_type(var).shape or var in apart:
                continue
            if is_slice or array_type(var).shape == array_type(result).shape:
                sets.join(var, result)
            else:
                stretched.add(var)
    return sets, stretched


class Cohorts:
    """The cohorts in a partitioned program, given the shardings of its arguments and results."""

    def __init__(self, block: Block, arguments: Shardings, results: Shardings) -> None:
        self._sets: DisjointSets[Var] = DisjointSets()
        # These also join the values on the device, and the slices of a stack to that stack.
        self._wider: DisjointSets[Var] = DisjointSets()
        # For each step or layer, the stack in host memory that it is read from or written to.
        self._stacks: dict[Var, Var] = {}
        self._seen: set[Block] = set()
        stored = _in_host_memory(arguments)
        # By the root of each cohort, the shardings of the arguments in it.
        self._shardings = {var: {sharding} for var, sharding in stored.items()}
        if stored:
            self._visit(block)
            self._choose_for_the_rest(stored, _in_host_memory(results))

    def _choose_for_the_rest(self, arguments: Shardings, results: Shardings) -> None:
        """Give shardings to the cohorts that have no argument."""
        for var, sharding in results.items():
            if not self._of_cohort(var):
                self._shardings[self._sets.root(var)] = {sharding}
        nearby: dict[object, set[jax.NamedSharding]] = {}
        for var, sharding in arguments.items():
            nearby.setdefault(self._neighbors(var), set()).add(sharding)
        for stack in self._stacks.values():
            if not self._of_cohort(stack):
                self._shardings[self._sets.root(stack)] = nearby.get(self._neighbors(stack), set())

    def sharding_of(self, atom: Atom) -> jax.NamedSharding | None:
        """That of its cohort, if that has just one."""
        if not _is_stored(atom):
            return None
        found = self._of_cohort(atom)
        if len(found) != 1:
            return None
        return next(iter(found))

    def sharding_for_copy(self, atom: Atom) -> jax.NamedSharding | None:
        """How an array must be sharded as it crosses. It may also be a slice of a stack."""
        if not isinstance(atom, Var) or atom not in self._stacks:
            return self.sharding_of(atom)
        stack = self._stacks[atom]
        sharding = self.sharding_of(stack)
        if sharding is None or any(sharding.spec[:1]):
            return None
        dropped = array_type(stack).ndim - array_type(atom).ndim
        return sharding.update(spec=jax.P(*sharding.spec[dropped:]))

    def _of_cohort(self, var: Var) -> set[jax.NamedSharding]:
        return self._shardings.get(self._sets.root(var), set())

    def _neighbors(self, var: Var) -> object:
        return self._wider.root(var), array_type(var).shape

    def _join(self, firsts: Iterable[Atom], seconds: Iterable[Atom]) -> None:
        for first, second in zip(firsts, seconds):
            if not (isinstance(first, Var) and isinstance(second, Var)):
                continue
            if not _have_one_shape(first, second):
                continue
            self._wider.join(first, second)
            if not (_is_stored(first) and _is_stored(second)):
                continue
            found = self._shardings.pop(self._sets.root(first), set())
            found |= self._shardings.pop(self._sets.root(second), set())
            self._sets.join(first, second)
            self._shardings[self._sets.root(first)] = found

    def _note_slices(self, slices: Iterable[Atom], stacks: Iterable[Atom]) -> None:
        for piece, stack in zip(slices, stacks):
            if isinstance(piece, Var) and _is_stored(stack):
                self._stacks[piece] = stack
                self._wider.join(piece, stack)

    def _visit(self, block: Block) -> None:
        if block in self._seen:
            return
        self._seen.add(block)
        for unit in block.units:
            eqn = unit.eqns[0]
            if unit.segment is not None and unit.segment.route == "compute_on":
                self._visit_region(eqn, unit.segment)
            elif unit.blocks and eqn.primitive.name in equations.LOOPS:
                self._visit_loop(unit)
            elif unit.blocks:
                self._visit_call(unit)
            elif eqn.primitive in (pieces.step_p, pieces.layer_p):
                self._note_slices(eqn.outvars, eqn.invars)
            elif eqn.primitive in (pieces.with_step_p, pieces.with_layer_p):
                self._note_slices(eqn.invars[1:2], eqn.invars)
                self._join(eqn.invars, eqn.outvars)
            elif eqn.primitive.name in equations.SPLITTING:
                continue  # The user chooses a new sharding here.
            elif eqn.primitive in _KEEPING or equations.is_annotation(eqn):
                self._join(eqn.invars, eqn.outvars)
            elif eqn.primitive.name in equations.ELEMENTWISE:
                self._join(eqn.invars, itertools.repeat(eqn.outvars[0]))

    def _visit_call(self, unit: Unit) -> None:
        """A call or a `cond`, whose blocks take its last operands."""
        eqn = unit.eqns[0]
        if eqn.primitive.name in (equations.SHARD_MAP, equations.LINEAR_SOLVE):
            return
        for block in unit.blocks:
            self._join(reversed(eqn.invars), reversed(block.invars))
            self._visit(block)
            self._join(block.outvars, eqn.outvars)

    def _visit_loop(self, unit: Unit) -> None:
        eqn = unit.eqns[0]
        loop = equations.Loop(eqn)
        _, _, carry, stacks = loop.split(eqn.invars)
        for index, (block, constants) in enumerate(zip(unit.blocks, loop.constants())):
            self._join([*constants, *carry], block.invars)
            self._visit(block)
            if index != loop.test_index:
                self._join(carry, block.outvars)
                self._note_slices(reversed(block.invars), reversed(stacks))
                self._note_slices(block.outvars[len(carry) :], eqn.outvars[len(carry) :])
        self._join(carry, eqn.outvars)

    def _visit_region(self, eqn: JaxprEqn, segment: HostSegment) -> None:
        body = segment.body
        outside = dict(zip([*body.invars, *body.outvars], [*eqn.invars, *eqn.outvars]))
        sets, _ = meetings(body, _made_of_scalars(body))
        for members in sets.split(_jaxprs.variables(list(outside))):
            by_shape: dict[object, list[Var]] = {}
            for var in filter(_is_stored, [outside[member] for member in members]):
                by_shape.setdefault(array_type(var).shape, []).append(var)
            for arrays in by_shape.values():
                if segment.target.real.needs_plain_operands:
                    self._refuse_if_at_odds(arrays, segment)
                self._join(arrays, arrays[1:])

    def _refuse_if_at_odds(self, arrays: Sequence[Var], segment: HostSegment) -> None:
        """The CUDA compiler would crash on them, or its program would fail."""
        shardings = map(self.sharding_of, arrays)
        known = dict.fromkeys(filter(None, shardings))
        for first, second in itertools.combinations(known, 2):
            if first.mesh != second.mesh or _can_meet(first, second):
                continue
            raise PlacementError(
                f"{_source.describe(segment.name, segment.line)} combines two arrays in host "
                f"memory of the shape {array_type(arrays[0]).shape} that are sharded in different "
                f"ways, {first.spec} and {second.spec}. The host cannot exchange their shards. "
                "Shard them alike, or use `on_device` for this step."
            )


def _made_of_scalars(body: Jaxpr) -> set[Var]:
    """Values such as `zeros_like`, which each device can make for any shard that it needs."""
    made: set[Var] = set()
    for eqn in body.eqns:
        is_barrier = eqn.primitive is jax.lax.optimization_barrier_p
        arrays = [var for var in _jaxprs.variables(eqn.invars) if array_type(var).shape]
        if not is_barrier and made.issuperset(arrays):
            made.update(eqn.outvars)
    return made


def _is_stored(atom: Atom) -> TypeGuard[Var]:
    return isinstance(atom, Var) and _jaxprs.in_host_memory(atom.aval)


def _in_host_memory(shardings: Shardings) -> Shardings:
    """Those of arrays in host memory. On a mesh with explicit axes, JAX has chosen already."""
    return {
        var: _plainest(sharding)
        for var, sharding in shardings.items()
        if _is_stored(var) and not sharding.mesh.explicit_axes
    }


def _have_one_shape(first: Var, second: Var) -> bool:
    """Whether both are arrays of one shape. A scalar has no shards."""
    shape = getattr(first.aval, "shape", ())
    return bool(shape) and shape == getattr(second.aval, "shape", ())


def _axes(sharding: jax.NamedSharding) -> list[tuple[str, ...]]:
    """For each axis of an array, the axes of the mesh that really split it."""
    found = []
    for entry in sharding.spec:
        names = entry if isinstance(entry, tuple) else (entry,)
        found.append(tuple(name for name in names if sharding.mesh.shape.get(name, 1) > 1))
    return found


def _plainest(sharding: jax.NamedSharding) -> jax.NamedSharding:
    """The same split without a kind of memory, written in the one way that equal splits share."""
    axes = _axes(sharding)
    while axes and not axes[-1]:
        axes.pop()
    return jax.NamedSharding(sharding.mesh, jax.P(*[names or None for names in axes]))


def _can_meet(first: jax.NamedSharding, second: jax.NamedSharding) -> bool:
    """Whether some sharding gives each device a part of both the shards that it already has."""
    used: list[str] = []
    for pair in itertools.zip_longest(_axes(first), _axes(second), fillvalue=()):
        coarse, fine = sorted(pair, key=len)
        if fine[: len(coarse)] != coarse:
            return False
        used += fine
    return len(used) == len(set(used))
