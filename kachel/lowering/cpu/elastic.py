"""Tasks for extents that are known only at run time, which may be far from those planned for.

A threaded loop of one task runs on the calling thread. So sizing tasks at run time also decides
whether to use threads, at no cost in code. The size of a task never changes a result.
"""

from __future__ import annotations

import math
from dataclasses import replace

from kachel.hardware import Hardware
from kachel.ir.expr import (
    Index,
    apply,
    ceil_div,
    cond,
    index,
    maximum,
    minimum,
    product,
    span_of,
)
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.cpu.cost.cache_tile import Tiling
from kachel.lowering.cpu.cost.parameters import COSTS


def _growth(axis: Index, tiling: Tiling) -> float:
    return span_of(axis.stop)[1] / tiling.work.extents[axis]


def _break_even(tiling: Tiling, hardware: Hardware) -> float:
    """The multiple of the planned work from which threads pay."""
    fork = tiling.startup
    is_shared = tiling.threaded and tiling.cycles > fork * COSTS.min_threaded_forks
    alone = (tiling.cycles - fork) * hardware.cores if is_shared else tiling.cycles
    return COSTS.min_threaded_forks * fork / max(1, alone)


def threaded_when_large(tiling: Tiling, hardware: Hardware, *, is_repeated: bool) -> Tiling:
    """A tiling that is too small for threads as planned, but may use them when its axes grow."""
    work, needed = tiling.work, _break_even(tiling, hardware)
    growth = math.prod(_growth(axis, tiling) for axis in work.extents)
    is_brief = is_repeated and needed > COSTS.max_elastic_growth  # It would notice a worker's call.
    if tiling.threaded or is_brief or growth <= max(1, needed) * COSTS.min_elastic_growth:
        return tiling
    threaded = replace(tiling, threaded=True)
    return threaded if elastic_axis(threaded) else tiling


def elastic_axis(tiling: Tiling) -> Index | None:
    """The outermost axis of run-time length, unless another one is cut into tasks anyway."""
    work = tiling.work
    cut = [axis for axis in tiling.parallel if tiling.sizes[axis] < work.extents[axis]]
    for axis in cut or tiling.parallel if len(cut) < 2 else ():
        if axis.stop.names and span_of(axis.stop)[1] >= 2 * tiling.registers.step(axis):
            return axis
    return None


def elastic_tasks(tiling: Tiling, axis: Index, hardware: Hardware) -> tuple[Index, Subrange]:
    """The loop over an axis's tasks, and one's part: even shares, or all of a little work."""
    work, unit, stop = tiling.work, tiling.registers.step(axis), maximum(axis.stop, 1)
    needed, size = _break_even(tiling, hardware), tiling.sizes[axis]
    varying = [each for each in work.extents if each.stop.names]
    enough = needed * math.prod(work.extents[each] for each in varying)
    is_small = apply("lt", product(each.stop for each in varying), index(min(int(enough), 2**62)))
    if size >= work.extents[axis]:
        size = int(size * max(1, needed))
    most = ceil_div(size, unit)
    tasks = ceil_div(stop, most * unit * hardware.cores) * hardware.cores
    even = ceil_div(stop, maximum(tasks, 1) * unit)
    step = minimum(maximum(cond(is_small, index(most), even), 1), most) * unit
    task = Index(f"{axis.name}.task", ceil_div(axis.stop, step))
    return task, Subrange(task * step, minimum(step, axis.stop - task * step))
