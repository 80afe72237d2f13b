"""Estimates of extents and trip counts, for cost models. Nothing here affects a result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import reduce

from kachel.ir.expr import Apply, Cond, Const, Expr, Index, Param, Sum, ceil_div, span_of, terms_of
from kachel.ir.kernel import Load, Store, indices_of, walk
from kachel.ir.nodes import contains, find
from kachel.ir.program import Buffer, Statement
from kachel.ir.scalars import APPROXIMATE
from kachel.ir.types import Type
from kachel.lowering.analysis.symbolic import computed, evaluate, is_decided, least, limits, most

Sizes = Mapping[Param, int]
"""A value may also be a `Symbolic`, and then so is what follows from it."""

_UNKNOWN_LENGTH = 32
_FUNCTION = 16
"""The operations of a maths function."""
WIDE_RANGE = 32
"""A size has a wide range if it is planned at over so many times its least value."""
_ENDLESS = 2**56
"""A bound this large says nothing, like that of a `while` loop."""
_DIVISIONS = ("floordiv", "mod")
_WIDEST_RANGE = 4
"""A dynamic size is taken to be at least its upper limit over this."""


def typical(value: Expr, sizes: Sizes | None = None) -> int:
    """A value in the middle iteration of every loop, with each dynamic size in mid-range.

    For an extent that grows or shrinks steadily, as a triangle's rows do, that is its mean.
    """
    return _estimate(value, sizes or {}, {})


def initial(value: Expr, sizes: Sizes | None = None) -> int:
    """Like `typical`, in the first iteration of every loop."""
    return _estimate(
        value, sizes or {}, {name: 0 for name in value.names if isinstance(name, Index)}
    )


def _estimate(value: Expr, sizes: Sizes, known: dict[Expr, int | None]) -> int:
    """`known` has the values to assume. It also remembers shared parts, so each is visited once."""

    def guess(part: Expr) -> int | None:
        if part not in known:
            known[part] = _guess(part, sizes, guess)
        return known[part]

    result = guess(value)
    return min(_UNKNOWN_LENGTH, span_of(value)[1]) if result is None else result


def _guess(value: Expr, sizes: Sizes, guess: Callable[[Expr], int | None]) -> int | None:
    match value:
        case Const():
            return int(value.value)
        case Param(limits=(low, high)):
            return sizes[value] if value in sizes else _within(low, high)
        case Index(_, stop, step):
            length, size = guess(stop), guess(step)
            if length is None or limits(length)[0] >= _ENDLESS or size is None or 0 in limits(size):
                return 0
            return most(0, ceil_div(length, size) - 1) * size // 2
        case Sum(terms, offset):
            parts = [(guess(term), factor) for term, factor in terms]
            total = offset + sum(part * factor for part, factor in parts if part is not None)
            unknown = [factor for part, factor in parts if part is None]
            if not unknown:  # A cut that data place, though it is clamped, is not at the very end.
                is_cut = any(factor < 0 and contains(term, Load) for term, factor in terms)
                return offset // 2 if is_cut and limits(total) == (0, 0) and offset > 0 else total
            # A long range that data shorten keeps half its length.
            is_long = limits(total)[1] > 2 * _UNKNOWN_LENGTH
            return total // 2 if max(unknown) < 0 and is_long else None
        case Apply(op, args, Type.INDEX) if args[0].type is Type.INDEX:
            if op == "min" and (loop := _tiled_by(value)) and guess(loop.stop) is not None:
                args = loop.step, loop.stop  # The middle tile is whole, or the only one.
            operands = [part for arg in args if (part := guess(arg)) is not None]
            if op == "min" and operands:  # A tile of a data-dependent range counts as full.
                return reduce(least, operands)
            if op == "max" and any(limits(each)[1] > _UNKNOWN_LENGTH for each in operands):
                return reduce(most, operands)
            if len(operands) == len(args) and (op not in _DIVISIONS or any(limits(operands[-1]))):
                result: int | None = computed(op, operands)
                return result
        case _ if is_decided(value, sizes):
            return evaluate(value, sizes)
        case Cond():
            return guess(value.then)
    return None


def _tiled_by(length: Apply) -> Index | None:
    """The loop whose tile has this length."""
    terms = (term for term, _ in terms_of(length.args[1])[0])
    return next((term for term in terms if isinstance(term, Index) and term.length is length), None)


def _within(low: int, high: int) -> int:
    """The geometric middle of a range. A wide one is planned nearer its costly top."""
    middle = math.sqrt(abs(low * high))
    return int(math.copysign(max(middle, high // _WIDEST_RANGE if high < _ENDLESS else 0), high))


def trips(indices: Iterable[Index], sizes: Sizes | None = None) -> int:
    """How often a body runs. A `while` loop, which has no bound, counts as a short one."""
    counts = (ceil_div(typical(i.stop, sizes), most(1, typical(i.step, sizes))) for i in indices)
    return math.prod(most(1, n) if limits(n)[0] < _ENDLESS else _UNKNOWN_LENGTH for n in counts)


def whole_trips(indices: Iterable[Index], sizes: Sizes | None = None) -> float:
    """Like `trips`, with a partial tile counting as a fraction of a whole one."""
    return math.prod(
        max(1, min(trips([i], sizes), typical(i.stop, sizes) / max(1, typical(i.step, sizes))))
        for i in indices
    )


def loop_indices(statements: Iterable[Statement]) -> list[Index]:
    return [index for statement in statements for index in indices_of(statement)]


def size_of(buffer: Buffer, sizes: Sizes | None = None) -> int:
    """In bytes."""
    return math.prod(most(0, typical(e, sizes)) for e in buffer.shape) * buffer.type.bytes


def operations(body: Iterable[Statement]) -> int:
    """Roughly how many scalar operations a block does."""

    def cost(store: Store) -> int:
        steps = (_FUNCTION if x.op in APPROXIMATE else 1 for x in find(store.value, Apply))
        return 1 + sum(steps) + len(find(store, Load))

    return sum(
        trips(loop_indices(around)) * cost(store)
        for store, around in walk(body)
        if isinstance(store, Store)
    )
