"""Footprint analysis: which elements a tile of a statement touches."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from kachel.ir import bounds
from kachel.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Index,
    ceil_div,
    index,
    linear,
    maximum,
    minimum,
    span_of,
    terms_of,
)


def hull(
    value: Expr, moving: Collection[Index], unknown: Collection[object] = ()
) -> tuple[Expr, Expr]:
    """Bounds on a value while the `moving` variables take all their values.

    A term that depends on them through data, or on any `unknown` name, counts for its whole range.
    """
    terms, offset = terms_of(value)
    ends = []
    for term, _ in terms:
        exact = bounds.extremes(term, moving) if term.names.isdisjoint(unknown) else None
        ends.append(exact or tuple(map(index, span_of(term))))
    low = linear([(end[f < 0], f) for end, (_, f) in zip(ends, terms, strict=True)], offset)
    high = linear([(end[f > 0], f) for end, (_, f) in zip(ends, terms, strict=True)], offset)
    if not (bounds.is_exact(value) and bounds.is_exact(low) and bounds.is_exact(high)):
        return index(-(2**62)), index(2**62)
    return low, high


@dataclass(frozen=True)
class Range:
    """A part of an axis."""

    start: Expr
    length: Expr
    stride: Expr = ONE

    @classmethod
    def whole(cls, axis: Index) -> Range:
        return cls(ZERO, axis.stop)

    def strands(self, name: str, most: int) -> tuple[Index, Range]:
        """A loop that covers this range, and the `most` evenly spread values of each trip."""
        trip = Index(name, ceil_div(self.length, most))
        apart = maximum(trip.stop, 1)
        length = minimum(ceil_div(self.length - trip, apart), most)
        return trip, Range(self.start + trip, length, apart)


def covered(coordinate: Mapping[Index, int], ranges: Mapping[Index, Range]) -> Range:
    """The values that a sum of multiples of axes takes."""
    parts = [(ranges[axis], step) for axis, step in coordinate.items()]
    start = linear((r.start if step > 0 else r.start + r.length - 1, step) for r, step in parts)
    length = linear(((part.length - 1, abs(step)) for part, step in parts), 1)
    for part, _ in parts if len(parts) > 1 else ():  # An empty axis leaves a window empty.
        length *= minimum(maximum(part.length, 0), 1)
    return Range(start, length)
