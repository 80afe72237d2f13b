"""Bit-width narrowing for vectors: run integer arithmetic in lanes of 8 or 16 bits.

An operation needs the bits of its value range, or only those that its user demands. It is never
made narrower than its data already are, since packing a vector costs as much as it saves.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from typing import Any

from kachel.dialect.operations import native
from kachel.ir import intervals
from kachel.ir.expr import (
    Apply,
    Cond,
    Const,
    Expr,
    Sum,
    apply,
    cast,
    ceil_div,
    cond,
    const,
    factors_of,
    identity_of,
    known,
    linear,
    product,
    zero_extended,
)
from kachel.ir.intervals import Interval
from kachel.ir.kernel import DOTS, Alloc, Generic, Kernel, Load, Store, loaded, update_of, walk
from kachel.ir.nodes import Node, find, map_children, names_in, rewrite
from kachel.ir.program import Body, Buffer, Role, Statement
from kachel.ir.scalars import COMPARISONS, SIGNED, UNSIGNED
from kachel.ir.types import Type
from kachel.lowering.analysis.dots import as_word
from kachel.lowering.analysis.value_ranges import ValueRanges

_TYPES = {1: Type.I8, 2: Type.I16, 4: Type.I32, 8: Type.I64}
_MODULAR = frozenset({"add", "sub", "mul", "and", "or", "xor"})
"""The low bits of their results depend only on the low bits of their operands."""
_MAX_ROUNDS = 4


def narrow_lanes(kernel: Kernel) -> Kernel:
    """Buffers that only generics use, such as the totals of sums, are narrowed too.

    Before:  t: i32 = i32(a[i]) + i32(b[i]);  y[i] = i8(t >> 1)
    After:   t: i16 = i16(a[i]) + i16(b[i]);  y[i] = i8(t >> 1)
    """
    if not any(map(_is_source, find(tuple(_without_dots(kernel.body)), Expr))):
        return kernel
    kernel = kernel.with_body(reduce(_start_at_limit, find(kernel.body, Store), kernel.body))
    generics = _without_dots(kernel.body)
    ranges, fixed = ValueRanges(kernel.body), names_in(list(_outside(kernel.body, generics)))
    stores = [
        store
        for store in find(kernel.body, Store)
        if store.buffer.role is Role.LOCAL and not store.buffer.level
        if store.buffer.type.is_integer and store.buffer not in fixed
    ]
    # Optimistically keep the fewest bits, and retry with the bits that turn out to be demanded.
    demands = dict.fromkeys((store.buffer for store in stores), 1)
    for _ in range(_MAX_ROUNDS):
        narrower = _Narrower(ranges, stores, demands)
        body = narrower.body(kernel.body, generics)
        if not narrower.unmet:
            return kernel.with_body(body)
        demands |= narrower.unmet
    narrower = _Narrower(ranges, stores, dict.fromkeys(demands, 8))
    return kernel.with_body(narrower.body(kernel.body, generics))


def _without_dots(body: Body) -> set[Generic]:
    generics = find(body, Generic)
    return {g for g in generics if not any(part.op in DOTS for part in find(g, Apply))}


def _start_at_limit(body: Body, start: Store) -> Body:
    """A `min` or `max` that is only read through a clamp can start there, and needs fewer bits.

    Before:  top = INT_MIN;  top = max(top, x[k]) for k in K;  y = max(top, 0)
    After:   top = 0;  top = max(top, x[k]) for k in K;  y = max(top, 0)
    """
    buffer, limits = start.buffer, set[Expr]()
    ops = [op for op in ("min", "max") if start.value is identity_of(op, buffer.type)]
    if not (ops and buffer.role is Role.LOCAL and buffer.type.is_integer):
        return body

    def without_uses(node: Node) -> Node | None:
        match node:
            case Store() if node.buffer is buffer and (update := update_of(node)):
                return node.but(value=update[1][0]) if update[0] in ops else node
            case Apply(op, (Load() as own, Const() as limit)) if op in ops and own.buffer is buffer:
                limits.add(limit)
                return None if buffer in loaded(own.indices) else limit
        return None

    if buffer in loaded(rewrite(body, without_uses)) or len(limits) != 1:
        return body
    moves: dict[Node, Node] = {start: start.but(value=limits.pop())}
    return rewrite(body, moves.get)


def _is_source(value: Expr) -> bool:
    """Whether it is narrower than the emitter could tell, or than it computes."""
    return value.type.is_narrow_integer or (isinstance(value, Apply) and value.op == "arith.fptosi")


def _outside(body: Body, generics: set[Generic]) -> Iterator[Node]:
    """What is not rewritten: the ranges and shapes of names, and all but some generics."""
    for name in names_in(body):
        yield from name.children
    for statement, around in walk(body):
        if not isinstance(statement, Alloc) and generics.isdisjoint((*around, statement)):
            yield from (part for part in statement.children if not isinstance(part, Statement))


def _bytes_for(*spans: Interval) -> int:
    """Of the narrowest integer that holds all these values, as signed or all as unsigned."""
    low, high = reduce(intervals.union, spans)
    bits = high.bit_length() if low >= 0 else max(~low, high).bit_length() + 1
    return next(size for size in _TYPES if bits <= 8 * size)


def _resized(value: Expr, span: Interval, to: Type) -> Expr:
    """Truncate or extend an integer whose bits stand for a number within `span`."""
    if value.type.bytes >= to.bytes or span[0] < 0:
        return cast(value, to)
    if value.type.is_narrow_integer:
        return cast(zero_extended(value, Type.I16 if to is Type.I16 else Type.I32), to)
    return cast(value, to) if span[1] <= value.type.limits[1] else zero_extended(value, to)


def _widens_freely(value: Expr) -> bool:
    """CPUs widen as they multiply or load, so nothing is gained by doing that narrowly first."""
    match value:
        case Cond(_, then, Const()):
            return len(find(then, Load)) >= 1 and not find(then, Cond)
    return isinstance(value, Apply) and value.op == "mul"


def _reciprocal(divisor: int, most: int) -> tuple[int, int] | None:
    """A factor and a right shift that divide the naturals up to `most`, within 32 bits."""
    for shift in range(32):
        factor = ceil_div(1 << shift, divisor)
        if most * (factor * divisor - (1 << shift)) < 1 << shift:
            return (factor, shift) if most * factor < 2**32 else None
    return None


class _Narrower:
    def __init__(self, ranges: ValueRanges, stores: list[Store], demands: dict[Buffer, int]):
        self.ranges = ranges
        self.unmet: dict[Buffer, int] = {}
        """The buffers that were read for more bytes than they keep, and for how many."""
        self.sizes = {b: min(size, _bytes_for(ranges(Load(b)))) for b, size in demands.items()}
        before = None
        while before != self.sizes:
            before, self.data_sizes = dict(self.sizes), dict[Expr, int]()
            for store in stores:
                size = max(self.sizes[store.buffer], self.data_size(store.value))
                if (update := update_of(store)) and update[0] not in _MODULAR:
                    operands = store.target, *update[1]
                    is_plain = update[0] not in SIGNED or min(ranges(o)[0] for o in operands) >= 0
                    size = max(size, self.exact_size(*operands)) if is_plain else 8
                self.sizes[store.buffer] = min(size, store.buffer.type.bytes)
        smaller = {b: size for b, size in self.sizes.items() if size < b.type.bytes}
        self.buffers = {buffer: buffer.but(type=_TYPES[size]) for buffer, size in smaller.items()}
        self.wholes: dict[Node, Node] = dict(self.buffers.items())
        self.results: dict[tuple[Expr, int], Expr] = {}

    def body(self, body: Body, generics: set[Generic]) -> Body:
        def rule(node: Node) -> Node | None:
            if node in generics or isinstance(node, Alloc):
                narrowed: Node = self.whole(node)
                return narrowed
            return node if isinstance(node, Expr) else None

        return rewrite(body, rule)

    def data_size(self, value: Expr) -> int:
        """The widest lanes that the data of a value arrive in; 0 if it has none."""
        if value not in self.data_sizes:
            self.data_sizes[value] = self._data_size(value)
        return self.data_sizes[value]

    def _data_size(self, value: Expr) -> int:
        if value.is_name or isinstance(value, Const):
            return 0
        parts = [self.data_size(part) for part in value.children if isinstance(part, Expr)]
        if isinstance(value, Load):
            is_uniform = value.buffer.role is Role.TABLE and not any(parts)
            return 0 if is_uniform else self.sizes.get(value.buffer, value.type.bytes)
        if value.type.is_float:
            return min(value.type.bytes, 4)
        return min(max(parts), value.type.bytes if value.type.is_integer else 8)

    def exact_size(self, *values: Expr) -> int:
        """For an operation that looks at all the bits of its operands."""
        return max(_bytes_for(*map(self.ranges, values)), *map(self.data_size, values))

    def whole(self, node: Node) -> Any:
        """A node of the same type and meaning, with its parts narrowed."""
        if node not in self.wholes:
            self.wholes[node] = node if node.is_name else self._whole(node)
        return self.wholes[node]

    def _whole(self, node: Node) -> Node:
        match node:
            case Store(buffer) if buffer.type.is_integer:
                return self.store(node)
            case Apply(op, (left, right)) if op in COMPARISONS and left.type.is_integer:
                size = self.exact_size(left, right)
                if self.data_size(node) and size < left.type.bytes:
                    return self.comparison(op, _TYPES[size], left, right)
            case Apply("cast", (operand,), to) if to.is_float and operand.type.is_integer:
                if operand.type.bytes > 4 and self.ranges.fits(Type.I32, operand):
                    return cast(self.low(operand, Type.I32), to)
            case Sum():  # A subscript keeps its terms.
                pass
            case Expr() if node.type.is_integer and self.data_size(node):
                return self.low(node, node.type)
        return map_children(node, self.whole)

    def store(self, node: Store) -> Store:
        """An update stays one, so that it is still known as a reduction."""
        target = map_children(node.target, self.whole)
        assert isinstance(target, Load)
        if update := update_of(node):
            op, (operand,) = update
            if op not in _MODULAR and target.type is not node.target.type:
                op = SIGNED.get(op, op)
                op = op if self.ranges.fits(target.type, node.target, operand) else UNSIGNED[op]
            value: Expr = Apply(op, (target, self.low(operand, target.type)), target.type)
        elif (number := known(node.value)) is not None:  # The identity of a minimum may not fit.
            least, most = self.ranges(node.target)
            value = const(min(max(number, least), most), target.type)
        else:
            value = self.low(node.value, target.type)
        return node.but(buffer=target.buffer, indices=target.indices, value=value)

    def comparison(self, op: str, type: Type, *values: Expr) -> Expr:
        """Unsigned operands are ordered as signed ones, once their top bit is flipped."""
        operands = [self.low(value, type) for value in values]
        if op in ("lt", "le") and not self.ranges.fits(type, *values):
            operands = [apply("xor", each, const(type.limits[0], type)) for each in operands]
        return apply(op, *operands)

    def low(self, value: Expr, to: Type) -> Expr:
        """An integer of type `to` that has the low bits of `value`."""
        if not self.data_size(value):
            return cast(value, to)
        span = self.ranges(value)
        size = max(min(to.bytes, _bytes_for(span)), self.data_size(value))
        if _widens_freely(value):
            size = max(size, min(to.bytes, 4))
        size = min(size, value.type.bytes)
        if (value, size) not in self.results:
            self.results[value, size] = self.computed(value, size)
        return _resized(self.results[value, size], span, to)

    def computed(self, value: Expr, size: int) -> Expr:
        """Either all the bits of a value, or at least `size` bytes of them."""
        type = value.type if size == value.type.bytes else _TYPES[size]
        match value:
            case Load(buffer) if buffer in self.buffers and size > self.sizes[buffer]:
                self.unmet[buffer] = max(size, self.unmet.get(buffer, 0))
            case Apply() if as_word(value) and value.names.isdisjoint(self.buffers):
                return value  # It is one load.
            case Apply("cast", (operand,)) if operand.type.is_integer:
                return self.low(operand, type)
            case Apply("cast", (operand,)) if operand.type is Type.BOOL:
                return cast(self.whole(operand), type)
            case Apply("and", (operand, Const(mask))) if const(mask, type).value == -1:
                return self.low(operand, type)
            case Apply(op, args) if op in _MODULAR and type is not Type.INDEX:
                return apply(op, *(self.low(arg, type) for arg in args))
            case Apply("arith.shli", (operand, Const(int(count)))) if 0 <= count < 8 * size < 64:
                return native("arith.shli", self.low(operand, type), const(count, type))
            case Apply(op, (left, right)) if result := self.exact(op, left, right, size):
                return result
            case Sum() if type is not Type.INDEX:
                return self.polynomial(value, type)
            case Cond(test, then, otherwise):
                return cond(self.whole(test), self.low(then, type), self.low(otherwise, type))
        parts = map_children(value, self.whole)
        assert isinstance(parts, Expr)
        return parts

    def exact(self, op: str, left: Expr, right: Expr, size: int) -> Expr | None:
        """An operation whose low bits depend on high ones, unless it cannot be made narrower."""
        constant, (least, most) = known(right), self.ranges(left)
        if op == "arith.shrsi" and constant is not None:
            demanded = next((n for n in _TYPES if 8 * (n - size) >= constant), 8)
            type = _TYPES[max(min(demanded, _bytes_for((least, most))), size, self.data_size(left))]
            if 0 <= constant < 8 * type.bytes < 8 * left.type.bytes:
                op = "arith.shrui" if least >= 0 else op
                return native(op, self.low(left, type), const(constant, type))
        type = _TYPES[max(size, self.exact_size(left, right))]
        if op in ("min", "max") and type.bytes < left.type.bytes:
            op = op if self.ranges.fits(type, left, right) else UNSIGNED[op]
        elif SIGNED.get(op, op) in ("floordiv", "mod") and least >= 0 and constant and constant > 0:
            op = SIGNED.get(op, op)
            if op == "floordiv" and type is Type.I32 and (inverse := _reciprocal(constant, most)):
                scaled = apply("mul", self.low(left, type), const(inverse[0], type))
                return native("arith.shrui", scaled, const(inverse[1], type))
            op, type = UNSIGNED[op], Type.I16 if type is Type.I8 else type
        else:
            return None
        return apply(op, self.low(left, type), self.low(right, type))

    def polynomial(self, value: Sum, type: Type) -> Expr:
        """Index arithmetic is multiplied out. This collects the weights of its data again."""
        weights: dict[tuple[Expr, ...], list[tuple[Expr, int]]] = defaultdict(list)
        for term, factor in value.terms:
            factors = factors_of(term)
            data = tuple(filter(self.data_size, factors))
            weights[data].append((product(f for f in factors if f not in data), factor))
        total = cast(linear(weights.pop((), []), value.offset), type)
        for data, parts in weights.items():
            term = cast(linear(parts), type)
            for part in data:
                term = apply("mul", term, self.low(part, type))
            total = apply("add", total, term)
        return total
