"""What can be proved about integer expressions from the ranges of their variables."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from kachel.dsl import expr as e
from kachel.dsl.types import Type

_MOST_PROOF_STEPS = 64

Interval = tuple[int, int]
"""The least and the greatest value."""


def contains(outer: Interval, inner: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def union(left: Interval, right: Interval) -> Interval:
    return min(left[0], right[0]), max(left[1], right[1])


def wrapped(interval: Interval, type: Type) -> Interval:
    """What is known of a value once it is held in a type."""
    return interval if contains(type.limits, interval) else type.limits


def is_exact(value: e.Expr) -> bool:
    """Whether an integer expression is sure not to wrap."""
    return contains(value.type.limits, value.interval)


def span_of(value: e.Expr) -> Interval:
    """The least and greatest value that an integer expression really takes."""
    return wrapped(value.interval, value.type)


def interval(value: e.Expr, span: Callable[[e.Expr], Interval] = span_of) -> Interval:
    """Interval arithmetic: the range of a value before it wraps, from the `span` of its parts."""
    match value:
        case e.Const():
            return int(value.value), int(value.value)
        case e.Param() if value.limits:
            return value.limits
        case e.Index():
            step = e.known(value.step) or 1
            return 0, max(0, span(value.stop)[1] - 1) // step * step
        case e.Sum():
            ends = [sorted(end * factor for end in span(term)) for term, factor in value.terms]
            low, high = map(sum, zip(*ends, strict=True))
            return low + value.offset, high + value.offset
        case e.Cond():
            return union(span(value.then), span(value.otherwise))
        case e.Apply("mul", (left, right)) if left is right and not left.type.is_float:
            return 0, max(map(abs, span(left))) ** 2
        case e.Apply() if not value.args[0].type.is_float and value.type is not Type.BOOL:
            return _interval_of(value.op, *map(span, value.args)) or value.type.limits
    return value.type.limits


def _interval_of(op: str, left: Interval, right: Interval = (0, 0)) -> Interval | None:
    match op:
        case "cast":
            return left
        case "neg":
            return -left[1], -left[0]
        case "abs":
            return 0, max(map(abs, left))
        case "mod":
            return min(0, right[0] + 1), max(0, right[1] - 1)
        case "and" | "or" | "xor" | "shl" | "shr":
            return _interval_of_bits(op, left, right)
        case "min" | "max":
            corners = list(map(min if op == "min" else max, left, right))
        case "add" | "sub":
            corners = [a + (b if op == "add" else -b) for a in left for b in right]
        case "mul":
            corners = [a * b for a in left for b in right]
        case "floordiv" if right[0] > 0:
            corners = [a // b for a in left for b in right]
        case "floordiv":
            corners = [0, *left, *(-a for a in left if right[0] < 0)]
        case _:
            return None
    return min(corners), max(corners)


def _interval_of_bits(op: str, left: Interval, right: Interval) -> Interval:
    if op in ("shl", "shr"):
        # A count out of range shifts every bit out, which gives 0 or, to the right, -1.
        counts = right if contains((0, 63), right) else (0, 64)
        corners = [a << n if op == "shl" else a >> n for a in left for n in counts]
        corners += [0] * (counts != right)
        return min(corners), max(corners)
    if op == "and" and max(left[0], right[0]) >= 0:
        return 0, min(high for low, high in (left, right) if low >= 0)
    bits = max(max(end, ~end).bit_length() for end in (*left, *right))
    return -(1 << bits) if min(left[0], right[0]) < 0 else 0, (1 << bits) - 1


def at_most(low: e.Expr, high: e.Expr, gap: int = 0) -> bool:
    """Whether `low + gap <= high` is proved, taking it that neither side wraps."""
    if low.interval[1] + gap <= high.interval[0]:
        return True
    if low.interval[0] + gap > high.interval[1]:
        return False
    if not (low.names and high.names) and len(low.names | high.names) < 2:
        return False  # Intervals lose nothing unless names depend on each other, as a tile's do.
    if max(map(abs, (*low.interval, *high.interval))) >= 2**62 and not _has_small_parts(low, high):
        return False
    return _is_nonnegative(high - low - gap, iter(range(_MOST_PROOF_STEPS)))


def _has_small_parts(*values: e.Expr) -> bool:
    """Whether sums and small multiples of these can be formed with no coefficient wrapping."""
    return all(
        abs(number) < 2**31
        for terms, offset in map(e.terms_of, values)
        for number in (offset, *(factor for _, factor in terms))
    )


def _is_nonnegative(value: e.Expr, steps: Iterator[int]) -> bool:
    """Replace the deepest term by a bound on it, again and again, until the interval decides."""
    if value.interval[0] >= 0:
        return True
    terms = [item for item in e.terms_of(value)[0] if not isinstance(item[0], e.Param)]
    if not terms or value.interval[1] < 0 or next(steps, None) is None:
        return False
    term, factor = max(terms, key=lambda item: item[0].depth)
    rest = value - term * factor

    def holds_with(bound: e.Expr) -> bool:
        return _has_small_parts(value, bound) and _is_nonnegative(rest + bound * factor, steps)

    match term:
        case e.Index() if factor < 0 and is_exact(term.stop) and holds_with(term.stop - 1):
            return True
        case e.Apply("min" | "max", args) if all(map(is_exact, args)):
            if (any if (term.op == "min") == (factor < 0) else all)(map(holds_with, args)):
                return True
        case e.Apply("mod", (_, divisor)) if factor < 0 and span_of(divisor)[0] > 0:
            if holds_with(divisor - 1):
                return True
        case e.Apply("floordiv", (top, e.Const(int(by)))) if 0 < by < 2**31 and is_exact(top):
            least = top * factor if factor < 0 else (top - (by - 1)) * factor
            if _has_small_parts(value, top) and _is_nonnegative(rest * by + least + by - 1, steps):
                return True
        case e.Apply("mul"):
            *others, last = sorted(e.factors_of(term), key=lambda part: part.depth)
            scale = e.product(others)
            is_subtracted = factor < 0 and span_of(scale)[0] >= 0 and is_exact(term)
            stop = last.stop if isinstance(last, e.Index) else None
            if is_subtracted and stop and is_exact(stop) and holds_with((stop - 1) * scale):
                return True
    bound = span_of(term)[factor < 0]
    return abs(bound * factor) < 2**61 and _is_nonnegative(rest + bound * factor, steps)


def extremes(
    value: e.Expr, axes: Collection[e.Index], trusting: bool = False
) -> tuple[e.Expr, e.Expr] | None:
    """Expressions for the least and greatest value over `axes`, none of which may be empty.

    They are reached if each axis occurs once. None if the value depends on the axes through data.
    They hold if neither they nor the value wrap. Unless `trusting`, an inner wrap gives None.
    """

    def of_part(part: e.Expr) -> tuple[e.Expr, e.Expr] | None:
        ends = extremes(part, axes, trusting)
        is_safe = (
            trusting or part.names.isdisjoint(axes) or all(map(is_exact, (part, *(ends or ()))))
        )
        return ends if is_safe else None

    if value.names.isdisjoint(axes):
        return value, value
    match value:
        case e.Index() if value in axes:
            stop = of_part(value.stop)
            return stop and (e.ZERO, stop[1] - 1)
        case e.Sum():
            parts = [(ends, f) for term, f in value.terms if (ends := of_part(term))]
            if len(parts) == len(value.terms):
                low = e.linear([(ends[factor < 0], factor) for ends, factor in parts], value.offset)
                return low, e.linear([(ends[f > 0], f) for ends, f in parts], value.offset)
        case e.Apply("mod", (_, divisor)) if divisor.names.isdisjoint(axes):
            return (e.ZERO, divisor - 1) if span_of(divisor)[0] > 0 else None
        case e.Apply("mul" | "floordiv" | "min" | "max" as op, (left, right), Type.INDEX):
            lefts, rights = of_part(left), of_part(right)
            if lefts and rights and (op != "floordiv" or rights[0] is rights[1]):
                low = high = e.apply(op, lefts[0], rights[0])
                for corner in (e.apply(op, a, b) for a in lefts for b in rights):
                    if not (trusting or is_exact(corner)):
                        return None
                    low, high = e.minimum(low, corner), e.maximum(high, corner)
                return low, high
    return None
