"""Parallel reduction: privatise the accumulators of a long reduction, one copy for each core."""

from __future__ import annotations

from collections.abc import Container, Iterator

from kachel.hardware import Hardware
from kachel.ir.affine import affine
from kachel.ir.dependences import defined_in
from kachel.ir.expr import ONE, Apply, Expr, Index, ceil_div, identity_of, maximum, minimum
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    loaded,
    map_bodies,
    pointwise,
    redirect,
    update_of,
)
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.analysis.iteration_counts import operations, size_of, trips, typical
from kachel.lowering.analysis.pipelines import is_large_contraction, major_axis
from kachel.lowering.analysis.workspace import may_privatise
from kachel.lowering.transforms.subranges import restricted

_MIN_OPERATIONS_TO_SPLIT = 1 << 18
_ENOUGH_ROWS = 32
"""For each core."""


def split_reductions(
    kernel: Kernel,
    hardware: Hardware,
    *,
    deals_rows: bool = False,
    has_heap: bool = True,
    kept: Container[Statement] = (),
    unbudgeted: Container[Statement] = (),
) -> Kernel:
    """Give each core its own part of a long reduction, and merge the parts in a fixed order.

    Before:  parallel p in P: y[ids[p]] += v[p]
    After:   parallel ps in tiles(P, size=P / cores): part[ps, :] = 0; part[ps, ids[p]] += v[p]
             y[i] += part[ps, i] for ps in order

    With `deals_rows`, it also splits a sum whose inner range depends on the outer variable.
    The statements in `kept` stay whole. The copies for those in `unbudgeted` may have any size.
    With no heap, results whose size is data are not copied, as each copy would reserve the most.
    """

    def block(body: Body) -> Iterator[Statement]:
        was_split = False
        for statement in body:
            loop = statement
            if isinstance(statement, Generic) and statement not in kept:
                loop = _as_loop(statement, hardware)
            if deals_rows and isinstance(loop, For):
                loop = _dealt(loop, hardware.cores)
            elif deals_rows and isinstance(statement, Parallel) and _is_triangle(statement):
                rows = For(statement.indices[0], statement.body, is_reduction=True)
                loop = _in_turns(rows, hardware.cores, statement.accumulated)
            follows_split = was_split
            was_split = isinstance(loop, Parallel) and _is_worth_splitting(
                loop, kernel, hardware, is_budgeted=loop not in unbudgeted
            )
            if isinstance(loop, Parallel) and not has_heap:
                was_split &= not loaded([buffer.shape for buffer, _ in loop.accumulated])
            if isinstance(loop, Parallel) and was_split:
                yield from _split(loop, hardware.cores)
            elif isinstance(statement, Generic):
                yield statement.but(joined=False) if follows_split else statement
            else:
                yield statement if isinstance(statement, Parallel) else map_bodies(statement, block)

    return kernel.with_body(block(kernel.body))


def _as_loop(generic: Generic, hardware: Hardware) -> Statement:
    """A reduction with few results as a loop that accumulates them."""
    axes = generic.axes_of(Kind.REDUCTION)
    if not axes or trips(axes) < 2 * trips(generic.parallel):
        return generic
    has_rows = trips(generic.parallel) >= _ENOUGH_ROWS * hardware.cores
    if has_rows and not (major_axis(generic) or is_large_contraction(generic)):
        return generic  # The cores had better take whole rows.
    declared = {alloc.buffer for alloc in find(generic.body, Alloc)}
    accumulated = tuple(
        (store.buffer, update[0])
        for store in find(generic.body, Store)
        if store.buffer not in declared and store.target.names.isdisjoint(axes)
        if (update := update_of(store))
    )
    axis = max(axes, key=lambda axis: typical(axis.stop))
    tile = Index(f"{axis.name}.part", axis.stop, _chunk_size(axis, hardware.cores))
    part = restricted(generic, {axis: Subrange(tile, tile.length)}).but(joined=False)
    return Parallel((tile,), (part,), accumulated)


def _dealt(loop: For, cores: int) -> Statement:
    """A sum over a triangle as a loop over the cores, which take its rows in turn."""
    index, inner = loop.index, defined_in(loop.body)
    stores = [store for store in find(loop.body, Store) if store.buffer not in inner]
    updates = {(s.buffer, update[0] if (update := update_of(s)) else ""): None for s in stores}
    is_sum = all(op for _, op in updates) and len(updates) == len(dict(list(updates)))
    if not (loop.is_reduction and is_sum and index.step is ONE) or loop.running:
        return loop
    return _in_turns(loop, cores, tuple(updates))


def _is_triangle(loop: Parallel) -> bool:
    """Whether it accumulates, and its iterations grow or shrink steadily."""
    first, *others = loop.indices
    ranges = [name.stop for name in defined_in(loop.body) if isinstance(name, Index)]
    is_uneven = any(affine(stop, [first]).step(first) for stop in ranges)
    return bool(loop.accumulated) and not others and first.step is ONE and is_uneven


def _in_turns(loop: For, cores: int, accumulated: tuple[tuple[Buffer, str], ...]) -> Parallel:
    index = loop.index
    core = Index(f"{index.name}.core", minimum(index.stop, cores))
    own = Index(index.name, ceil_div(index.stop - core, cores))
    rows = loop.but(index=own, body=substitute(loop.body, {index: core + own * cores}))
    return Parallel((core,), (rows,), accumulated)


def _chunk_size(index: Index, cores: int) -> Expr:
    return maximum(ceil_div(index.count, cores), 1) * index.step


def _is_worth_splitting(
    loop: Parallel, kernel: Kernel, hardware: Hardware, *, is_budgeted: bool
) -> bool:
    cores, each = hardware.cores, sum(size_of(buffer) for buffer, _ in loop.accumulated)
    has_room = not is_budgeted or may_privatise(kernel, cores, each)
    has_parts = bool(loop.accumulated) and cores > 1 and has_room
    least = hardware.chooser.threshold("min_operations_to_split", _MIN_OPERATIONS_TO_SPLIT)
    return has_parts and operations([loop]) > least + cores * each


def _split(loop: Parallel, cores: int) -> Iterator[Statement]:
    index = max(loop.indices, key=lambda index: trips([index]))
    chunk = Index(f"{index.name}.share", index.stop, _chunk_size(index, cores))
    inner = Index(index.name, chunk.length, index.step)
    # Later passes recognise a tile by its `Index.length`, so keep that form.
    lengths: dict[Node, Node] = {index.length: inner.length} if index in index.length.names else {}
    body = substitute(rewrite(loop.body, lengths.get), {index: chunk + inner})
    number, each = chunk // chunk.step, Index(f"{index.name}.each", chunk.count)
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
    yield Parallel((chunk,), (*fills, Parallel(indices, redirect(body, moves), accumulated)))
    yield from merges
