"""Footprint analysis: which elements a tile of a statement touches, as a box.

`touched` bounds an affine subscript, and `hull` any other. `swept` is exact: a must-touch set.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.expr import ONE, ZERO, Expr, Index, linear, maximum, minimum
from kachel.ir.kernel import Check
from kachel.ir.nodes import find


class Subrange(NamedTuple):
    """A part of an axis."""

    start: Expr
    length: Expr
    stride: Expr = ONE

    @classmethod
    def whole(cls, axis: Index) -> Subrange:
        return cls(ZERO, axis.stop)

    @property
    def stop(self) -> Expr:
        return self.start + self.length

    def contains(self, other: Subrange) -> bool:
        """Whether that is proved."""
        pairs = (self.start, other.start), (other.stop, self.stop)
        return all(low is high or bounds.at_most(low, high) for low, high in pairs)

    def clipped(self, extent: Expr) -> Subrange:
        start = maximum(self.start, 0)
        return Subrange(start, minimum(self.stop, extent) - start)

    def interleaved(self, name: str, streams: int) -> tuple[Index, Subrange]:
        """A loop that walks this range as interleaved streams, and each iteration's elements."""
        trip = Index(name, e.ceil_div(self.length, streams))
        stride = maximum(trip.stop, 1)
        length = minimum(e.ceil_div(self.length - trip, stride), streams)
        return trip, Subrange(self.start + trip, length, stride)


Box = tuple[Subrange, ...]
Ranges = Mapping[Index, Subrange]


def union(parts: Sequence[Subrange]) -> Subrange:
    """The smallest range that contains them all."""
    start = reduce(minimum, (part.start for part in parts))
    return Subrange(start, reduce(maximum, (part.stop for part in parts)) - start)


def covered(steps: Mapping[Index, int], ranges: Ranges) -> Subrange:
    """The values that a sum of multiples of axes takes, as each axis runs over its range."""
    parts = [(ranges[axis], step) for axis, step in steps.items()]
    start = linear((part.start if step > 0 else part.stop - 1, step) for part, step in parts)
    length = linear(((part.length - 1, abs(step)) for part, step in parts), 1)
    for part, _ in parts if len(parts) > 1 else ():  # An empty axis leaves a window empty.
        length *= minimum(maximum(part.length, 0), 1)
    return Subrange(start, length)


def touched(subscript: Expr, ranges: Ranges, unknown: Collection[object]) -> Subrange | None:
    """The values of an affine subscript. None if it uses an `unknown` name, or may fail or wrap."""
    form = affine(subscript, ranges)
    if form.irregular or not form.base.names.isdisjoint(unknown) or find(form.base, Check):
        return None
    start, length, _ = covered(form.steps, ranges)
    part = Subrange(form.base + start, length)
    return part if max(map(abs, (*part.start.interval, *part.stop.interval))) < 2**61 else None


def hull(
    value: Expr, moving: Collection[Index], unknown: Collection[object] = ()
) -> tuple[Expr, Expr]:
    """Inclusive bounds on any value while the `moving` variables take all their values.

    A term that depends on them through data, or on any `unknown` name, counts for its whole range.
    """
    terms, offset = e.terms_of(value)
    ends = []
    for term, factor in terms:
        exact = bounds.extremes(term, moving) if term.names.isdisjoint(unknown) else None
        ends.append((exact or tuple(map(e.index, e.span_of(term))), factor))
    low = linear([(end[factor < 0], factor) for end, factor in ends], offset)
    high = linear([(end[factor > 0], factor) for end, factor in ends], offset)
    is_exact = all(map(bounds.is_exact, (value, low, high)))
    return (low, high) if is_exact else (e.index(-(2**62)), e.index(2**62))


def swept(box: Box, index: Index) -> Box | None:
    """What a box covers as `index` takes all its values. None unless that is a box with no gap."""
    moving = [axis for axis, side in enumerate(box) if any(index in end.names for end in side)]
    if not moving:
        return box if bounds.at_most(ONE, index.stop) else None
    axis = moving[0]
    form = affine(box[axis].start, [index])
    step = form.step(index)
    full = index.length if index.step is not ONE else ONE
    is_reversed = step == -1 and index.step is ONE
    size = 1 if is_reversed else step
    if len(moving) > 1 or not size or size < 0 or box[axis].length is not full * size:
        return None
    start = form.base - (index.stop - 1) if is_reversed else form.base
    return (*box[:axis], Subrange(start, maximum(index.stop, 0) * size), *box[axis + 1 :])


def reach_in_tile(subscript: Expr, extents: Mapping[Index, int]) -> int | None:
    """How far a subscript moves within a tile. None if that depends on data."""
    total = 0
    for term, factor in e.terms_of(subscript)[0]:
        if isinstance(term, Index):
            total += abs(factor) * (extents.get(term, 1) - 1)
        elif not term.names.isdisjoint(extents):
            if not (isinstance(term, e.Apply) and (by := e.known(term.args[-1]))):
                return None
            if (inner := reach_in_tile(term.args[0], extents)) is None:
                return None
            steps = {"floordiv": inner // by, "mod": min(inner, by - 1)}
            steps |= {"arith.divsi": steps["floordiv"], "arith.remsi": steps["mod"]}
            total += abs(factor) * steps.get(term.op, inner)
    return total
