"""ScatterNd and GatherNd: checks, and views of every rank as rows."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ops.arguments import array, as_bits, choice, numbers, same_type
from kachel.ops.sources import Invocation, hardware_key, library_op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.tensors import replayable

MAX_COORDINATES = 16

_REDUCTIONS = (None, "add", "mul", "max", "min")
"""Indexed by the codes in `scatter.tile`."""


@replayable
def scatter_nd(
    indices: Array,
    updates: Array,
    shape: Sequence[int],
    *,
    out_of_range: str = "raise",
    hardware: Target = "host",
) -> Array:
    """Zeros of `shape`, with `updates` added in input order at the tuples in `indices`.

    A tuple with a coordinate that is negative or too large raises `IndexError`, or is dropped if
    `out_of_range` is "skip".
    """
    shape = checked_shape(shape)
    call = invocation(indices, updates, shape, out_of_range=out_of_range, hardware=hardware)
    y = _run(call, indices, shape, wraps=None if out_of_range == "skip" else False)
    return _restored(y, updates, shape)


def invocation(
    indices: Array, updates: Array, shape: Shape, *, out_of_range: str, hardware: Target
) -> Invocation:
    """The op that `scatter_nd` calls, and the arguments of that call."""
    choice("out_of_range", out_of_range, ("raise", "skip"))
    tuples, extents, picked = _tuples(indices, shape)
    updates = _rows(_updates(updates, picked), indices.ndim - 1, is_copied=False)
    op = library_op("scatter/scatter.tile", "scatter_nd", hardware_key(hardware))
    attributes = {"ROWS": math.prod(shape[: len(extents)]), "skip": out_of_range == "skip"}
    return op, (tuples, extents, updates), attributes


@replayable
def scatter_nd_update(
    data: Array,
    indices: Array,
    updates: Array,
    *,
    reduce: str | None = None,
    hardware: Target = "host",
) -> Array:
    """A copy of `data` with `updates` put in, in input order, at the tuples in `indices`.

    `reduce` is None, which replaces, or "add", "mul", "max" or "min". Negative coordinates count
    from the end.
    """
    choice("reduce", reduce, _REDUCTIONS)
    data = numbers("data", data)
    tuples, extents, picked = _tuples(indices, data.shape)
    updates = _updates(updates, picked)
    same_type("updates", updates.dtype, "data", data.dtype)
    operands = (
        tuples,
        extents,
        _rows(updates, indices.ndim - 1, is_copied=reduce is None),
        _rows(data, len(extents), is_copied=reduce is None),
    )
    op = library_op("scatter/scatter.tile", "scatter_nd_update", hardware_key(hardware))
    y = _run((op, operands, {"reduce": _REDUCTIONS.index(reduce)}), indices, data.shape, wraps=True)
    return _restored(y, data, data.shape)


@replayable
def gather_nd(data: Array, indices: Array, *, hardware: Target = "host") -> Array:
    """The slices of `data` at the tuples in `indices`. Negative coordinates count from the end."""
    data = numbers("data", data)
    tuples, extents, picked = _tuples(indices, data.shape)
    op = library_op("scatter/scatter.tile", "gather_nd", hardware_key(hardware))
    operands = tuples, extents, _rows(data, len(extents), is_copied=True)
    return _restored(_run((op, operands, {}), indices, data.shape, wraps=True), data, picked)


def checked_shape(shape: Any) -> Shape:
    try:
        extents = tuple(map(operator.index, shape))
    except TypeError:
        message = f"shape must be a sequence of integers, not {reprlib.repr(shape)}"
        raise TypeError(message) from None
    if not all(0 <= extent < 2**56 for extent in extents) or math.prod(extents) >= 2**56:
        raise ValueError(f"shape must have from 0 to 2^56 elements, not {reprlib.repr(shape)}")
    return extents


def _tuples(indices: Array, shape: Shape) -> tuple[Array, Array, Shape]:
    """`indices` as a matrix, the extents that it indexes, and the shape of a gather with it."""
    indices = array("indices", indices)
    if indices.dtype.kind != "i" or indices.itemsize < 4:
        raise TypeError(f"indices must be int32 or int64, not {indices.dtype.name}")
    most = min(len(shape), MAX_COORDINATES)
    if not indices.ndim or not 1 <= indices.shape[-1] <= most:
        raise ValueError(
            f"indices must be [..., r] with r from 1 to {most} to index shape {shape}, "
            f"not of shape {indices.shape}"
        )
    *outer, length = indices.shape
    return indices.reshape(-1, length), _extents(shape[:length]), (*outer, *shape[length:])


@lru_cache(maxsize=256)
def _extents(shape: Shape) -> Array:
    return np.array(shape, np.int64)


def _updates(value: object, shape: Shape) -> Array:
    updates = numbers("updates", np.asarray(value) if isinstance(value, np.generic) else value)
    if updates.shape != shape:
        raise ValueError(f"updates must have shape {shape} to match indices, not {updates.shape}")
    return updates


def _rows(x: Array, axes: int, *, is_copied: bool) -> Array:
    """A matrix with the first `axes` as its rows. What is only copied moves as its bits."""
    if is_copied:
        x = as_bits(x)
    return x.reshape(math.prod(x.shape[:axes]), math.prod(x.shape[axes:]))


def _restored(y: Array, like: Array, shape: Shape) -> Array:
    return y.view(like.dtype.newbyteorder("=")).reshape(shape)


def _run(call: Invocation, indices: Array, shape: Shape, *, wraps: bool | None) -> Array:
    """Call the op, and name the first bad tuple if it faults. `wraps` is None if none is bad."""
    op, operands, attributes = call
    try:
        y: Array = op(*operands, **attributes)
    except IndexError as error:
        raise _first_bad_tuple(indices, shape, bool(wraps)) or error from None
    if not y.size and wraps is not None and (bad := _first_bad_tuple(indices, shape, wraps)):
        raise bad
    return y


def _first_bad_tuple(indices: Array, shape: Shape, wraps: bool) -> IndexError | None:
    indices, extents = np.asarray(indices), _extents(shape[: indices.shape[-1]])
    is_bad = ((indices < -extents * wraps) | (indices >= extents)).any(-1)
    if not is_bad.any():
        return None
    at = [int(i) for i in np.unravel_index(is_bad.argmax(), is_bad.shape)]
    found = tuple(indices[*at].tolist())
    return IndexError(f"indices{at or ''} is {found}, which is out of range for shape {shape}")
