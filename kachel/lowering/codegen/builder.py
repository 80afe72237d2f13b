"""Writes one function in SSA form, with value numbering and loop-invariant code motion."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

from kachel.dialect.operations import literal, type_name
from kachel.dialect.text import Names, commas, operation, region
from kachel.ir.expr import const
from kachel.ir.scalars import Number
from kachel.ir.types import Type

PIN = 'llvm.call_intrinsic "llvm.sideeffect"() : () -> ()'
"""An effect that LLVM moves no code over. It would speculate a slow operation past its guard."""


def element_name(type: Type) -> str:
    """Half floats are carried as their bits: LLVM would widen and round them to move them."""
    return "i16" if type in (Type.F16, Type.BF16) else type_name(type)


def shaped(element: str, lanes: int) -> str:
    return f"vector<{lanes}x{element}>" if lanes else element


@dataclass(frozen=True)
class Value:
    name: str
    type: Type
    lanes: int = 0
    """0 for a scalar, which is uniform across the lanes."""
    depth: int = 0
    """The nesting depth of the region that defines it."""

    def __str__(self) -> str:
        return self.name

    @property
    def mlir(self) -> str:
        return shaped(element_name(self.type), self.lanes)


class Hoisting(Enum):
    """What becomes of an op in a region whose operands are all defined outside it."""

    NEVER = auto()
    """It stays, as the region may not run."""
    ALWAYS = auto()
    """It leaves: the region is a loop that runs at least once."""
    FROM_LOOPS = auto()
    """It is safe anywhere, as the region has a mask. It leaves only to leave a loop too."""


@dataclass
class _Region:
    hoisting: Hoisting
    known: ChainMap[str, Value]
    lines: list[str] = field(default_factory=list)


class Builder:
    def __init__(self, *reserved: str) -> None:
        self.names = Names()
        for name in reserved:
            self.names.new(name)
        self.callees: set[str] = set()
        """The functions that the module must define or declare for this one."""
        self.blends: set[Value] = set()
        """The results of selecting lane by lane."""
        self.scopes = [_Region(Hoisting.NEVER, ChainMap())]
        self.numbers = count()

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    @contextmanager
    def scope(self, hoisting: Hoisting = Hoisting.NEVER) -> Iterator[list[str]]:
        self.scopes.append(_Region(hoisting, self.scopes[-1].known.new_child()))
        yield self.scopes[-1].lines
        self.scopes.pop()

    def fresh(self, type: Type, lanes: int = 0, label: str = "") -> Value:
        """A name for something that is defined here."""
        return Value(self.names.new(label), type, lanes, self.depth)

    def token(self) -> Value:
        """An ordering token: it has no value, but an op that uses it is not hoisted above it."""
        return Value(f"token{next(self.numbers)}", Type.BOOL, 0, self.depth)

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    def let(self, text: str, type: Type = Type.I64, label: str = "") -> Value:
        """An op that stays here, and is never reused."""
        self.line(f"{(value := self.fresh(type, label=label))} = {text}")
        return value

    def when(self, test: Value | None, *lines: str) -> None:
        """Some lines, under an `scf.if` unless there is no test."""
        self.scopes[-1].lines += [region(f"scf.if {self.any(test)}", lines)] if test else lines

    def emit(
        self, text: str, type: Type, *uses: Value, lanes: int = 0, label: str = "", results: int = 1
    ) -> Value:
        """An op that depends on `uses` alone. With none, it goes to the top of the function."""
        key = f"{text} {type} {commas(uses)}"
        if (value := self.scopes[-1].known.get(key)) is None:
            depth = self.outermost(uses)
            value = self.scopes[depth].known[key] = Value(self.names.new(label), type, lanes, depth)
            self.scopes[depth].lines.append(f"{value}{f':{results}' * (results > 1)} = {text}")
        return value

    def effect(self, text: str, *uses: Value) -> None:
        """Like `emit`, for an op with no result that need not be repeated."""
        if (key := f"{text} {commas(uses)}") not in self.scopes[-1].known:
            scope = self.scopes[self.outermost(uses)]
            scope.known[key] = self.token()
            scope.lines.append(text)

    def outermost(self, uses: Sequence[Value]) -> int:
        if not uses:
            return 0
        found = self.depth
        for depth in range(found, max([use.depth for use in uses]), -1):
            if (hoisting := self.scopes[depth].hoisting) is Hoisting.NEVER:
                break
            found = depth - 1 if hoisting is Hoisting.ALWAYS else found
        return found

    # Pure operations

    def constant(self, number: Number, type: Type, lanes: int = 0) -> Value:
        value = const(number, type)
        text = literal(value)
        if element_name(type) != type_name(type):
            text = str(type.dtype.type(value.value).view("i2"))
        text = f"dense<{text}>" if lanes else text
        suffix = f" : {shaped(element_name(type), lanes)}" if lanes or type is not Type.BOOL else ""
        label = f"c{number}" if type is Type.INDEX and not lanes else "cst"
        return self.emit(f"arith.constant {text}{suffix}", type, lanes=lanes, label=label)

    def index(self, number: int) -> Value:
        return self.constant(number, Type.INDEX)

    def word(self, number: int) -> Value:
        return self.constant(number, Type.I64)

    def vector(self, numbers: Sequence[Number], type: Type) -> Value:
        items = commas(literal(const(number, type)) for number in numbers)
        text = f"arith.constant dense<[{items}]> : {shaped(element_name(type), len(numbers))}"
        return self.emit(text, type, lanes=len(numbers), label="cst")

    def prefix(self, count: int, lanes: int) -> Value:
        """The mask of the first lanes."""
        return self.vector([lane < count for lane in range(lanes)], Type.BOOL)

    def spread(self, value: Value, lanes: int) -> Value:
        if value.lanes or not lanes:
            return value
        text = f"vector.broadcast {value} : {value.mlir} to {shaped(value.mlir, lanes)}"
        return self.emit(text, value.type, value, lanes=lanes)

    def op(self, name: str, *operands: Value, type: Type | None = None) -> Value:
        """An `arith` or `math` op, on vectors if any operand is one."""
        lanes = max([operand.lanes for operand in operands])
        spread = [self.spread(operand, lanes) for operand in operands]
        type = type or (Type.BOOL if ".cmp" in name else operands[0].type)
        name = "vector.fma" if name == "math.fma" and lanes else name
        result = shaped(element_name(type), lanes)
        text = operation(name, list(map(str, spread)), spread[0].mlir, result)
        return self.emit(text, type, *spread, lanes=lanes)

    def convert(self, value: Value, type: Type) -> Value:
        """Between `index` and an integer, if the types differ."""
        return value if value.type is type else self.op("arith.index_cast", value, type=type)

    def select(self, test: Value, then: Value, otherwise: Value) -> Value:
        lanes = max(test.lanes, then.lanes, otherwise.lanes)
        then, otherwise = self.spread(then, lanes), self.spread(otherwise, lanes)
        types = f"{test.mlir}, {then.mlir}" if test.lanes else then.mlir
        text = f"arith.select {test}, {then}, {otherwise} : {types}"
        result = self.emit(text, then.type, test, then, otherwise, lanes=lanes)
        self.blends.update([result] * bool(test.lanes))
        return result

    def both(self, left: Value | None, right: Value) -> Value:
        return self.op("arith.andi", left, right) if left else right

    def negate(self, test: Value) -> Value:
        return self.op("arith.xori", test, self.constant(True, Type.BOOL, test.lanes))

    def any(self, test: Value) -> Value:
        text = f"vector.reduction <or>, {test} : {test.mlir} into i1"
        return self.emit(text, Type.BOOL, test) if test.lanes else test

    def extract(self, value: Value, lane: Value) -> Value:
        if not value.lanes:
            return value
        text = f"vector.extract {value}[{lane}] : {element_name(value.type)} from {value.mlir}"
        return self.emit(text, value.type, value, lane)

    def shuffle(self, left: Value, right: Value, picks: Sequence[int]) -> Value:
        text = f"vector.shuffle {left}, {right} [{commas(picks)}] : {left.mlir}, {right.mlir}"
        return self.emit(text, left.type, left, right, lanes=len(picks))

    def assembled(self, scalars: Sequence[Value]) -> Value:
        first, lanes = scalars[0], len(scalars)
        text = f"vector.from_elements {commas(scalars)} : {shaped(first.mlir, lanes)}"
        return self.emit(text, first.type, *scalars, lanes=lanes)

    def bitcast(self, vector: Value, type: Type) -> Value:
        """The same bits, in as many lanes as they fill."""
        lanes = vector.lanes * vector.type.bytes // type.bytes
        text = f"vector.bitcast {vector} : {vector.mlir} to {shaped(element_name(type), lanes)}"
        return vector if vector.type is type else self.emit(text, type, vector, lanes=lanes)

    def fenced(self, value: Value) -> Value:
        """The same float, behind an optimisation fence."""
        signature = f"({value.mlir}) -> {value.mlir}"
        text = f'llvm.call_intrinsic "llvm.arithmetic.fence"({value}) : {signature}'
        return self.emit(text, value.type, value, lanes=value.lanes)

    def frozen(self, value: Value) -> Value:
        """With some number in place of poison, which an idle lane may get from a conversion."""
        return self.emit(
            f"llvm.freeze {value} : {value.mlir}", value.type, value, lanes=value.lanes
        )

    def either(
        self,
        key: str,
        test: Value,
        rare: Callable[[], Value],
        usual: Callable[[], Value],
        *uses: Value,
    ) -> Value:
        """A branch between two ways to compute what `key` names, from `uses` and what is tested."""
        if known := self.scopes[-1].known.get(key):
            return known
        arms = []
        for arm in rare, usual:
            with self.scope() as lines:
                value = arm()
            arms.append([*lines, f"scf.yield {value} : {value.mlir}"])
        head, otherwise = f"scf.if {test} -> ({value.mlir})", region(" else", arms[1])
        text = region(head, [PIN, *arms[0]], otherwise)
        result = self.emit(text, value.type, test, *uses, lanes=value.lanes)
        self.scopes[result.depth].known[key] = result
        return result

    def guarded(
        self, test: Value | None, text: str, type: Type, *uses: Value, lanes: int = 0, pin: str = ""
    ) -> Value:
        """Like `emit`, but zero unless `test` holds in some lane. `pin` precedes the op."""
        if test is None:
            return self.emit(text, type, *uses, lanes=lanes)
        test, zero = self.any(test), self.constant(0, type, lanes)
        then = [*pin.splitlines(), f"%.guarded = {text}", f"scf.yield %.guarded : {zero.mlir}"]
        otherwise = region(" else", [f"scf.yield {zero} : {zero.mlir}"])
        text = region(f"scf.if {test} -> ({zero.mlir})", then, otherwise)
        return self.emit(text, type, *uses, test, lanes=lanes)
