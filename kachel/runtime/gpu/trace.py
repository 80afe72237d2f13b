"""What one call does on a GPU, noted so that `replay.py` can do it again on other tensors."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kachel.runtime.gpu.loader import Kernels


class Source(NamedTuple):
    """Some memory on the GPU."""

    owner: Any
    address: int
    size: int | None = None
    """None unless the call allocated it."""


class Run(NamedTuple):
    kernels: Kernels
    arrays: list[tuple[int, int]]
    """For each, the number of its source and its offset there."""
    params: list[int]


@dataclass
class Trace:
    sources: list[Source] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    is_whole: bool = True
    """False once elements have come to the host, where anything may be done with them."""

    def add(self, source: Source) -> int:
        self.sources.append(source)
        return len(self.sources) - 1


tracing: ContextVar[Trace | None] = ContextVar("tracing", default=None)
