"""The calling convention: compiled code takes one pointer, to a frame of 64-bit slots.

A module exports `RUN`, and `PREPARE` if some work depends on bound inputs alone. `PREPARE` is
called once, before any `RUN`, with the same kind of frame, and leaves its results at `HELD`.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

RUN = "kachel_run"
PREPARE = "kachel_prepare"

ALIGNMENT = 128
"""Of the workspace and the held memory."""


class Slot(IntEnum):
    FAULT = 0
    """0 on entry. Code that meets a fault stores its number, from 1, and carries on harmlessly.

    On one thread the first fault is kept. On several, only "not 0" can be relied on.
    """
    VALUE = 1
    START = 2
    STOP = 3
    """With `VALUE` and `START`, the arguments of `Fault.error`."""
    THREADS = 4
    FORK = 5
    """The address of `GOMP_parallel`. It is not used when `THREADS` is 1."""
    THREAD_NUMBER = 6
    """The address of `omp_get_thread_num`, likewise."""
    WORKSPACE = 7
    HELD = 8
    ARGUMENTS = 9
    """The addresses of the inputs and of the outputs, then the params; a float as its 64 bits."""


@dataclass(frozen=True)
class Memory:
    """The bytes that a caller provides. They need not be initialised."""

    shared: int = 0
    per_thread: int = 0
    held: int = 0

    def workspace(self, threads: int) -> int:
        return self.shared + threads * self.per_thread
