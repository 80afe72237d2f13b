"""Lets the code for a `dynamic` range serve the values that make an array empty.

Compiled code turns a bad subscript into 0 until its fault is raised, so it takes every axis that is
not known to be empty to have an element. It gets an array in which that holds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kachel.ir.program import Buffer, Call
from kachel.runtime.call.caller import Request
from kachel.runtime.memory import Array, empty
from kachel.runtime.specialise import ranged_axes
from kachel.runtime.strides import empty_like


def with_stand_ins(
    call: Call, outs: list[Array | None], request_for: Callable[[Call, list[Array | None]], Request]
) -> Request:
    """The request in which each axis that a range has made empty has one element.

    Its call is another object if any array is empty. Such a request must not be recorded.
    """
    program = call.program
    if not (program.ranges and any(0 in shape for shape in _shapes(call))):
        return request_for(call, outs)

    def padded(buffer: Buffer, shape: Sequence[int]) -> tuple[int, ...]:
        ranged = ranged_axes(program, buffer)
        return tuple([extent or int(axis in ranged) for axis, extent in enumerate(shape)])

    def stand_in(buffer: Buffer, array: Array) -> Array:
        if (shape := padded(buffer, array.shape)) == array.shape:
            return array
        (other := empty_like(array, shape)).fill(np.zeros((), array.dtype))
        return other

    shapes = tuple(map(padded, program.outputs, call.output_shapes))
    arrays = tuple(map(stand_in, program.inputs, call.arrays))
    pairs = zip(program.outputs, outs, strict=True)
    usable = [None if out is None else stand_in(buffer, out) for buffer, out in pairs]
    request = request_for(replace(call, arrays=arrays, output_shapes=shapes), usable)
    # A stand-in for an output is copied to the empty array, like any other that `out=` cannot be.
    results = [
        empty(shape, buffer.type.dtype) if out is None and 0 in shape else out
        for buffer, shape, out in zip(program.outputs, call.output_shapes, outs, strict=True)
    ]
    return request._replace(outs=results)


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [*(array.shape for array in call.arrays), *call.output_shapes]
