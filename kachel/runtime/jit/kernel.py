"""One compiled variant, and calling it through ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kachel.errors import Fault
from kachel.ir.program import Program
from kachel.lowering.codegen.frame import POLL, PREPARE, RUN, Memory, Slot
from kachel.runtime import memory
from kachel.runtime.call.entry import generated_entry
from kachel.runtime.jit import threads
from kachel.runtime.jit.code import Build, Code
from kachel.runtime.memory import Array

if TYPE_CHECKING:
    from kachel.lowering.pipeline import Lowering

_BRIEF_FLOPS = 20_000


class Facts(NamedTuple):
    memory: Memory
    faults: tuple[Fault, ...]
    is_brief: bool


def build_kernel(lowering: Lowering) -> Build[Facts]:
    module = lowering.module()
    may_be_long = f"@{POLL}(" in lowering.text("vector")
    is_brief = not may_be_long and lowering.plan().flops <= _BRIEF_FLOPS
    functions = (RUN, PREPARE) if lowering.has_prepare else (RUN,)
    return Build(module, functions, Facts(lowering.memory, lowering.faults, is_brief))


class Kernel:
    def __init__(self, program: Program, code: Code[Facts]) -> None:
        self.program, self._code = program, code
        self.address, self._prepare = code.addresses[RUN], code.addresses.get(PREPARE)
        self.memory, self._faults, self.is_brief = code.facts

    def frame(self, addresses: Iterable[int], params: Sequence[int]) -> list[int]:
        """The slots of a call, all but `WORKSPACE` and `HELD`."""
        frame = [*[0] * Slot.ARGUMENTS, *addresses, *params]
        frame[Slot.THREADS], frame[Slot.FORK], frame[Slot.THREAD_NUMBER] = threads.team()
        entry = generated_entry()
        frame[Slot.POLL], frame[Slot.JOIN] = entry.poll, entry.join
        return frame

    def prepare(self, frame: list[int]) -> Array:
        """Do the work that depends on bound inputs alone, and return the memory that holds it."""
        held = memory.aligned(self.memory.held, np.zeros)  # Gaps, too, must compare equal.
        if self._prepare:
            frame[Slot.HELD] = memory.address(held)
            self._call(self._prepare, frame)
        return held

    def run(self, frame: list[int]) -> None:
        self._call(self.address, frame)

    def _call(self, function: int, frame: list[int]) -> None:
        slots = (ctypes.c_int64 * len(frame))(*frame)
        if size := self.memory.workspace(frame[Slot.THREADS]):
            workspace = memory.workspace(size)
            slots[Slot.WORKSPACE] = memory.address(workspace)
        generated_entry().run(function, slots, False)
        if not slots[Slot.FAULT]:
            return
        if frame[Slot.THREADS] > 1:  # Only one thread is sure to report the first fault.
            self._call(function, [*frame[: Slot.THREADS], 1, *frame[Slot.THREADS + 1 :]])
            return
        fault = self._faults[slots[Slot.FAULT] - 1]
        raise fault.error(slots[Slot.VALUE], slots[Slot.START], slots[Slot.STOP])
