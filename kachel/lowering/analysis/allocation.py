"""Where buffers lie in scratchpads. Those whose lifetimes do not meet share space."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from kachel.hardware import Hardware, Level
from kachel.ir.expr import Param, round_up
from kachel.ir.kernel import Alloc, Kernel, bodies, groups
from kachel.ir.nodes import names_in
from kachel.ir.program import Body, Buffer
from kachel.lowering.analysis.extents import Remembered, most
from kachel.lowering.analysis.iteration_counts import Sizes


@dataclass(frozen=True, eq=False)
class LiveRange:
    """The first and the last step that need a buffer. Steps number the statements in order."""

    buffer: Buffer
    first: int
    last: int

    def meets(self, other: LiveRange) -> bool:
        return self.first <= other.last and other.first <= self.last


class Allocation(NamedTuple):
    life: LiveRange
    offset: int
    bytes: int
    """Of all copies."""

    @property
    def end(self) -> int:
        return self.offset + self.bytes


def smallest_sizes(kernel: Kernel) -> dict[Param, int]:
    return {tile.param: tile.pinned or tile.align for tile in kernel.tiles}


def footprint(buffer: Buffer, level: Level, size: int) -> int:
    """The room for every copy of a buffer of `size` bytes."""
    return round_up(size, level.alignment) * buffer.copies


def bytes_at(buffer: Buffer, sizes: Sizes) -> int:
    return math.prod([max(1, most(extent, sizes)) for extent in buffer.shape]) * buffer.type.bytes


def lifetimes(body: Body) -> list[LiveRange]:
    """From the first statement of its block that uses a buffer to the last.

    A second copy fills while the block runs for the first, so it lasts for the whole block.
    """
    steps, lives = count(), list[LiveRange]()

    def block(body: Body) -> None:
        spans = []
        for item in groups(body):
            if not isinstance(item, Alloc):
                first = next(steps)
                for member in item if isinstance(item, tuple) else (item,):
                    for inner in bodies(member):
                        block(inner)
                spans.append((first, next(steps), names_in(item)))
        for buffer in (s.buffer for s in body if isinstance(s, Alloc) and s.buffer.shape):
            if uses := [span for span in spans if buffer in span[2] or buffer.copies > 1]:
                lives.append(LiveRange(buffer, uses[0][0], uses[-1][1]))

    block(body)
    return sorted(lives, key=lambda life: life.first)


def arrange(lives: Sequence[LiveRange], needs: Sequence[int]) -> list[Allocation]:
    """The largest first, each in the lowest gap that is free for as long as it lives."""
    spots: dict[LiveRange, Allocation] = {}
    for life, need in sorted(zip(lives, needs, strict=True), key=lambda item: -item[1]):
        offset = 0
        for start, end in sorted((s.offset, s.end) for s in spots.values() if life.meets(s.life)):
            if offset + need <= start:
                break
            offset = max(offset, end)
        spots[life] = Allocation(life, offset, need)
    return [spots[life] for life in lives]


def height(spots: Iterable[Allocation]) -> int:
    return max((spot.end for spot in spots), default=0)


class Scratchpads:
    """The scratchpads of one core, for any sizes of the tiles."""

    def __init__(self, lives: Sequence[LiveRange], hardware: Hardware) -> None:
        self.levels = [
            (level, own)
            for name, level in hardware.scratchpads.items()
            if (own := [life for life in lives if life.buffer.level == name])
        ]
        self.most = Remembered(most)

    def needs(self, level: Level, lives: Sequence[LiveRange], sizes: Sizes) -> list[int]:
        needs = []
        for life in lives:
            buffer = life.buffer
            elements = math.prod([self.most(extent, sizes) or 1 for extent in buffer.shape])
            needs.append(footprint(buffer, level, elements * buffer.type.bytes))
        return needs

    def spots(self, sizes: Sizes) -> Iterator[tuple[Level, list[Allocation]]]:
        for level, lives in self.levels:
            yield level, arrange(lives, self.needs(level, lives, sizes))

    def overfull(self, sizes: Sizes) -> Level | None:
        for level, lives in self.levels:
            needs, free = self.needs(level, lives, sizes), level.free
            if sum(needs) > free and (max(needs) > free or height(arrange(lives, needs)) > free):
                return level
        return None
