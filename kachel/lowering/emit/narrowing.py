"""Bit-width narrowing: run the language's 64-bit integer arithmetic in 32-bit lanes.

An operation is narrowed if its operands fit 32 bits, by value-range analysis, or if only the low
bits of its result are demanded, as when it is stored in a narrower type. No value changes.
Local scalars and buffers shrink in the same way.

    Before:  y[m, n] = i32(sum(i64(a[m, k]) * i64(b[k, n]) for k in K))
    After:   y[m, n] = sum(i32(a[m, k]) * i32(b[k, n]) for k in K)
"""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, TypeVar

from kachel.ir import intervals
from kachel.ir.expr import (
    Apply,
    Cond,
    Expr,
    Index,
    Param,
    Sum,
    apply,
    cast,
    cond,
    const,
    identity_of,
    index,
    known,
    maximum,
    span_of,
)
from kachel.ir.nodes import Node, find, map_children, names_in, rewrite, substitute
from kachel.ir.program import (
    Assign,
    Block,
    Buffer,
    Declare,
    NonZero,
    Read,
    Reduce,
    Role,
    guarded_extreme,
)
from kachel.ir.scalars import BIT_COUNTS, COMPARISONS, MODULAR
from kachel.ir.types import Type
from kachel.lowering.analysis.value_ranges import ValueRanges
from kachel.lowering.emit.random_numbers import uniform

T = TypeVar("T")

_ON_DATA = frozenset({"cast", "xor", "shl", "shr"})
_STORAGE = (Type.U8, Type.I8, Type.I16, Type.U16, Type.I32)
_MAX_ROUNDS = 6
_MIN_BLOCK = 512


def narrow_integers(tree: T) -> T:
    """`tree` is a block of a checked op with its sizes filled in, or an expression."""
    if not any(_may_narrow(value) or value.type is Type.U32 for value in find(tree, Expr)):
        return tree
    ranges = ValueRanges(tree if isinstance(tree, tuple) else ())
    updated = {assign.target.buffer for assign in find(tree, Assign) if assign.op}
    types: dict[Buffer, Type] = {}
    small: dict[Buffer, Type] = {}
    for buffer, span in ranges.buffers.items():
        if _may_shrink(buffer):
            choices = _STORAGE if buffer.shape and buffer not in updated else (Type.I32,)
            fitting = [type for type in choices if intervals.contains(type.limits, span)]
            types[buffer] = Type.I32
            if fitting:
                types[buffer] = small[buffer] = fitting[0]
    # Optimistically narrow every local, then retry without those whose high bits are demanded.
    for _ in range(_MAX_ROUNDS):
        narrower = _Narrower(ranges, types)
        result = narrower.tree(tree)
        if not (wrong := narrower.demanded - small.keys()):
            return result
        types = {buffer: type for buffer, type in types.items() if buffer not in wrong}
    return _Narrower(ranges, small).tree(tree)


def _may_narrow(value: Expr) -> bool:
    is_kept = isinstance(value, Reduce) and value.value.type is Type.INDEX
    return (
        value.type is Type.I64 or is_kept or (isinstance(value, Read) and _may_shrink(value.buffer))
    )


def _may_shrink(buffer: Buffer) -> bool:
    """A scalar index stays one, for the sake of the subscripts that use it."""
    is_long = buffer.type is Type.I64 or (buffer.type is Type.INDEX and bool(buffer.shape))
    return is_long and buffer.role is Role.LOCAL and buffer.level is None


def _is_long(value: Expr) -> bool:
    return value.type in (Type.I64, Type.INDEX)


def _is_data(value: Expr) -> bool:
    """False for arithmetic on positions alone, which later passes analyse as indices."""
    return value.type is Type.I64 or any(part.op in _ON_DATA for part in find(value, Apply))


def _in_blocks(node: Reduce, max_terms: int) -> Expr | None:
    """A long sum as a sum of partial sums of at most `max_terms` terms, which then fit 32 bits."""
    *outer, axis = node.axes
    stops = names_in([each.stop for each in node.axes])
    if max_terms < _MIN_BLOCK or not all(isinstance(name, Param) for name in stops):
        return None

    def nested(axes: list[Index], part: Reduce) -> Expr:
        return Reduce("add", tuple(axes), part) if axes else part

    if (longest := span_of(axis.stop)[1]) <= max_terms:
        return nested(outer, node.but(axes=(axis,))) if outer and longest >= _MIN_BLOCK else None
    size, length = 1 << (max_terms.bit_length() - 1), maximum(axis.stop, 0)
    block = Index(f"{axis.name}.block", length // size)

    def part(start: Expr, own: Index) -> Reduce:
        return Reduce("add", (own,), *substitute((node.value, node.condition), {axis: start + own}))

    whole = part(block * size, Index(axis.name, index(size)))
    rest = part(block.stop * size, Index(f"{axis.name}.rest", length % size))
    return apply("add", nested([*outer, block], whole), nested(outer, rest))


class _Narrower:
    def __init__(self, ranges: ValueRanges, shrunk: dict[Buffer, Type]) -> None:
        self.ranges = ranges
        self.shrunk = shrunk
        """The locals that keep only their low bits, with their new types."""
        self.demanded: set[Buffer] = set()
        """Those of them whose whole value is used."""
        self.wholes: dict[Node, Node] = {}
        self.lows: dict[tuple[Expr, int], Expr | None] = {}

    def tree(self, tree: T) -> T:
        return rewrite(tree, self.whole)

    def fit(self, *values: Expr) -> bool:
        return self.ranges.fits(Type.I32, *values)

    def word_for(self, *values: Expr) -> Type | None:
        """A 32-bit type that holds all the values."""
        return next((t for t in (Type.I32, Type.U32) if self.ranges.fits(t, *values)), None)

    def whole(self, node: Node) -> Any:
        """A node of the same type and meaning, with its parts narrowed."""
        if node not in self.wholes:
            self.wholes[node] = self._whole(node) or map_children(node, self.whole)
        return self.wholes[node]

    def _whole(self, node: Node) -> Node | None:
        match node:
            case Buffer() if node in self.shrunk:
                return map_children(node, self.whole).but(type=self.shrunk[node])
            case Buffer() if node.role is not Role.LOCAL:
                return node  # The kernel's signature names it too.
            case Read(buffer) if buffer in self.shrunk:
                self.demanded.add(buffer)
                return cast(self.element(node, self.tree(node.default)), node.type)
            case Declare(buffer, fill) if buffer in self.shrunk:
                return node.but(
                    buffer=self.whole(buffer), fill=cast(self.low(fill), self.shrunk[buffer])
                )
            case Assign(value=value) if _is_long(value):
                return self.assignment(node)
            case Apply("cast", (operand,), to) if _is_long(operand):
                return self.converted(operand, to)
            case Apply(op, args) if op in COMPARISONS and args[0].type is Type.I64:
                return self.in_words(op, args)
            case Apply("random", args):
                highs = [apply("shr", arg, const(32, arg.type)) for arg in args]
                return uniform(zip(map(self.low, args), map(self.low, highs), strict=True))
            case Reduce("argmin" | "argmax", _, key) if key.type is Type.I64 and self.fit(key):
                return self.reduced(node, self.low(key))
            case Expr() if _may_narrow(node) and self.fit(node) and (low := self._low(node, 32)):
                return cast(low, node.type)
            case Cond() if extreme := guarded_extreme(node):
                return self.unguarded(extreme, node.otherwise)
            case Reduce("add", _, term) if node.type is Type.I64:
                blocks = _in_blocks(node, (2**31 - 1) // max(1, *map(abs, self.ranges(term))))
                return blocks and self.whole(blocks)
        return None

    def assignment(self, node: Assign) -> Assign | None:
        target = self.element(node.target, None)
        if target.type.bytes > 4:
            return None
        if node.op is None:
            value = cast(self.low(node.value), target.type)
        elif node.op in MODULAR:
            value = cast(self.low(node.value), target.type.wide)
        elif self.is_narrow_extreme(node, target.type):
            assert isinstance(node.value, Reduce)
            self.demanded.update(self.shrunk.keys() & {node.target.buffer})
            value = self.reduced(node.value, self.low(node.value.value))
        else:
            self.demanded.update(self.shrunk.keys() & {node.target.buffer})
            is_narrow = self.ranges.fits(target.type.wide, node.value)
            value = (
                cast(self.low(node.value), target.type.wide)
                if is_narrow
                else self.whole(node.value)
            )
        axes, condition = self.tree((node.axes, node.condition))
        return node.but(axes=axes, target=target, value=value, condition=condition)

    def is_narrow_extreme(self, node: Assign, type: Type) -> bool:
        """`t max= max(...)` on an `i32`: over nothing, either identity leaves it as it is."""
        total = node.value
        is_same = isinstance(total, Reduce) and total.op == node.op and self.fit(total.value)
        return is_same and type is Type.I32

    def element(self, read: Read, default: Expr | None) -> Read:
        buffer, subscripts, bounds = self.tree((read.buffer, read.subscripts, read.bounds))
        return Read(buffer, subscripts, default, read.where, bounds)

    def converted(self, value: Expr, to: Type) -> Expr | None:
        if to.is_integer and to.bytes <= 4:
            return cast(self.low(value, 8 * to.bytes), to)
        if to.is_float and _may_narrow(value) and (word := self.word_for(value)):
            return cast(cast(self.low(value), word), to)
        return None

    def unguarded(self, node: Reduce, over_nothing: Expr) -> Expr | None:
        """If no term can equal the identity, the result itself shows whether there were any."""
        identity = identity_of(node.op, node.type)
        if intervals.contains(self.ranges(node.value), identity.interval):
            return None
        best = self.whole(node)
        return cond(apply("eq", best, identity), over_nothing, best)

    def reduced(self, node: Reduce, value: Expr) -> Reduce:
        axes, condition, start = self.tree((node.axes, node.condition, node.start))
        return Reduce(node.op, axes, value, condition, start)

    def low(self, value: Expr, bits: int = 32) -> Expr:
        """An `i32` whose lowest `bits` bits are those of an integer."""
        return self._low(value, bits) or cast(self.whole(value), Type.I32)

    def _low(self, value: Expr, bits: int) -> Expr | None:
        """None if the value has to be computed in 64 bits first."""
        if (value, bits) not in self.lows:
            self.lows[value, bits] = self._narrowed(value, bits) if _is_long(value) else None
        return self.lows[value, bits]

    def _narrowed(self, value: Expr, bits: int) -> Expr | None:
        match value:
            case Read(buffer, _, default) if buffer in self.shrunk or buffer.type.bytes <= 4:
                return cast(self.element(value, default and self.low(default, bits)), Type.I32)
            case Apply("cast", (operand,)) if not operand.type.is_float:
                return self.low(operand, bits)
            case Apply(op, args) if op not in ("cast", "bitcast") and _is_data(value):
                return self.operation(op, args, bits)
            case Sum(terms, offset) if _is_data(value):
                return self.total(terms, offset, bits)
            case Cond() if extreme := guarded_extreme(value):
                fits = self.fit(extreme.value)
                return self.reduced(extreme, self.low(extreme.value)) if fits else None
            case Cond(test, then, otherwise):
                return cond(self.whole(test), self.low(then, bits), self.low(otherwise, bits))
            case Reduce(op, _, term) if op in MODULAR:
                return self.reduced(value, self.low(term, bits))
            case NonZero(divisor, where) if self.word_for(divisor):
                return value.remake(self.low(divisor), where)
            case Block(body, result):
                return Block(self.tree(body), self.low(result, bits))
        return None

    def total(self, terms: tuple[tuple[Expr, int], ...], offset: int, bits: int) -> Expr:
        parts: list[Expr] = []
        for term, factor in terms:
            low = self.low(term, bits)
            parts.append(low if factor == 1 else apply("mul", low, const(factor, Type.I32)))
        total = reduce(partial(apply, "add"), parts)
        return apply("add", total, const(offset, Type.I32)) if offset else total

    def in_words(self, op: str, args: tuple[Expr, ...]) -> Expr | None:
        """An operation in 32 bits, if its operands fit there."""
        word = self.word_for(*args)
        return apply(op, *(cast(self.low(arg), word) for arg in args)) if word else None

    def bit_count(self, op: str, value: Expr) -> Expr | None:
        if not self.ranges.fits(Type.U32, value):
            return None
        count = apply(op, self.low(value))
        return apply("add", count, const(32, Type.I32)) if op == "clz" else count

    def operation(self, op: str, args: tuple[Expr, ...], bits: int) -> Expr | None:
        if op in MODULAR and op != "and":
            return apply(op, *(self.low(arg, bits) for arg in args))
        if op in BIT_COUNTS:
            return self.bit_count(op, *args)
        if op == "shr" and (span := self.ranges(apply(op, *args)))[0] == span[1]:
            return const(span[0], Type.I32)
        if result := self.in_words(op, args):
            return cast(result, Type.I32)
        left, right = args[0], args[-1]
        count = known(right) or 0
        if op in ("floordiv", "mod") and count > 0 and count.bit_count() == 1:
            op, count = ("and", count - 1) if op == "mod" else ("shr", count.bit_length() - 1)
            right = const(count, right.type)
        if op == "and":
            # A mask hides the high bits of the other operand.
            if self.ranges(right)[0] < 0:
                left, right = right, left
            least, mask = self.ranges(right)
            shown = bits if least < 0 else min(bits, mask.bit_length())
            return apply(op, self.low(left, shown), self.low(right, bits))
        if op == "shl" and self.fit(right):
            return apply(op, self.low(left, bits), self.low(right))
        if op == "shr" and known(right) is not None and 0 <= count <= 32 - bits:
            return apply(op, self.low(left, bits + count), self.low(right))
        return None
