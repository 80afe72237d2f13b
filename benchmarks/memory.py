"""How much memory a call touches, on Linux."""

from __future__ import annotations

import ctypes
import gc
import os
import re
from collections.abc import Callable
from pathlib import Path

from kachel.runtime import memory

_CONTROL = Path("/proc/self/clear_refs")
_RESET_PEAK = "5"


def is_measurable() -> bool:
    return os.access(_CONTROL, os.W_OK)


def peak_bytes(call: Callable[[], object]) -> int:
    """The rise in resident memory during a call that has run before, its result included.

    First Kachel and the C library give back what they keep between calls.
    """
    memory._pool.blocks = {}
    memory.thread_state.workspace = memory.aligned(0)
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    _CONTROL.write_text(_RESET_PEAK, encoding="ascii")
    before = _status("VmRSS")
    result = call()
    peak = _status("VmHWM")
    del result
    return peak - before


def _status(field: str) -> int:
    text = Path("/proc/self/status").read_text(encoding="utf-8")
    return int(re.findall(rf"{field}:\s*(\d+) kB", text)[0]) << 10
