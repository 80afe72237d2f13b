"""From the arguments of a call to the `Variant` that serves it.

Every call computes a `VariantSpec`, the key of its variant: plain numbers, quick to look up.
Only a new key is turned into the expressions of a variant.
"""

from __future__ import annotations

import struct
from bisect import bisect
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from kachel.ir.expr import ZERO, Expr, Param, const, index
from kachel.ir.nodes import substitute
from kachel.ir.program import Buffer, Call, Program, trusting_divisors
from kachel.ir.types import Type
from kachel.ir.variant import Layout, Variant
from kachel.runtime.memory import Array

Limits = tuple[int, int]

_POWERS = [10**digits for digits in range(1, 19)]
_STARTS = sorted([-(2**63), *(1 - power for power in _POWERS), -1, 0, 1, 2, *_POWERS])
MAGNITUDES = [(start, stop - 1) for start, stop in pairwise([*_STARTS, 2**63])]


class Stride(NamedTuple):
    """A stride within `limits`, or else the stride of the axis `dense_on` times its extent."""

    limits: Limits = (1, 1)
    dense_on: int | None = None


class ArraySpec(NamedTuple):
    strides: tuple[Stride, ...] | None
    """None for a row-major array."""
    empty_axes: tuple[int, ...]


class VariantSpec(NamedTuple):
    program: int
    """Its `id`, which identifies the types chosen. The program must outlive the key."""
    values: tuple[Limits | None, ...]
    """For each of `params_of(program)`. Equal limits make a constant. A float has none."""
    arrays: tuple[ArraySpec, ...]
    bound: frozenset[str]


_DENSE = ArraySpec(None, ())


def params_of(program: Program) -> list[Param]:
    return [*program.sizes, *(param for each in program.attributes for param in each.params)]


def magnitude(value: int) -> Limits:
    """The bucket of values that share one variant: 0, 1, 2 to 9, 10 to 99, and so on."""
    return MAGNITUDES[bisect(_STARTS, value) - 1]


def spec_of(
    call: Call, arrays: Sequence[Array | None], bound: frozenset[str]
) -> tuple[VariantSpec, list[int]]:
    """The key of a call's variant, and the frame slots with the values of its `params`.

    `arrays` has the usable inputs, then the outputs; None is an output that will be row-major.
    """
    program, dynamic = call.program, call.program.dynamic
    slots: list[int] = []
    values: list[Limits | None] = []
    for param in params_of(program):
        value = call.values[param]
        if isinstance(value, float):
            slots += struct.unpack("q", struct.pack("d", value))
            values.append(None)
        else:
            values.append(_limits(int(value), param in dynamic, slots))

    specs = []
    first_output = len(call.arrays)
    for number, array in enumerate(arrays):
        shape = call.output_shapes[number - first_output] if array is None else array.shape
        strides = None
        if array is not None and not array.flags.c_contiguous:
            buffer = (program.inputs + program.outputs)[number]
            strides = strides_of(array, not buffer.names.isdisjoint(dynamic), slots)
        if strides or 0 in shape:
            empty_axes = tuple([axis for axis, extent in enumerate(shape) if not extent])
            specs.append(ArraySpec(strides, empty_axes))
        else:
            specs.append(_DENSE)
    return VariantSpec(id(program), tuple(values), tuple(specs), bound), slots


def _limits(value: int, is_dynamic: bool, slots: list[int]) -> Limits:
    """The range to specialise for. If that is not one value, the value is added to `slots`."""
    if not is_dynamic or -1 <= value <= 1:
        return value, value
    slots.append(value)
    return magnitude(value)


def strides_of(array: Array, is_dynamic: bool, slots: list[int]) -> tuple[Stride, ...]:
    dense_on = _dense_axes(array)
    return tuple(
        Stride(dense_on=dense_on[axis])
        if axis in dense_on
        else Stride(_limits(stride // array.itemsize, is_dynamic, slots))
        for axis, stride in enumerate(array.strides)
    )


def _row_major(rank: int) -> dict[int, int | None]:
    return {axis: axis + 1 if axis + 1 < rank else None for axis in range(rank)}


def _dense_axes(array: Array) -> dict[int, int | None]:
    """Maps each axis to the one that it is contiguous with. Extent 1 counts as row-major."""
    shape, strides = array.shape, array.strides
    dense_on = {axis: on for axis, on in _row_major(array.ndim).items() if shape[axis] == 1}
    moving = [axis for axis in range(array.ndim) if shape[axis] > 1 and strides[axis]]
    return dense_on | {
        outer: inner
        for inner, outer in pairwise(sorted(moving, key=strides.__getitem__))
        if strides[outer] == strides[inner] * shape[inner]
    }


def variant_of(program: Program, spec: VariantSpec) -> Variant:
    params: list[Param] = []

    def value_within(param: Param, limits: Limits | None) -> Expr:
        if limits and limits[0] == limits[1]:
            return const(limits[0], param.type)
        params.append(param.but(limits=limits))
        return params[-1]

    values = {
        param: value_within(param, limits)
        for param, limits in zip(params_of(program), spec.values, strict=True)
    }

    def layout_of(buffer: Buffer, array: ArraySpec) -> Layout:
        extents = enumerate(trusting_divisors(substitute(buffer.shape, values)))
        shape = tuple(ZERO if axis in array.empty_axes else extent for axis, extent in extents)
        rules = array.strides or [Stride(dense_on=on) for on in _row_major(len(shape)).values()]
        given = [
            value_within(Param(f"{buffer.name}.stride{axis}", Type.INDEX), rule.limits)
            for axis, rule in enumerate(rules)
        ]

        def stride_of(axis: int) -> Expr:
            inner = rules[axis].dense_on
            if inner is None:
                return given[axis]
            return stride_of(inner) * (index(1) if shape[inner] is ZERO else shape[inner])

        return Layout(shape, tuple(map(stride_of, range(len(shape)))))

    buffers = (*program.inputs, *program.outputs)
    layouts = tuple(map(layout_of, buffers, spec.arrays))
    return Variant(program, tuple(values.items()), tuple(params), layouts, spec.bound)
