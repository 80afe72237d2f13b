"""The machine's limits, measured with loops written directly in MLIR, which no planner touches."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from benchmarks.case import Work
from benchmarks.timing import pause
from kachel import hardware
from kachel.dialect.context import parse, run_passes
from kachel.ir.types import Type
from kachel.runtime.jit.engine import Engine
from kachel.runtime.memory import Array, aligned

_UNIT = 256
"""The bytes that one step of the streaming loop moves."""
_LARGER_THAN_CACHES = 8
_UNDISTURBED = 0.85
"""The share of a measurement for which its threads must have been running."""


class Limits:
    def __init__(self, threads: int) -> None:
        host = hardware.host()
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)
        self.disturbed = False
        """Whether other work took the cores, so that some limit came out too low."""
        self._lanes = host.vector.bytes // 4
        vector = host.vector
        self._chains = min(vector.registers - 4, 2 * vector.fma_units * vector.fma_latency)
        steps = {Type.F32: _fma_step}
        if "avx512bf16" in host.isa.features:
            steps[Type.BF16] = _dot_step
        loops = [_peak_loop(type, step, self._lanes, self._chains) for type, step in steps.items()]
        self._engine = _compile("\n".join([_STREAM_LOOP, *loops]))
        self.peaks = {type: self._peak(type) for type in steps}
        """Operations a second, for the types that have multiply instructions of their own."""
        size = max(_LARGER_THAN_CACHES * host.levels[-1].capacity, 1 << 26)
        size = min(size, 1 << 30) // 2
        self.copy_rate = 2 * size / self._stream_seconds(size, size)
        """Bytes read and written a second, by a copy that no cache holds."""

    def least_seconds(self, work: Work) -> tuple[float, str]:
        """The time that no code can beat, and what sets it.

        The traffic is timed at the case's own size, so data that fits a cache meets its rate.
        """
        peak = self.peaks.get(work.type, self.peaks[Type.F32])
        arithmetic = work.flops / work.saving / peak, "FMA" if work.saving == 1 else "Winograd"
        return max(arithmetic, (self._stream_seconds(work.read, work.written), "memory"))

    def _peak(self, type: Type) -> float:
        steps = 2_000_000
        function = self._function(f"peak_{type}", 2)
        data = self._rows((self._chains + 2) * self._lanes * 4).view(Type.F32.dtype)
        data[...] = 2**-10
        seconds = self._best(lambda thread: function(data[thread].ctypes.data, steps), tries=15)
        products = self._lanes * 4 // type.bytes
        return 2 * products * self._chains * steps * self._threads / seconds

    def _stream_seconds(self, read: int, written: int) -> float:
        reads, writes = (-(-size // (self._threads * _UNIT)) for size in (read, written))
        data = self._rows((reads + writes + 1) * _UNIT)
        data[...] = 1
        repeats = 1 + (1 << 28) // data.nbytes
        function = self._function("stream", 4)

        def stream(thread: int) -> None:
            function(data[thread].ctypes.data, reads, writes, repeats)

        return self._best(stream, tries=10) / repeats

    def _rows(self, size: int) -> Array:
        """`size` bytes for each thread."""
        return aligned(self._threads * size).reshape(self._threads, size)

    def _function(self, name: str, arguments: int) -> Callable[..., None]:
        address = self._engine.address(name)
        packed = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)

        def call(*values: int) -> None:
            cells = [ctypes.c_int64(value) for value in values]
            packed((ctypes.c_void_p * arguments)(*map(ctypes.addressof, cells)))

        return call

    def _best(self, task: Callable[[int], None], tries: int) -> float:
        """The least time in which every thread does its task. ctypes releases the GIL."""
        barrier = Barrier(self._threads)

        def timed(thread: int) -> tuple[float, float, float]:
            barrier.wait()
            start, used = time.perf_counter(), time.thread_time()
            task(thread)
            return start, time.perf_counter(), time.thread_time() - used

        def once() -> tuple[float, float]:
            starts, stops, used = zip(*self._pool.map(timed, range(self._threads)), strict=True)
            return max(stops) - min(starts), max(used)

        pause()
        seconds, running = min(once() for _ in range(tries))
        self.disturbed |= running < _UNDISTURBED * seconds
        return seconds


def _compile(text: str) -> Engine:
    module = parse(text)
    run_passes(module, "convert-scf-to-cf,convert-to-llvm,reconcile-unrealized-casts")
    return Engine(module)


def _fma_step(total: str, vector: str) -> str:
    return f"llvm.intr.fma(%a, %b, {total}) : ({vector}, {vector}, {vector}) -> {vector}"


def _dot_step(total: str, vector: str) -> str:
    types = f"({vector}, vector<32xbf16>, vector<32xbf16>) -> {vector}"
    return f'llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"({total}, %a, %b) : {types}'


def _peak_loop(type: Type, step: Callable[[str, str], str], lanes: int, chains: int) -> str:
    """Independent sums, enough to hide the latency. Each is loaded, so that none are merged."""
    vector, operand = f"vector<{lanes}xf32>", f"vector<{lanes * 4 // type.bytes}x{type}>"

    def each(line: Callable[[int], str], separator: str = "\n") -> str:
        return separator.join(map(line, range(chains)))

    def place(name: object, row: int) -> str:
        return f"%at_{name} = llvm.getelementptr %data[{row}] : (!llvm.ptr) -> !llvm.ptr, {vector}"

    types = each(lambda _: vector, ", ")
    return f"""
    func.func @peak_{type}(%data: !llvm.ptr, %steps: i64) {{
      %zero = arith.constant 0 : i64
      %one = arith.constant 1 : i64
      {place("a", chains)}
      {place("b", chains + 1)}
      %a = llvm.load %at_a : !llvm.ptr -> {operand}
      %b = llvm.load %at_b : !llvm.ptr -> {operand}
      {each(lambda n: place(n, n))}
      {each(lambda n: f"%first_{n} = llvm.load %at_{n} : !llvm.ptr -> {vector}")}
      %last:{chains} = scf.for %i = %zero to %steps step %one
          iter_args({each(lambda n: f"%sum_{n} = %first_{n}", ", ")}) -> ({types}) : i64 {{
        {each(lambda n: f"%next_{n} = {step(f'%sum_{n}', vector)}")}
        scf.yield {each(lambda n: f"%next_{n}", ", ")} : {types}
      }}
      {each(lambda n: f"llvm.store %last#{n}, %at_{n} : {vector}, !llvm.ptr")}
      return
    }}"""


# Copies as much as it both reads and writes, then only reads or only writes the rest.
_STREAM_LOOP = f"""
!unit = vector<{_UNIT // 4}xi32>
func.func @stream(%data: !llvm.ptr, %reads: i64, %writes: i64, %repeats: i64) {{
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %filler = arith.constant dense<7> : !unit
  %both = arith.minsi %reads, %writes : i64
  %target = llvm.getelementptr %data[%reads] : (!llvm.ptr, i64) -> !llvm.ptr, !unit
  scf.for %repeat = %zero to %repeats step %one : i64 {{
    scf.for %i = %zero to %both step %one : i64 {{
      %from = llvm.getelementptr %data[%i] : (!llvm.ptr, i64) -> !llvm.ptr, !unit
      %to = llvm.getelementptr %target[%i] : (!llvm.ptr, i64) -> !llvm.ptr, !unit
      %value = llvm.load volatile %from {{alignment = 64}} : !llvm.ptr -> !unit
      llvm.store volatile %value, %to {{alignment = 64}} : !unit, !llvm.ptr
    }}
    scf.for %i = %both to %reads step %one : i64 {{
      %from = llvm.getelementptr %data[%i] : (!llvm.ptr, i64) -> !llvm.ptr, !unit
      %value = llvm.load volatile %from {{alignment = 64}} : !llvm.ptr -> !unit
    }}
    scf.for %i = %both to %writes step %one : i64 {{
      %to = llvm.getelementptr %target[%i] : (!llvm.ptr, i64) -> !llvm.ptr, !unit
      llvm.store volatile %filler, %to {{alignment = 64}} : !unit, !llvm.ptr
    }}
  }}
  return
}}"""
