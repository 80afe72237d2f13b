"""Share long reductions among the cores."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.hardware import Hardware
from kachel.ir.expr import ONE, Apply, Expr, Index, ceil_div, identity_of, maximum
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    map_bodies,
    pointwise,
    redirect,
    update_of,
)
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Buffer, Parallel, Statement
from kachel.lowering.analysis.iteration_counts import operations, size_of, trips, typical

_OPERATIONS_WORTH_SHARING = 1 << 18


def split_reductions(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Give each core its own part of a long reduction, and merge the parts in a fixed order.

    Before:  parallel p in P: y[ids[p]] += v[p]
    After:   parallel ps in tiles(P, size=P / cores): part[ps, :] = 0; part[ps, ids[p]] += v[p]
             y[i] += part[ps, i] for ps in order
    """

    def block(body: Body) -> Iterator[Statement]:
        was_split = False
        for statement in body:
            loop = _as_loop(statement, hardware) if isinstance(statement, Generic) else statement
            follows_split = was_split
            was_split = isinstance(loop, Parallel) and _is_worth_sharing(loop, hardware)
            if isinstance(loop, Parallel) and was_split:
                yield from _shared(loop, hardware.cores)
            elif isinstance(statement, Generic):
                yield statement.but(joined=False) if follows_split else statement
            else:
                yield statement if isinstance(loop, Parallel) else map_bodies(statement, block)

    return kernel.with_body(block(kernel.body))


def _as_loop(generic: Generic, hardware: Hardware) -> Statement:
    """A reduction with few results as a loop that accumulates them."""
    axes = generic.axes_of(Kind.REDUCTION)
    stores = find(generic.body, Store)
    if not axes or trips(axes) < 2 * trips(generic.parallel):
        return generic
    updates = [
        (s.buffer, update[0])
        for s in stores
        if s.target.names.isdisjoint(axes) and (update := update_of(s))
    ]
    declared = {alloc.buffer for alloc in find(generic.body, Alloc)}
    axis = max(axes, key=lambda axis: typical(axis.stop))
    tile = Index(f"{axis.name}.part", axis.stop, _share(axis, hardware.cores))
    inner = Index(axis.name, tile.length)
    axes = tuple(inner if other is axis else other for other in generic.axes)
    part = generic.but(axes=axes, joined=False, body=substitute(generic.body, {axis: tile + inner}))
    return Parallel((tile,), (part,), tuple(item for item in updates if item[0] not in declared))


def _share(index: Index, cores: int) -> Expr:
    return maximum(ceil_div(index.count, cores), 1) * index.step


def _is_worth_sharing(loop: Parallel, hardware: Hardware) -> bool:
    merging = hardware.cores * sum(size_of(buffer) for buffer, _ in loop.accumulated)
    has_parts = bool(loop.accumulated) and hardware.cores > 1
    return has_parts and operations([loop]) > _OPERATIONS_WORTH_SHARING + merging


def _shared(loop: Parallel, cores: int) -> Iterator[Statement]:
    index = max(loop.indices, key=lambda index: trips([index]))
    share = Index(f"{index.name}.share", index.stop, _share(index, cores))
    inner = Index(index.name, share.length, index.step)
    # Later passes know a tile by the form of its length.
    lengths: dict[Node, Node] = {index.length: inner.length} if index in index.length.names else {}
    body = substitute(rewrite(loop.body, lengths.get), {index: share + inner})
    number, each = share // share.step, Index(f"{index.name}.each", share.count)
    fills, merges, parts = [], [], {}
    for buffer, op in loop.accumulated:
        part = Buffer(f"{buffer.name}.{index.name}.part", buffer.type, (ONE * cores, *buffer.shape))
        parts[buffer] = part
        axes = tuple(Index(f"d{n}.{part.name}", extent) for n, extent in enumerate(buffer.shape))
        fills.append(pointwise(axes, Store(part, (number, *axes), identity_of(op, buffer.type))))
        merged = Apply(op, (Load(buffer, axes), Load(part, (each, *axes))), buffer.type)
        kinds = (Kind.PARALLEL,) * len(axes) + (Kind.ORDERED,)
        merges.append(Generic((*axes, each), kinds, (Store(buffer, axes, merged),)))
        yield Alloc(part)
    moves = {old: lambda at, new=new: Load(new, (number, *at)) for old, new in parts.items()}
    indices = tuple(inner if other is index else other for other in loop.indices)
    accumulated = tuple((parts[buffer], op) for buffer, op in loop.accumulated)
    yield Parallel((share,), (*fills, Parallel(indices, redirect(body, moves), accumulated)))
    yield from merges
