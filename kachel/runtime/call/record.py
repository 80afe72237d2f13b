"""The record of a checked call, from which the dispatcher replays it on other arguments."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from kachel.ir.program import Role
from kachel.lowering.codegen.frame import Slot
from kachel.runtime import memory
from kachel.runtime.call.abi import MAX_POINTERS, MAX_REGISTERS, Header, Pointer
from kachel.runtime.call.caller import Request
from kachel.runtime.call.guards import Guards, UnguardableError, Word
from kachel.runtime.call.results import result_type
from kachel.runtime.jit import threads
from kachel.runtime.memory import Array
from kachel.runtime.variants import HostKernel

_MAX_BRIEF_BYTES = 16 << 10


class CallRecord(NamedTuple):
    words: bytes
    alive: list[Any]
    """Everything that `words`, or the key that leads here, holds the address of."""


def record_of(
    kernel: HostKernel,
    request: Request,
    positions: Mapping[int, int],
    guards: Guards,
    output_shapes: Sequence[Sequence[Word]],
    alive: list[Any],
) -> CallRecord:
    """A replay fills in the arrays in `positions`. Other inputs, such as bound ones, are reused.

    Raises `UnguardableError` if the call is too large for the dispatcher.
    """
    call, program = request.call, request.call.program
    buffers, inputs = (*program.inputs, *program.outputs), len(program.inputs)
    kind = result_type(program)
    alive = [*alive, kernel, kind]
    pointers: dict[Role, list[Pointer]] = {Role.OUTPUT: [], Role.INOUT: [], Role.INPUT: []}
    for number, buffer in enumerate(buffers):
        slot, group = Slot.ARGUMENTS + number, pointers[buffer.role]
        if number in positions:
            group.append(Pointer(slot, positions[number], buffer.type.bytes))
        elif number < inputs:
            alive.append(request.inputs[number])
        elif (shape := tuple(output_shapes[number - inputs])) == (
            example := call.output_shapes[number - inputs]
        ):
            alive.append(memory.allocator(example, buffer.type.dtype))
            group.append(Pointer(slot, allocator=id(alive[-1])))
        else:
            first, dtype = guards.array(shape).number, id(buffer.type.dtype)
            group.append(Pointer(slot, 0, buffer.type.bytes, 0, dtype, first, len(shape)))
    rows, team = list(chain(*pointers.values())), guards.registers[Slot.THREADS]
    if size := kernel.memory.workspace(team):
        alive.append(partial(memory.workspace, size))
        rows.append(Pointer(Slot.WORKSPACE, allocator=id(alive[-1])))
    if len(rows) > MAX_POINTERS or len(guards.registers) > MAX_REGISTERS:
        raise UnguardableError

    instructions = guards.instructions()
    header = Header(
        kernel=kernel.address,
        keeps_gil=kernel.is_brief and _bytes_of(request) <= _MAX_BRIEF_BYTES,
        result_type=id(kind) if kind else 0,
        awaits_torch=kernel.memory.per_thread > 0 and threads.awaits_torch(team),
        slots=guards.slots,
        words=guards.words,
        registers=len(guards.registers),
        instructions=len(instructions),
        pointers=len(rows),
        outputs=len(program.outputs),
        written=len(program.outputs) + len(program.updated),
    )
    words = list(chain(header, *guards.word_limits(), guards.registers, *instructions, *rows))
    return CallRecord(struct.pack(f"{len(words)}q", *words), alive)


def _bytes_of(request: Request) -> int:
    inputs: list[Array] = request.inputs
    outputs = zip(request.call.program.outputs, request.call.output_shapes, strict=True)
    return sum(x.nbytes for x in inputs) + sum(y.type.bytes * math.prod(s) for y, s in outputs)
