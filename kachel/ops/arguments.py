"""Checks shared by the wrappers. An error names the argument, what was expected and what came."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from kachel.dsl.binding import refuse_masked
from kachel.dsl.sizes import Shape
from kachel.runtime.memory import Array
from kachel.runtime.tensors.views import is_on_gpu

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[PerAxis]

MAX_OPTION = 2**31 - 1
_FLOATS = ("float32", "float16", "bfloat16", "float64")


def array(name: str, value: object) -> Array:
    """`value` as a plain `ndarray`, since a subclass may override `reshape` or indexing."""
    if type(value) is np.ndarray:
        return value
    if not isinstance(value, np.ndarray):
        if is_on_gpu(value):  # It has the same attributes and views.
            return cast(Array, value)
        raise TypeError(f"{name} must be a NumPy array, not {type(value).__name__}")
    refuse_masked(name, value)
    return np.asarray(value)


def numbers(name: str, value: object, kinds: str = "iuf") -> Array:
    """An array whose elements `as_bits` can take. `kinds` are NumPy's letters."""
    x = array(name, value)
    if x.itemsize > 8 or (x.dtype.kind not in kinds and x.dtype.name != "bfloat16"):
        raise TypeError(f"{name} must hold integers or floats of up to 8 bytes, not {x.dtype}")
    return x


def as_bits(x: Array) -> Array:
    """A view as signed integers, in the same byte order."""
    bits = np.dtype(f"i{x.itemsize}")
    return x.view(bits if x.dtype.isnative else bits.newbyteorder())


def float_type(name: str, dtype: np.dtype[Any]) -> None:
    if dtype.name not in _FLOATS:
        raise TypeError(f"{name} must be one of {', '.join(_FLOATS)}, not {dtype.name}")


def same_type(name: str, dtype: np.dtype[Any], other: str, expected: np.dtype[Any]) -> None:
    """In either byte order."""
    if dtype.type is not expected.type and dtype.name != expected.name:
        raise TypeError(f"{name} must be {expected.name} like {other}, not {dtype.name}")


def operand(name: str, value: object, shape: Shape, dtype: np.dtype[Any], why: str = "") -> Array:
    """An array of this shape and of the weight's type. `why` explains the shape in an error."""
    result = array(name, value)
    same_type(name, result.dtype, "weight", dtype)
    if result.shape != shape:
        raise ValueError(f"{name} must have shape {shape}{why and ' '}{why}, not {result.shape}")
    return result


def integer(name: str, value: Any, least: int) -> int:
    if type(value) is not int and not isinstance(value, np.integer):
        raise TypeError(f"{name} must be an integer, not {reprlib.repr(value)}")
    if not least <= value <= MAX_OPTION:
        raise ValueError(f"{name} must be from {least} to {MAX_OPTION}, not {value}")
    return int(value)


def choice(name: str, value: object, known: tuple[object, ...]) -> None:
    if value not in known:
        expected = " or ".join(map(repr, known))
        raise ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def per_group(subject: str, count: int, groups: int) -> int:
    if count % groups:
        raise ValueError(f"groups={groups} does not divide the {count} {subject}")
    return count // groups


def three_axes(values: tuple[int, ...], fill: int = 1) -> Shape:
    """Pad a tuple at the front to the three spatial axes that the kernels have."""
    return (fill,) * (3 - len(values)) + values


def per_axis(value: Any, axes: int) -> tuple[Any, ...]:
    """Broadcast a scalar to a tuple. The caller checks the length and the entries."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(value) if isinstance(value, (tuple, list)) else (value,) * axes
