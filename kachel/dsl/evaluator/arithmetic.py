"""What each operation means on NumPy arrays. Callers switch NumPy's warnings off."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kachel.ir.scalars import APPROXIMATE, BIT_COUNTS, FUNCTIONS, UNLIKELY, count_bits, random
from kachel.ir.types import ML_DTYPES, Type

Array = NDArray[Any]

COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

_EXACT: dict[str, Callable[..., Any]] = {
    **COMBINE,
    UNLIKELY: np.asarray,
    "sub": np.subtract,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "neg": np.negative,
    "abs": np.absolute,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    **{op: function for op, function in FUNCTIONS.items() if op not in APPROXIMATE},
    **{op: partial(count_bits, op) for op in BIT_COUNTS},
    "random": lambda *arguments: random(arguments),
}


def apply(op: str, operands: Sequence[Array], type: Type) -> Array:
    """The result, of `type`, of an `Apply`."""
    if op in _EXACT:
        return np.asarray(_EXACT[op](*operands))
    if op == "cast":
        return convert(operands[0], type)
    if op == "bitcast":
        return operands[0].view(type.dtype)
    precise = [operand.astype(np.float64) for operand in operands]
    if op == "fma":
        left, right, addend = precise
        result = _fma(left, right, addend) if type is Type.F64 else left * right + addend
        return np.asarray(result, type.dtype)
    return np.asarray(FUNCTIONS[op](*precise), type.dtype)


def convert(value: Array, type: Type) -> Array:
    """A cast: floats round once, integers wrap, and a float saturates as it becomes an integer."""
    if value.dtype == type.dtype:
        return value
    if type.is_integer and value.dtype.kind not in "biu":
        return _saturate(value.astype(np.float64), type)
    if type in ML_DTYPES and value.dtype != np.float32:
        value = _round_to_odd(value.astype(np.float64))
    return value.astype(type.dtype)


def _saturate(value: Array, type: Type) -> Array:
    low, high = type.limits
    too_high = value >= high
    fitting = np.where(too_high | np.isnan(value), 0, np.maximum(value, low))
    return np.where(too_high, type.dtype.type(high), fitting.astype(type.dtype))


def _round_to_odd(value: Array) -> Array:
    """Round to odd: an f32 that rounds again to a narrower type just as `value` itself would."""
    nearest = value.astype(np.float32)
    towards_zero = nearest.view(np.int32) - (np.abs(nearest) > np.abs(value))
    return np.asarray(towards_zero | (nearest != value)).view(np.float32)


def _fma(left: Array, right: Array, addend: Array) -> Array:
    """An f64 FMA by error-free transformations: Dekker's product and Knuth's two-sum."""
    product = left * right
    (a, small_a), (b, small_b) = _split(left), _split(right)
    product_loss = a * b - product + a * small_b + small_a * b + small_a * small_b
    total = product + addend
    added = total - product
    loss = (product - (total - added)) + (addend - added) + product_loss
    return np.asarray(np.where(np.isfinite(loss) & (loss != 0), total + loss, total))


def _split(value: Array) -> tuple[Array, Array]:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def contract(operands: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Multiply operands that broadcast together, and sum over the axes where `shape` is 1."""
    arguments: list[Any] = []
    present: set[int] = set()
    for operand in operands:
        axes = long_axes(operand.shape)
        arguments += [operand.squeeze(), axes]
        present.update(axes)
    kept = [axis for axis in long_axes(shape) if axis in present]
    result: Array = np.asarray(np.einsum(*arguments, kept, optimize="greedy"))
    return result.reshape([n if axis in kept else 1 for axis, n in enumerate(shape)])


def long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]
