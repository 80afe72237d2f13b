"""Shadow memory for race detection: each element keeps the stamps of its last accesses."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from kachel.runtime.memory import Array

THREAD = (1 << 11) - 1
EPOCH = ((1 << 29) - 1) << 11
BLOCK = ((1 << 23) - 1) << 40
"""The bit fields of a stamp. An epoch counts the barriers passed; all ones mean "several"."""


class SimulationError(AssertionError):
    """A kernel does something whose result a GPU does not define. That is a fault in Kachel."""


class Allocation:
    def __init__(self, size: int) -> None:
        self.data, self.is_set = np.zeros(size, np.uint8), np.zeros(size, np.uint8)

    def part(self, start: int, size: int | None) -> Allocation:
        stop = self.data.size if size is None else start + size
        if not start <= stop <= self.data.size:
            raise SimulationError("an address is outside every allocation")
        part = Allocation(0)
        part.data, part.is_set = self.data[start:stop], self.is_set[start:stop]
        return part

    def set(self, value: Array | int) -> None:
        self.data[...], self.is_set[...] = value, 0xFF


class ValueType(NamedTuple):
    """The type of a kernel's argument, or of any memref."""

    dtype: np.dtype[Any]
    length: int = 0
    """0 for a scalar."""
    is_read_only: bool = False
    is_ordered: bool = True
    """False for the record of faults, and for memory that has a part for each thread."""


class ShadowMemory:
    """An array during one launch. `starts` has each thread's base offset, if they differ."""

    def __init__(
        self, name: str, allocation: Allocation, type: ValueType, starts: Array | None = None
    ) -> None:
        width = type.dtype.itemsize
        whole = allocation.part(0, allocation.data.size // width * width)
        self.name, self.type, self.starts = name, type, starts
        self.data, self.is_set = whole.data.view(type.dtype), whole.is_set.view(f"i{width}")
        self.length = min(type.length, self.data.size)
        size = self.data.size * (type.is_ordered and not type.is_read_only)
        self.readers, self.writers, self.updaters = np.zeros((3, size), np.int64)

    def locate(self, subscripts: Array, active: Any) -> Array:
        if subscripts.view(np.uint64).max() >= self.length:
            bad = subscripts[subscripts.view(np.uint64).argmax()]
            raise SimulationError(f"{self.name} has {self.length} elements, and none at {bad}")
        return subscripts if self.starts is None else subscripts + self.starts[active]

    def load(self, at: Array, stamps: Array) -> Array:
        self.note_concurrent(at, stamps, self.readers, self.updaters)
        values: Array = self.data[at]
        return values

    def update(self, at: Array, stamps: Array, values: Array, combine: np.ufunc) -> None:
        """Atomically, so it races only with other kinds of access."""
        self.note_concurrent(at, stamps, self.updaters, self.readers)
        combine.at(self.data.view(values.dtype), at, values)

    def note_concurrent(self, at: Array, stamps: Array, own: Array, conflicting: Array) -> None:
        """Note accesses of a kind that several threads may make to one element at once."""
        if not self.is_set[at].all():
            raise SimulationError(f"{self.name} is read where nothing has written")
        if not own.size:
            return
        self.require_order(self.writers[at], stamps, "reads what another has written")
        self.require_order(conflicting[at], stamps, "meets another's atomic update with a read")
        before = own[at]
        own[at] = stamps
        for others in (before, own[at]):
            if (racing := _unordered(others, stamps)).any():
                own[at[racing]] |= THREAD
                own[at[racing & ((others ^ stamps) & BLOCK != 0)]] |= BLOCK

    def store(self, at: Array, stamps: Array, values: Array) -> None:
        if self.type.is_read_only:
            raise SimulationError(f"{self.name} is written, but is read-only")
        if self.writers.size:
            self.require_order(self.readers[at], stamps, "writes what another has read")
            self.require_order(self.writers[at], stamps, "writes what another has written")
            self.require_order(self.updaters[at], stamps, "writes what another has updated")
            self.writers[at] = stamps
            self.require_order(self.writers[at], stamps, "writes what another writes")
        self.data[at], self.is_set[at] = values, -1

    def require_order(self, earlier: Array, stamps: Array, action: str) -> None:
        if (racing := _unordered(earlier, stamps)).any():
            stamp = int(stamps[racing.argmax()])
            who = f"thread {stamp & THREAD} of block {(stamp >> 40) - 1}"
            raise SimulationError(f"a race on {self.name}: {who} {action}, with no barrier between")


def _unordered(earlier: Array, stamps: Array) -> Array:
    """Accesses are ordered if they are by one thread, or in one block and different epochs."""
    change = earlier ^ stamps
    result: Array = (earlier != 0) & (change != 0) & ((change <= THREAD) | (change & BLOCK != 0))
    return result
