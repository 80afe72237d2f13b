"""Many kernels in one call, on memory that the caller has laid out. Nothing is checked per call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kachel.dsl.binding import bind_call
from kachel.ir.types import Type
from kachel.lowering.codegen.frame import Slot
from kachel.runtime import memory
from kachel.runtime.call.dispatcher import generated_dispatcher
from kachel.runtime.call.host import new_frame
from kachel.runtime.jit import threads
from kachel.runtime.op import Op, compile
from kachel.runtime.specialise import spec_of
from kachel.runtime.variants import HostKernel

_SHARED_SLOTS = Slot.WORKSPACE, Slot.THREADS, Slot.FORK, Slot.THREAD_NUMBER
"""Their values follow the caller's addresses in each call, and then a 0 for constant slots."""


class Strided(NamedTuple):
    """An array with no memory. Its strides count elements."""

    type: Type
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_bound: bool = False


class Job(NamedTuple):
    """All that decides a kernel's code and its frame, but for addresses."""

    source: str
    arrays: tuple[Strided, ...]
    """The inputs, then the outputs."""
    attributes: tuple[tuple[str, int], ...]


class Step(NamedTuple):
    kernel: HostKernel
    params: list[int]
    places: Sequence[tuple[int, int]]
    """For each array, which of a call's addresses it is at, and how many bytes after it."""
    held: int | None
    """Which of them has what `PREPARE` left."""


@lru_cache(maxsize=1024)
def _op(source: str) -> Op:
    return compile(source, warn=False)


def compiled(job: Job) -> tuple[HostKernel, list[int]]:
    """The kernel, and the last slots of its frame."""
    op = _op(job.source)
    arrays = [
        as_strided(np.empty(1, f"V{x.type.bytes}"), x.shape, [n * x.type.bytes for n in x.strides])
        for x in job.arrays
    ]
    arrays = [array.view(x.type.dtype) for array, x in zip(arrays, job.arrays, strict=True)]
    names = op.definition.input_names
    call = bind_call(op.definition, arrays[: len(names)], dict(job.attributes))
    bound = frozenset(name for name, x in zip(names, job.arrays, strict=False) if x.is_bound)
    spec, params = spec_of(call, arrays, bound)
    return op.compiler.kernel(call.program, spec), params


class Steps:
    """Kernels to run in turn. Their arrays are at fixed distances from `count` addresses."""

    def __init__(self, steps: Sequence[Step], count: int, scratch: int) -> None:
        """The address after those is of `scratch` bytes, which last for one call."""
        self._kernels, self._scratch = [step.kernel for step in steps], scratch
        self._sizes = {kernel.memory for kernel in self._kernels}
        self._workspace: dict[int, int] = {}
        zero = count + 1 + len(_SHARED_SLOTS)
        words, longest = [len(steps)], 0
        for kernel, params, places, held in steps:
            slots = [(zero, value) for value in new_frame([0] * len(places), params)]
            slots[Slot.ARGUMENTS : Slot.ARGUMENTS + len(places)] = places
            slots[Slot.HELD] = zero if held is None else held, 0
            for number, slot in enumerate(_SHARED_SLOTS):
                slots[slot] = count + 1 + number, 0
            words += [kernel.address, len(slots), *(word for pair in slots for word in pair)]
            longest = max(longest, len(slots))
        self._table = (ctypes.c_int64 * len(words))(*words)
        self._new_frame = ctypes.c_int64 * longest
        self._pack = struct.Struct(f"{zero + 1}q").pack
        self._run = generated_dispatcher().run_steps

    def __call__(self, addresses: Sequence[int]) -> None:
        team = threads.team()
        if (size := self._workspace.get(team[0])) is None:
            size = self._workspace[team[0]] = max(x.workspace(team[0]) for x in self._sizes)
        block = memory.workspace(self._scratch + size)
        start, frame = memory.address(block), self._new_frame()
        bases = self._pack(*addresses, start, start + self._scratch, *team, 0)
        last = self._run(self._table, bases, frame)
        if number := frame[Slot.FAULT]:
            raise self._kernels[last].faults[number - 1].error(*frame[Slot.VALUE : Slot.STOP + 1])
