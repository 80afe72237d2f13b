"""Whether the buffers that are placed in levels fit them, for any sizes of the tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from kachel.hardware import Hardware, Level
from kachel.ir.expr import Param
from kachel.ir.kernel import Kernel
from kachel.ir.program import Buffer
from kachel.lowering.analysis.allocation import Scratchpads, bytes_at, footprint, height, lifetimes
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.analysis.liveness import live_buffers


@dataclass(frozen=True)
class Overflow:
    level: Level
    buffers: list[Buffer]
    needed: int


class CapacityConstraints:
    """The levels that a kernel's buffers are placed in."""

    def __init__(self, kernel: Kernel, hardware: Hardware) -> None:
        caches = {level.name: level for level in hardware.levels if not level.holds}
        self.stacks = [
            (level, [buffer for buffer in alive if buffer.level == level.name])
            for alive in live_buffers(kernel.body)
            if (level := caches.get(alive[-1].level or ""))
        ]
        self.scratchpads = Scratchpads(
            lifetimes(kernel.body) if hardware.scratchpads else (), hardware
        )

    def overfull(self, sizes: Sizes) -> Level | None:
        found = self._in_cache(sizes)
        return found.level if found else self.scratchpads.overfull(sizes)

    def fits(self, sizes: Sizes, param: Param, size: int) -> bool:
        return not self.overfull({**sizes, param: size})

    def overflow(self, sizes: Sizes) -> Overflow | None:
        """With the buffers that are alive together with the one that ends highest."""
        for level, spots in self.scratchpads.spots(sizes):
            if height(spots) > level.free:
                top = max(spots, key=lambda spot: spot.end)
                alive = [spot.life.buffer for spot in spots if spot.life.meets(top.life)]
                return Overflow(level, alive, top.end)
        return self._in_cache(sizes)

    def _in_cache(self, sizes: Sizes) -> Overflow | None:
        for level, buffers in self.stacks:
            needed = sum(footprint(buffer, level, bytes_at(buffer, sizes)) for buffer in buffers)
            if needed > level.free:
                return Overflow(level, buffers, needed)
        return None


def largest(fits: Callable[[int], bool], unit: int, low: int, high: int) -> int:
    """The largest multiple of `unit` up to `high` that fits, or else `low`."""
    low, high = low // unit, high // unit
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle * unit) else (low, middle - 1)
    return low * unit
