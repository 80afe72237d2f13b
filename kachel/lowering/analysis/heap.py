"""Which buffers are too large to reserve in the workspace."""

from __future__ import annotations

import math

from kachel.hardware.chooser import Chooser
from kachel.ir.expr import span_of
from kachel.ir.program import Buffer

_LARGEST_RESERVATION = 1 << 26
"""A buffer of run-time size that may be larger than this is allocated when its size is known."""


def most_bytes(buffer: Buffer) -> int:
    return math.prod(max(1, span_of(extent)[1]) for extent in buffer.shape) * buffer.type.bytes


def is_on_heap(buffer: Buffer, chooser: Chooser = Chooser()) -> bool:  # noqa: B008 (It is immutable.)
    size, limit = most_bytes(buffer), chooser.threshold("largest_reservation", _LARGEST_RESERVATION)
    return size > 2**47 or (size > limit and any(extent.names for extent in buffer.shape))
