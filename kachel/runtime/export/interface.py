"""What an exported function takes: dense arrays with their shapes, and the attributes left open."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kachel.dsl import limits
from kachel.dsl.sizes import Equations, Shape
from kachel.ir import expr as e
from kachel.ir.nodes import substitute
from kachel.ir.program import Buffer, Program, Role
from kachel.ir.scalars import Number
from kachel.ir.types import Type
from kachel.runtime.call.caller import Request
from kachel.runtime.memory import Array
from kachel.runtime.specialise import params_of


@dataclass(frozen=True)
class Argument:
    """In its extents, every size and attribute that is fixed has become a constant."""

    buffer: Buffer
    extents: tuple[e.Expr, ...]
    order: tuple[int, ...]
    """The op's axes, from the slowest in memory to the fastest."""
    shape: tuple[e.Expr, ...]
    """What C passes: the extents in that order, perhaps with neighbours merged."""

    @property
    def is_written(self) -> bool:
        return self.buffer.role is not Role.INPUT


@dataclass(frozen=True)
class Interface:
    program: Program
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    example: Mapping[e.Param, Number]
    """The sizes and attributes of the call that is exported."""
    fixed: Mapping[e.Param, e.Const]

    @property
    def arguments(self) -> tuple[Argument, ...]:
        return self.inputs + self.outputs

    @property
    def dynamic(self) -> list[e.Param]:
        return [param for param in params_of(self.program) if param in self.program.dynamic]

    @property
    def attributes(self) -> list[e.Param]:
        """The attributes that C passes: the floats, and the integers that are dynamic."""
        params = (param for each in self.program.attributes for param in each.params)
        return [param for param in params if param not in self.fixed]

    @property
    def open_extents(self) -> list[e.Expr]:
        """The op's extents that are not constant, each once."""
        extents = (extent for argument in self.arguments for extent in argument.extents)
        return [extent for extent in dict.fromkeys(extents) if e.known(extent) is None]


def interface_of(request: Request, shapes: Mapping[str, Shape] | None) -> Interface:
    """With `shapes`, which is as for `export`, axes keep the order of the request's arrays."""
    call, program = request.call, request.call.program
    if request.spec.bound:
        raise ValueError(f"{program.name} has bound inputs, which cannot be exported")
    fixed = {
        param: e.const(call.values[param], param.type)
        for param in params_of(program)
        if param not in program.dynamic and not param.type.is_float
    }

    def argument(buffer: Buffer, array: Array | None) -> Argument:
        extents = substitute(buffer.shape, fixed)
        order = _order(buffer, None if shapes is None else array)
        shape = tuple(extents[axis] for axis in order)
        lengths = [int(e.value_of(extent, call.values)) for extent in shape]
        merged = _merged(shape, lengths, (shapes or {}).get(buffer.label, ()))
        return Argument(buffer, extents, order, merged or shape)

    inputs = tuple(map(argument, program.inputs, request.inputs))
    outputs = tuple(map(argument, program.outputs, request.outputs))
    return Interface(program, inputs, outputs, call.values, fixed)


def solve_sizes(program: Program) -> tuple[list[e.Param], dict[e.Param, e.Expr]]:
    """A param for each extent of each input, and the op's sizes as expressions of those."""

    def extent(buffer: Buffer, axis: int) -> e.Param:
        return e.Param(f"{buffer.name}.extent{axis}", Type.INDEX, (0, limits.SIZE))

    shapes = [[extent(x, axis) for axis in range(len(x.shape))] for x in program.inputs]
    return [each for shape in shapes for each in shape], Equations(program).solution(shapes)


def _order(buffer: Buffer, array: Array | None) -> tuple[int, ...]:
    axes = range(len(buffer.shape))
    if array is None or array.flags.c_contiguous or 0 in array.strides:
        return tuple(axes)
    return tuple(sorted(axes, key=lambda axis: -array.strides[axis]))


def _merged(
    extents: Sequence[e.Expr], lengths: Sequence[int], wanted: Shape
) -> tuple[e.Expr, ...] | None:
    """Products of neighbouring extents that come to `wanted`, if there are such."""
    merged, start = [], 0
    for number, length in enumerate(wanted, 1):
        stops = range(start + 1, len(lengths) + 1) if number < len(wanted) else [len(lengths)]
        stop = next((stop for stop in stops if math.prod(lengths[start:stop]) == length), None)
        if not (length and stop):
            return None
        merged.append(e.product(extents[start:stop]))
        start = stop
    return tuple(merged)
