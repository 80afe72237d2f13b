"""What a checked call leaves behind, so that the entry can repeat it on other arrays."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from kachel.lowering.frame import Slot
from kachel.runtime import memory
from kachel.runtime.arrays import span
from kachel.runtime.kernel import Kernel
from kachel.runtime.memory import Array
from kachel.runtime.results import result_type

MOST_SLOTS = 256
_BRIEF_BYTES = 16 << 10


class Header(IntEnum):
    """A record's first words. The frame follows, and then a `Pointer` for each address to fill."""

    KERNEL = 0
    KEEPS_GIL = 1
    RESULT_TYPE = 2
    """The named tuple, or 0."""
    SLOTS = 3
    POINTERS = 4
    OUTPUTS = 5
    """The first pointers are those of the outputs."""


class Pointer(IntEnum):
    SLOT = 0
    ALLOCATOR = 1
    """A Python function that returns the array, or 0 if the array is an argument."""
    POSITION = 2
    """Among the arrays in the arguments, in the order written."""
    SPAN = 3


class Record(NamedTuple):
    words: bytes
    alive: tuple[Any, ...]
    """Everything that `words`, or the fingerprint that leads here, holds the address of."""


def record_of(
    kernel: Kernel,
    frame: Sequence[int],
    arrays: Sequence[Array],
    positions: dict[int, int],
    alive: Any,
) -> Record:
    """`positions` says which of `arrays`, the inputs and then the outputs, are arguments.

    The other inputs, which are bound or were given as numbers, stay where `frame` has them.
    The other outputs are allocated.
    """
    pointers: list[tuple[int, Callable[[], Array] | None, int, int]] = []
    inputs = len(kernel.program.inputs)
    for number in (*range(inputs, len(arrays)), *range(inputs)):
        array, slot = arrays[number], Slot.ARGUMENTS + number
        if number in positions:
            pointers.append((slot, None, positions[number], span(array)))
        elif number >= inputs:
            pointers.append((slot, memory.allocator(array.shape, array.dtype), 0, 0))
    if size := kernel.memory.workspace(frame[Slot.THREADS]):
        pointers.append((Slot.WORKSPACE, partial(memory.workspace, size), 0, 0))

    kind = result_type(kernel.program)
    keeps_gil = kernel.is_brief and sum(array.nbytes for array in arrays) <= _BRIEF_BYTES
    header = kernel.address, keeps_gil, _id(kind), len(frame), len(pointers), len(arrays) - inputs
    rows = [word for slot, allocate, *rest in pointers for word in (slot, _id(allocate), *rest)]
    words = [*header, *frame, *rows]
    fixed = [arrays[number] for number in range(inputs) if number not in positions]
    return Record(struct.pack(f"{len(words)}q", *words), (kernel, kind, pointers, fixed, alive))


def _id(item: object) -> int:
    return 0 if item is None else id(item)
