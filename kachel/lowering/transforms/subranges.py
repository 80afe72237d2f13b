"""Parts of axes, and statements that run on those alone."""

from __future__ import annotations

from collections.abc import Mapping

from kachel.dsl.limits import SIZE
from kachel.ir.expr import Index, Param
from kachel.ir.kernel import Generic, TileSize
from kachel.ir.nodes import substitute
from kachel.ir.types import Type
from kachel.lowering.analysis.footprints import Range


def restricted(generic: Generic, ranges: Mapping[Index, Range]) -> Generic:
    """The same statement on a part of some of its axes."""
    parts = {axis: ranges.get(axis) or Range.whole(axis) for axis in generic.axes}
    axes = {axis: Index(axis.name, part.length) for axis, part in parts.items()}
    moves = {axis: part.start + axes[axis] * part.stride for axis, part in parts.items()}
    return generic.but(axes=tuple(axes.values()), body=substitute(generic.body, moves))


def new_tile(axis: Index, tiles: list[TileSize]) -> Index:
    """A loop over tiles of an axis, whose size is added to those to be solved."""
    size = Param(f"{axis.label}.fused{len(tiles)}", Type.INDEX, (1, SIZE))
    tiles.append(TileSize(size, 1, None))
    return Index(f"{size.name}.tile", axis.stop, size)
