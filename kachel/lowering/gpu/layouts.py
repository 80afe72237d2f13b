"""Thread layouts other than one point each, in order: tiled transposes and thread coarsening."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product

from kachel.hardware import Gpu
from kachel.ir.expr import TRUE, Apply, Expr, Index, all_of, apply, ceil_div, index, known
from kachel.ir.kernel import Alloc, Group
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, If
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.analysis.operands import Access
from kachel.lowering.codegen.tails import when
from kachel.lowering.gpu.axes import power_of_two, spread
from kachel.lowering.gpu.cost_record import COSTS


@dataclass(frozen=True)
class Layout:
    order: list[Index]
    """The axes that the threads go along, the last fastest."""
    copies: tuple[Index, ...] = ()
    """The axis of a coarsened thread's own points, if there is one."""
    pieces: dict[Index, Expr] = field(default_factory=dict)
    """Each axis that was split, in terms of its parts."""
    exists: Expr = TRUE


def in_bounds(exists: Expr, copies: Sequence[Index], body: Body) -> Body:
    """Guard a body. If a thread's last point is in bounds all are, so one test serves them."""
    last = substitute(exists, {copy: copy.stop - 1 for copy in copies})
    return when(last, body) if last in (exists, TRUE) else (If(last, body, when(exists, body)),)


def transpose_tiled(
    axes: list[Index], moving: Sequence[Access], gpu: Gpu, name: Callable[[str], str]
) -> Layout:
    """Tile a transpose: lanes go along one axis for a transaction, and then along the other."""
    *outer, last = axes
    size = gpu.transaction
    for access, other in product(moving, outer):
        run = size // access.buffer.type.bytes
        is_across = access.step(other) == 1 and spread(access, last, size) == 1
        if is_across and access.step(last) and min(trips([last]), trips([other])) >= 2 * run > 2:
            high = Index(name(last.label), last.stop, index(run))
            low = Index(name(last.label), index(run))
            order = [*(axis for axis in outer if axis is not other), high, other, low]
            return Layout(order, (), {last: high + low}, apply("lt", high + low, last.stop))
    return Layout(axes)


def coarsened(
    layout: Layout, group: Group, most: int, gpu: Gpu, name: Callable[[str], str]
) -> Layout:
    """Thread coarsening: a thread takes several points, so that their loads overlap.

    They are evenly spaced along one axis, so they share every value that is invariant along it.
    """
    has_arrays = any(alloc.buffer.shape for alloc in find(group, Alloc))
    if has_arrays or len(find(group, Apply)) > COSTS.max_coarsened_operations:
        return layout
    count, least = power_of_two(min(most, COSTS.max_coarsening)), gpu.warp // 4
    is_serial = any(member.serial for member in group)
    for at, axis in reversed(list(enumerate(layout.order))):
        lanes = trips(layout.order[at:]) // count
        is_even = (known(axis.count) or 1) % count == 0
        is_long = trips([axis]) >= COSTS.min_uneven_threads * count and not is_serial
        if known(axis.step) != 1 or lanes < least or not (is_even or is_long):
            continue
        lane = Index(name(axis.label), ceil_div(axis.stop, count))
        copy = Index(name("copy"), index(count))
        moves = {axis: copy * lane.stop + lane}
        pieces = {old: substitute(new, moves) for old, new in layout.pieces.items()}
        tests = substitute(layout.exists, moves), apply("lt", moves[axis], axis.stop)
        order = [lane if each is axis else each for each in layout.order]
        return Layout(order, (copy,), pieces | moves, all_of(tests))
    return layout
