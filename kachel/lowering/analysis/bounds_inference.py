"""Bounds inference: the part of each stage of a pipeline that one tile of its results needs.

It works backwards along one dimension. The windows of a stage's readers decide its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from kachel.ir.expr import Expr, Index, known
from kachel.ir.kernel import Alloc, Group, Load, Store, accesses, reduction_indices, update_of
from kachel.ir.nodes import find
from kachel.ir.program import Buffer, Parallel
from kachel.lowering.analysis.windows import Window, covering, drift_of

Stage = Group | tuple[Parallel]


class Part(NamedTuple):
    """What a tile runs of a stage."""

    axis: Index
    window: Window


class Slab(NamedTuple):
    """What a tile writes of a buffer."""

    dimension: int
    window: Window


def parallel_axes(stage: Stage) -> tuple[Index, ...]:
    return stage[0].indices if isinstance(stage[0], Parallel) else stage[0].parallel


@lru_cache(maxsize=256)
def elements_of(stage: Stage) -> Mapping[Buffer, list[Load]]:
    """A stage's accesses, apart from those to the buffers that it declares."""
    own, found = {alloc.buffer for alloc in find(stage, Alloc)}, dict[Buffer, list[Load]]()
    for element in accesses(stage):
        if element.buffer not in own:
            found.setdefault(element.buffer, []).append(element)
    return found


def results_of(stage: Stage) -> list[Buffer]:
    stored = dict.fromkeys(store.buffer for store in find(stage, Store))
    return [buffer for buffer in stored if buffer in elements_of(stage)]


@dataclass(frozen=True)
class Cut:
    """Some stages, cut into tiles along one dimension.

    All that write a buffer write the same slab of it. So does any stage that reads the buffer
    before the last of them. Hence a tile never needs what another has written, or overwritten.
    """

    parts: Mapping[Stage, Part] = field(default_factory=dict)
    """Last first."""
    slabs: Mapping[Buffer, Slab] = field(default_factory=dict)
    accumulated: Mapping[Buffer, str] = field(default_factory=dict)
    """The results that all tiles update, each with its operation."""

    def preceded_by(self, stage: Stage) -> Cut | None:
        """With one more stage in front, if it has an axis that can follow the tiles."""
        axes = (*parallel_axes(stage), *(a for m in stage for a in reduction_indices(m)))
        return next(filter(None, (self.along(stage, axis) for axis in axes)), None)

    def along(self, stage: Stage, axis: Index) -> Cut | None:
        elements, results = elements_of(stage), results_of(stage)
        if not self.accumulated.keys().isdisjoint(elements):
            return None
        offsets: dict[Buffer, tuple[int, int]] = {}
        accumulated, needs = dict(self.accumulated), list[Window]()
        for buffer in (b for b in elements if b in results or b in self.slabs):
            if not (place := _offset(elements[buffer], axis, self.slabs.get(buffer))):
                op = _accumulation(stage, buffer, axis)
                if not op or any(buffer in elements_of(other) for other in self.parts):
                    return None
                accumulated[buffer] = op
                continue
            offsets[buffer] = dimension, offset = place
            wanted = [self.slabs[buffer].window] if buffer in self.slabs else None
            if (wanted := wanted or self.reads(buffer, dimension)) is None:
                return None
            needs += [window.shifted(-offset) for window in wanted]
        window = covering(needs) if needs else self.beside(stage, axis)
        if not window or (window.halo and accumulated != self.accumulated):
            return None
        slabs = {b: Slab(at, window.shifted(offset)) for b, (at, offset) in offsets.items()}
        if any(self.slabs.get(buffer, slab) != slab for buffer, slab in slabs.items()):
            return None
        return Cut({**self.parts, stage: Part(axis, window)}, {**self.slabs, **slabs}, accumulated)

    def reads(self, buffer: Buffer, dimension: int, *, fresh: bool = False) -> list[Window] | None:
        """The window of each access to a buffer. None if one does not follow the tiles.

        With `fresh`, each stage runs only what it did not for the tile before.
        """
        found = []
        for stage, (axis, window) in self.parts.items():
            for element in elements_of(stage).get(buffer, ()):
                if not (drift := drift_of(element.indices[dimension], axis)):
                    return None
                found.append((window.fresh if fresh else window).through(drift))
        return found

    def beside(self, stage: Stage, axis: Index) -> Window | None:
        """The window of a stage that feeds no other: it keeps pace with those on the same array."""
        if not self.parts:
            return Window()
        for buffer, (element, *_) in elements_of(stage).items():
            for dimension, subscript in enumerate(element.indices):
                if (own := drift_of(subscript, axis)) and (theirs := self.reads(buffer, dimension)):
                    return Window(theirs[0].scale / own.slope)
        return None


def _offset(elements: list[Load], axis: Index, slab: Slab | None) -> tuple[int, int] | None:
    """The dimension that all accesses subscript with `axis` plus one constant, and the constant."""
    for dimension in [slab.dimension] if slab else range(len(elements[0].indices)):
        subscripts: set[Expr] = {element.indices[dimension] for element in elements}
        if len(subscripts) == 1 and (offset := known(subscripts.pop() - axis)) is not None:
            return dimension, offset
    return None


def _accumulation(stage: Stage, buffer: Buffer, axis: Index) -> str | None:
    """The operation by which a reduction along `axis` updates a buffer."""
    if len(stage) > 1 or axis not in reduction_indices(stage[0]):
        return None
    updates = [update_of(store) for store in find(stage, Store) if store.buffer is buffer]
    ops = {update and buffer not in find(update[1], Buffer) and update[0] for update in updates}
    return (ops.pop() or None) if len(ops) == 1 else None
