"""Runs the kernels of the `gpu` dialect on the CPU, and raises where a GPU could go wrong.

All threads of several blocks take each step together, as the elements of NumPy arrays. So no race
can show in a result. Instead, every access is compared with the earlier ones to its element, and
two that no barrier or launch orders are an error, whichever order a GPU would give them.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache

import numpy as np

from kachel.dialect.context import parse
from kachel.runtime.gpu.loader import ALARM, NO_FAULT, RECORD, FaultBuffer, Launcher, Step, Word
from kachel.runtime.gpu.simulator.interpreter import Function, Threads, functions_of
from kachel.runtime.gpu.simulator.memory import Allocation, ShadowMemory, SimulationError, ValueType
from kachel.runtime.jit.code import compiles
from kachel.runtime.memory import Array

__all__ = ["SimulationError", "Simulator"]

_THREADS_AT_ONCE = 1 << 14
_SPACING = 256


class Simulator(nullcontext["Simulator"]):
    """A `loader.Device` whose code is the text of the `vector` stage."""

    ordinal = -1

    def __init__(self) -> None:
        super().__init__(self)
        self._starts: list[int] = [0]
        self._allocations = [Allocation(0)]

    def allocate_each(self, sizes: Sequence[int]) -> list[int]:
        for size in sizes:
            if size >= 2**62:
                raise MemoryError(f"cannot allocate {size:,} bytes")
            end = self._starts[-1] + self._allocations[-1].data.size
            self._allocations.append(Allocation(size))
            self._starts.append((end // _SPACING + 1) * _SPACING)
        return self._starts[len(self._starts) - len(sizes) :]

    def _at(self, address: int, size: int | None = None) -> Allocation:
        """The `size` bytes at an address, or by default the rest of its allocation."""
        number = bisect(self._starts, address) - 1
        return self._allocations[number].part(address - self._starts[number], size)

    def upload(self, address: int, data: Array) -> None:
        self._at(address, data.size).set(data)

    def download(self, address: int, data: Array) -> None:
        source = self._at(address, data.size)
        if not source.is_set.all():
            raise SimulationError("a result has bytes that nothing has written")
        data[...] = source.data

    def fault_buffer(self) -> FaultBuffer:
        faults = FaultBuffer(*self.allocate_each([len(NO_FAULT), 8]))
        self._at(faults.record).set(NO_FAULT[0])
        self._at(faults.alarm).set(0)
        return faults

    def record_event(self, faults: FaultBuffer) -> None:
        pass

    def read_faults(self, faults: FaultBuffer) -> bytes:
        has_fault = self._at(faults.alarm).data.any()
        return self._at(faults.record).data.tobytes() if has_fault else NO_FAULT

    def launcher(self, code: str, step: Step, blocks: int, words: Sequence[Word]) -> Launcher:
        return lambda device: device.launch(code, step, blocks, [word.value for word in words])

    def launch(self, code: str, step: Step, blocks: int, words: Sequence[int]) -> None:
        function, threads = _functions(code)[step["kernel"]], step["threads"]
        if threads != function.threads:
            raise SimulationError(f"{step['kernel']} is for {function.threads} threads")
        arguments = [
            self._argument(name, word, each)
            for name, word, each in zip(step["arguments"], words, function.parameters, strict=True)
        ]
        at_once = max(1, _THREADS_AT_ONCE // threads)
        with np.errstate(all="ignore"):
            for first in range(0, blocks, at_once):
                batch = range(first, min(blocks, first + at_once))
                function.run(Threads(batch, threads, step["shared_bytes"]), arguments)

    def _argument(self, name: str, word: int, type: ValueType) -> ShadowMemory | Array:
        if not type.length:
            return np.array([word % 2**64], np.uint64).view(type.dtype)
        return ShadowMemory(
            name, self._at(word), type._replace(is_ordered=name not in (RECORD, ALARM))
        )


@lru_cache(maxsize=16)
@compiles
def _functions(code: str) -> dict[str, Function]:
    return functions_of(parse(code))
