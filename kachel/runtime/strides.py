"""Strided arrays: which ones compiled code can take, the bytes they span, and overlap tests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kachel.runtime.memory import Array, empty

_MAX_OVERLAP_WORK: Any = 100_000  # NumPy's stubs admit only 0 and -1.


def is_usable(array: Array) -> bool:
    flags = array.flags
    if not (flags.aligned and array.dtype.isnative):
        return False
    return flags.c_contiguous or all(
        stride >= 0 and stride % array.itemsize == 0 for stride, _ in _axes(array)
    )


def axis_order(array: Array) -> list[int]:
    """From the slowest in memory to the fastest. A broadcast array counts as row-major."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return sorted(order) if 0 in array.strides else order


def empty_like(array: Array, shape: Sequence[int]) -> Array:
    """A usable, dense array, with its axes in the same order in memory."""
    order = axis_order(array)
    dense = empty([shape[axis] for axis in order], array.dtype.newbyteorder("="))
    return dense.transpose([order.index(axis) for axis in range(array.ndim)])


def copy_of(array: Array) -> Array:
    copy = empty_like(array, array.shape)
    copy[...] = array
    return copy


def copy_with_strides(array: Array) -> Array:
    """A copy that a call takes as it does the original, and so runs the same code on."""
    if not is_usable(array):
        return copy_of(array)
    block = empty((span(array),), np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, block, 0, array.strides)
    copy[...] = array
    return copy


def span(array: Array) -> int:
    """The bytes from the first element of a usable array to the end of its last."""
    if array.flags.c_contiguous:
        return array.nbytes
    return array.itemsize + sum(stride * (extent - 1) for stride, extent in _axes(array))


def _axes(array: Array) -> list[tuple[int, int]]:
    """The stride and the extent of each axis whose stride matters."""
    return [axis for axis in zip(array.strides, array.shape, strict=True) if axis[1] > 1]


def may_overlap_itself(array: Array) -> bool:
    if array.flags.c_contiguous or _is_nested(array):
        return False
    # Two elements that meet differ first on some axis. Shift them until one is at its start.
    return may_overlap(array[:1], array[1:]) or may_overlap_itself(array[0, ...])


def _is_nested(array: Array) -> bool:
    """Whether each stride exceeds the span of the faster axes, as in slices of dense arrays."""
    reach = array.itemsize
    for stride, extent in sorted((abs(stride), extent) for stride, extent in _axes(array)):
        if stride < reach:
            return False
        reach += stride * (extent - 1)
    return True


def may_overlap(one: Array, other: Array) -> bool:
    try:
        return np.shares_memory(one, other, max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True
