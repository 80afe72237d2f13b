"""The ops of MLIR's `arith` and `math` dialects, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kachel.ir.scalars import FUNCTIONS
from kachel.runtime.memory import Array

Operation = Callable[..., Array]


def _unsigned(value: Array) -> Array:
    return value.view(f"u{value.itemsize}")


def _on_unsigned(function: Operation) -> Operation:
    def apply(left: Array, right: Array) -> Array:
        result = function(_unsigned(left), _unsigned(right))
        return result if result.dtype == bool else result.view(left.dtype)

    return apply


def _quotient(top: Array, bottom: Array) -> Array:
    return np.asarray((top - np.fmod(top, bottom)) // bottom)


def _fma(left: Array, right: Array, term: Array) -> Array:
    """Emulated in `f64`, or by Dekker's product. Double rounding very rarely changes a bit."""
    if term.dtype == np.float32:
        return np.asarray(left.astype(np.float64) * right + term, np.float32)
    product = left * right
    total = product + term
    (a, b), (c, d) = _halves(left), _halves(right)
    back = total - product
    lost = (a * c - product + a * d + b * c + b * d) + (product - (total - back) + (term - back))
    return np.asarray(np.where(np.isfinite(lost) & (lost != 0), total + lost, total))


def _halves(value: Array) -> tuple[Array, Array]:
    """Veltkamp splitting: two parts of an `f64` whose products are exact."""
    scaled = value * (2**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def _keeping_type(function: Operation) -> Operation:
    return lambda *operands: function(*operands).astype(operands[0].dtype, copy=False)


_OPERATIONS: dict[str, Operation] = {
    **{
        f"{name}{kind}": getattr(np, full)
        for name, full in (("add", "add"), ("sub", "subtract"), ("mul", "multiply"))
        for kind in "if"
    },
    **{f"{name}i": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{name: _keeping_type(function) for name, function in FUNCTIONS.items()},
    "divf": np.divide,
    "remf": np.fmod,
    "negf": np.negative,
    "absf": np.abs,
    "powf": np.power,
    "roundeven": np.rint,
    "fma": _fma,
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "minui": _on_unsigned(np.minimum),
    "maxui": _on_unsigned(np.maximum),
    "divsi": _quotient,
    "remsi": np.fmod,
    "divui": _on_unsigned(np.floor_divide),
    "remui": _on_unsigned(np.remainder),
    "shli": np.left_shift,
    "shrsi": np.right_shift,
    "shrui": _on_unsigned(np.right_shift),
    "select": np.where,
}
_SIGNED = (np.less, np.less_equal, np.greater, np.greater_equal)
_PREDICATES: dict[str, dict[int, Operation]] = {
    "cmpi": dict(enumerate((np.equal, np.not_equal, *_SIGNED, *map(_on_unsigned, _SIGNED)))),
    "cmpf": {1: np.equal, 4: np.less, 5: np.less_equal, 13: np.not_equal},
}
"""Keyed by the values of MLIR's predicate enums."""
_CASTS = ("extsi", "trunci", "index_cast", "sitofp", "fptosi", "extf", "truncf")
_UNSIGNED_CASTS = ("extui", "index_castui", "uitofp")

DIVISIONS = ("divsi", "remsi", "divui", "remui")


def dtype_of(name: str) -> np.dtype[Any]:
    special = {"i1": "?", "index": "i8"}
    return np.dtype(special.get(name) or f"{name[0]}{int(name[1:]) // 8}")


def operation(name: str, op: Any) -> Operation:
    """`name` is that of the op without its dialect."""
    if name in _OPERATIONS:
        return _OPERATIONS[name]
    if name in _PREDICATES:
        return _PREDICATES[name][op.attributes["predicate"].value]
    dtype = dtype_of(str(op.results[0].type))
    if name == "bitcast":
        return lambda value: value.view(dtype)
    if name in _UNSIGNED_CASTS:
        return lambda value: _unsigned(value).astype(dtype)
    assert name in _CASTS, name
    return lambda value: (-value.view(np.int8) if value.dtype == bool else value).astype(dtype)
