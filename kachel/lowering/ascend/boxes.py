"""The part of a tensor that a tile of a statement touches, halo included."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kachel.hardware import Holds
from kachel.ir.affine import affine
from kachel.ir.expr import TRUE, ZERO, Expr, Index, known, maximum, minimum, within
from kachel.ir.kernel import Alloc, Load, Store, accesses, pointwise, written
from kachel.ir.nodes import Node, find
from kachel.ir.program import Buffer, Parallel
from kachel.lowering.analysis.footprints import Subrange, touched, union
from kachel.lowering.analysis.operands import arrays_in
from kachel.lowering.ascend.staging import Stager, Transfer

_MAX_GAP = 64
"""Elements further apart than this along an axis get boxes of their own."""


@dataclass(frozen=True)
class TensorBox:
    source: Buffer
    sides: tuple[Subrange, ...]
    """They may lie outside the tensor."""
    elements: tuple[Load, ...]
    is_tight: bool
    """False if some subscript could not be bounded, so that its side is the whole axis."""

    @classmethod
    def of(cls, element: Load, moving: Collection[Index], unknown: Collection[Node]) -> TensorBox:
        """While `moving` take all their values. `unknown` have no value before the statement."""
        ranges = {axis: Subrange(ZERO, maximum(axis.stop, 0)) for axis in moving}
        sides = [None if arrays_in(at) else touched(at, ranges, unknown) for at in element.indices]
        pairs = zip(sides, element.buffer.shape, strict=True)
        whole = tuple(side or Subrange(ZERO, extent) for side, extent in pairs)
        return cls(element.buffer, whole, (element,), all(sides))

    def joined(self, other: TensorBox) -> TensorBox | None:
        if other.source is not self.source or other.is_tight != self.is_tight:
            return None
        pairs = list(zip(self.sides, other.sides, strict=True))
        for own, theirs in pairs:
            before, after = known(own.start - theirs.start), known(theirs.stop - own.stop)
            if before is None or after is None or min(abs(before), abs(after)) > _MAX_GAP:
                return None
        sides = tuple(map(union, pairs))
        return TensorBox(self.source, sides, self.elements + other.elements, self.is_tight)

    def is_owned_by(self, tiles: Sequence[Index]) -> bool:
        """Whether no two iterations of a parallel loop have boxes that overlap."""

        def separates(tile: Index, side: Subrange) -> bool:
            form = affine(side.start, tiles)
            step = form.steps.get(tile, 0)
            excess = known(side.length - tile.length * step)
            is_alone = step > 0 and len(form.steps) == 1 and not form.irregular
            return is_alone and excess is not None and excess <= 0

        return all(any(separates(tile, side) for side in self.sides) for tile in tiles)

    def buffer(self, stager: Stager, what: Holds) -> Buffer:
        shape = map(minimum, (side.length for side in self.sides), self.source.shape)
        return stager.buffer(self.source.label, self.source.type, shape, what)

    def transfer(self, local: Buffer, line: int, *, goes_back: bool = False) -> Transfer:
        """Copies the part that lies inside the tensor. Padding is left to whoever reads it."""
        inside = list(map(Subrange.clipped, self.sides, self.source.shape))
        axes = tuple(Index(f"d{n}.{local.name}", side.length) for n, side in enumerate(inside))
        indices = tuple(side.start + axis for side, axis in zip(inside, axes, strict=True))
        copy_in = pointwise(axes, Store(local, axes, Load(self.source, indices)), line)
        copy_out = pointwise(axes, Store(self.source, indices, Load(local, axes)), line)
        return Transfer(local, (copy_in,), (copy_out,) if goes_back else ())

    def at(self, local: Buffer, indices: Sequence[Expr]) -> Load:
        pairs = zip(indices, self.sides, strict=True)
        return Load(local, tuple(at - maximum(side.start, 0) for at, side in pairs))


def interleaved_in(loop: Parallel) -> frozenset[Buffer]:
    """The buffers that it writes, except those of which each iteration has a slab to itself.

    A box of one may hold elements of another iteration, as in a red-black sweep.
    """

    def is_in_slab(subscript: Expr, own: Index) -> bool:
        step = affine(subscript, [own]).steps.get(own, 0)
        return step > 0 and within(subscript - own * step, ZERO, own.length * step) is TRUE

    def has_slabs(buffer: Buffer) -> bool:
        axes = list(zip(*(e.indices for e in accesses(loop) if e.buffer is buffer), strict=True))
        return all(
            any(all(is_in_slab(at, own) for at in axis) for axis in axes) for own in loop.indices
        )

    shared = written([loop]) - {alloc.buffer for alloc in find(loop, Alloc)}
    return frozenset(buffer for buffer in shared if not has_slabs(buffer))


def merged(boxes: Sequence[TensorBox]) -> list[TensorBox]:
    """Neighbours, such as the points of a stencil, share a box."""
    result: list[TensorBox] = []
    for box in boxes:
        for position, other in enumerate(result):
            if both := other.joined(box):
                result[position] = both
                break
        else:
            result.append(box)
    return result
