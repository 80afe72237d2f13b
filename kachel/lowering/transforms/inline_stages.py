"""Inline a stage into its readers, where computing it again costs less than storing it."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

from kachel.hardware import Hardware
from kachel.ir.affine import affine
from kachel.ir.expr import Expr, Index
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Load,
    Store,
    address,
    map_bodies,
    written,
)
from kachel.ir.nodes import Node, find, names_in, substitute, transform
from kachel.ir.program import Body, Print, Statement
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.analysis.contractions import only_store
from kachel.lowering.analysis.effort import cost_of, evaluations, is_tiled, stage_cost
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.analysis.liveness import movable_buffers, without_dead_buffers
from kachel.lowering.analysis.operands import arrays_in
from kachel.lowering.analysis.reordering import changes

_IRREGULAR_COST = 4
"""Of a load that a stage turns into a contiguous one, such as a transposed or a clamped load."""
_MAX_DEPTH = 200
_MAX_READS = 32


def inline_stages(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Before:  d[i] = x[i] - mean;  total += d[i] * d[i]
    After:   total += (x[i] - mean) * (x[i] - mean)
    """
    constant = constant_buffers(kernel)

    def block(body: Body) -> Body:
        movable = set(movable_buffers(body)) - constant
        writers = Counter(buffer for statement in body for buffer in written([statement]))
        later: Body = ()
        for previous, statement in reversed(list(pairwise((Statement(), *body)))):
            if not isinstance(statement, Generic):
                later = (statement if is_tiled(statement) else map_bodies(statement, block), *later)
                continue
            store = _definition(statement)
            is_stage = store and store.buffer in movable and writers[store.buffer] == 1
            is_stage = is_stage and not _is_epilogue(statement, previous)
            inlined = _inlined(statement, store, later, hardware) if store and is_stage else None
            later = (statement, *later) if inlined is None else inlined
        return without_dead_buffers(later)

    return kernel.with_body(block(kernel.body))


def _definition(stage: Generic) -> Store | None:
    """The store of a statement that gives each element of a buffer as a function of its place."""
    store = only_store(stage)
    if not store or stage.serial or store.buffer in store.value.names:
        return None
    moving = [subscript for subscript in store.indices if subscript.names]
    is_fixed = not find([axis.stop for axis in stage.axes], Load)
    return store if is_fixed and Counter(moving) == Counter(stage.axes) else None


def _is_epilogue(stage: Generic, previous: Statement) -> bool:
    """Whether it finishes a reduction, whose results would else be stored in its place."""
    if not (isinstance(previous, Generic) and previous.serial):
        return False
    is_alike = len(previous.parallel) == len(stage.axes)
    return is_alike and not written([previous]).isdisjoint(stage.names)


def _inlined(stage: Generic, store: Store, later: Body, hardware: Hardware) -> Body | None:
    """The statements after a stage, if they had better do without it."""
    readers = [at for at, statement in enumerate(later) if store.buffer in statement.names]
    if not readers:
        return later
    span = later[: readers[-1] + 1]
    if changes(span, store.value) or _will_fuse(stage, store, span):
        return None
    before = tuple(later[at] for at in readers)
    reads = [element for element in find(before, Load) if element.buffer is store.buffer]
    ranges = [name for name in names_in(before) if isinstance(name, Index)]
    if len(reads) > _MAX_READS or store.buffer in names_in(ranges) or find(before, Print):
        return None

    def value_at(node: Node) -> Expr | None:
        if not (isinstance(node, Load) and node.buffer is store.buffer):
            return None
        pairs = zip(store.indices, node.indices, strict=True)
        return substitute(store.value, {axis: at for axis, at in pairs if axis.names})

    if any(isinstance(reader, Alloc) or is_tiled(reader) for reader in before):
        return None
    after = transform(before, value_at)
    points = trips(stage.axes)
    uses = sum(n for reader in before for part, n in evaluations(reader) if part in reads)
    stored = _work((stage, *before)) + points * stage_cost(hardware)
    computed = _work(after) + max(0, uses - points) * _IRREGULAR_COST * _irregular_loads(store)
    if computed > stored or max(reader.depth for reader in after) > _MAX_DEPTH:
        return None
    changed = dict(zip(readers, after, strict=True))
    return tuple(changed.get(at, statement) for at, statement in enumerate(later))


def _work(body: Body) -> int:
    return sum(cost_of(part) * n for s in body for part, n in dict(evaluations(s)).items())


def _irregular_loads(store: Store) -> int:
    """How many loads are not contiguous along the rows of the stage."""
    last = [at for at in store.indices if isinstance(at, Index)][-1]
    steps = (affine(address(element), [last]).step(last) for element in arrays_in(store.value))
    return sum(step not in (0, 1) for step in steps)


def _will_fuse(stage: Generic, store: Store, span: Body) -> bool:
    """Whether it can share its loops with all its readers, and so takes no memory as it is."""

    def is_pointwise(statement: Statement) -> bool:
        if not isinstance(statement, Generic) or len(statement.parallel) != len(stage.axes):
            return isinstance(statement, Alloc)
        reads = [e for e in find(statement, Load) if e.buffer is store.buffer]
        return all(set(statement.parallel) <= set(element.indices) for element in reads)

    return all(map(is_pointwise, span))
