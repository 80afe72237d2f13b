"""Parts of axes, and statements that run on those alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kachel.dsl.limits import SIZE
from kachel.ir.expr import ONE, ZERO, Expr, Index, Param, ceil_div, linear, maximum, minimum
from kachel.ir.kernel import Generic, TileSize
from kachel.ir.nodes import substitute
from kachel.ir.types import Type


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


def restricted(generic: Generic, ranges: Mapping[Index, Range]) -> Generic:
    """The same statement on a part of some of its axes."""
    parts = {axis: ranges.get(axis) or Range.whole(axis) for axis in generic.axes}
    axes = {axis: Index(axis.name, part.length) for axis, part in parts.items()}
    moves = {axis: part.start + axes[axis] * part.stride for axis, part in parts.items()}
    return generic.but(axes=tuple(axes.values()), body=substitute(generic.body, moves))


def covered(coordinate: Mapping[Index, int], ranges: Mapping[Index, Range]) -> Range:
    """The values that a sum of multiples of axes takes."""
    parts = [(ranges[axis], step) for axis, step in coordinate.items()]
    start = linear((r.start if step > 0 else r.start + r.length - 1, step) for r, step in parts)
    length = linear(((part.length - 1, abs(step)) for part, step in parts), 1)
    for part, _ in parts if len(parts) > 1 else ():  # An empty axis leaves a window empty.
        length *= minimum(maximum(part.length, 0), 1)
    return Range(start, length)


def new_tile(axis: Index, tiles: list[TileSize]) -> Index:
    """A loop over tiles of an axis, whose size is added to those to be solved."""
    size = Param(f"{axis.label}.fused{len(tiles)}", Type.INDEX, (1, SIZE))
    tiles.append(TileSize(size, 1, None))
    return Index(f"{size.name}.tile", axis.stop, size)
