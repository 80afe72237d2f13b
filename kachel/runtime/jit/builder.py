"""A builder for small functions in the LLVM dialect. Every value, pointers too, is an `i64`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

WORD = 8


def _binary(op: str) -> Callable[[I64, Operand], I64]:
    def apply(left: I64, right: Operand) -> I64:
        return left.builder.emit(f"llvm.{op} {left.name}, {left.builder.value(right).name} : i64")

    return apply


def _comparison(predicate: str) -> Callable[[I64, Operand], I64]:
    return lambda left, right: left.builder.widen(_binary(f'icmp "{predicate}"')(left, right), 1)


@dataclass(frozen=True)
class I64:
    """An SSA value. Indexing takes it as the address of an array of words. Tests give 0 or 1."""

    builder: WordBuilder
    name: str

    __add__ = _binary("add")
    __sub__ = _binary("sub")
    __mul__ = _binary("mul")
    __floordiv__ = _binary("udiv")
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("ashr")
    __lt__ = _comparison("ult")
    __gt__ = _comparison("ugt")
    equals = _comparison("eq")
    is_less = _comparison("slt")

    def within(self, low: Operand, high: Operand) -> I64:
        """Like `is_less`, and unlike `<` and `>`, it is signed. Both ends are included."""
        return _comparison("sge")(self, low) & _comparison("sle")(self, high)

    def __getitem__(self, position: Operand) -> I64:
        return self.field(position * WORD)

    def __setitem__(self, position: Operand, value: Operand) -> None:
        pointer, word = (self + position * WORD).pointer(), self.builder.value(value)
        self.builder.write(f"llvm.store {word.name}, {pointer} : i64, !llvm.ptr")

    def volatile(self) -> I64:
        """The word at this address, which another thread may change."""
        return self.builder.emit(f"llvm.load volatile {self.pointer()} : !llvm.ptr -> i64")

    def field(self, offset: Operand, bits: int = 64) -> I64:
        """The unsigned integer `offset` bytes from this address."""
        pointer = (self + offset if offset != 0 else self).pointer()
        value = self.builder.emit(f"llvm.load {pointer} : !llvm.ptr -> i{bits}")
        return self.builder.widen(value, bits)

    def pointer(self) -> str:
        return self.builder.emit(f"llvm.inttoptr {self.name} : i64 to !llvm.ptr").name


Operand = I64 | int


class WordBuilder:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._numbers = count()

    def text(self) -> str:
        return "\n".join(self._lines)

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, operation: str) -> I64:
        result = self._new_value()
        self.write(f"{result.name} = {operation}")
        return result

    def value(self, operand: Operand) -> I64:
        if isinstance(operand, I64):
            return operand
        return self.emit(f"llvm.mlir.constant({operand} : i64) : i64")

    def widen(self, value: I64, bits: int) -> I64:
        return value if bits == 64 else self.emit(f"llvm.zext {value.name} : i{bits} to i64")

    def stack(self, words: int) -> I64:
        """The address of uninitialised words that last until the function returns."""
        pointer = self.emit(f"llvm.alloca {self.value(words).name} x i64 : (i64) -> !llvm.ptr")
        return self.address(pointer)

    def global_words(self, name: str, count: int) -> None:
        """Outside any function: an array of zeros."""
        zeros = f"dense<0> : tensor<{count}xi64>"
        self.write(f"llvm.mlir.global internal @{name}({zeros}) : !llvm.array<{count} x i64>")

    def address(self, pointer: I64) -> I64:
        return self.emit(f"llvm.ptrtoint {pointer.name} : !llvm.ptr to i64")

    def address_of(self, symbol: str) -> I64:
        return self.address(self.emit(f"llvm.mlir.addressof @{symbol} : !llvm.ptr"))

    def call(self, function: Operand | str, *operands: Operand, bits: int = 64) -> I64:
        """Call an address, or a function of this module. `bits` is the width of its result."""
        if isinstance(function, str):
            function = self.address_of(function)
        pointer = self.value(function).pointer()
        names = ", ".join(self.value(operand).name for operand in operands)
        types = ", ".join(["i64"] * len(operands))
        result = self.emit(f"llvm.call {pointer}({names}) : !llvm.ptr, ({types}) -> i{bits}")
        return self.widen(result, bits)

    def ret(self, result: Operand) -> None:
        self.write(f"llvm.return {self.value(result).name} : i64")
        self.write(f"{self._new_label()}:")

    @contextmanager
    def function(
        self, name: str, arity: int, *, floats: Collection[int] = (), private: bool = False
    ) -> Iterator[list[I64]]:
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
    def when(self, condition: I64) -> Iterator[None]:
        after = self._enter_if(condition)
        yield
        self.write(f"llvm.br {after} {after}:")

    @contextmanager
    def loop(self, stop: Operand) -> Iterator[I64]:
        """`for position in range(stop)`."""
        head, position = self._new_label(), self._new_value()
        self.write(f"llvm.br {head}({self.value(0).name} : i64) {head}({position.name}: i64):")
        after = self._enter_if(position < stop)
        yield position
        self.write(f"llvm.br {head}({(position + 1).name} : i64) {after}:")

    def _enter_if(self, condition: I64) -> str:
        inside, after = self._new_label(), self._new_label()
        bit = self.emit(f'llvm.icmp "ne" {condition.name}, {self.value(0).name} : i64')
        self.write(f"llvm.cond_br {bit.name}, {inside}, {after} {inside}:")
        return after

    def _new_value(self) -> I64:
        return I64(self, f"%v{next(self._numbers)}")

    def _new_label(self) -> str:
        return f"^b{next(self._numbers)}"
