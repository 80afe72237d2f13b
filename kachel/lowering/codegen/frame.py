"""The calling convention: compiled code takes one pointer, to a frame of 64-bit slots.

A module exports `RUN`, and `PREPARE` if some work depends on bound inputs alone. `PREPARE` is
called once, before any `RUN`, with the same kind of frame, and leaves its results at `HELD`.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

RUN = "kachel_run"
PREPARE = "kachel_prepare"
POLL = "kachel.poll"
"""A private function, which only a module that may run for long has."""

ALIGNMENT = 128
"""Of the workspace and the held memory."""


class Slot(IntEnum):
    FAULT = 0
    """0 on entry. Code that meets a fault stores its number, from 1, and returns.

    On one thread the first fault is kept. On several it is the first in time.
    Once it is not 0, each thread returns at its next poll.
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
    POLL = 9
    """0, or the address of `poll(frame)`. Each thread calls it now and then; it may set `FAULT`."""
    JOIN = 10
    """0, or the address of `join(frame, flags, stride, count)`, which may wait for flags to be 0.

    The first thread of a team calls it when it is out of tasks. Each other thread has a flag, a
    word that is not 0 while it works. They are `stride` bytes apart.
    """
    DEADLINE = 11
    """0 on entry. It belongs to `poll`."""
    ARGUMENTS = 12
    """The addresses of the inputs, of the outputs and of any log, then the params.

    A float is its 64 bits. An op that prints has the log that `dsl/printing.py` describes.
    """


@dataclass(frozen=True)
class MemorySizes:
    """The bytes that a caller provides. They need not be initialised."""

    shared: int = 0
    per_thread: int = 0
    held: int = 0

    def workspace(self, threads: int) -> int:
        return self.shared + threads * self.per_thread
