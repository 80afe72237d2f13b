"""The allocations and launches of one call, which `tensors/replay.py` repeats on other tensors."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kachel.runtime.gpu.loader import GpuKernels

Factory = Callable[[], tuple[Any, int]]
"""Returns an object that owns some memory, and its address."""


class Storage(NamedTuple):
    """An allocation on the GPU."""

    owner: Any
    address: int
    size: int | None = None
    """None unless the call allocated it."""


class TracedRun(NamedTuple):
    kernels: GpuKernels
    arrays: list[tuple[int, int]]
    """For each, the index of its storage and its offset there."""
    params: list[int]


@dataclass
class Trace:
    storages: list[Storage] = field(default_factory=list)
    runs: list[TracedRun] = field(default_factory=list)
    is_replayable: bool = True
    """False once elements have come to the host, where anything may be done with them."""

    def add(self, storage: Storage) -> int:
        self.storages.append(storage)
        return len(self.storages) - 1


tracing: ContextVar[Trace | None] = ContextVar("tracing", default=None)
