"""Write small functions in the LLVM dialect as if in C. Every value, pointers too, is an `i64`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

WORD = 8


@dataclass(frozen=True)
class Value:
    """A word. Indexing takes it as the address of an array of words; a comparison gives 0 or 1."""

    builder: Builder
    name: str

    def _apply(self, op: str, other: Operand) -> Value:
        return self.builder.emit(f"llvm.{op} {self.name}, {self.builder.value(other).name} : i64")

    def _compare(self, predicate: str, other: Operand) -> Value:
        bit = self._apply(f'icmp "{predicate}"', other)
        return self.builder.emit(f"llvm.zext {bit.name} : i1 to i64")

    def __add__(self, other: Operand) -> Value:
        return self._apply("add", other)

    def __mul__(self, other: Operand) -> Value:
        return self._apply("mul", other)

    def __floordiv__(self, other: Operand) -> Value:
        return self._apply("udiv", other)

    def __and__(self, other: Operand) -> Value:
        return self._apply("and", other)

    def __or__(self, other: Operand) -> Value:
        return self._apply("or", other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("ult", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("ugt", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("eq", other)

    def within(self, low: int, high: int) -> Value:
        """Unlike `<` and `>`, it takes this as signed. Both ends are included."""
        return self._compare("sge", low) & self._compare("sle", high)

    def __getitem__(self, position: Operand) -> Value:
        return self.field(position * WORD)

    def __setitem__(self, position: Operand, value: Operand) -> None:
        pointer = (self + position * WORD).pointer()
        self.builder.write(
            f"llvm.store {self.builder.value(value).name}, {pointer} : i64, !llvm.ptr"
        )

    def volatile(self) -> Value:
        """The word at this address, which another thread may change."""
        return self.builder.emit(f"llvm.load volatile {self.pointer()} : !llvm.ptr -> i64")

    def field(self, offset: Operand, bits: int = 64) -> Value:
        """The unsigned integer `offset` bytes from this address."""
        value = self.builder.emit(f"llvm.load {(self + offset).pointer()} : !llvm.ptr -> i{bits}")
        return self.builder.widen(value, bits)

    def pointer(self) -> str:
        return self.builder.emit(f"llvm.inttoptr {self.name} : i64 to !llvm.ptr").name


Operand = Value | int


class Builder:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._numbers = count()

    def text(self) -> str:
        return "\n".join(self._lines)

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, operation: str) -> Value:
        result = self._new_value()
        self.write(f"{result.name} = {operation}")
        return result

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        return self.emit(f"llvm.mlir.constant({operand} : i64) : i64")

    def widen(self, value: Value, bits: int) -> Value:
        return value if bits == 64 else self.emit(f"llvm.zext {value.name} : i{bits} to i64")

    def stack(self, words: int) -> Value:
        """The address of uninitialised words that last until the function returns."""
        pointer = self.emit(f"llvm.alloca {self.value(words).name} x i64 : (i64) -> !llvm.ptr")
        return self.address(pointer)

    def global_words(self, name: str, count: int) -> None:
        """Outside any function: an array of zeros."""
        zeros = f"dense<0> : tensor<{count}xi64>"
        self.write(f"llvm.mlir.global internal @{name}({zeros}) : !llvm.array<{count} x i64>")

    def address(self, pointer: Value) -> Value:
        return self.emit(f"llvm.ptrtoint {pointer.name} : !llvm.ptr to i64")

    def address_of(self, symbol: str) -> Value:
        return self.address(self.emit(f"llvm.mlir.addressof @{symbol} : !llvm.ptr"))

    def call(self, function: Operand | str, *operands: Operand, bits: int = 64) -> Value:
        """Call an address, or a function of this module. `bits` is the width of its result."""
        if isinstance(function, str):
            function = self.address_of(function)
        pointer = self.value(function).pointer()
        names = ", ".join(self.value(operand).name for operand in operands)
        types = ", ".join(["i64"] * len(operands))
        result = self.emit(f"llvm.call {pointer}({names}) : !llvm.ptr, ({types}) -> i{bits}")
        return self.widen(result, bits)

    def give(self, result: Operand) -> None:
        """Return from the function."""
        self.write(f"llvm.return {self.value(result).name} : i64")
        self.write(f"{self._new_label()}:")

    @contextmanager
    def function(
        self, name: str, arity: int, *, floats: Collection[int] = (), private: bool = False
    ) -> Iterator[list[Value]]:
        """The arguments at `floats` are doubles to a caller, and their bits to the body."""
        arguments = [self._new_value() for _ in range(arity)]
        declared = ", ".join(
            f"{argument.name}: {'f64' if at in floats else 'i64'}"
            for at, argument in enumerate(arguments)
        )
        linkage = "internal " if private else ""
        self.write(f"llvm.func {linkage}@{name}({declared}) -> i64 attributes {{no_inline}} {{")
        for at in floats:
            arguments[at] = self.emit(f"llvm.bitcast {arguments[at].name} : f64 to i64")
        yield arguments
        self.write("llvm.unreachable }")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        after = self._enter_if(condition)
        yield
        self.write(f"llvm.br {after} {after}:")

    @contextmanager
    def loop(self, stop: Operand) -> Iterator[Value]:
        """`for position in range(stop)`."""
        head, position = self._new_label(), self._new_value()
        self.write(f"llvm.br {head}({self.value(0).name} : i64) {head}({position.name}: i64):")
        after = self._enter_if(position < stop)
        yield position
        self.write(f"llvm.br {head}({(position + 1).name} : i64) {after}:")

    def _enter_if(self, condition: Value) -> str:
        inside, after = self._new_label(), self._new_label()
        bit = self.emit(f'llvm.icmp "ne" {condition.name}, {self.value(0).name} : i64')
        self.write(f"llvm.cond_br {bit.name}, {inside}, {after} {inside}:")
        return after

    def _new_value(self) -> Value:
        return Value(self, f"%v{next(self._numbers)}")

    def _new_label(self) -> str:
        return f"^b{next(self._numbers)}"
