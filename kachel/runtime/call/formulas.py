"""Translates the expressions of shapes and `require`s into guards."""

from __future__ import annotations

import struct

from kachel.ir import expr as e
from kachel.ir.program import NonZero
from kachel.ir.scalars import Number
from kachel.ir.types import Type
from kachel.runtime.call.guards import Guards, Opcode, UnguardableError, Word

_ON_INTEGERS = {
    "add": Opcode.ADD,
    "sub": Opcode.SUB,
    "mul": Opcode.MUL,
    "lt": Opcode.LESS,
    "eq": Opcode.EQUAL,
    "and": Opcode.AND,
    "or": Opcode.OR,
    "xor": Opcode.XOR,
}


def bits_of(number: Number) -> int:
    """A number as a word."""
    is_float = isinstance(number, float)
    return int(struct.unpack("q", struct.pack("d", number))[0] if is_float else number)


class Formulas:
    """Guards compute exactly or decline, so a call whose arithmetic wraps is left to Python."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        self._params: dict[str, tuple[Word, Number]] = {}
        self._translated: dict[e.Expr, Word] = {}

    def define(self, param: e.Param, word: Word, example: Number) -> None:
        """Say where a param is, and what its value is in the call that has been checked."""
        self._params[param.name] = word, example

    def __call__(self, value: e.Expr) -> Word:
        """If guards cannot compute it, the params in it are pinned to those of the example."""
        try:
            return self._word(value)
        except UnguardableError:
            example = {p: self._params[p.name][1] for p in value.names if isinstance(p, e.Param)}
            for param, number in example.items():
                self._guards.equate(self._params[param.name][0], bits_of(number))
            return bits_of(e.value_of(value, example))

    def _word(self, node: e.Expr) -> Word:
        if node not in self._translated:
            self._translated[node] = word = self._translate(node)
            if isinstance(node, e.Apply) and node.type.is_integer:
                self._guards.limit(word, *node.type.limits)
        return self._translated[node]

    def _translate(self, node: e.Expr) -> Word:
        compute = self._guards.compute
        match node:
            case e.Const(number) if bits_of(number) < 2**63:
                return bits_of(number)
            case e.Param():
                return self._params[node.name][0]
            case NonZero(divisor):
                return self._word(divisor)  # Each division requires it to be positive.
            case e.Sum(terms, offset):
                total: Word = offset
                for term, factor in terms:
                    part = compute(Opcode.MUL, self._word(term), factor)
                    total = compute(Opcode.ADD, total, part)
                return total
            case e.Cond(test, then, otherwise) if not node.type.is_float:
                return self._select(*map(self._word, (test, then, otherwise)))
            case e.Apply("cast", (operand,), type) if not operand.type.is_float:
                if type is Type.F64:
                    return compute(Opcode.INTEGER_TO_FLOAT, self._word(operand))
                if type.is_integer:
                    return self._word(operand)
            case e.Apply(op, (left, right)) if left.type is Type.F64:
                return self._compare_floats(op, self._word(left), self._word(right))
            case e.Apply(op, (left, right)) if not left.type.is_float:
                return self._on_integers(op, self._word(left), self._word(right))
        raise UnguardableError

    def _on_integers(self, op: str, left: Word, right: Word) -> Word:
        compute = self._guards.compute
        match op:
            case "le":
                return compute(Opcode.XOR, compute(Opcode.LESS, right, left), 1)
            case "ne":
                return compute(Opcode.XOR, compute(Opcode.EQUAL, left, right), 1)
            case "min":
                return self._select(compute(Opcode.LESS, left, right), left, right)
            case "max":
                return self._select(compute(Opcode.LESS, left, right), right, left)
            case "floordiv":
                self._guards.limit(right, 1, 2**63 - 1)
                return compute(Opcode.FLOOR_DIVIDE, left, right)
            case "mod":
                whole = compute(Opcode.MUL, self._on_integers("floordiv", left, right), right)
                return compute(Opcode.SUB, left, whole)
            case "shl" | "shr":
                self._guards.limit(right, 0, 62)
                if op == "shr":
                    return compute(Opcode.SHIFT_RIGHT, left, right)
                return compute(Opcode.MUL, left, compute(Opcode.SHIFT_LEFT, 1, right))
        if op not in _ON_INTEGERS:
            raise UnguardableError
        return compute(_ON_INTEGERS[op], left, right)

    def _compare_floats(self, op: str, left: Word, right: Word) -> Word:
        compute = self._guards.compute
        if op in ("lt", "le"):
            return compute(Opcode.FLOAT_LESS if op == "lt" else Opcode.FLOAT_AT_MOST, left, right)
        if op not in ("eq", "ne"):
            raise UnguardableError
        both = self._compare_floats("le", left, right), self._compare_floats("le", right, left)
        return compute(Opcode.XOR, compute(Opcode.AND, *both), int(op == "ne"))

    def _select(self, test: Word, then: Word, otherwise: Word) -> Word:
        compute = self._guards.compute
        change = compute(Opcode.MUL, test, compute(Opcode.SUB, then, otherwise))
        return compute(Opcode.ADD, otherwise, change)
