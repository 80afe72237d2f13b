"""Horizontal fusion: statements that read the same elements share their loops, and their loads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from kachel.ir.expr import ONE, Expr, index, known
from kachel.ir.kernel import (
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    accumulates_in_place,
    join,
    map_bodies,
    strides_of,
    written,
)
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, Buffer, For, Statement
from kachel.lowering.analysis.constants import constant_buffers, statements_and_groups
from kachel.lowering.analysis.operands import arrays_in
from kachel.lowering.analysis.pipelines import is_large_contraction
from kachel.lowering.analysis.reordering import commute
from kachel.lowering.transforms.fuse import MAX_DISTANCE, MAX_MEMBERS, matching_axes
from kachel.lowering.transforms.simplify import simplified

_MAX_UNROLLED_UPDATES = 80
_MAX_RESULTS = 6
"""More would not fit the registers, or would be more streams than a prefetcher follows."""


def fuse_siblings(kernel: Kernel) -> Kernel:
    """Independent groups become one, and so do their reductions.

    Before:  low = min(low, x[i]) for i in N;  high = max(high, x[j]) for j in N
    After:   for j in N: (low = min(low, x[j]);  high = max(high, x[j]))
    """
    constant = constant_buffers(kernel)

    def block(body: Body) -> Iterator[Statement]:
        nested = tuple(s if isinstance(s, Generic) else map_bodies(s, block) for s in body)
        for item in _paired(
            statements_and_groups(nested), partial(_as_one_group, constant=constant)
        ):
            if not (members := _generics(item)):
                yield from item
                continue
            merged = _paired([(member.but(joined=False),) for member in members], _as_one_reduction)
            yield from join(map(_unrolled, _generics(sum(merged, ()))))

    return kernel.with_body(block(kernel.body))


def _generics(item: Body) -> list[Generic]:
    return [statement for statement in item if isinstance(statement, Generic)]


def _paired(items: list[Body], merge: Callable[[Body, Body], Body | None]) -> list[Body]:
    """Merge each item with a later one. What needs it in between then comes after both."""
    result: list[Body] = []
    pending = items[::-1]
    while pending:
        item = pending.pop()
        for at in range(max(0, len(result) - MAX_DISTANCE), len(result)):
            if not (both := merge(result[at], item)):
                continue
            ahead, waiting = list[Body](), [result[at]]
            for between in result[at + 1 :]:
                (ahead if commute(sum(waiting, ()), between) else waiting).append(between)
            if commute(sum(waiting, ()), item):
                result[at:] = ahead
                pending += [*waiting[:0:-1], both]
                break
        else:
            result.append(item)
    return result


def _as_one_group(first: Body, second: Body, constant: frozenset[Buffer]) -> Body | None:
    """With the axes of the second. A reduction to scalars is a group of its own."""
    one, other = _generics(first), _generics(second)
    if not (one and other and all(map(_is_plain, one + other))):
        return None
    if (written(one) <= constant) != (written(other) <= constant):
        return None
    if not (one[0].parallel or other[0].parallel):
        return _as_one_reduction(first, second)
    if sum(bool(m.serial) for m in one + other) > _MAX_RESULTS or len(one + other) > MAX_MEMBERS:
        return None
    for own, theirs in itertools.chain(_shared_reads(one, other), _alike_streams(one, other)):
        if renaming := matching_axes(own, theirs, one[0].parallel, other[0].parallel):
            moved = substitute(tuple(one), renaming)
            return join([*(m.along(other[0].parallel + m.serial) for m in moved), *other])
    return None


def _as_one_reduction(first: Body, second: Body) -> Body | None:
    match first, second:
        case (Generic() as one,), (Generic() as other,) if one.serial and other.serial:
            if not (_is_plain(one) and _is_plain(other)):
                return None
        case _:
            return None
    if len(written([one, other])) > _MAX_RESULTS or one.kinds != other.kinds:
        return None
    if [axis.stop for axis in one.axes] != [axis.stop for axis in other.axes]:
        return None
    body = substitute(one.body, dict(zip(one.axes, other.axes, strict=True)))
    shared = set(find(body, Expr)).intersection(find(other.body, Expr))
    if not any(part.names.issuperset(other.axes) and arrays_in(part) for part in shared):
        return None
    return (other.but(body=body + other.body, line=one.line),)


def _unrolled(generic: Generic) -> Generic:
    """Several sums over one small window, as a stencil: their chains hide each other's latency."""
    counts, results = [known(axis.stop) or 0 for axis in generic.serial], len(_results(generic))
    is_short = results > 1 and 0 < results * math.prod(counts) <= _MAX_UNROLLED_UPDATES
    if not (generic.parallel and counts and is_short and _is_plain(generic)):
        return generic
    points = itertools.product(*(map(index, range(count)) for count in counts))
    steps = (substitute(generic.body, dict(zip(generic.serial, p, strict=True))) for p in points)
    return generic.along(generic.parallel).but(body=simplified(sum(steps, ())))


def _results(generic: Generic) -> set[Buffer]:
    return {buffer for buffer in written([generic]) if buffer.shape}


def _is_plain(generic: Generic) -> bool:
    """Others have plans of their own, which a sibling would spoil."""
    is_fixed = not find([axis.stop for axis in generic.axes], Load)
    is_simple = Kind.ORDERED not in generic.kinds and not find(generic, For)
    return (
        is_fixed
        and is_simple
        and accumulates_in_place(generic)
        and not is_large_contraction(generic)
    )


def _alike_streams(one: list[Generic], other: list[Generic]) -> Iterator[tuple[Load, Load]]:
    """Elementwise groups on arrays of one type gain from sharing their loop and its threads."""
    sides = arrays_in([m.body for m in one]), arrays_in([m.body for m in other])
    targets = [[s.target for s in find(group, Store) if s.indices] for group in (one, other)]
    streams = [{*reads, *writes} for reads, writes in zip(sides, targets, strict=True)]
    are_dense = all(
        element.indices == member.axes and strides_of(element.buffer)[-1] is ONE
        for group, own in zip((one, other), streams, strict=True)
        for member in group
        for element in own
    )
    every = streams[0] | streams[1]
    is_few = len(every) <= _MAX_RESULTS and len({element.type for element in every}) == 1
    if all(sides) and are_dense and is_few and len(one[0].axes) == len(other[0].axes):
        yield sides[0][0], sides[1][0]


def _shared_reads(one: Sequence[Generic], other: Sequence[Generic]) -> Iterator[tuple[Load, Load]]:
    theirs = {element.buffer: element for element in arrays_in(other)}
    own = {element.buffer: element for element in arrays_in(one)}
    return ((element, theirs[buffer]) for buffer, element in own.items() if buffer in theirs)
