"""What a checked call leaves behind, so that the entry can repeat it on other arrays."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from kachel.ir.program import Call
from kachel.lowering.codegen.frame import Slot
from kachel.runtime import memory
from kachel.runtime.call.arrays import span
from kachel.runtime.call.results import result_type
from kachel.runtime.jit import threads
from kachel.runtime.jit.kernel import Kernel
from kachel.runtime.memory import Array

MAX_SLOTS = 256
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
    AWAITS_TORCH = 6
    """Whether the record ends with the import of PyTorch, whose threads then take over."""


class Pointer(IntEnum):
    SLOT = 0
    ALLOCATOR = 1
    """A Python function that returns the array, or 0 if the array is an argument."""
    POSITION = 2
    """Among the arrays in the arguments, in the order written."""
    SPAN = 3


_POINTER_WORDS = len(Pointer)


class Record(NamedTuple):
    words: bytes
    alive: list[Any]
    """Everything that `words`, or the fingerprint that leads here, holds the address of."""


def record_of(
    kernel: Kernel,
    call: Call,
    arrays: Sequence[Array | None],
    params: Sequence[int],
    positions: Mapping[int, int],
    held: Array,
    alive: Any,
) -> Record:
    """`positions` says which of `arrays`, the inputs and then the outputs, are arguments.

    The other inputs, which are bound or were given as numbers, stay where they are. The outputs
    that are None are allocated.
    """
    program, inputs = call.program, len(call.arrays)
    frame = kernel.frame([0] * len(arrays), params)
    frame[Slot.HELD] = memory.address(held) if kernel.memory.held else 0
    kind = result_type(program)
    kept = [kernel, kind, held, alive]
    pointers: list[int] = []
    total, first_slot = 0, int(Slot.ARGUMENTS)
    for number in (*range(inputs, len(arrays)), *range(inputs)):
        array, slot = arrays[number], first_slot + number
        if array is None:
            shape, type = call.output_shapes[number - inputs], program.outputs[number - inputs].type
            kept.append(memory.allocator(shape, type.dtype))
            pointers += slot, id(kept[-1]), 0, 0
            total += math.prod(shape) * type.bytes
            continue
        if number in positions:
            pointers += slot, 0, positions[number], span(array)
        else:
            kept.append(array)
            frame[slot] = memory.address(array)
        total += array.nbytes
    if size := kernel.memory.workspace(frame[Slot.THREADS]):
        kept.append(partial(memory.workspace, size))
        pointers += Slot.WORKSPACE, id(kept[-1]), 0, 0

    keeps_gil = kernel.is_brief and total <= _BRIEF_BYTES
    counts = len(frame), len(pointers) // _POINTER_WORDS, len(program.outputs)
    awaits_torch = kernel.memory.per_thread > 0 and threads.awaits_torch(frame[Slot.THREADS])
    header = kernel.address, keeps_gil, id(kind) if kind else 0, *counts, awaits_torch
    words = [*header, *frame, *pointers]
    return Record(struct.pack(f"{len(words)}q", *words), kept)
