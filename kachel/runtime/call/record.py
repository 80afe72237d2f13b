"""The record of a checked call, from which the dispatcher replays it on other arrays."""

from __future__ import annotations

import math
import struct
from functools import partial
from typing import Any, NamedTuple

from kachel.lowering.codegen.frame import Slot
from kachel.runtime import memory
from kachel.runtime.call.abi import Pointer
from kachel.runtime.call.results import result_type
from kachel.runtime.call.template import CallTemplate, Checked
from kachel.runtime.jit import threads
from kachel.runtime.memory import Array
from kachel.runtime.strides import span
from kachel.runtime.variants import HostKernel

_MAX_BRIEF_BYTES = 16 << 10
_POINTER_WORDS = len(Pointer)


class CallRecord(NamedTuple):
    words: bytes
    alive: list[Any]
    """Everything that `words`, or the fingerprint that leads here, holds the address of."""


def record_of(
    kernel: HostKernel, frame: list[int], checked: Checked, template: CallTemplate, held: Array
) -> CallRecord:
    """A replay fills in its own array arguments. Other inputs, such as bound ones, are reused."""
    call, arrays = checked
    program, inputs = call.program, len(call.arrays)
    frame[Slot.HELD] = memory.address(held) if kernel.memory.held else 0
    kind = result_type(program)
    kept: list[Any] = [kernel, kind, held, template.names]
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
        if number in template.positions:
            pointers += slot, 0, template.positions[number], span(array)
        else:
            kept.append(array)
            frame[slot] = memory.address(array)
        total += array.nbytes
    if size := kernel.memory.workspace(frame[Slot.THREADS]):
        kept.append(partial(memory.workspace, size))
        pointers += Slot.WORKSPACE, id(kept[-1]), 0, 0

    keeps_gil = kernel.is_brief and total <= _MAX_BRIEF_BYTES
    counts = len(frame), len(pointers) // _POINTER_WORDS, len(program.outputs)
    awaits_torch = kernel.memory.per_thread > 0 and threads.awaits_torch(frame[Slot.THREADS])
    header = kernel.address, keeps_gil, id(kind) if kind else 0, *counts, awaits_torch
    words = [*header, *frame, *pointers]
    return CallRecord(struct.pack(f"{len(words)}q", *words), kept)
