"""The part of a tensor that a tile of a statement touches, halo included."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kachel.hardware import Holds
from kachel.ir.affine import affine
from kachel.ir.expr import ZERO, Expr, Index, known, linear, maximum, minimum
from kachel.ir.kernel import Check, Load, Store, pointwise
from kachel.ir.nodes import Node, find
from kachel.ir.program import Buffer
from kachel.lowering.ascend.forms import arrays_in
from kachel.lowering.ascend.site import Site, Transfer

_NEAR = 64
"""Elements further apart than this along an axis get boxes of their own."""

Side = tuple[Expr, Expr]


@dataclass(frozen=True)
class Box:
    source: Buffer
    sides: tuple[Side, ...]
    """A start and a stop along each axis. They may lie outside the tensor."""
    elements: tuple[Load, ...]
    is_tight: bool
    """Whether no side is the whole axis for want of a better bound."""

    @classmethod
    def of(cls, element: Load, moving: Collection[Index], unknown: Collection[Node]) -> Box:
        """While `moving` take all their values. `unknown` have no value before the statement."""
        sides = [_side(subscript, moving, unknown) for subscript in element.indices]
        pairs = zip(sides, element.buffer.shape, strict=True)
        whole = tuple(side or (ZERO, extent) for side, extent in pairs)
        return cls(element.buffer, whole, (element,), all(sides))

    def joined(self, other: Box) -> Box | None:
        if other.source is not self.source or other.is_tight != self.is_tight:
            return None
        sides = []
        for (start, stop), (low, high) in zip(self.sides, other.sides, strict=True):
            before, after = known(start - low), known(high - stop)
            if before is None or after is None or min(abs(before), abs(after)) > _NEAR:
                return None
            sides.append((start - max(0, before), stop + max(0, after)))
        return Box(self.source, tuple(sides), self.elements + other.elements, self.is_tight)

    def is_owned_by(self, tiles: Sequence[Index]) -> bool:
        """Whether no two iterations of a parallel loop have boxes that overlap."""

        def parts(tile: Index, start: Expr, stop: Expr) -> bool:
            form = affine(start, tiles)
            step = form.steps.get(tile, 0)
            excess = known(stop - start - tile.length * step)
            is_alone = step > 0 and len(form.steps) == 1 and not form.irregular
            return is_alone and excess is not None and excess <= 0

        return all(any(parts(tile, *side) for side in self.sides) for tile in tiles)

    def buffer(self, site: Site, what: Holds) -> Buffer:
        pairs = zip(self.sides, self.source.shape, strict=True)
        shape = (minimum(stop - start, extent) for (start, stop), extent in pairs)
        return site.buffer(self.source.label, self.source.type, shape, what)

    def transfer(self, local: Buffer, line: int, *, goes_back: bool = False) -> Transfer:
        """It holds what lies inside the tensor. Padding is left to whoever reads it."""
        axes, places = [], []
        for number, ((start, stop), extent) in enumerate(
            zip(self.sides, self.source.shape, strict=True)
        ):
            first = maximum(start, 0)
            axes.append(Index(f"d{number}.{local.name}", minimum(stop, extent) - first))
            places.append(first + axes[-1])
        near, far = Load(local, tuple(axes)), Load(self.source, tuple(places))
        there, back = (
            (pointwise(axes, Store(to.buffer, to.indices, value), line),)
            for to, value in ((near, far), (far, near))
        )
        return Transfer(local, there, back if goes_back else ())

    def at(self, local: Buffer, indices: Sequence[Expr]) -> Load:
        pairs = zip(indices, self.sides, strict=True)
        return Load(local, tuple(at - maximum(start, 0) for at, (start, _) in pairs))


def merged(boxes: Sequence[Box]) -> list[Box]:
    """Neighbours, such as the points of a stencil, share a box."""
    result: list[Box] = []
    for box in boxes:
        for position, other in enumerate(result):
            if both := other.joined(box):
                result[position] = both
                break
        else:
            result.append(box)
    return result


def _side(subscript: Expr, moving: Collection[Index], unknown: Collection[Node]) -> Side | None:
    form = affine(subscript, moving)
    base = form.base
    if form.irregular or any(arrays_in(base)) or any(find(base, Check)):
        return None
    reaches = [(maximum(axis.stop, 0) - 1, step) for axis, step in form.steps.items()]
    start = base + linear(reach for reach in reaches if reach[1] < 0)
    stop = base + linear((reach for reach in reaches if reach[1] > 0), 1)
    is_small = all(max(map(abs, end.interval)) < 2**61 for end in (start, stop))
    return (start, stop) if is_small and base.names.isdisjoint(unknown) else None
