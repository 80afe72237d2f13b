"""Which points of a group each thread takes, where that is not one each and in order."""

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

MAX_COPIES = 4
_MAX_OPERATIONS = 128
"""A larger body keeps a thread busy enough by itself."""


@dataclass(frozen=True)
class Layout:
    order: list[Index]
    """The axes that the threads go along, the last fastest."""
    copies: tuple[Index, ...] = ()
    """An axis that stays within each thread, if there is one."""
    pieces: dict[Index, Expr] = field(default_factory=dict)
    """What stands for the axes that are cut."""
    exists: Expr = TRUE


def in_bounds(exists: Expr, copies: Sequence[Index], body: Body) -> Body:
    """If a thread's last point exists, all do, and one test leaves their code in one piece."""
    last = substitute(exists, {copy: copy.stop - 1 for copy in copies})
    return when(last, body) if last in (exists, TRUE) else (If(last, body, when(exists, body)),)


def in_patches(
    axes: list[Index], moving: Sequence[Access], gpu: Gpu, name: Callable[[str], str]
) -> Layout:
    """In a transposition, lanes go along one axis for a transaction and then along the other."""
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


def in_copies(
    layout: Layout, group: Group, most: int, gpu: Gpu, name: Callable[[str], str]
) -> Layout:
    """A thread takes several points, so that it waits for their loads at once.

    They are evenly spaced along one axis, so they share all that the axis does not move.
    """
    has_arrays = any(alloc.buffer.shape for alloc in find(group, Alloc))
    if has_arrays or len(find(group, Apply)) > _MAX_OPERATIONS:
        return layout
    count, least = power_of_two(min(most, MAX_COPIES)), gpu.warp // 4
    is_serial = any(member.serial for member in group)
    for at, axis in reversed(list(enumerate(layout.order))):
        lanes = trips(layout.order[at:]) // count
        is_even = (known(axis.count) or 1) % count == 0
        wastes_little = is_even or (trips([axis]) >= 8 * count and not is_serial)
        if known(axis.step) != 1 or lanes < least or not wastes_little:
            continue
        lane = Index(name(axis.label), ceil_div(axis.stop, count))
        copy = Index(name("copy"), index(count))
        moves = {axis: copy * lane.stop + lane}
        pieces = {old: substitute(new, moves) for old, new in layout.pieces.items()}
        tests = substitute(layout.exists, moves), apply("lt", moves[axis], axis.stop)
        order = [lane if each is axis else each for each in layout.order]
        return Layout(order, (copy,), pieces | moves, all_of(tests))
    return layout
