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
_OPEN_STRIDE = (1, 10**12 - 1)


def params_of(program: Program) -> list[Param]:
    return [*program.sizes, *(param for each in program.attributes for param in each.params)]


def magnitude(value: int) -> Limits:
    """The bucket of values that share one variant: 0, 1, 2 to 9, 10 to 99, and so on."""
    return MAGNITUDES[bisect(_STARTS, value) - 1]


def limits_of(program: Program, param: Param, value: int) -> Limits:
    """The values of a size or an `int` attribute that share a variant with this one."""
    if param not in program.dynamic:
        return value, value
    return program.ranges.get(param) or magnitude(value)


def ranged_axes(program: Program, buffer: Buffer) -> list[int]:
    """The axes whose extents depend on a `dynamic` value that states its range."""
    extents = enumerate(buffer.shape if program.ranges else ())
    return [axis for axis, extent in extents if not extent.names.isdisjoint(program.ranges)]


def open_axes(ranged: Sequence[int]) -> Sequence[int]:
    """The ranged axes along which a dense array shares its variant with a slice.

    None if two are neighbours, as those of an image are: their code gains much if they are dense.
    """
    return () if any(axis + 1 in ranged for axis in ranged) else ranged


def spec_of(
    call: Call, arrays: Sequence[Array | None], bound: frozenset[str]
) -> tuple[VariantSpec, list[int]]:
    """The key of a call's variant, and the frame slots with the values of its `params`.

    `arrays` has the usable inputs, then the outputs; None is an output that will be row-major.
    """
    program = call.program
    slots: list[int] = []
    values: list[Limits | None] = []
    for param in params_of(program):
        value = call.values[param]
        if isinstance(value, float):
            slots += struct.unpack("q", struct.pack("d", value))
            values.append(None)
        else:
            values.append(_passing(int(value), limits_of(program, param, int(value)), slots))

    specs = []
    first_output = len(call.arrays)
    for number, array in enumerate(arrays):
        shape = call.output_shapes[number - first_output] if array is None else array.shape
        strides = None
        if array is not None and array.size and (program.ranges or not array.flags.c_contiguous):
            buffer = (program.inputs + program.outputs)[number]
            is_dynamic = not buffer.names.isdisjoint(program.dynamic)
            strides = strides_of(array, is_dynamic, slots, ranged_axes(program, buffer))
        if strides or 0 in shape:
            empty_axes = tuple([axis for axis, extent in enumerate(shape) if not extent])
            specs.append(ArraySpec(strides, empty_axes))
        else:
            specs.append(_DENSE)
    return VariantSpec(id(program), tuple(values), tuple(specs), bound), slots


def _passing(value: int, limits: Limits, slots: list[int]) -> Limits:
    """Unless its limits make it a constant, a value is added to `slots`."""
    if limits[0] != limits[1]:
        slots.append(value)
    return limits


def strides_of(
    array: Array, is_dynamic: bool, slots: list[int], ranged: Sequence[int] = ()
) -> tuple[Stride, ...] | None:
    """None for a row-major array.

    One variant serves every length of a `ranged` axis, whether the array is a slice along it or
    not. So the strides outside it are left open, unless they are dense on another such stride.
    """
    if array.flags.c_contiguous and not ranged:
        return None
    shape, steps = array.shape, _steps(array)
    row_major = [Stride(dense_on=on) for on in _row_major(array.ndim).values()]
    rules = {
        axis: row_major[axis]
        for axis in range(array.ndim)
        if shape[axis] == 1 and axis not in ranged
    }
    is_open = False
    for inner, outer in pairwise(moving_axes(array, ranged)):
        is_dense = inner not in open_axes(ranged) and steps[outer] == steps[inner] * shape[inner]
        is_open |= inner in ranged and not is_dense
        if is_dense:
            rules[outer] = Stride(dense_on=inner)
        elif is_open and steps[outer] <= _OPEN_STRIDE[1]:
            rules[outer] = Stride(_OPEN_STRIDE)
    strides = []
    for axis, step in enumerate(steps):
        strides.append(rules.get(axis) or Stride(magnitude(step) if is_dynamic else (step, step)))
        _passing(step, strides[-1].limits, slots)
    return None if strides == row_major else tuple(strides)


def moving_axes(array: Array, ranged: Sequence[int]) -> list[int]:
    """The axes along which the address changes, or can with other sizes, the fastest first."""
    shape, steps = array.shape, _steps(array)
    axes = [n for n in range(array.ndim) if (shape[n] > 1 or n in ranged) and steps[n]]
    return sorted(axes, key=lambda axis: (steps[axis], shape[axis] > 1, -axis))


def _steps(array: Array) -> list[int]:
    """The strides in elements. An extent 1 can have any, so an unusable one becomes row-major."""
    steps, dense = [], 1
    for extent, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
        is_odd = extent == 1 and (stride <= 0 or stride % array.itemsize)
        steps.append(dense if is_odd else stride // array.itemsize)
        dense = max(dense, steps[-1] * extent)
    return steps[::-1]


def _row_major(rank: int) -> dict[int, int | None]:
    return {axis: axis + 1 if axis + 1 < rank else None for axis in range(rank)}


def stride_param(buffer: Buffer, axis: int) -> Param:
    return Param(f"{buffer.name}.stride{axis}", Type.INDEX)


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
        given = [value_within(stride_param(buffer, n), rule.limits) for n, rule in enumerate(rules)]

        def stride_of(axis: int) -> Expr:
            inner = rules[axis].dense_on
            if inner is None:
                return given[axis]
            return stride_of(inner) * (index(1) if shape[inner] is ZERO else shape[inner])

        return Layout(shape, tuple(map(stride_of, range(len(shape)))))

    buffers = (*program.inputs, *program.outputs)
    layouts = tuple(map(layout_of, buffers, spec.arrays))
    return Variant(program, tuple(values.items()), tuple(params), layouts, spec.bound)
