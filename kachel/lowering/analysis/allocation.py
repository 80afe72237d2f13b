"""Static allocation of scratchpads. Buffers whose live ranges do not overlap share space."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from kachel.hardware import Hardware, Level
from kachel.ir.expr import Expr, Param, round_up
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

    def overlaps(self, other: LiveRange) -> bool:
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
    """The bytes that all copies of a buffer of `size` bytes take in a level."""
    return round_up(size, level.alignment) * buffer.copies


def bytes_at(buffer: Buffer, sizes: Sizes, bound: Callable[[Expr, Sizes], int] = most) -> int:
    return math.prod([bound(extent, sizes) or 1 for extent in buffer.shape]) * buffer.type.bytes


def lifetimes(body: Body) -> list[LiveRange]:
    """Liveness by use: from the first statement of its block that uses a buffer to the last.

    A double buffer is live for its whole block, as one copy fills while the other is in use.
    """
    steps, found = count(), list[LiveRange]()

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
                found.append(LiveRange(buffer, uses[0][0], uses[-1][1]))

    block(body)
    return sorted(found, key=lambda live: live.first)


def arrange(ranges: Sequence[LiveRange], needs: Sequence[int]) -> list[Allocation]:
    """First-fit decreasing: each buffer goes in the lowest gap that is free while it is live."""
    placed: dict[LiveRange, Allocation] = {}
    for live, need in sorted(zip(ranges, needs, strict=True), key=lambda item: -item[1]):
        offset = 0
        for start, end in sorted((a.offset, a.end) for r, a in placed.items() if live.overlaps(r)):
            if offset + need <= start:
                break
            offset = max(offset, end)
        placed[live] = Allocation(live, offset, need)
    return [placed[live] for live in ranges]


def height(allocations: Iterable[Allocation]) -> int:
    return max((each.end for each in allocations), default=0)


class Scratchpads:
    """The scratchpads of one core, for any sizes of the tiles."""

    def __init__(self, ranges: Sequence[LiveRange], hardware: Hardware) -> None:
        self.levels = [
            (level, own)
            for name, level in hardware.scratchpads.items()
            if (own := [live for live in ranges if live.buffer.level == name])
        ]
        self.bound = Remembered(most)

    def needs(self, level: Level, ranges: Sequence[LiveRange], sizes: Sizes) -> list[int]:
        return [footprint(r.buffer, level, bytes_at(r.buffer, sizes, self.bound)) for r in ranges]

    def spots(self, sizes: Sizes) -> Iterator[tuple[Level, list[Allocation]]]:
        for level, ranges in self.levels:
            yield level, arrange(ranges, self.needs(level, ranges, sizes))

    def overfull(self, sizes: Sizes) -> Level | None:
        for level, ranges in self.levels:
            needs, free = self.needs(level, ranges, sizes), level.free
            if sum(needs) > free and (max(needs) > free or height(arrange(ranges, needs)) > free):
                return level
        return None
