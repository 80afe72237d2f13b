"""The generated functions that run a kernel, and let Python handle signals while it runs.

A long kernel calls `poll` now and then. On the main thread, a few times a second, that takes the
GIL and runs Python's pending signal handlers. If one raises, as that of Ctrl-C does, the kernel
sees a fault and returns, with the exception still set. Otherwise it carries on. So Kachel installs
no handler of its own.
"""

from __future__ import annotations

import sys

from kachel.lowering.codegen.frame import Slot
from kachel.runtime.jit.builder import I64, WORD, Operand, WordBuilder

_INTERVAL_NS = 200_000_000
"""Each check may wait 5 ms for the GIL, if another Python thread is busy."""
_COARSE_CLOCK = 5 if sys.platform == "darwin" else 6
"""`CLOCK_MONOTONIC_RAW_APPROX` or `CLOCK_MONOTONIC_COARSE`: reading it needs no system call."""
_INTERRUPTED = -1
_SPINS, _YIELDS, _SLEEP_US = 10_000, 30_000, 200
"""A waiting thread first spins, then yields its core, and then sleeps between polls."""


class SignalBuilder(WordBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.table: list[str] = []
        """The names, for `abi.address_of`, of the addresses that the code needs."""

    def external(self, name: str) -> I64:
        if name not in self.table:
            self.table.append(name)
        return self.address_of("table")[self.table.index(name)]

    def python(self, name: str, *operands: Operand, bits: int = 64) -> I64:
        """Call a function of Python's C interface, or of the C library."""
        return self.call(self.external(name), *operands, bits=bits)

    def define_run(self) -> None:
        """MLIR's wrapper of a function takes an array of pointers to the arguments."""
        with self.function("run", 3) as (function, frame, keeps_gil):
            packed = self.stack(2)
            packed[0], packed[1] = packed + WORD, frame
            with self.when(keeps_gil):
                self.call(function, packed)
                self.ret(0)
            state = self.python("PyEval_SaveThread")
            self.call(function, packed)
            self.python("PyEval_RestoreThread", state)
            self.ret(0)

    def define_run_steps(self) -> None:
        """Run kernels in turn until one faults, and give the number of the last.

        `steps` has their count, and for each its function, its number of slots and two words for
        each slot: which of `bases` to take, and what to add. A poll follows each kernel.
        """
        with self.function("run_steps", 3) as (steps, bases, frame):
            packed, cursor, last = self.stack(2), self.stack(1), self.stack(1)
            packed[0], packed[1], cursor[0] = packed + WORD, frame, steps + WORD
            state = self.python("PyEval_SaveThread")
            with self.loop(steps[0]) as number, self.when(frame[Slot.FAULT].equals(0)):
                step, deadline = cursor[0], frame[Slot.DEADLINE]
                with self.loop(step[1]) as slot:
                    frame[slot] = bases[step[slot * 2 + 2]] + step[slot * 2 + 3]
                frame[Slot.DEADLINE] = deadline
                self.call(step[0], packed)
                self.call("poll", frame)
                cursor[0], last[0] = step + (step[1] + 1) * (2 * WORD), number
            self.python("PyEval_RestoreThread", state)
            self.ret(last[0])

    def define_poll(self) -> None:
        with self.function("poll", 1) as (frame,):
            time, error = self.stack(2), self.stack(3)
            self.return_unless_interruptible(frame)

            def now() -> I64:
                self.python("clock_gettime", _COARSE_CLOCK, time)
                return time[0] * 10**9 + time[1]

            with self.when(frame[Slot.DEADLINE].equals(0)):
                frame[Slot.DEADLINE] = now() + _INTERVAL_NS
            with self.when(now() > frame[Slot.DEADLINE]):
                self.run_handlers(frame, error)
                frame[Slot.DEADLINE] = now() + _INTERVAL_NS
            self.ret(0)

    def run_handlers(self, frame: I64, error: I64) -> None:
        """A handler may call an op, so the thread's workspace, which is in use, is set aside."""
        gil = self.python("PyGILState_Ensure", bits=32)
        state, name = self.external("thread_state"), self.external("workspace")
        workspace = self.python("PyObject_GetAttr", state, name)
        self.python("PyObject_SetAttr", state, name, self.external("()"))
        with self.when(self.python("PyErr_CheckSignals", bits=32)):
            frame[Slot.FAULT] = _INTERRUPTED
        self.python("PyErr_Fetch", error, error + WORD, error + 2 * WORD)
        self.python("PyObject_SetAttr", state, name, workspace)
        self.python("Py_DecRef", workspace)
        self.python("PyErr_Restore", error[0], error[1], error[2])
        self.python("PyGILState_Release", gil)

    def define_join(self) -> None:
        """Keep polling until the other threads have finished their tasks."""
        with self.function("join", 4) as (frame, flags, stride, count):
            finished = self.stack(1)
            finished[0] = 0
            self.return_unless_interruptible(frame)
            with self.loop(2**63 - 1) as turn:
                with self.when((flags + finished[0] * stride).volatile().equals(0)):
                    finished[0] += 1
                with self.when(finished[0].equals(count)):
                    self.ret(0)
                with self.when(turn > _SPINS):
                    self.python("sched_yield")
                    self.call("poll", frame)
                with self.when(turn > _SPINS + _YIELDS):
                    self.python("usleep", _SLEEP_US)
            self.ret(0)

    def return_unless_interruptible(self, frame: I64) -> None:
        is_main = self.python("pthread_self").equals(self.external("main_thread")[0])
        with self.when(is_main.equals(0) | frame[Slot.FAULT]):
            self.ret(0)
