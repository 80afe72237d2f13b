"""Inner-loop vectorisation of the sums that stayed loops in a body, where their rows are long."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.hardware import Hardware
from kachel.ir.expr import ONE, Index, index
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Group,
    Kernel,
    Kind,
    Load,
    Store,
    groups,
    map_bodies,
    update_of,
)
from kachel.ir.nodes import find, names_in, substitute
from kachel.ir.program import Body, For, Parallel, Statement
from kachel.lowering.analysis.iteration_counts import trips, typical
from kachel.lowering.analysis.operands import Access, arrays_in
from kachel.lowering.cpu.cost.parameters import threshold

_MAX_INNER = 16
_MAX_GATHERED = 4
"""At least one in so many reads of a sum must be contiguous."""


def vectorise_row_sums(kernel: Kernel, hardware: Hardware) -> Kernel:
    """A sum under a test, or over a moving range, is a loop in the body of its statement.

    Lanes across such loops would each gather from a row of their own, so they go along the row.

    Before:  generic i: (s = 0;  for p in range(starts[i], starts[i + 1]): s += v[p];  y[i] = s)
    After:   parallel i: (s = 0;  generic p: s += v[p];  y[i] = s)
    """
    shortest = threshold("min_row_sum", hardware)

    def block(body: Body) -> Iterator[Statement]:
        for item in groups(body):
            if not isinstance(item, tuple):
                yield map_bodies(item, block)
            elif _prefers_rows(item, shortest):
                inner = tuple(
                    s for member in item for s in _with_generics(member.body, member.line)
                )
                yield Parallel(item[0].axes, inner, line=item[0].line)
            else:
                yield from item

    return kernel.with_body(block(kernel.body))


def _prefers_rows(group: Group, shortest: int) -> bool:
    axes, sums = group[0].axes, [loop for loop in find(group, For) if _is_plain_sum(loop)]
    if not sums or any(member.serial for member in group):
        return False
    loop = max(sums, key=lambda each: _mean_length(each, axes))
    length = _mean_length(loop, axes)
    term = loop.index.but(stop=index(max(length, 2)))  # As an axis of a box.
    elements = arrays_in(substitute(loop.body, {loop.index: term}))
    moving = [
        Access.of(element, (*axes, term), {}) for element in elements if term in element.names
    ]

    def takes_lanes(axis: Index) -> bool:
        return typical(axis.stop) > 2 and all(access.step(axis) in (0, 1) for access in moving)

    is_contiguous = 0 < len(moving) <= _MAX_GATHERED * sum(a.step(term) == 1 for a in moving)
    return is_contiguous and length >= shortest and not any(map(takes_lanes, axes))


def _is_plain_sum(loop: For) -> bool:
    """Whether it only updates scalars, with no loop inside but short ones."""
    own = {alloc.buffer for alloc in find(loop.body, Alloc)}
    inner = [each.index for each in find(loop.body, For)]
    is_short = not names_in([index.stop for index in inner]) and trips(inner) <= _MAX_INNER
    is_flat = is_short and not any(each.running for each in find(loop, For))
    stores = find(loop.body, Store)
    is_update = all(not s.indices and (s.buffer in own or update_of(s)) for s in stores)
    return loop.is_reduction and loop.index.step is ONE and is_flat and is_update


def _mean_length(loop: For, axes: tuple[Index, ...]) -> int:
    """Ranges that come from data are taken to divide the array that they subscript among them."""
    stop = loop.index.stop
    for element in arrays_in(loop.body) if find(stop, Load) else ():
        for subscript, extent in zip(element.indices, element.buffer.shape, strict=True):
            if loop.index in subscript.names and loop.index not in names_in(find(subscript, Load)):
                starts = names_in(find(subscript, Load))
                return typical(extent) // trips(axis for axis in axes if axis in starts)
    return typical(stop)


def _with_generics(body: Body, line: int) -> Iterator[Statement]:
    for statement in body:
        if isinstance(statement, For) and _is_plain_sum(statement):
            yield Generic((statement.index,), (Kind.REDUCTION,), statement.body, line)
        else:
            yield map_bodies(statement, lambda inner: _with_generics(inner, line))
