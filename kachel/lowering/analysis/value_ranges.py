"""Value-range analysis: which values an integer can take, given all that the op stores.

`ir/bounds.py` takes an element for any value of its type. Here each buffer that the op writes has
a range of its own: the union of what is stored in it, plus as many increments as its loops allow.
The analysis is flow-insensitive, and iterates to a fixed point with widening.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kachel.ir import intervals
from kachel.ir.expr import Apply, Cond, Expr, Index, apply, cast, identity_of, interval
from kachel.ir.intervals import Interval, union
from kachel.ir.nodes import find
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Buffer,
    Declare,
    For,
    If,
    NonZero,
    Parallel,
    Read,
    Reduce,
    guarded_extreme,
)
from kachel.ir.types import Type
from kachel.lowering.analysis.dependences import determined

_EXACT_ROUNDS = 3
_MAX_ROUNDS = 24
"""After so many rounds with no fixed point, every buffer has the range of its type."""


@dataclass(frozen=True)
class _Write:
    buffer: Buffer
    value: Expr
    repeats: tuple[Index, ...] | None = None
    """For an increment, the loops along which it can hit one element again."""


class ValueRanges:
    def __init__(self, body: Body) -> None:
        self.buffers: dict[Buffer, Interval] = {}
        self._spans: dict[Expr, Interval] = {}
        blocks = [block.body for block in reversed(find(body, Block))]
        writes = [write for root in (*blocks, body) for write in _writes(root, (), {})]
        self._solve([write for write in writes if write.buffer.type.is_integer])

    def __call__(self, value: Expr) -> Interval:
        if value not in self._spans:
            self._spans[value] = intervals.wrapped(self._interval(value), value.type)
        return self._spans[value]

    def fits(self, type: Type, *values: Expr) -> bool:
        return all(intervals.contains(type.limits, self(value)) for value in values)

    def _interval(self, value: Expr) -> Interval:
        match value:
            case Read(buffer, _, default):
                ends = [end for entry in buffer.values for end in self(entry)]
                span = self.buffers.get(buffer, buffer.type.limits)
                span = (min(ends), max(ends)) if ends else span
                return union(span, self(default)) if default else span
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

    def _total(self, term: Expr, axes: Iterable[Index]) -> Interval:
        """The range of every partial sum."""
        count = math.prod(max(0, self(axis.stop)[1]) for axis in axes)
        low, high = union(self(term), (0, 0))
        return count * low, count * high

    def _solve(self, writes: list[_Write]) -> None:
        self.buffers = {write.buffer: (0, 0) for write in writes}
        for number in range(_MAX_ROUNDS):
            before, self._spans = dict(self.buffers), {}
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
        self.buffers, self._spans = {buffer: buffer.type.limits for buffer in self.buffers}, {}


def _plus(left: Interval, right: Interval) -> Interval:
    return left[0] + right[0], left[1] + right[1]


def _widened(span: Interval) -> Interval:
    """Widening: move each end out to the next limit of a signed integer of whole bytes."""
    low, high = (1 << (end.bit_length() // 8 * 8 + 7) for end in (~span[0], span[1]))
    return -low if span[0] < 0 else 0, high - 1


def _writes(body: Body, loops: tuple[Index, ...], depths: dict[Buffer, int]) -> Iterator[_Write]:
    """`depths` has the number of loops around the declaration of each buffer."""
    for statement in body:
        match statement:
            case Declare(buffer, fill):
                depths[buffer] = len(loops)
                yield _Write(buffer, fill)
            case Assign(axes, target, op, value) if target.type.is_integer:
                value = apply(op, cast(target, value.type), value) if op else value
                if step := _increment(target, statement, value):
                    distinct = determined(target.subscripts, axes)
                    repeats = (*loops[depths[target.buffer] :], *set(axes) - distinct)
                    yield _Write(target.buffer, step, repeats)
                else:
                    yield _Write(target.buffer, value)
            case If(_, then, otherwise):
                yield from _writes((*then, *otherwise), loops, depths)
            case For(index, inner):
                yield from _writes(inner, (*loops, index), depths)
            case Parallel(indices, inner):
                yield from _writes(inner, (*loops, *indices), depths)


def _increment(target: Read, statement: Assign, value: Expr) -> Expr | None:
    """The `step` of `t += step`, `t = t + step` or `t = t - step`."""
    if statement.op == "add":
        return statement.value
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
