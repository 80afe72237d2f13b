"""Memory-level parallelism: a large array is read faster as several long streams than as one.

Adjacent rows are poor streams: they end too soon, and a prefetcher follows only one in a page. So
an axis is cut into equal segments, and the rows that are read together come one from each.
"""

from __future__ import annotations

from kachel.hardware import Hardware
from kachel.ir.expr import Index, index
from kachel.ir.kernel import strides_of
from kachel.lowering.analysis.caches import budget
from kachel.lowering.analysis.operands import Access, Operand, is_panel
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.cpu.cost.parameters import COSTS, threshold


def is_streamed(operand: Operand, work: GroupProfile, hardware: Hardware) -> bool:
    """Whether a reduction reads, once, each element of an array that exceeds the caches."""
    is_once = operand.axes.issuperset(work.main.generic.axes) and not operand.has_window
    cached = threshold("min_streamed_budgets", hardware) * budget(hardware.levels[-1])
    is_large = operand.access.size > cached and not is_read_in_order(operand.access, work)
    return work.accumulates and work.regroups and is_once and is_large


def is_read_in_order(access: Access, work: GroupProfile) -> bool:
    """Whether a product reads it once, as panels: a short row of results at each step."""
    moving = [axis for axis in work.parallel if work.extents[axis] > 1]
    if not (work.accumulates and moving and all(map(access.step, moving))):
        return False
    lanes, *others = sorted(moving, key=access.stride)
    row = access.stride(lanes) * work.extents[lanes]
    depth = [access.stride(axis) for axis in work.serial if work.extents[axis] > 1]
    is_dense = access.stride(lanes) <= 4 and index(int(min(row, 2**62))) in strides_of(
        access.buffer
    )
    is_nested = row <= min(depth, default=0) and all(access.stride(a) > max(depth) for a in others)
    is_short = work.extents[lanes] <= COSTS.max_panel_lanes and (others or is_panel(access.buffer))
    shared = (o for o in work.main.operands if lanes not in o.axes)
    is_product = any(not operand.axes.isdisjoint(work.serial) for operand in shared)
    return is_dense and is_nested and is_product and bool(is_short)


def needs_interleaving(axis: Index, work: GroupProfile, hardware: Hardware) -> bool:
    """Whether adjacent rows along an axis are too close together to be streams."""
    streamed = (o.access for o in work.main.operands if is_streamed(o, work, hardware))
    strides = (access.stride(axis) * access.buffer.type.bytes for access in streamed)
    shortest = threshold("min_streamed_row", hardware)
    return any(shortest < stride < COSTS.max_streamed_row for stride in strides)


def stream_slowdown(streams: int) -> float:
    """A factor on the time to fetch, for too few streams or too many."""
    surplus = min(streams - COSTS.cache_ways, 2 * COSTS.prefetcher_streams)
    return 1 + COSTS.stream_slowdown * max(COSTS.min_streams - streams, 0, surplus)
