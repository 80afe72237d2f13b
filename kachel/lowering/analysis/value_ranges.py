"""Value-range analysis: which values an integer can take, given all that the op stores.

`ir/bounds.py` takes an element for any value of its type. Here each buffer that the op writes has
a range of its own: the union of what is stored in it, plus as many increments as its loops allow.
The analysis is flow-insensitive, and iterates to a fixed point with widening. It takes the
statements of a checked op or of a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import product, zip_longest

from kachel.ir import intervals, scalars
from kachel.ir.expr import (
    ONE,
    TRUE,
    Apply,
    Cond,
    Const,
    Expr,
    Index,
    all_of,
    apply,
    cast,
    identity_of,
    index,
    interval,
    span_of,
)
from kachel.ir.intervals import Interval, union
from kachel.ir.kernel import DOTS, Alloc, Load, Store, bodies, indices_of, update_of
from kachel.ir.nodes import find, names_in, substitute
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Buffer,
    Declare,
    For,
    If,
    NonZero,
    Read,
    Reduce,
    Statement,
    Swap,
    guarded_extreme,
)
from kachel.ir.types import Type
from kachel.lowering.analysis.dependences import determined
from kachel.lowering.analysis.float_ranges import FloatRanges

_EXACT_ROUNDS = 3
_MAX_ROUNDS = 24
"""After so many rounds with no fixed point, every buffer has the range of its type."""
_MAX_ENUMERATED = 128
"""Up to this many terms, the range of a weighted sum is found term by term."""
_MAX_BLEND_DEPTH, _MAX_BLEND_LEAVES = 4, 6


@dataclass(frozen=True)
class _Write:
    buffer: Buffer
    value: Expr
    repeats: tuple[Index, ...] | None = None
    """For an increment, the loops along which it can hit one element again."""


class ValueRanges:
    def __init__(self, body: Body) -> None:
        blocks = [block.body for block in reversed(find(body, Block))]
        depths: dict[Buffer, int] = {}
        writes = [write for root in (*blocks, body) for write in _writes(root, (), depths)]
        # What has no declaration, such as an `inout` argument, starts with any value.
        writes = [write for write in writes if write.buffer in depths]
        self._floats: dict[Buffer, list[Expr]] = {}
        for write in (w for w in writes if w.buffer.type.is_float and not w.buffer.shape):
            self._floats.setdefault(write.buffer, []).append(write.value)
        self._solve([write for write in writes if write.buffer.type.is_integer])

    def __call__(self, value: Expr) -> Interval:
        if value not in self._spans:
            self._spans[value] = intervals.wrapped(self._interval(value), value.type)
        return self._spans[value]

    def _assume(self, buffers: dict[Buffer, Interval]) -> None:
        self.buffers = buffers
        self._spans: dict[Expr, Interval] = {}
        self.floats = FloatRanges(self, self._floats)

    def fits(self, type: Type, *values: Expr) -> bool:
        return all(intervals.contains(type.limits, self(value)) for value in values)

    def _interval(self, value: Expr) -> Interval:
        match value:
            case Read(buffer, _, Expr() as default):
                return union(self._elements(buffer), self(default))
            case Read(buffer) | Load(buffer):
                return self._elements(buffer)
            case Apply("cast" | "arith.fptosi", (real,)) if real.type.is_float:
                return self.floats(real).truncated(value.type)
            case Apply("arith.divsi" | "arith.remsi" as op, (top, bottom)):
                if self(top)[0] >= 0 and self(bottom)[0] > 0:
                    return interval(value.but(op="floordiv" if "div" in op else "mod"), self)
            case Apply(op) if op in DOTS:
                return value.type.limits
            case Apply("add" | "sub") if ends := self._at_corners(value):
                return ends
            case NonZero(inner) | Block(_, inner):
                return self(inner)
            case Reduce("add", axes, term):
                return self._total(term, axes)
            case Reduce("min" | "max" as op, _, term):
                return union(self(term), self(identity_of(op, value.type)))
            case Reduce("argmin" | "argmax", (axis,), start=None):
                return -1, self(axis)[1]
            case Cond() if extreme := guarded_extreme(value):
                return union(self(extreme.value), self(value.otherwise))
        return interval(value, self)

    def _at_corners(self, value: Expr) -> Interval | None:
        """The exact range of a blend such as `a * t + b * (255 - t)`, if `t` occurs twice.

        A polynomial of degree 1 in each variable is extreme at corners of their box.
        """
        form = _multilinear(value, _MAX_BLEND_DEPTH)
        if not form or not len(variables := set(form[0])) < len(form[0]) <= _MAX_BLEND_LEAVES:
            return None
        corners = product(*map(self, variables))
        ends = [form[1](dict(zip(variables, corner, strict=True))) for corner in corners]
        return min(ends), max(ends)

    def _elements(self, buffer: Buffer) -> Interval:
        if ends := [end for entry in buffer.values for end in self(entry)]:
            return min(ends), max(ends)
        return self.buffers.get(buffer, buffer.type.limits)

    def _total(self, term: Expr, axes: Collection[Index]) -> Interval:
        """The range of every partial sum."""
        tables = [element for element in find(term, Load) if element.buffer.values]
        weighted = [axis for axis in axes if any(axis in entry.names for entry in tables)]
        if not (points := points_of(weighted)):
            weighted, points = [], [{}]
        count = math.prod(max(0, self(axis.stop)[1]) for axis in axes if axis not in weighted)
        lows, highs = zip(
            *(union(self(substitute(term, at)), (0, 0)) for at in points), strict=True
        )
        return count * sum(lows), count * sum(highs)

    def _solve(self, writes: list[_Write]) -> None:
        self._assume({write.buffer: (0, 0) for write in writes})
        for number in range(_MAX_ROUNDS):
            before = dict(self.buffers)
            self._assume(self.buffers)
            stored = dict.fromkeys(self.buffers, (0, 0))
            added = dict(stored)
            for write in writes:
                buffer = write.buffer
                if write.repeats is None:
                    stored[buffer] = union(stored[buffer], self(write.value))
                else:
                    added[buffer] = _plus(added[buffer], self._total(write.value, write.repeats))
                span = _plus(stored[buffer], added[buffer])
                if number >= _EXACT_ROUNDS and not intervals.contains(self.buffers[buffer], span):
                    span = _widened(span)
                self.buffers[buffer] = intervals.wrapped(
                    union(self.buffers[buffer], span), buffer.type
                )
            if self.buffers == before:
                return
        self._assume({buffer: buffer.type.limits for buffer in self.buffers})


def points_of(axes: Collection[Index]) -> list[dict[Index, Expr]]:
    """The values of some variables at each point of their box, or none unless they are few."""
    counts = [0 if axis.names != {axis} else axis.interval[1] + 1 for axis in axes]
    if math.prod(counts) > _MAX_ENUMERATED:
        return []
    return [dict(zip(axes, map(index, at), strict=True)) for at in product(*map(range, counts))]


def _multilinear(
    value: Expr, depth: int
) -> tuple[list[Expr], Callable[[Mapping[Expr, int]], int]] | None:
    """The leaves of a polynomial, and a function of their values. None if one is squared."""
    match value:
        case Const(number):
            return [], lambda _: int(number)
        case Apply("add" | "sub" | "mul" as op, operands) if depth:
            left, right = (_multilinear(operand, depth - 1) for operand in operands)
            if not (left and right) or (op == "mul" and set(left[0]) & set(right[0])):
                return None
            return left[0] + right[0], lambda at: scalars.ON_INTEGERS[op](left[1](at), right[1](at))
    return [value], lambda at: at[value]


def _plus(left: Interval, right: Interval) -> Interval:
    return left[0] + right[0], left[1] + right[1]


def _widened(span: Interval) -> Interval:
    """Widening: move each end out to the next limit of a signed integer of whole bytes."""
    low, high = (1 << (end.bit_length() // 8 * 8 + 7) for end in (~span[0], span[1]))
    return -low if span[0] < 0 else 0, high - 1


def _writes(body: Body, loops: tuple[Index, ...], depths: dict[Buffer, int]) -> Iterator[_Write]:
    """`depths` has the number of loops around the declaration of each buffer."""

    def write(target: Read | Load, value: Expr, axes: tuple[Index, ...] = ()) -> _Write:
        if not (target.buffer in depths and (step := _increment(target, value))):
            return _Write(target.buffer, value)
        inside = (*loops[depths[target.buffer] :], *axes)
        if isinstance(target, Read):
            distinct = determined(target.subscripts, axes)
        else:  # What a subscript loads may change from one iteration to the next.
            distinct = determined(tuple(at for at in target.indices if not find(at, Load)), inside)
        return _Write(target.buffer, step, tuple(axis for axis in inside if axis not in distinct))

    for statement, following in zip_longest(body, body[1:]):
        if following and (first := _first_extreme(statement, following)):
            yield first
            continue
        match statement:
            case Declare(buffer, fill):
                depths[buffer] = len(loops)
                yield _Write(buffer, fill)
            case Alloc(buffer):
                depths[buffer] = len(loops)
            case Assign(axes, target, op, value):
                value = Apply(op, (cast(target, value.type), value), value.type) if op else value
                yield write(target, value, axes)
            case Store():
                yield write(statement.target, statement.value)
            case Swap(body=copies):
                yield from _writes(copies, loops, depths)
        for inner in bodies(statement):
            yield from _writes(inner, (*loops, *indices_of(statement)), depths)


def _first_extreme(fill: Statement, update: Statement) -> _Write | None:
    """What is in an element after its fill and the first step of a minimum or a maximum.

    If that step is sure to run, only the update itself sees the identity, and it does not count.
    """
    (*outer, start), (*around, step) = _nest(fill), _nest(update)
    if not (isinstance(start, Store) and isinstance(step, Store) and start.target is step.target):
        return None
    op, (term, *_) = update_of(step) or ("", (start.value,))
    if op not in ("min", "max") or not (
        start.value.type.is_integer and isinstance(start.value, Const)
    ):
        return None
    shared = {axis for statement in outer for axis in indices_of(statement)}
    axes = {axis for statement in around for axis in indices_of(statement)}
    serial = sorted(axes - shared, key=lambda axis: axis.name)
    test = all_of(statement.test for statement in around if isinstance(statement, If))
    may_end = any(isinstance(statement, For) and statement.running for statement in around)
    runs = shared <= axes and all(a.step is ONE and span_of(a.stop)[0] > 0 for a in serial)
    if may_end or not runs or find(start.indices, Load) or start.buffer in names_in([term, test]):
        return None
    is_sure = any(substitute(test, at) is TRUE for at in ({}, *points_of(serial)))
    return _Write(start.buffer, apply(op, start.value, term)) if is_sure else None


def _nest(statement: Statement) -> list[Statement]:
    """A statement, the only statement within that, and so on."""
    first, *others = bodies(statement) or [()]
    return [statement, *_nest(first[0])] if len(first) == 1 and not any(others) else [statement]


def _increment(target: Read | Load, value: Expr) -> Expr | None:
    """The `step` of `t += step`, `t = t + step` or `t = t - step`."""
    value = value.args[0] if isinstance(value, Apply) and value.op == "cast" else value
    if not value.type.is_integer or value.type.bytes < target.type.bytes:
        return None
    own = cast(target, value.type)
    match value:
        case Apply("add", (left, right)) if own in (left, right):
            return right if left is own else left
        case Apply("sub", (left, right)) if left is own:
            return apply("neg", right)
    return None
