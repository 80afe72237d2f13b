"""The semantics of each operation on Python numbers, for constant folding and for shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kachel.ir.types import Type

Number = bool | int | float

UNLIKELY = "kachel.unlikely"
"""The identity on bools. It marks a test that seldom holds."""
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
FUNCTIONS = frozenset({"exp", "log", "sqrt", "sin", "cos", "tanh", "erf", "floor", "ceil", "round"})
APPROXIMATE = frozenset({"exp", "log", "sin", "cos", "tanh", "erf", "pow"})
"""Compiled code may be a few ulps away from NumPy in these."""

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
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 63),
}

_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **_ON_NUMBERS,
    "pow": operator.pow,
    **{name: getattr(np, name) for name in FUNCTIONS - {"erf"}},
    "div": operator.truediv,
    "min": np.minimum,
    "max": np.maximum,
    "erf": math.erf,
}


def convert(value: Number, type: Type) -> Number:
    """A cast: floats round, integers wrap, and a float saturates as it becomes an integer."""
    if type is Type.BOOL:
        return bool(value)
    if type is Type.F64:
        return float(value)
    if type.is_float:
        with np.errstate(over="ignore"):
            return float(np.array(value).astype(type.dtype))
    low, high = type.limits
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(max(low, min(value, high)))
    return (value - low) % (high - low + 1) + low


def can_compute(op: str, operands: Type) -> bool:
    """False for an operation that is left to run time."""
    return op == "cast" or op in (_ON_FLOATS if operands.is_float else ON_INTEGERS)


def compute(op: str, operands: list[Number], type: Type) -> Number | None:
    """The result, or None unless `can_compute`. An integer division by zero raises."""
    if op == "cast":
        return convert(operands[0], type)
    if not isinstance(operands[0], float):
        return convert(ON_INTEGERS[op](*operands), type) if op in ON_INTEGERS else None
    if op not in _ON_FLOATS:
        return None
    with np.errstate(all="ignore"):
        return convert(float(_ON_FLOATS[op](*map(np.float64, operands))), type)
