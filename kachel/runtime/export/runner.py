"""The parts of an exported module that serve every op: messages, memory, threads and faults."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from kachel.dsl.printing import LOG_WORDS, prints_of
from kachel.lowering.codegen.frame import ALIGNMENT, Slot
from kachel.lowering.pipeline import Lowering
from kachel.runtime.export.printing import LogPrinter, escaped
from kachel.runtime.jit.builder import I64, WORD, Operand
from kachel.runtime.jit.threads import MAX_THREADS

MESSAGE_BYTES = 1024
_MESSAGE_WORD = 3
"""In `kachel_context`, the message follows `threads`, `fork` and `thread_number`."""
LIBC = {
    "malloc": "(i64) -> !llvm.ptr",
    "calloc": "(i64, i64) -> !llvm.ptr",
    "printf": "(!llvm.ptr, ...) -> i32",
    "free": "(!llvm.ptr)",
    "snprintf": "(!llvm.ptr, i64, !llvm.ptr, ...) -> i32",
}
_MARKS = (7_000_000_000_000_000_001, 7_000_000_000_000_000_002, 7_000_000_000_000_000_003)
"""Placeholders for a fault's numbers, which become `%lld` in its format string."""


class Status(IntEnum):
    OK = 0
    VALUE_ERROR = 1
    INDEX_ERROR = 2
    ZERO_DIVISION_ERROR = 3
    MEMORY_ERROR = 4


_STATUS_OF = {
    ValueError: Status.VALUE_ERROR,
    IndexError: Status.INDEX_ERROR,
    ZeroDivisionError: Status.ZERO_DIVISION_ERROR,
    MemoryError: Status.MEMORY_ERROR,
}


class SupportBuilder(LogPrinter):
    context: I64
    """The `kachel_context` argument of the function being written. It may be null."""

    def __init__(self) -> None:
        super().__init__()
        self._define_report()
        self._define_launch()

    def text(self) -> str:
        lines = [super().text(), *(f"llvm.func @{name}{type}" for name, type in LIBC.items())]
        return "\n".join(lines)

    def fail(self, status: Status, message: str, *numbers: Operand) -> None:
        """Return a status, after formatting a message with a `%lld` for each of three numbers."""
        padded = [*numbers, 0, 0, 0][:3]
        self.call("kachel.report", self.context, self.c_string(message), *padded)
        self.ret(status)

    def require(self, test: I64, message: str, *numbers: Operand) -> None:
        with self.when(test.equals(0)):
            self.fail(Status.VALUE_ERROR, message, *numbers)

    def run(
        self, function: str, lowering: Lowering, arrays: Sequence[I64], params: Sequence[Operand]
    ) -> None:
        """Call a lowering's code, and return from the function being written if it fails."""
        program = lowering.variant.program
        logs = [self._new_log()] if (prints := prints_of(program)) else []
        arguments = [*arrays, *logs, *params]
        frame = self.stack(Slot.ARGUMENTS + len(arguments))
        for slot, argument in enumerate(arguments, Slot.ARGUMENTS):
            frame[slot] = argument
        code, sizes = self.address_of(function), lowering.memory
        threads = 0 if logs else self.context  # On one thread, no fault makes it print twice.
        operands = threads, code, frame, sizes.shared, sizes.per_thread, int(not program.updated)
        ran = self.call("kachel.launch", *operands)
        for log in logs:
            self.print_log(prints, log)
            self.write(f"llvm.call @free({log.pointer()}) : (!llvm.ptr) -> ()")
        with self.when(ran.equals(0)):
            self.fail(Status.MEMORY_ERROR, "no memory for the workspace")
        for number, fault in enumerate(lowering.faults, 1):
            message = escaped(str(fault.error(*_MARKS)))
            for mark in _MARKS if fault.kind is IndexError else ():
                message = message.replace(str(mark), "%lld", 1)
            with self.when(frame[Slot.FAULT].equals(number)):
                numbers = (frame[slot] for slot in (Slot.VALUE, Slot.START, Slot.STOP))
                self.fail(_STATUS_OF[fault.kind], message, *numbers)

    def _new_log(self) -> I64:
        sizes = f"{self.value(LOG_WORDS).name}, {self.value(WORD).name}"
        log = self.address(self.emit(f"llvm.call @calloc({sizes}) : (i64, i64) -> !llvm.ptr"))
        with self.when(log.equals(0)):
            self.fail(Status.MEMORY_ERROR, "no memory for what the op prints")
        return log

    def _define_report(self) -> None:
        with self.function("kachel.report", 5, private=True) as (context, text, *numbers):
            with self.when(context):
                buffer = (context + _MESSAGE_WORD * WORD).pointer()
                operands = [buffer, self.value(MESSAGE_BYTES).name, text.pointer()]
                self.emit(
                    f"llvm.call @snprintf({', '.join(operands + [x.name for x in numbers])}) "
                    "vararg(!llvm.func<i32 (ptr, i64, ptr, ...)>) "
                    ": (!llvm.ptr, i64, !llvm.ptr, i64, i64, i64) -> i32"
                )
            self.ret(0)

    def _define_launch(self) -> None:
        """It completes a frame and runs code on it. 0 if there is no memory."""
        with self.function("kachel.launch", 6, private=True) as arguments:
            context, code, frame, shared, per_thread, may_repeat = arguments
            for slot in Slot:
                if slot < Slot.ARGUMENTS:
                    frame[slot] = int(slot == Slot.THREADS)
            with self.when(context):
                threads, fork, number = (context[word] for word in range(_MESSAGE_WORD))
                with self.when((fork > 0) & (number > 0) & threads.within(2, 2**63 - 1)):
                    frame[Slot.THREADS] = threads
                    frame[Slot.FORK], frame[Slot.THREAD_NUMBER] = fork, number
                    with self.when(threads > MAX_THREADS):
                        frame[Slot.THREADS] = MAX_THREADS
            size = shared + per_thread * frame[Slot.THREADS] + ALIGNMENT
            block = self.emit(f"llvm.call @malloc({size.name}) : (i64) -> !llvm.ptr")
            with self.when(self.address(block).equals(0)):
                self.ret(0)
            frame[Slot.WORKSPACE] = (self.address(block) + ALIGNMENT) & -ALIGNMENT
            call = f"llvm.call {code.pointer()}({frame.pointer()}) : !llvm.ptr, (!llvm.ptr) -> ()"
            self.write(call)
            # Only one thread is sure to report the first fault, but no update is applied twice.
            with self.when((frame[Slot.FAULT] > 0) & (frame[Slot.THREADS] > 1) & may_repeat):
                frame[Slot.FAULT], frame[Slot.THREADS] = 0, 1
                self.write(call)
            self.write(f"llvm.call @free({block.name}) : (!llvm.ptr) -> ()")
            self.ret(1)
