"""The dispatcher's interpreter of the programs that `guards.py` builds."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kachel.runtime.call.abi import fields_at
from kachel.runtime.call.guards import FAILED, Instruction, Opcode
from kachel.runtime.jit.builder import I64, WORD, WordBuilder


class GuardBuilder(WordBuilder):
    def define_run_guards(self) -> None:
        """It returns 0 as soon as a result is outside its limits."""
        self._define_operate()
        with self.function("run_guards", 3) as (registers, instructions, count):
            with self.loop(count) as number:
                opcode, left, right, result, low, high = fields_at(
                    instructions, Instruction, number
                )
                value = self.call("operate", opcode, registers + left * WORD, registers[right])
                with self.when(value.within(low, high).equals(0)):
                    self.ret(0)
                registers[result] = value
            self.ret(1)

    def _define_operate(self) -> None:
        with self.function("operate", 3) as (opcode, address, right):
            left = address[0]
            operations: dict[Opcode, Callable[[], I64]] = {
                Opcode.ADD: partial(self._checked, "sadd", left, right),
                Opcode.SUB: partial(self._checked, "ssub", left, right),
                Opcode.MUL: partial(self._checked, "smul", left, right),
                Opcode.SHIFT_RIGHT: lambda: left >> right,
                Opcode.LESS: lambda: left.is_less(right),
                Opcode.EQUAL: lambda: left.equals(right),
                Opcode.AND: lambda: left & right,
                Opcode.OR: lambda: left | right,
                Opcode.XOR: lambda: left ^ right,
                Opcode.SHIFT_LEFT: lambda: left << right,
                # The complement of a negative number is not negative, and rounds the other way.
                Opcode.FLOOR_DIVIDE: lambda: (left ^ left >> 63) // right ^ left >> 63,
                Opcode.ADDRESS: lambda: address,
                Opcode.FLOAT_LESS: partial(self._compare_floats, "olt", left, right),
                Opcode.FLOAT_AT_MOST: partial(self._compare_floats, "ole", left, right),
                Opcode.INTEGER_TO_FLOAT: partial(self._convert, left, "sitofp f64", "bitcast i64"),
                Opcode.FLOAT_TO_F32: partial(
                    self._convert, left, "bitcast f64", "fptrunc f32", "bitcast i32", "zext i64"
                ),
                Opcode.F32_TO_FLOAT: partial(
                    self._convert, left, "trunc i32", "bitcast f32", "fpext f64", "bitcast i64"
                ),
            }
            for each, operation in operations.items():
                with self.when(opcode.equals(each)):
                    self.ret(operation())

    def _checked(self, name: str, left: I64, right: I64) -> I64:
        type = "!llvm.struct<(i64, i1)>"
        operands = f"({left.name}, {right.name}) : (i64, i64)"
        pair = self.emit(f'"llvm.intr.{name}.with.overflow"{operands} -> {type}').name
        result, overflows = (self.emit(f"llvm.extractvalue {pair}[{n}] : {type}") for n in (0, 1))
        choices = f"{self.value(FAILED).name}, {result.name}"
        return self.emit(f"llvm.select {overflows.name}, {choices} : i1, i64")

    def _compare_floats(self, predicate: str, *words: I64) -> I64:
        operands = ", ".join(self._convert(word, "bitcast f64").name for word in words)
        return self.widen(self.emit(f'llvm.fcmp "{predicate}" {operands} : f64'), 1)

    def _convert(self, value: I64, *steps: str) -> I64:
        """Each step is one of LLVM's casts, and the type that it gives."""
        source = "i64"
        for cast, type in map(str.split, steps):
            value, source = self.emit(f"llvm.{cast} {value.name} : {source} to {type}"), type
        return value
