"""How caches and threads behave, beyond the figures in a description."""

from __future__ import annotations

import math

from kachel.hardware import Hardware
from kachel.ir.expr import ceil_div
from kachel.lowering.analysis.caches import budget
from kachel.lowering.analysis.operands import Access, Extents

FORK_CYCLES = 9000
"""What starting and joining the threads costs."""
PAGE = 4096
WAYS = 8
"""The nearest cache holds about `WAYS` lines whose addresses are a multiple of `PAGE` apart."""
STREAMS = 16
"""How many runs a CPU's prefetcher follows at once."""

_RUN_START = 1800
"""Starting a run costs as much as reading this many bytes, divided by the level's rate."""
_CUT_ROW = 300


def rate_for(size: float, hardware: Hardware) -> float:
    """Bytes a cycle, for data of this size."""
    rates = (level.rate for level in hardware.levels if size <= budget(level))
    return next(rates, hardware.memory_rate)


def fetch_cycles(runs: tuple[int, int], rate: float) -> float:
    count, length = runs
    return count * (length / rate + _RUN_START / rate**2)


def cut_cycles(runs: tuple[int, int]) -> float:
    """For a stencil that writes parts of rows: its streams restart, and cores share lines."""
    return _CUT_ROW * (runs[0] - 1)


def is_crowded(access: Access, box: Extents) -> bool:
    return crowding(access, box) > 1


def crowding(access: Access, box: Extents) -> float:
    """How many times over the rows of a box fill the fullest set of the nearest cache."""
    rows = 1.0
    for axis, count in box.items():
        if count > 1 and abs(step := access.step(axis) or 0) > 1:
            rows *= max(1, count * math.gcd(step * access.buffer.type.bytes, PAGE) / PAGE)
    return max(1, rows / WAYS)


def is_tangled(access: Access, box: Extents, hardware: Hardware) -> bool:
    """Whether far rows that share a page are read side by side, which no prefetcher can follow."""
    strides = (access.stride(axis) * access.buffer.type.bytes for axis, n in box.items() if n > 1)
    line, is_far = hardware.levels[0].alignment, access.size > budget(hardware.levels[-1])
    return is_far and any(line < stride < PAGE for stride in strides)


def overlapped(compute: float, fetch: float) -> float:
    """The time for both at once: the shorter hides behind the longer, but never quite."""
    return math.hypot(compute, fetch) + 0.1 * fetch


def makespan(tasks: int, longest: float, total: float, cores: int) -> float:
    """When the last core ends. Small tasks are preferred a little: they even out delays."""
    if cores == 1:
        return total
    in_rounds = ceil_div(tasks, cores) * longest
    as_they_come = total / cores + longest * (1.5 if tasks < 2 * cores else 0.5)
    return min(in_rounds, as_they_come) + 0.03 * longest
