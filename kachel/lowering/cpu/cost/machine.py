"""The model of caches, the hardware prefetcher and threads. Times are in cycles of one core."""

from __future__ import annotations

import math

from kachel.hardware import Hardware
from kachel.ir.expr import ceil_div
from kachel.lowering.analysis.caches import budget
from kachel.lowering.analysis.operands import Access, Extents
from kachel.lowering.cpu.cost.parameters import COSTS, threshold

PAGE = 4096
"""Prefetchers work within a page, and addresses a page apart map to the same set of L1."""


def rate_for(size: float, hardware: Hardware) -> float:
    """The bandwidth, in bytes a cycle, of the nearest level that holds `size` bytes."""
    rates = (level.rate for level in hardware.levels if size <= budget(level))
    return next(rates, hardware.memory_rate)


def exceeds_caches(access: Access, hardware: Hardware) -> bool:
    return access.size > budget(hardware.levels[-1])


def fetch_cycles(runs: tuple[int, int], rate: float) -> float:
    count, length = runs
    return count * (length / rate + COSTS.run_start_bytes / rate**2)


def cut_cycles(runs: tuple[int, int]) -> float:
    """For a stencil that writes partial rows: its streams restart, and it has false sharing."""
    return COSTS.cut_row_cycles * (runs[0] - 1)


def set_pressure(access: Access, box: Extents) -> float:
    """How many times over the rows of a box fill the fullest set of L1. Above 1, they conflict."""
    rows = 1.0
    for axis, count in box.items():
        if count > 1 and abs(step := access.step(axis) or 0) > 1:
            rows *= max(1, count * math.gcd(step * access.buffer.type.bytes, PAGE) / PAGE)
    return max(1, rows / COSTS.cache_ways)


def defeats_prefetcher(access: Access, box: Extents, hardware: Hardware) -> bool:
    """Whether a box interleaves uncached rows of one page. A prefetcher follows only one."""
    strides = (access.stride(axis) * access.buffer.type.bytes for axis, n in box.items() if n > 1)
    line = hardware.levels[0].alignment
    return exceeds_caches(access, hardware) and any(line < stride < PAGE for stride in strides)


def overlapped(compute: float, fetch: float) -> float:
    """A smooth roofline: the shorter time hides behind the longer, but never entirely."""
    return math.hypot(compute, fetch) + COSTS.exposed_fetch * fetch


def is_worth_threads(cycles: float, hardware: Hardware) -> bool:
    return cycles > COSTS.min_threaded_forks * threshold("fork_cycles", hardware)


def makespan(tasks: int, longest: float, total: float, cores: int) -> float:
    """When the last core ends, if tasks are scheduled dynamically."""
    if cores == 1:
        return total
    imbalance = COSTS.coarse_imbalance if tasks < 2 * cores else COSTS.imbalance
    in_rounds = ceil_div(tasks, cores) * longest
    return min(in_rounds, total / cores + longest * imbalance) + COSTS.task_length_penalty * longest
