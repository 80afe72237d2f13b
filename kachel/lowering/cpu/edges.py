"""Index set splitting by register tile: only where an edge of a region crosses one is it tested."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import pairwise
from operator import and_

from kachel.ir.expr import ONE, ZERO, Expr, apply, cond, maximum, minimum
from kachel.ir.kernel import Generic, written
from kachel.ir.program import Body, Buffer, If, Statement
from kachel.lowering.analysis.band import Band, guard_region
from kachel.lowering.analysis.footprints import Ranges, Subrange
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.analysis.regions import Region, extremes_of
from kachel.lowering.transforms.subranges import restricted


def pieces(member: Generic, band: Band | None, ranges: Ranges) -> Iterator[Generic]:
    """A member of a group on one register tile.

    Before:  if k <= i: s += a[i, k] * b[k, j]           for k in N
    After:   s += ... for k in first_row + 1;  if k <= i: s += ... for k up to last_row
    """
    guard = next(iter(member.body[-1:]), None)
    if not (band and isinstance(guard, If) and guard.test is band.guard.test and member.serial):
        yield restricted(member.but(body=_unswitched(member.body, member, ranges)), ranges)
        return
    inside = member.but(body=(*member.body[:-1], *guard.then))
    cuts = pairwise(_cuts(band, ranges))
    for part, (start, stop) in zip((member, inside, member), cuts, strict=True):
        if start is not stop:
            yield restricted(part, {**ranges, band.axis: Subrange(start, stop - start)})


def _cuts(band: Band, ranges: Ranges) -> list[Expr]:
    """Split a band's axis for a box: into a leading edge, an interior and a trailing edge."""
    whole = ranges[band.axis]
    first = inner_first = whole.start
    last = inner_last = whole.stop
    for slack in band.region.slacks:
        least, most = extremes_of(slack, {**ranges, band.axis: Subrange(ZERO, ONE)})
        if (step := slack.steps.get(band.axis, 0)) > 0:
            first, inner_first = maximum(first, -most), maximum(inner_first, -least)
        elif step < 0:
            last, inner_last = minimum(last, most + 1), minimum(inner_last, least + 1)
        else:
            inner_last = cond(apply("le", ZERO, least), inner_last, whole.start)
    first = minimum(first, whole.stop)
    last = maximum(last, first)
    inner_first = minimum(inner_first, last)
    return [first, inner_first, maximum(inner_last, inner_first), last]


def _diagonal_region(statement: Statement, member: Generic) -> Region | None:
    """The region of a guard that relates two parallel axes, and no serial one."""
    region = None if member.serial else guard_region(statement, member.parallel)
    return region if region and any(len(slack.steps) > 1 for slack in region.slacks) else None


def has_diagonal_guard(member: Generic) -> bool:
    return any(_diagonal_region(statement, member) for statement in member.body)


def _unswitched(body: Body, member: Generic, ranges: Ranges) -> Body:
    """Loop unswitching: a tile inside a guard's region needs no masks, and one outside no code."""

    def unguarded(guard: Statement) -> tuple[Region, Body]:
        if not (isinstance(guard, If) and (region := _diagonal_region(guard, member))):
            return Region(), (guard,)
        inner = [unguarded(statement) for statement in guard.then]
        return reduce(and_, (part for part, _ in inner), region), sum((b for _, b in inner), ())

    def unswitched(statement: Statement) -> Statement:
        if not (region := _diagonal_region(statement, member)):
            return statement
        inside, plain = unguarded(statement)
        return If(inside.contains(ranges), plain, (If(region.meets(ranges), (statement,)),))

    return tuple(map(unswitched, body))


def is_idle_outside(work: GroupProfile, private: frozenset[Buffer]) -> bool:
    """Whether a group has no effect outside the region where its main part's results are used."""
    if work.region != work.demand:
        return False
    for member in (part.generic for part in work.parts):
        for statement in member.body:
            region = guard_region(statement, work.parallel) or Region()
            is_guarded = all(slack in region.slacks for slack in work.demand.slacks)
            if not (is_guarded or written([statement]) <= private):
                return False
    return True
