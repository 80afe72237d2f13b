"""Text in an exported module: C strings, and the log of an op's `print`s, shown with `printf`."""

from __future__ import annotations

from collections.abc import Sequence

from kachel.dialect.text import string
from kachel.dsl.printing import LOG_FULL, LogWord, log_capacity, values_of
from kachel.ir.program import Print
from kachel.ir.types import Type
from kachel.runtime.jit.builder import I64, WORD, WordBuilder


def escaped(text: str) -> str:
    """As a format of `printf` that writes just this."""
    return text.replace("%", "%%").replace("\0", " ")


class LogPrinter(WordBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._strings: dict[str, str] = {}

    def text(self) -> str:
        lines = [super().text()]
        for text, name in self._strings.items():
            lines.append(f"llvm.mlir.global internal constant @{name}({string(text + chr(0))})")
        return "\n".join(lines)

    def c_string(self, text: str) -> I64:
        return self.address_of(self._strings.setdefault(text, f"kachel.text{len(self._strings)}"))

    def print_log(self, prints: Sequence[Print], log: I64) -> None:
        """What `dsl.printing.write_log` does in Python."""
        with self.when(log[LogWord.FAULTED]):
            log[LogWord.USED] = log[LogWord.FAULTED] + -1
        used, start = log[LogWord.USED], self.stack(1)
        start[0] = 0  # Of the next record.
        with self.loop(used) as at, self.when(at.equals(start[0]) & (at < log_capacity(prints))):
            record = log + (at + LogWord.RECORDS) * WORD
            for number, statement in enumerate(prints):
                with self.when(record[0].equals(number)):
                    self._print_record(statement, record)
                    start[0] = at + 1 + len(values_of(statement))
        with self.when(start[0] < used):
            self._printf(f"{escaped(LOG_FULL)}\n")

    def _print_record(self, statement: Print, record: I64) -> None:
        formats, operands = [], list[tuple[I64, str]]()
        for part in statement.parts:
            if isinstance(part, str):
                formats.append(escaped(part))
                continue
            word = record[1 + len(operands)]
            if part.type.is_float:  # With the digits that tell any two values apart.
                formats.append("%.17g" if part.type is Type.F64 else "%.9g")
                operands.append((self.emit(f"llvm.bitcast {word.name} : i64 to f64"), "f64"))
            elif part.type is Type.BOOL:
                formats.append("%s")
                true, false = self.c_string("True"), self.c_string("False")
                operands.append((true * word + false * word.equals(0), "i64"))
            else:
                formats.append("%llu" if part.type.is_unsigned else "%lld")
                operands.append((word, "i64"))
        self._printf(" ".join(formats) + "\n", *operands)

    def _printf(self, format: str, *operands: tuple[I64, str]) -> None:
        """Each operand comes with its type."""
        names = ", ".join([self.c_string(format).pointer(), *(value.name for value, _ in operands)])
        types = ", ".join(["!llvm.ptr", *(type for _, type in operands)])
        callee = "vararg(!llvm.func<i32 (ptr, ...)>)"
        self.emit(f"llvm.call @printf({names}) {callee} : ({types}) -> i32")
