"""Bit-width narrowing: run the language's 64-bit integer arithmetic in 32-bit lanes.

An operation is narrowed if its operands fit 32 bits, by value-range analysis, or if only the low
bits of its result are demanded, as when it is stored in a narrower type. No value changes.

    Before:  y[m, n] = i32(sum(i64(a[m, k]) * i64(b[k, n]) for k in K))
    After:   y[m, n] = sum(i32(a[m, k]) * i32(b[k, n]) for k in K)
"""

from __future__ import annotations

from typing import Any, TypeVar

from kachel.ir import intervals
from kachel.ir.expr import (
    Apply,
    Cond,
    Expr,
    Index,
    Param,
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
from kachel.ir.scalars import COMPARISONS
from kachel.ir.types import Type
from kachel.lowering.analysis.value_ranges import ValueRanges

T = TypeVar("T")

_MODULAR = frozenset({"add", "sub", "mul", "neg", "and", "or", "xor"})
"""The low bits of their results depend only on the low bits of their operands."""
_MAX_ROUNDS = 6
_MIN_BLOCK = 512


def narrow_integers(tree: T) -> T:
    """`tree` is a block of a checked op with its sizes filled in, or an expression."""
    if not any(map(_may_narrow, find(tree, Expr))):
        return tree
    ranges = ValueRanges(tree if isinstance(tree, tuple) else ())
    scalars = {b for b in ranges.buffers if b.type is Type.I64 and _is_scalar(b)}
    small = {buffer for buffer in scalars if ranges.fits(Type.I32, Read(buffer, ()))}
    # Optimistically narrow every scalar, then retry without those whose high bits are demanded.
    for _ in range(_MAX_ROUNDS):
        narrower = _Narrower(ranges, scalars)
        result = narrower.tree(tree)
        if narrower.demanded <= small:
            return result
        scalars -= narrower.demanded - small
    return _Narrower(ranges, small).tree(tree)


def _may_narrow(value: Expr) -> bool:
    return value.type is Type.I64 or (isinstance(value, Reduce) and value.value.type is Type.INDEX)


def _is_scalar(buffer: Buffer) -> bool:
    return buffer.role is Role.LOCAL and not buffer.shape


def _is_long(value: Expr) -> bool:
    return value.type in (Type.I64, Type.INDEX)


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
    def __init__(self, ranges: ValueRanges, scalars: set[Buffer]) -> None:
        self.ranges = ranges
        self.scalars = {buffer: buffer.but(type=Type.I32) for buffer in scalars}
        """The scalars that keep only their low 32 bits."""
        self.demanded: set[Buffer] = set()
        """Those of them whose whole value is used."""
        self.wholes: dict[Node, Node] = {}
        self.lows: dict[tuple[Expr, int], Expr | None] = {}

    def tree(self, tree: T) -> T:
        return rewrite(tree, self.whole)

    def fit(self, *values: Expr) -> bool:
        return self.ranges.fits(Type.I32, *values)

    def whole(self, node: Node) -> Any:
        """A node of the same type and meaning, with its parts narrowed."""
        if node not in self.wholes:
            self.wholes[node] = self._whole(node) or map_children(node, self.whole)
        return self.wholes[node]

    def _whole(self, node: Node) -> Node | None:
        match node:
            case Buffer():
                return self.scalars.get(node)
            case Read(buffer) if buffer in self.scalars:
                self.demanded.add(buffer)
                return cast(self.low(node), node.type)
            case Declare(buffer, fill) if buffer in self.scalars:
                return node.but(buffer=self.scalars[buffer], fill=self.low(fill))
            case Assign(value=value) if _is_long(value):
                return self.assignment(node)
            case Apply("cast", (operand,), to) if _is_long(operand):
                return self.converted(operand, to)
            case Apply(op, args) if op in COMPARISONS and args[0].type is Type.I64:
                return apply(op, *map(self.low, args)) if self.fit(*args) else None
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
        buffer = self.scalars.get(node.target.buffer, node.target.buffer)
        if buffer.type.bytes > 4:
            return None
        is_modular = node.op is None or node.op in _MODULAR
        if not is_modular and node.target.buffer in self.scalars:
            self.demanded.add(node.target.buffer)
        target = map_children(node.target, self.whole)
        is_narrow = is_modular or self.fit(node.value)
        value = self.low(node.value) if is_narrow else self.whole(node.value)
        axes, condition = self.tree((node.axes, node.condition))
        return node.but(axes=axes, target=target, value=value, condition=condition)

    def converted(self, value: Expr, to: Type) -> Expr | None:
        if to.is_integer and to.bytes <= 4:
            return cast(self.low(value, 8 * to.bytes), to)
        if to.is_float and _may_narrow(value) and self.fit(value):
            return cast(self.low(value), to)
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
            case Read(buffer) if buffer in self.scalars:
                return value.but(buffer=self.scalars[buffer])
            case Read(buffer, subscripts, Expr() as default) if buffer.type.bytes <= 4:
                return Read(*self.tree((buffer, subscripts)), self.low(default, bits), value.where)
            case Apply("cast", (operand,)) if not operand.type.is_float:
                return self.low(operand, bits)
            case Apply(op, args, Type.I64) if op not in ("cast", "bitcast"):
                return self.operation(op, args, bits)
            case Cond() if extreme := guarded_extreme(value):
                fits = self.fit(extreme.value)
                return self.reduced(extreme, self.low(extreme.value)) if fits else None
            case Cond(test, then, otherwise):
                return cond(self.whole(test), self.low(then, bits), self.low(otherwise, bits))
            case Reduce(op, _, term) if op in _MODULAR:
                return self.reduced(value, self.low(term, bits))
            case NonZero(divisor, where) if self.fit(divisor):
                return value.remake(self.low(divisor), where)
            case Block(body, result):
                return Block(self.tree(body), self.low(result, bits))
        return None

    def operation(self, op: str, args: tuple[Expr, ...], bits: int) -> Expr | None:
        if op in _MODULAR and op != "and":
            return apply(op, *(self.low(arg, bits) for arg in args))
        if self.fit(*args):
            return apply(op, *map(self.low, args))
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
