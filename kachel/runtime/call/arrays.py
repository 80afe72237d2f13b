"""Which arrays compiled code can take, and which may serve as `out=`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kachel.dsl.binding import refuse_masked
from kachel.ir.program import Call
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


def checked_outs(call: Call, out: Any, inputs: Sequence[Any]) -> list[Array | None]:
    """For each output, the array that `out=` gives for it, if any."""
    outputs = call.program.outputs
    if out is None:
        return [None] * len(outputs)
    outs = list(out) if isinstance(out, tuple) else [out]
    if len(outs) != len(outputs):
        names = ", ".join(output.label for output in outputs)
        raise TypeError(f"out= must be a tuple with an array or None for each of: {names}")
    others = [
        (buffer.label, given if isinstance(given, np.ndarray) else converted)
        for buffer, given, converted in zip(call.program.inputs, inputs, call.arrays, strict=True)
    ]
    for buffer, shape, array in zip(outputs, call.output_shapes, outs, strict=True):
        if array is not None:
            _check_out(f"out= for {buffer.label}", array, shape, buffer.type.dtype, others)
            others.append((buffer.label, array))
    return outs


def _check_out(
    subject: str,
    array: Any,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    others: list[tuple[str, Array]],
) -> None:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{subject} must be a NumPy array, not {type(array).__name__}")
    refuse_masked(subject, array)
    if array.dtype not in (dtype, dtype.newbyteorder()):
        raise TypeError(f"{subject} must have type {dtype}, not {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{subject} must have shape {shape}, not {array.shape}")
    if not array.flags.writeable:
        raise ValueError(f"{subject} is read-only")
    if may_overlap_itself(array):
        raise ValueError(f"{subject} may overlap itself: its strides are {array.strides}")
    for name, other in others:
        if _may_overlap(array, other):
            raise ValueError(f"{subject} overlaps {name}")


def _axes(array: Array) -> list[tuple[int, int]]:
    """The stride and the extent of each axis whose stride matters."""
    return [axis for axis in zip(array.strides, array.shape, strict=True) if axis[1] > 1]


def may_overlap_itself(array: Array) -> bool:
    """False if each axis steps over all the faster ones, as in every slice of a dense array."""
    if array.flags.c_contiguous:
        return False
    reach = array.itemsize
    for stride, extent in sorted((abs(stride), extent) for stride, extent in _axes(array)):
        if stride < reach:
            return array.size > 0
        reach += stride * (extent - 1)
    return False


def _may_overlap(one: Array, other: Array) -> bool:
    try:
        return np.shares_memory(one, other, max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True
