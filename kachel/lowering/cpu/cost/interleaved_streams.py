"""Reading a large array as several long streams at once, which is faster than reading it as one.

Neighbouring rows would not do: they end too soon, and no prefetcher follows two runs in one page.
So the rows that are read side by side are taken from evenly spaced strands of their axis.
"""

from __future__ import annotations

from kachel.hardware import Hardware
from kachel.ir.expr import Index
from kachel.lowering.analysis.caches import budget
from kachel.lowering.analysis.operands import Operand
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.cpu.cost.machine import PAGE, STREAMS, WAYS

_FAR = 1
"""In what the last cache can be counted on to hold."""
_SHORT_ROW = 128
_LONG_ROW = 4 * PAGE
_ENOUGH_STREAMS = 4


def is_streamed(operand: Operand, work: GroupProfile, hardware: Hardware) -> bool:
    """Whether a reduction reads each element of a far array once."""
    is_once = operand.axes.issuperset(work.main.generic.axes) and not operand.has_window
    is_far = operand.access.size > _FAR * budget(hardware.levels[-1])
    return work.accumulates and work.regroups and is_once and is_far


def has_strands(axis: Index, work: GroupProfile, hardware: Hardware) -> bool:
    """Whether rows along an axis are too near each other to be streams."""
    streamed = (o.access for o in work.main.operands if is_streamed(o, work, hardware))
    strides = (access.stride(axis) * access.buffer.type.bytes for access in streamed)
    return any(_SHORT_ROW < stride < _LONG_ROW for stride in strides)


def slowing(streams: int) -> float:
    """A factor on the time to fetch."""
    return 1 + 0.1 * max(_ENOUGH_STREAMS - streams, 0, min(streams - WAYS, 2 * STREAMS))
