"""The semantics of each operation on Python numbers, for constant folding and for shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kachel.ir.types import Type

Number = bool | int | float

UNLIKELY = "kachel.unlikely"
"""The identity on bools. It marks a test that seldom holds."""
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
MODULAR = frozenset({"add", "sub", "mul", "neg", "and", "or", "xor"})
"""The low bits of their results depend only on the low bits of their operands."""
UNSIGNED = {"min": "umin", "max": "umax", "floordiv": "udiv", "mod": "umod", "shr": "ushr"}
"""A kernel has only signed integers. These operations take their bits as unsigned."""
SIGNED = {unsigned: signed for signed, unsigned in UNSIGNED.items()}
BIT_COUNTS = ("popcount", "clz")

_ELEMENTARY = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "cbrt",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh",
)  # fmt: skip
APPROXIMATE = frozenset({*_ELEMENTARY, "erf", "erfc"})
"""Compiled code may be a few ulps away from NumPy in these."""
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*_ELEMENTARY, "sqrt", "copysign")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc")},
    **{name: np.vectorize(getattr(math, name), otypes=[float]) for name in ("erf", "erfc")},
    "round": np.rint,
}
"""The functions of floats, on NumPy's scalars or arrays."""

RANDOM_START = 0x243F6A88, 0x85A308D3
"""The generator's first state: the fraction of pi."""
RANDOM_MIX = (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)
"""Its round function, Wellons's `lowbias32` hash: the shift and the factor of each step."""

_ON_NUMBERS = {
    name: getattr(operator, name)
    for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs", *COMPARISONS)
}

ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **_ON_NUMBERS,
    UNLIKELY: bool,
    "xor": operator.xor,
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}
NATIVE_SHIFTS = {"arith.shli": "shl", "arith.shrsi": "shr"}
"""MLIR's shifts. A kernel has them only where the count is in range."""
ON_INTEGERS |= {native: ON_INTEGERS[op] for native, op in NATIVE_SHIFTS.items()}

_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **_ON_NUMBERS,
    **FUNCTIONS,
    "div": operator.truediv,
    "min": np.minimum,
    "max": np.maximum,
}


def count_bits(op: str, value: Any) -> Any:
    """`popcount` or `clz` of NumPy's integers."""
    bits = value.view(f"u{value.itemsize}")
    if op == "clz":
        for shift in (1, 2, 4, 8, 16, 32):
            bits = bits | bits >> shift
        bits = ~bits
    return np.bitwise_count(bits).astype(value.dtype)


def random(arguments: Sequence[Any]) -> Any:
    """A counter-based generator, on NumPy's `int64`s.

    Its state is two 32-bit words. Each argument is added to them, and two Feistel rounds follow.
    """

    def mixed(word: Any) -> Any:
        for shift, factor in RANDOM_MIX:
            word = (word ^ word >> shift) * factor
        return word

    left, right = map(np.uint32, RANDOM_START)
    for value in arguments:
        left = left + value.astype(np.uint32)
        right = right + (value >> 32).astype(np.uint32) ^ mixed(left)
        left = left ^ mixed(right)
    return (left >> 8).astype(np.float32) * np.float32(2**-24)


def convert(value: Number, type: Type) -> Number:
    """A cast: floats round, integers wrap, and a float saturates as it becomes an integer."""
    if type is Type.BOOL:
        return bool(value)
    if type is Type.F64:
        return float(value)
    if type.is_float:
        with np.errstate(over="ignore", invalid="ignore"):
            return float(np.array(value).astype(type.dtype))
    low, high = type.limits
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(max(low, min(value, high)))
    return (value - low) % (high - low + 1) + low


def can_compute(op: str, operands: Type) -> bool:
    """False for an operation that is left to run time."""
    known = _ON_FLOATS if operands.is_float else (*ON_INTEGERS, *SIGNED, *BIT_COUNTS, "random")
    return op == "cast" or op in known


def compute(op: str, operands: list[Number], type: Type) -> Number | None:
    """The result, or None unless `can_compute`. An integer division by zero raises."""
    if op == "cast":
        return convert(operands[0], type)
    if op in SIGNED:
        return compute(SIGNED[op], [value % 256**type.bytes for value in operands], type)
    if op in BIT_COUNTS:
        return int(count_bits(op, type.dtype.type(operands[0])))
    if op == "random":
        with np.errstate(over="ignore"):
            return float(random(list(map(np.int64, operands))))
    if not isinstance(operands[0], float):
        return convert(ON_INTEGERS[op](*operands), type) if op in ON_INTEGERS else None
    if op not in _ON_FLOATS:
        return None
    with np.errstate(all="ignore"):
        return convert(float(_ON_FLOATS[op](*map(np.float64, operands))), type)
