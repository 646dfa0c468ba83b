"""Moving only the rows that are used, where marked code slices or updates an array in host memory.

A mark fetches its arguments whole. Here the slice, the gather or the update is done by the host
instead, on the array where it is. With several devices, each does that for its own shard.

A host region copies all of an array that it updates. So where the device can write a few windows in
place, it does that instead.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs
from placement._compat import equations, tracing
from placement._compat.accesses import Access
from placement._compat.tracing import array_type
from placement._compat.updates import Update, as_int32
from placement._passes import sharing
from placement._passes.ir import Scope, Shardings, Unit
from placement._passes.streaming import limits, pieces
from placement._primitives.definitions import Mark, region_p
from placement._targets.target import Target

_LARGEST_INDEX = np.iinfo(np.int32).max


def only_those_used(
    units: Sequence[Unit], target: Target, shardings: Shardings, of_steps: Shardings
) -> Sequence[Unit]:
    """`units`, with each access to a few rows of a fetched array moved to that array.

    `of_steps` has the shardings of the steps of stacks, which can only be updated in place.
    """
    if not any(unit.scope.mark and _jaxprs.is_transfer(unit.eqns[0]) for unit in units):
        return units
    if target.streaming.copies_windows:
        units = _past_weak_types(units)
    marked = [unit.eqns[0] for unit in units if unit.scope.mark]
    rewriter = _Rewriter(marked, target, shardings, of_steps)
    return [new for unit in units for new in rewriter.rewritten(unit)]


def _past_weak_types(units: Sequence[Unit]) -> list[Unit]:
    """`units`, with accesses and stores reading past the casts that only change a weak type.

    JAX puts those around an update of an array such as `jnp.full(shape, 0.0)`.
    """
    uncast: _jaxprs.Names = {}
    out = []
    for unit in units:
        eqn = unit.eqns[0]
        if eqn.primitive.name == equations.CAST:
            (source,), (result,) = eqn.invars, eqn.outvars
            if array_type(source).dtype == array_type(result).dtype:
                uncast[result] = _jaxprs.read(source, uncast)
        elif eqn.primitive.name in equations.ROW_ACCESSES or _jaxprs.is_transfer(eqn):
            unit = unit.renamed(uncast)
        out.append(unit)
    return out


class _Rewriter:
    """Goes through the units of one region in order."""

    def __init__(
        self, marked: Sequence[JaxprEqn], target: Target, shardings: Shardings, of_steps: Shardings
    ) -> None:
        self._target = target
        self._of_steps = dict(of_steps)
        self._shardings = dict(shardings)
        # For a value in device memory, its copy in host memory, and the equation that stores it.
        self._sources: dict[Var, Var] = {}
        self._stores: dict[Var, JaxprEqn] = {}
        for move in filter(_jaxprs.is_transfer, marked):
            (operand,) = move.invars
            if not isinstance(operand, Var):
                continue
            if _jaxprs.in_host_memory(operand.aval):
                self._sources[move.outvars[0]] = operand
            else:
                self._stores[operand] = move
        # The values that end up in host memory, at once or after further updates.
        self._to_be_stored = set(self._stores)
        for eqn in reversed(marked):
            if equations.is_update(eqn) and eqn.outvars[0] in self._to_be_stored:
                self._to_be_stored.update(_jaxprs.variables(eqn.invars[:1]))
        self._dropped: set[JaxprEqn] = set()
        # The arrays that the host has updated. A later write in place would need all of one.
        self._from_host_work: set[Var] = set()

    def rewritten(self, unit: Unit) -> list[Unit]:
        eqn = unit.eqns[0]
        scope = unit.scope
        if eqn in self._dropped:
            return []
        source = self._source_of(unit)
        if source is None:
            return [unit]
        if self._can_write_in_place(unit, source):
            return self._written_in_place(unit, source)
        if scope.on_host and scope.devices == 1 and not _needs_callback(scope):
            return [unit]  # The host does it anyway.
        sharding = self._shardings.get(source)
        obstacle = _obstacle(unit, self._target, sharding)
        if obstacle:
            return [unit.noting(f"{eqn.primitive.name} takes a whole array: {obstacle}")]
        if not equations.is_update(eqn):
            return _access(unit, source, eqn.outvars[0], sharding, _for_rows(scope))
        stored = self._result_of(eqn, source)
        mark = scope.mark
        # Under the user's own mark, this pass will write the update of each shard in place.
        if mark is None or not self._pays_in_place(unit, source, scope.devices):
            mark = _for_rows(scope)
            self._from_host_work.add(stored)
        # Whatever else reads the updated array on the device fetches it from host memory.
        fetch = Unit((equations.transfer(stored, eqn.outvars[0], eqn),), scope)
        return [*_access(unit, source, stored, sharding, mark), fetch]

    def _source_of(self, unit: Unit) -> Var | None:
        """The array in host memory of which `unit` reads or updates a few rows."""
        eqn = unit.eqns[0]
        if unit.scope.mark is None or not _touches_few_rows(eqn):
            return None
        if equations.is_update(eqn) and eqn.outvars[0] not in self._to_be_stored:
            return None
        array = eqn.invars[0]
        if not isinstance(array, Var):
            return None
        return self._sources.get(array)

    def _result_of(self, update: JaxprEqn, source: Var) -> Var:
        """The variable for `source` after `update`. It takes the place of the store, if any."""
        (updated,) = update.outvars
        stored = _jaxprs.on_host(updated)
        if updated in self._stores:
            self._dropped.add(self._stores[updated])
            (stored,) = self._stores[updated].outvars
        self._sources[updated] = stored
        for known in (self._shardings, self._of_steps):
            if source in known:
                known[stored] = known[source]
        return stored

    def _pays_in_place(self, unit: Unit, source: Var, shards: int) -> bool:
        """Whether `unit` is an update that the device had better write into each shard itself."""
        eqn = unit.eqns[0]
        scope = unit.scope
        if not equations.is_update(eqn) or not self._target.streaming.copies_windows:
            return False
        if source in self._from_host_work or isinstance(scope.mark, _RowsMark):
            return False
        if _needs_callback(scope) or _unknown_types(eqn) or not _fits_int32(eqn):
            return False
        update = Update(eqn)
        if scope.on_host and not update.overwrites:
            return False  # The mark asks for the host to compute it.
        most = _jaxprs.nbytes(source.aval) // shards // limits.COST_OF_WINDOW
        return _touches_few_rows(eqn, shards) and 0 < update.count <= max(1, most)

    def _can_write_in_place(self, unit: Unit, source: Var) -> bool:
        if not self._pays_in_place(unit, source, 1):
            return False
        if unit.scope.devices == 1:
            return True
        sharding = self._shardings.get(source) or self._of_steps.get(source)
        if sharding is None:
            return False
        update = Update(unit.eqns[0])
        return all(update.window[axis] == update.shape[axis] for axis in _split_axes(sharding))

    def _written_in_place(self, unit: Unit, source: Var) -> list[Unit]:
        eqn = unit.eqns[0]
        scope = unit.scope
        assert scope.mark is not None
        stored = self._result_of(eqn, source)
        operands = [source, *eqn.invars[1:]]
        write = equations.make(pieces.update_p, operands, [stored], eqn, update=Update(eqn))
        note = f"writes only the rows for {scope.mark.name}"
        writing = Unit((write,), dataclasses.replace(scope, mark=None), notes=(note,))
        if scope.on_host:
            return [writing, Unit((equations.transfer(stored, eqn.outvars[0], eqn),), scope)]
        # If the device reads all of the updated array, it updates its own copy. That fetch need
        # then not wait for the write.
        return [unit, writing]


def _needs_callback(scope: Scope) -> bool:
    return scope.mark is not None and scope.mark.via == "callback"


def _fits_int32(eqn: JaxprEqn) -> bool:
    shape = array_type(eqn.invars[0]).shape
    return all(isinstance(size, int) and size < _LARGEST_INDEX for size in shape)


def _unknown_types(eqn: JaxprEqn) -> str:
    """Why the dtypes of an access are not known to be safe, or `""` if they are."""
    unknown = limits.first_unknown_type(eqn.invars[:1], limits.VALUE_TYPES)
    if unknown:
        return f"rows of {unknown} are not known to be safe"
    unknown = limits.first_unknown_type(equations.index_operands(eqn), limits.INDEX_TYPES)
    if unknown:
        return f"an index of {unknown} is not known to be safe"
    return ""


def _touches_few_rows(eqn: JaxprEqn, shards: int = 1) -> bool:
    if eqn.primitive.name not in equations.ROW_ACCESSES:
        return False
    size = _jaxprs.nbytes(eqn.invars[0].aval) // shards
    if equations.is_update(eqn):
        rows = eqn.invars[1:]
    else:
        rows = eqn.outvars
    return size >= limits.LEAST_TABLE and 2 * _jaxprs.total_bytes(rows) <= size


def _obstacle(unit: Unit, target: Target, sharding: jax.NamedSharding | None) -> str:
    """Why the host is not known to do the access of `unit` correctly, or `""` if it is."""
    eqn = unit.eqns[0]
    scope = unit.scope
    if _needs_callback(scope):
        return "a callback takes whole arrays"
    unknown = _unknown_types(eqn)
    if unknown:
        return unknown
    unsupported = target.obstacle([eqn], sharded=False)
    if unsupported:
        return unsupported[1]
    if scope.devices == 1:
        return ""
    if sharding is None:
        return "its sharding is not known"
    if sharding.mesh.explicit_axes and not sharding.mesh.are_all_axes_explicit:
        return "the mesh has both explicit and automatic axes"
    if not _fits_int32(eqn):
        return "its sizes do not fit int32"
    if Access.of(eqn, _split_axes(sharding)) is None:
        return "it cannot be done shard by shard"
    return ""


class _RowsMark(Mark):
    """The mark of an access that this pass has given to the host, and so does not change again."""


def _for_rows(scope: Scope) -> Mark:
    assert scope.mark is not None
    return _RowsMark(f"rows for {scope.mark.name}", "host", line=scope.mark.line)


def _access(
    unit: Unit, source: Var, result: Var, sharding: jax.NamedSharding | None, mark: Mark
) -> list[Unit]:
    """The units that do under `mark` what `unit` does, but to `source`, and define `result`."""
    eqn = unit.eqns[0]
    scope = unit.scope
    if scope.devices == 1:
        on_host = dataclasses.replace(scope, mark=mark)
        return [Unit((step,), on_host) for step in _on_one_device(eqn, source, result)]
    assert sharding is not None
    access = Access.of(eqn, _split_axes(sharding))
    assert access is not None
    operands = [source, *eqn.invars[1:]]
    with (
        jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh),
        source_info_util.user_context(eqn.source_info.traceback),
    ):
        jaxpr = tracing.trace(_by_shard(access, sharding, mark), [atom.aval for atom in operands])
    unmarked = dataclasses.replace(scope, mark=None)
    return [Unit((step,), unmarked) for step in _jaxprs.spliced(jaxpr, operands, [result])]


def _on_one_device(eqn: JaxprEqn, source: Var, result: Var) -> list[JaxprEqn]:
    """`eqn` between its own fetch and store, which cost nothing in a host region."""
    array, updated = _jaxprs.fresh([eqn.invars[0], eqn.outvars[0]])
    fetch = equations.transfer(source, array, eqn)
    access = eqn.replace([array, *eqn.invars[1:]])
    if not equations.is_update(eqn):
        return [fetch, access]
    return [fetch, access.replace(outvars=[updated]), equations.transfer(updated, result, eqn)]


def _split_axes(sharding: jax.NamedSharding) -> dict[int, tuple[str, ...]]:
    """For each axis of the array that is split, the mesh axes that split it."""
    split = {}
    for axis, entry in enumerate(sharding.spec):
        if not entry:
            continue
        names = (entry,) if isinstance(entry, str) else tuple(entry)
        if math.prod(sharding.mesh.shape[name] for name in names) > 1:
            split[axis] = names
    return split


def _by_shard(
    access: Access, sharding: jax.NamedSharding, mark: Mark
) -> Callable[..., list[jax.Array]]:
    """The access as a function in which each shard serves the rows that it has."""
    split = _split_axes(sharding)
    shape = array_type(access.eqn.invars[0]).shape
    # Along some split axes the access picks by index, so each row is in only one shard.
    by_index = {a: names for a, names in split.items() if access.window[a] != shape[a]}
    # It takes the other split axes whole, so the rows are split along them as the array is.
    whole = {access.positions[a]: names for a, names in split.items() if a not in by_index}
    rank = max(whole, default=-1) + 1
    rows = jax.P(*[whole.get(position) for position in range(rank)])

    def serve(shard: jax.Array, indices: jax.Array, *update: jax.Array) -> list[jax.Array]:
        done = access.apply(jax.device_put(shard, jax.memory.Space.Device), indices, *update)
        if update:
            return [jax.device_put(done, jax.memory.Space.Host)]
        return [done]

    def local(shard: jax.Array, indices: jax.Array, *update: jax.Array) -> jax.Array:
        indices = as_int32(indices, max(shape))
        is_mine = jnp.ones(indices.shape[:-1], bool)
        for axis, names in by_index.items():
            column = access.indexed.index(axis)
            number = jax.lax.axis_index(names)
            # An index that is out of bounds goes to the nearest shard, and is out of bounds there.
            owner = indices[..., column].clip(0, shape[axis] - 1) // shard.shape[axis]
            is_mine &= owner == number
            is_column = np.arange(indices.shape[-1]) == column
            indices -= (number * shard.shape[axis]).astype(indices.dtype) * is_column
        jaxpr = tracing.trace(serve, [jax.typeof(x) for x in (shard, indices, *update)])
        (done,) = region_p.bind(shard, indices, *update, call_jaxpr=jaxpr, mark=mark)
        if update or not by_index:
            return done
        is_mine = jnp.expand_dims(is_mine, tuple(access.positions.values()))
        axes = tuple(name for names in by_index.values() for name in names)
        return sharing.from_owners(done, is_mine, axes)

    def typed_as(x: jax.Array, spec: jax.P) -> jax.Array:
        """On a mesh of explicit axes, a value's type must say how it is sharded."""
        if sharding.mesh.are_all_axes_explicit:
            return jax.sharding.reshard(x, spec)
        return x

    def accessing(array: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        indices, update = access.indices_and_update(operands)
        operand_specs = [jax.P()] + [rows for _ in update]
        in_specs = (sharding.spec, *operand_specs)
        out_spec = sharding.spec if update else rows
        mapped = jax.shard_map(local, in_specs=in_specs, out_specs=out_spec, check_vma=False)
        done = mapped(array, *map(typed_as, (indices, *update), operand_specs))
        if update:
            return [done]
        return [typed_as(done, array_type(access.eqn.outvars[0]).sharding.spec)]

    return accessing
