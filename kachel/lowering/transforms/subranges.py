"""Parts of axes, and statements that run on those alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial

from kachel.dsl.limits import SIZE
from kachel.ir.expr import Expr, Index, Param
from kachel.ir.kernel import Alloc, Generic, Group, Load, TileSize, redirect
from kachel.ir.nodes import substitute
from kachel.ir.program import Body, Buffer
from kachel.ir.types import Type
from kachel.lowering.analysis.footprints import Box, Ranges, Subrange


def restricted(generic: Generic, ranges: Ranges) -> Generic:
    """The same statement on a part of some of its axes."""
    parts = {axis: ranges.get(axis) or Subrange.whole(axis) for axis in generic.axes}
    axes = {axis: Index(axis.name, part.length) for axis, part in parts.items()}
    moves = {axis: part.start + axes[axis] * part.stride for axis, part in parts.items()}
    return generic.but(axes=tuple(axes.values()), body=substitute(generic.body, moves))


def tile_body(parts: Iterable[tuple[Group, Ranges]], boxes: Mapping[Buffer, Box]) -> Body:
    """Each group on its ranges, after the buffers that pass values on, each shrunk to its box."""
    local = {old: old.but(shape=tuple(side.length for side in box)) for old, box in boxes.items()}

    def in_box(old: Buffer, indices: tuple[Expr, ...]) -> Load:
        pairs = zip(indices, boxes[old], strict=True)
        return Load(local[old], tuple(at - side.start for at, side in pairs))

    moves = {old: partial(in_box, old) for old in boxes}
    body = (restricted(each, ranges) for group, ranges in parts for each in redirect(group, moves))
    return (*map(Alloc, local.values()), *body)


def new_tile(axis: Index, tiles: list[TileSize], align: int = 1) -> Index:
    """A loop over tiles of an axis, whose size is added to those to be solved."""
    size = Param(f"{axis.label}.fused{len(tiles)}", Type.INDEX, (1, SIZE))
    tiles.append(TileSize(size, align, None))
    return Index(f"{size.name}.tile", axis.stop, size)
