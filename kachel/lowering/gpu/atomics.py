"""Indexed updates of integers as atomic operations: their order does not change the result."""

from __future__ import annotations

from kachel.hardware import Gpu
from kachel.ir.expr import Index, index
from kachel.ir.kernel import AtomicUpdate, Generic, Kind, Load, Store, update_of
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Parallel
from kachel.ir.types import Type
from kachel.lowering.gpu.axes import points_of, values_at
from kachel.lowering.gpu.scalar_loops import results_of

_KINDS = {"add": "addi", "and": "andi", "or": "ori", "min": "mins", "max": "maxs"}
_KINDS |= {"umin": "minu", "umax": "maxu"}


def is_atomic(generic: Generic) -> bool:
    """Whether it is a reduction with no parallel axis, into elements that are indexed by data."""
    return set(generic.kinds) == {Kind.REDUCTION} and _only_updates_integers(generic)


def by_atomics(update: Generic, gpu: Gpu, suffix: str) -> Parallel | None:
    """A thread for each point of an indexed update, if that cannot change its result."""
    if not _only_updates_integers(update):
        return None
    axes = (*update.serial, *update.parallel)
    tile = Index(f"tile.{suffix}", points_of(axes), index(gpu.block))
    point = Index(f"point.{suffix}", tile.length)
    body = substitute(update.body, values_at(tile + point, axes))
    flat = Generic((point,), (Kind.REDUCTION,), body, update.line)
    return Parallel((tile,), (flat,), (), update.line) if is_atomic(flat) else None


def with_atomic_stores(generic: Generic) -> Body:
    results = results_of(generic)

    def rule(node: Node) -> Node | None:
        if isinstance(node, Store) and node.buffer in results and (update := update_of(node)):
            return AtomicUpdate(node.buffer, node.indices, update[1][0], _KINDS[update[0]])
        return None

    return rewrite(generic.body, rule)


def _only_updates_integers(generic: Generic) -> bool:
    results = results_of(generic)
    stores = [store for store in find(generic, Store) if store.buffer in results]
    if len(stores) != 1 or not (update := update_of(store := stores[0])):
        return False
    op, operands = update
    instead: dict[Node, Node] = {store: Store(store.buffer, (), operands[0])}
    rest = rewrite(generic.body, instead.get)
    return (
        op in _KINDS
        and len(operands) == 1
        and store.buffer.type in (Type.I32, Type.I64)
        and any(not e.names.isdisjoint(generic.axes) for e in find(store.indices, Load))
        and all(e.buffer is not store.buffer for e in find([rest, store.indices], Load))
    )
