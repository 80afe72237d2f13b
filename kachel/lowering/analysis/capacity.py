"""Whether the buffers that are placed in levels fit them, for any sizes of the tiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from kachel.hardware import Hardware, Level
from kachel.ir.expr import Param
from kachel.ir.kernel import Kernel
from kachel.ir.program import Buffer
from kachel.lowering.analysis.allocation import Scratchpads, allocated_bytes, bytes_at
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.analysis.liveness import live_buffers, live_ranges


class Overflow(NamedTuple):
    level: Level
    buffers: list[Buffer]
    needed: int


class CapacityConstraints:
    """The levels that a kernel's buffers are placed in."""

    def __init__(self, kernel: Kernel, hardware: Hardware) -> None:
        caches = {level.name: level for level in hardware.levels if not level.holds}
        self.stacks = [
            (level, [buffer for buffer in live if buffer.level == level.name])
            for live in live_buffers(kernel.body)
            if (level := caches.get(live[-1].level or ""))
        ]
        ranges = live_ranges(kernel.body) if hardware.scratchpads else ()
        self.scratchpads = Scratchpads(ranges, hardware)

    def overfull(self, sizes: Sizes) -> Level | None:
        found = self._in_cache(sizes)
        return found.level if found else self.scratchpads.overfull(sizes)

    def fits(self, sizes: Sizes, param: Param, size: int) -> bool:
        return not self.overfull({**sizes, param: size})

    def overflow(self, sizes: Sizes) -> Overflow | None:
        """The first level that overflows, with the buffers that are live at its peak."""
        for level, placed in self.scratchpads.allocations(sizes):
            top = max(placed, key=lambda each: each.end)
            if top.end > level.free:
                live = [
                    each.live_range.buffer
                    for each in placed
                    if each.live_range.overlaps(top.live_range)
                ]
                return Overflow(level, live, top.end)
        return self._in_cache(sizes)

    def _in_cache(self, sizes: Sizes) -> Overflow | None:
        for level, buffers in self.stacks:
            needed = sum(
                allocated_bytes(buffer, level, bytes_at(buffer, sizes)) for buffer in buffers
            )
            if needed > level.free:
                return Overflow(level, buffers, needed)
        return None


def largest(fits: Callable[[int], bool], unit: int, low: int, high: int) -> int:
    """Binary search: the largest multiple of `unit` up to `high` that fits, or else `low`."""
    low, high = low // unit, high // unit
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle * unit) else (low, middle - 1)
    return low * unit
