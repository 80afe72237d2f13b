"""Strided arrays: which ones compiled code can take, the bytes they span, and overlap tests."""

from __future__ import annotations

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


def copy_of(array: Array) -> Array:
    """A usable, dense copy, with its axes in the same order in memory."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    if 0 in array.strides:
        order.sort()
    dense = empty([array.shape[axis] for axis in order], array.dtype.newbyteorder("="))
    copy = dense.transpose([order.index(axis) for axis in range(array.ndim)])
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
    """False if each stride exceeds the span of the faster axes, as in slices of dense arrays."""
    if array.flags.c_contiguous:
        return False
    reach = array.itemsize
    for stride, extent in sorted((abs(stride), extent) for stride, extent in _axes(array)):
        if stride < reach:
            return array.size > 0
        reach += stride * (extent - 1)
    return False


def may_overlap(one: Array, other: Array) -> bool:
    try:
        return np.shares_memory(one, other, max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True
