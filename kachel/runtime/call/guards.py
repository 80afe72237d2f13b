"""Guards: a straight-line program that the dispatcher runs before it replays a call.

Its registers are 64-bit words: first the kernel's frame, then the words of the call's arguments
(extents, strides and numbers), then constants and results. Every argument word and every result
has limits, and the replay is declined if one is outside them. So the program both tests a call and
computes its frame.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from kachel.runtime.specialise import Limits

FAILED = -(2**63)
"""The result of arithmetic that overflows. It is outside all limits."""
_ANY = (FAILED + 1, 2**63 - 1)


class Opcode(IntEnum):
    """An operation on two signed words. A float is the bits of an `f64`. Tests give 0 or 1."""

    ADD = 0
    SUB = 1
    MUL = 2
    SHIFT_RIGHT = 3
    LESS = 4
    EQUAL = 5
    AND = 6
    OR = 7
    XOR = 8
    SHIFT_LEFT = 9
    FLOOR_DIVIDE = 10
    """The divisor is positive."""
    ADDRESS = 11
    """That of the first operand's register."""
    FLOAT_LESS = 12
    FLOAT_AT_MOST = 13
    INTEGER_TO_FLOAT = 14
    FLOAT_TO_F32 = 15
    F32_TO_FLOAT = 16


class Instruction(NamedTuple):
    """`left`, `right` and `result` are the numbers of registers."""

    opcode: int
    left: int
    right: int
    result: int
    low: int
    high: int


class Register(NamedTuple):
    number: int


Word = Register | int
"""A register, or a constant."""

_FOLDED = {Opcode.ADD: operator.add, Opcode.SUB: operator.sub, Opcode.MUL: operator.mul}


class UnguardableError(Exception):
    """Guards cannot compute or test this."""


class Guards:
    """Builds the program. With no argument words, it only holds a frame."""

    def __init__(self, frame: Sequence[int], words: int = 0) -> None:
        self.slots, self.words = len(frame), words
        self.registers = [*frame, *[0] * words]
        """Their values when the program starts."""
        self._limits: dict[Register, Limits] = {}
        self._constants: dict[int, Register] = {}
        self._results: dict[tuple[Opcode, Word, Word], Register] = {}
        self._code: list[tuple[Opcode, Register, Register, Register]] = []

    def word(self, position: int) -> Register:
        return Register(self.slots + position)

    def compute(self, opcode: Opcode, left: Word, right: Word = 0) -> Word:
        if opcode in _FOLDED and isinstance(left, int) and isinstance(right, int):
            self.limit(number := _FOLDED[opcode](left, right), *_ANY)
            return int(number)
        if (opcode, right) in ((Opcode.MUL, 1), (Opcode.ADD, 0)):
            return left
        if (opcode, left) in ((Opcode.MUL, 1), (Opcode.ADD, 0)):
            return right
        if (key := (opcode, left, right)) not in self._results:
            self._results[key] = self._new_register()
            self._add(opcode, left, right, self._results[key])
        return self._results[key]

    def limit(self, value: Word, low: int, high: int) -> None:
        """Decline any call in which a value is outside these limits, which are included."""
        if isinstance(value, Register):
            least, greatest = self._limits.get(value, _ANY)
            self._limits[value] = max(low, least), min(high, greatest)
        elif not low <= value <= high:
            raise UnguardableError

    def equate(self, one: Word, other: Word) -> None:
        if isinstance(other, int):
            self.limit(one, other, other)
        elif isinstance(one, int):
            self.limit(other, one, one)
        elif one != other:
            self.limit(self.compute(Opcode.SUB, one, other), 0, 0)

    def set_slot(self, slot: int, value: Word) -> None:
        self._add(Opcode.ADD, value, 0, Register(slot))

    def array(self, values: Sequence[Word]) -> Register:
        """The first of a run of registers with these values."""
        run = [self._new_register(value if isinstance(value, int) else 0) for value in values]
        for register, value in zip(run, values, strict=True):
            if isinstance(value, Register):
                self._add(Opcode.ADD, value, 0, register)
        return run[0]

    def word_limits(self) -> list[Limits]:
        return [self._limits.get(self.word(position), _ANY) for position in range(self.words)]

    def instructions(self) -> list[Instruction]:
        return [
            Instruction(opcode, left[0], right[0], result[0], *self._limits.get(result, _ANY))
            for opcode, left, right, result in self._code
        ]

    def _add(self, opcode: Opcode, left: Word, right: Word, result: Register) -> None:
        self._code.append((opcode, self._register(left), self._register(right), result))

    def _register(self, value: Word) -> Register:
        if isinstance(value, Register):
            return value
        if value not in self._constants:
            self._constants[value] = self._new_register(value)
        return self._constants[value]

    def _new_register(self, value: int = 0) -> Register:
        self.registers.append(value)
        return Register(len(self.registers) - 1)
