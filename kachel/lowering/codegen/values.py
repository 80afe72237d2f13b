"""Expressions as scalar and vector ops. A value is a vector only if its lanes can differ.

Conditionals are if-converted: both arms are computed, and a mask keeps the arm that is not taken
from touching memory or raising.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from kachel.dialect.operations import as_cast, spelling
from kachel.dialect.text import commas, operation, region
from kachel.hardware import Isa
from kachel.ir import bounds, intervals
from kachel.ir.expr import (
    ZERO,
    Apply,
    Cond,
    Const,
    Expr,
    Index,
    Param,
    Sum,
    cast,
    cond,
    known,
    linear,
    maximum,
    minimum,
    span_of,
    terms_of,
)
from kachel.ir.kernel import DOTS, Across, Check, Load
from kachel.ir.nodes import Node, substitute
from kachel.ir.scalars import APPROXIMATE, COMPARISONS
from kachel.ir.types import Type
from kachel.lowering.analysis.dots import as_word, without_dot
from kachel.lowering.codegen.builder import PIN, Builder, Value, shaped
from kachel.lowering.codegen.dots import chain_of, dots
from kachel.lowering.codegen.maths import (
    FENCE,
    IN_PRELUDE,
    divided_as_floats,
    expanded,
)
from kachel.lowering.codegen.speculation import DIVISIONS, in_32_bits_if_small, is_slow_in_64_bits

FAIL = "kachel.fail"

_LIBRARY_CALLS = frozenset({"math.powf", "arith.remf", *(f"math.{name}" for name in IN_PRELUDE)})
_SLOW = APPROXIMATE | _LIBRARY_CALLS
_MODULAR = frozenset({"mul", "and", "or", "xor"})
_ON_SMALL = frozenset({"min", "max", "floordiv", "mod", "arith.divsi", "arith.remsi"})
"""These can be done in 32 bits only if their operands fit, and not just the result."""


@dataclass(frozen=True)
class Active:
    """The lanes that evaluate something: the first `count` of `lane`, and of those, `mask`."""

    lane: Index | None = None
    count: Expr | None = None
    mask: Value | None = None
    outer: Active | None = field(default=None, compare=False)
    """The lanes before the last test narrowed them. What was computed there holds here."""

    @property
    def lanes(self) -> int:
        return known(self.lane.stop) or 0 if self.lane else 0


@dataclass
class Values:
    inlined_in_f64 = APPROXIMATE
    """The maths functions that come from the prelude in `f64`. In `f32`, all do."""

    builder: Builder
    isa: Isa
    param: Callable[[Param], Value]
    load: Callable[[Load, Active], Value]
    leave: Callable[[], list[str]] | None = None
    """The code that returns from the function. With none, it carries on after a fault."""
    load_word: Callable[[Load, Active], Value | None] | None = None
    """Reads 32 bits from an element on, where that is a plain access."""
    given: dict[Node, Value] = field(default_factory=dict)
    """The loop variables and the scalars."""
    done: dict[tuple[Expr, Active], Value] = field(default_factory=dict)

    def forget(self) -> None:
        """Called for each statement, as the last one may have changed what expressions read."""
        self.done = {}

    def under(self, where: Active, test: Value) -> Active:
        return replace(where, mask=self.builder.both(where.mask, test), outer=where)

    def mask(self, where: Active) -> Value | None:
        """The mask of a vector access."""
        if where.lane is None or where.count is None or where.count is where.lane.stop:
            return where.mask
        if (count := known(where.count)) is not None:
            first = self.builder.prefix(count, where.lanes)
        else:
            ends = [self.narrow(end, Active(where.lane)) for end in (where.lane, where.count)]
            first = self.builder.op("arith.cmpi slt,", *ends)
        return self.builder.both(where.mask, first)

    def named(self, value: Value) -> Param:
        """A parameter that refers to an SSA value, for use in expressions."""
        name = Param(f"value{value}", value.type)
        self.given[name] = value
        return name

    def __call__(self, node: Expr, where: Active) -> Value:
        if (value := self.earlier(node, where)) is None:
            value = self.done[node, where] = self.compute(node, where)
        return value

    def earlier(self, node: Expr, where: Active | None) -> Value | None:
        while where and (node, where) not in self.done:
            where = where.outer
        return self.done[node, where] if where else None

    def compute(self, node: Expr, where: Active) -> Value:
        builder = self.builder
        match node:
            case Const():
                return builder.constant(node.value, node.type)
            case Index() if node is where.lane:
                return builder.vector(range(where.lanes), Type.INDEX)
            case Index():
                return self.given[node]
            case Param():
                return self.given.get(node) or self.param(node)
            case Sum(terms, offset):
                return self.total(((self(term, where), f) for term, f in terms), offset, Type.INDEX)
            case Apply():
                if self.load_word and (first := as_word(node)):
                    return self.load_word(first, where) or self.apply(node, where)
                return self.apply(node, where)
            case Cond() if where.lane and (whole := as_cast(node)):
                return self.truncated(whole, node, where)
            case Cond():
                return self.choice(node, where)
            case Load():
                return self.load(node, where)
            case Check():
                return self.check(node, where)
            case Across(op, value, lanes):
                return self.across(op, builder.spread(self(value, where), lanes))
        raise AssertionError(node)

    def choice(self, node: Cond, where: Active) -> Value:
        holds = self(node.test, where)
        taken = self.arm(node.then, where, holds, negated=False)
        return self.builder.select(holds, taken, self.arm(node.otherwise, where, holds, True))

    def truncated(self, whole: Apply, saturating: Cond, where: Active) -> Value:
        """A float as a 64-bit integer. If all lanes are small, it needs no saturation either."""
        floats = self(whole.args[0], where)
        if not floats.lanes or whole.type.bytes < 8:
            return self.choice(saturating, where)
        inside = replace(self, done=dict(self.done))  # Its values do not outlive their branch.
        exact = partial(inside.choice, saturating, where)
        return in_32_bits_if_small(self.builder, "arith.fptosi", whole, [floats], exact)

    def arm(self, node: Expr, where: Active, test: Value, negated: bool) -> Value:
        if self.can_speculate(node, where):
            return self(node, where)
        return self(node, self.under(where, self.builder.negate(test) if negated else test))

    def can_speculate(self, node: Expr, where: Active) -> bool:
        """Whether an arm can be speculated: all that could fault or be slow is computed already."""
        seen, stack = set(), [node]
        while stack:
            part = stack.pop()
            if part in seen or part.is_name or self.earlier(part, where):
                continue
            if isinstance(part, Check) or (isinstance(part, Load) and part.indices):
                return False
            if isinstance(part, Apply) and part.op in _SLOW:
                return False
            seen.add(part)
            stack += [child for child in part.children if isinstance(child, Expr)]
        return True

    def total(self, terms: Iterable[tuple[Value, int]], offset: int, type: Type) -> Value:
        """Outer terms first, so that their sum leaves the inner loops, and the constant last."""
        builder, result = self.builder, None
        for value, factor in sorted(terms, key=lambda term: (term[0].lanes, term[0].depth)):
            term = value
            if factor != 1:
                term = builder.op("arith.muli", value, builder.constant(factor, type))
            result = builder.op("arith.addi", result, term) if result else term
        if result and not offset:
            return result
        last = builder.constant(offset, type)
        return builder.op("arith.addi", result, last) if result else last

    def narrow(self, node: Expr, where: Active) -> Value:
        """The low 32 bits of an index, which take half the registers."""

        def term(part: Expr) -> Value:
            if part is where.lane:
                return self.builder.vector(range(where.lanes), Type.I32)
            if self.is_vector(part, where) and (narrow := _in_32_bits(part)):
                return self(narrow, where)
            return self.builder.convert(self(part, where), Type.I32)

        terms, offset = terms_of(node)
        return self.total(((term(part), factor) for part, factor in terms), offset, Type.I32)

    def is_vector(self, node: Expr, where: Active) -> bool:
        """Whether it may differ from lane to lane."""
        given = (self.given[name] for name in node.names if name in self.given)
        return bool(where.lane) and (where.lane in node.names or any(v.lanes for v in given))

    def small_sides(self, test: Apply, where: Active) -> Sequence[Expr] | None:
        """The sides of a comparison of indices, if they fit 32 bits once they are rearranged."""
        if all(map(is_small, test.args)):
            return test.args
        if not all(map(bounds.is_exact, test.args)):
            return None
        left, right = test.args
        moving = [
            linear(t for t in terms_of(s)[0] if self.is_vector(t[0], where)) for s in test.args
        ]
        rest = right - moving[1] - (left - moving[0])
        sides = (
            (moving[0], moving[1] + rest) if moving[1] is ZERO else (moving[0] - rest, moving[1])
        )
        return sides if all(map(is_small, sides)) else None

    def apply(self, node: Apply, where: Active) -> Value:
        builder, source = self.builder, node.args[0].type
        name = expanded(node, self.isa, self.inlined_in_f64) or spelling(node)
        is_index = source is Type.INDEX and self.is_vector(node, where)
        if is_index and (narrow := self.on_small_indices(node, where)):
            return narrow
        if isinstance(name, Expr):
            for arg in node.args if node.op in ("min", "max") else ():
                self(arg, where)  # Both are evaluated, though the expansion is a conditional.
            return self(name, where)
        if where.lane not in node.names and (ends := _as_unsigned(node)):
            return builder.op("arith.cmpi ult,", *(self(end, where) for end in ends))
        if name in DOTS:
            chain = [self(operand, where) for operand in chain_of(node)]
            return dots(builder, self.isa, name, chain) or self(without_dot(node), where)
        operands = [self(arg, where) for arg in node.args]
        lanes = max([operand.lanes for operand in operands])
        divides_vectors = name in DIVISIONS and operands[0].lanes and source.bytes >= 4
        if divides_vectors and (same := divided_as_floats(name, *node.args)):
            return self(same, where)
        if name == FENCE:
            return builder.fenced(operands[0])
        if name == "arith.bitcast" and source.bytes < 4:
            return replace(operands[0], type=node.type)
        if Type.F16 in (source, node.type):
            return self.half(operands[0], node.type)
        if (name, self.isa.arch) == ("arith.truncf", "x86_64"):
            # LLVM could round an `f64` straight on to `f16`, by a function that is not linked.
            return builder.fenced(builder.op(name, *operands, type=node.type))
        if name in DIVISIONS and not known(node.args[1]):  # A lane out of use must not trap.
            zero, one = builder.constant(0, source), builder.constant(1, source)
            is_zero = builder.op("arith.cmpi eq,", operands[1], zero)
            operands[1] = builder.select(is_zero, one, operands[1])
        if name in _LIBRARY_CALLS and where.mask:
            operands = [builder.spread(operand, lanes) for operand in operands]
            text = operation(name, list(map(str, operands)), operands[0].mlir, "")
            return builder.guarded(where.mask, text, source, *operands, lanes=lanes, pin=PIN)
        if lanes and is_slow_in_64_bits(name, node, self.isa):
            exact = partial(builder.op, name, *operands, type=node.type)
            return in_32_bits_if_small(builder, name, node, operands, exact)
        return builder.op(name, *operands, type=node.type)

    def on_small_indices(self, node: Apply, where: Active) -> Value | None:
        """An operation on vectors of indices, if it can be done in 32 bits."""
        builder = self.builder
        if node.op == "cast" and node.type.is_integer and node.type.bytes <= 4:
            low = self.narrow(node.args[0], where)
            return low if node.type is Type.I32 else builder.op("arith.trunci", low, type=node.type)
        if node.op in COMPARISONS and (sides := self.small_sides(node, where)):
            return builder.op(str(spelling(node)), *(self.narrow(side, where) for side in sides))
        if node.op in _ON_SMALL and is_small(node) and (narrow := _in_32_bits(node)):
            return builder.convert(self(narrow, where), Type.INDEX)
        return None

    def half(self, value: Value, to: Type) -> Value:
        """Convert between `f32` and the bits of an `f16`."""
        half, bits, single = (shaped(name, value.lanes) for name in ("f16", "i16", "f32"))
        steps = [("arith.truncf", single, half), ("arith.bitcast", half, bits)]
        if to is Type.F32:
            steps = [("arith.bitcast", bits, half), ("arith.extf", half, single)]
        for name, before, after in steps:
            text = operation(name, [value.name], before, after)
            value = self.builder.emit(text, to, value, lanes=value.lanes)
        return value

    def across(self, op: str, value: Value) -> Value:
        while value.lanes > 1:
            half = value.lanes // 2
            parts = [self.builder.shuffle(value, value, range(at, at + half)) for at in (0, half)]
            value = self(Apply(op, tuple(map(self.named, parts)), value.type), Active())
        return self.builder.extract(value, self.builder.index(0))

    def check(self, node: Check, where: Active) -> Value:
        builder = self.builder
        if self.leave and (ends := self.at_ends(node, where)):
            return builder.both(*(self(end, Active(mask=where.mask)) for end in ends))
        test = self(node.test, where)
        details = [self(detail, where) for detail in (*node.details, ZERO, ZERO, ZERO)[:3]]
        varies = any(value and value.lanes for value in (test, where.mask, *details))
        bad = builder.both(self.mask(where) if varies else where.mask, builder.negate(test))
        lines, arguments = [], [detail.name for detail in details]
        if varies:
            bad = builder.spread(bad, where.lanes)
            word = f"i{bad.lanes}"
            lines = [
                f"%.bits = llvm.bitcast {bad} : {bad.mlir} to {word}",
                f"%.first = math.cttz %.bits : {word}",
                f"%.lane = arith.index_castui %.first : {word} to index",
            ]
            for at, detail in enumerate(details):
                if detail.lanes:
                    arguments[at] = f"%.detail{at}"
                    extract = f"vector.extract {detail}[%.lane] : index from {detail.mlir}"
                    lines.append(f"{arguments[at]} = {extract}")
        failed = builder.any(bad)
        lines.append(self.fault_call([builder.index(node.fault), *arguments]))
        lines += self.leave() if self.leave else []
        builder.effect(region(f"scf.if {failed}", lines), failed, *details)
        if not self.leave:
            return test
        # What follows has passed the test. This true is defined here, so nothing is hoisted above.
        true = builder.constant(True, Type.BOOL)
        return builder.emit(f"arith.ori {true}, {true} : i1", Type.BOOL, failed, *details)

    def at_ends(self, node: Check, where: Active) -> tuple[Expr, Expr] | None:
        """A check of evenly spaced subscripts, as those of its first and its last active lane."""
        lane, count = where.lane, where.count
        if not (lane and count and len(node.details) == 3) or (where.mask and where.mask.lanes):
            return None
        subscript, start, stop = node.details
        moving = [item for item in terms_of(subscript)[0] if self.is_vector(item[0], where)]
        if len(moving) != 1 or moving[0][0] is not lane or abs(moving[0][1]) >= 2**31:
            return None
        if self.is_vector(start, where) or self.is_vector(stop, where) or span_of(count)[0] < 1:
            return None
        first, last = (substitute(node, {lane: at}) for at in (ZERO, count - 1))
        if isinstance(last, Check) and abs(moving[0][1]) == 1:  # Name the first that is bad.
            nearest = minimum(maximum(last.details[0], start - 1), stop)
            last = last.but(details=(nearest, start, stop))
        return first, last

    def fault_call(self, operands: Sequence[object]) -> str:
        """The op that records a fault, given its number and its three details."""
        self.builder.callees.add(FAIL)
        types = "(!llvm.ptr, index, index, index, index) -> ()"
        return f"func.call @{FAIL}(%frame, {commas(operands)}) : {types}"


def _as_unsigned(test: Apply) -> tuple[Expr, Expr] | None:
    """`0 <= i < n` is one comparison, but LLVM does not know that a size is never negative."""
    match test:
        case Apply("and", (Apply("le", (low, value)), Apply("lt", (same, stop)))):
            if low is ZERO and value is same and span_of(stop)[0] >= 0:
                return value, stop
    return None


def _in_32_bits(value: Expr) -> Expr | None:
    """The low bits of an index, from the low bits of its operands."""
    match value:
        case Cond(test, then, otherwise):
            return cond(test, cast(then, Type.I32), cast(otherwise, Type.I32))
        case Apply("cast", (operand,)) if not operand.type.is_float:
            return cast(operand, Type.I32)
        case Apply(op, args) if op in _MODULAR or (op in _ON_SMALL and all(map(is_small, args))):
            return Apply(op, tuple(cast(arg, Type.I32) for arg in args), Type.I32)
    return None


def is_small(value: Expr) -> bool:
    """Whether it fits 32 bits."""
    return intervals.contains(Type.I32.limits, span_of(value))
