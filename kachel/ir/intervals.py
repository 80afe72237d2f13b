"""Interval arithmetic on Python integers."""

from __future__ import annotations

from kachel.ir.types import Type

Interval = tuple[int, int]
"""The least and the greatest value."""


def contains(outer: Interval, inner: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def union(left: Interval, right: Interval) -> Interval:
    return min(left[0], right[0]), max(left[1], right[1])


def wrapped(interval: Interval, type: Type) -> Interval:
    """The range after wrapping to `type`: all of the type, if the value may overflow."""
    return interval if contains(type.limits, interval) else type.limits


def as_unsigned(interval: Interval, type: Type) -> Interval:
    """The range of a signed integer's bits."""
    low, high = (end % 256**type.bytes for end in interval)
    return (low, high) if low <= high else (0, 256**type.bytes - 1)


def apply(op: str, left: Interval, right: Interval = (0, 0)) -> Interval | None:
    """The range of an operation's result before it wraps, or None if that is unknown."""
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
            return _apply_bitwise(op, left, right)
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


def _apply_bitwise(op: str, left: Interval, right: Interval) -> Interval:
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
