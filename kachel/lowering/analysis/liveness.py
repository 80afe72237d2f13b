"""Liveness analysis: when each buffer is in use."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir.kernel import REGISTERS, Alloc, bodies
from kachel.ir.program import Body, Buffer


def takes_memory(buffer: Buffer) -> bool:
    return bool(buffer.shape) and buffer.level != REGISTERS


def live_buffers(body: Body, outer: tuple[Buffer, ...] = ()) -> Iterator[tuple[Buffer, ...]]:
    """At each declaration, the buffers that are alive, the new one last."""
    for statement in body:
        if isinstance(statement, Alloc) and takes_memory(statement.buffer):
            outer = (*outer, statement.buffer)
            yield outer
        for inner in bodies(statement):
            yield from live_buffers(inner, outer)
