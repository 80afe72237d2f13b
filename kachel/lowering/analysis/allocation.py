"""The sizes of buffers, and their static allocation in scratchpads by live range."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from kachel.hardware import Hardware, Level
from kachel.hardware.chooser import Chooser
from kachel.ir.expr import Expr, Param, round_up, span_of
from kachel.ir.kernel import Kernel
from kachel.ir.program import Buffer
from kachel.lowering.analysis.extents import Memoised, upper_bound
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.analysis.liveness import LiveRange
from kachel.lowering.analysis.symbolic import most

_MAX_RESERVATION = 1 << 26
"""A buffer of run-time size that may be larger than this is allocated when its size is known."""


class Allocation(NamedTuple):
    live_range: LiveRange
    offset: int
    bytes: int
    """Of all copies."""

    @property
    def end(self) -> int:
        return self.offset + self.bytes


Allocator = Callable[[Sequence[LiveRange], Sequence[int]], list[Allocation]]
"""Places the buffers of one scratchpad, given the bytes of each."""


def smallest_sizes(kernel: Kernel) -> dict[Param, int]:
    return {tile.param: tile.pinned or tile.align for tile in kernel.tiles}


def allocated_bytes(buffer: Buffer, level: Level, size: int) -> int:
    """The bytes that all copies of a buffer of `size` bytes take in a level."""
    return round_up(size, level.alignment) * buffer.copies


def bytes_at(
    buffer: Buffer, sizes: Sizes, bound: Callable[[Expr, Sizes], int] = upper_bound
) -> int:
    return math.prod([most(1, bound(extent, sizes)) for extent in buffer.shape]) * buffer.type.bytes


def first_fit(ranges: Sequence[LiveRange], needs: Sequence[int]) -> list[Allocation]:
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


def stacked(
    order: Sequence[LiveRange], ranges: Sequence[LiveRange], needs: Sequence[int]
) -> list[Allocation]:
    """Each buffer goes above those before it in `order` that are live with it.

    It never branches on a size. In the order of `first_fit`'s offsets, it gives the same ones.
    """
    placed, need_of = dict[LiveRange, Allocation](), dict(zip(ranges, needs, strict=True))
    for live in filter(need_of.__contains__, order):
        below = (each for other, each in placed.items() if live.overlaps(other))
        placed[live] = Allocation(live, peak_bytes(below), need_of[live])
    return [placed[live] for live in ranges]


def peak_bytes(allocations: Iterable[Allocation]) -> int:
    return reduce(most, (each.end for each in allocations), 0)


class Scratchpads:
    """The scratchpads of one core, for any sizes of the tiles."""

    def __init__(self, ranges: Sequence[LiveRange], hardware: Hardware) -> None:
        self.levels = [
            (level, own)
            for name, level in hardware.scratchpads.items()
            if (own := [live for live in ranges if live.buffer.level == name])
        ]
        self.bound = Memoised(upper_bound)
        self.place: Allocator = first_fit

    def needs(self, level: Level, ranges: Sequence[LiveRange], sizes: Sizes) -> list[int]:
        buffers = (live.buffer for live in ranges)
        return [allocated_bytes(b, level, bytes_at(b, sizes, self.bound)) for b in buffers]

    def allocations(self, sizes: Sizes) -> Iterator[tuple[Level, list[Allocation]]]:
        for level, ranges in self.levels:
            yield level, self.place(ranges, self.needs(level, ranges, sizes))

    def overfull(self, sizes: Sizes) -> Level | None:
        for level, ranges in self.levels:
            needs, free = self.needs(level, ranges, sizes), level.free
            if sum(needs) > free and (
                max(needs) > free or peak_bytes(self.place(ranges, needs)) > free
            ):
                return level
        return None


def max_bytes(buffer: Buffer) -> int:
    return math.prod(max(1, span_of(extent)[1]) for extent in buffer.shape) * buffer.type.bytes


def is_on_heap(buffer: Buffer, chooser: Chooser = Chooser()) -> bool:  # noqa: B008 (It is immutable.)
    size, limit = max_bytes(buffer), chooser.threshold("max_reservation", _MAX_RESERVATION)
    return size > 2**47 or (size > limit and any(extent.names for extent in buffer.shape))
