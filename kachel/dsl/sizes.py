"""Shape inference: an op's sizes from its inputs' shapes, and its outputs' shapes from those."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kachel.dsl import limits
from kachel.errors import CompileError
from kachel.ir import expr as e
from kachel.ir.algebra import split_linear
from kachel.ir.nodes import deep_recursion, substitute
from kachel.ir.program import Buffer, Program, Require
from kachel.ir.scalars import Number

Shape = tuple[int, ...]
Values = dict[e.Param, Number]

_SHALLOW = 40


class Axis(NamedTuple):
    input: int
    axis: int
    extent: e.Expr


class Linear(NamedTuple):
    """An axis whose extent is `scale * size + rest`."""

    place: Axis
    scale: e.Expr
    rest: e.Expr


class Equations:
    """What the shapes of the inputs say about the sizes, in an order in which it can be solved."""

    def __init__(self, program: Program) -> None:
        self.program = program
        axes = [
            Axis(number, axis, extent)
            for number, buffer in enumerate(program.inputs)
            for axis, extent in enumerate(buffer.shape)
        ]
        self.plain = [axis for axis in axes if axis.extent in program.sizes]
        """The axes whose extent is a size."""
        self._computed = [axis for axis in axes if axis.extent not in program.sizes]
        self.steps: list[tuple[e.Param, list[Linear]]] = []
        """The other sizes, each with the axes that give it once those before are known."""
        plain = {axis.extent for axis in self.plain}
        unknown = [size for size in program.sizes if size not in plain]
        with deep_recursion():
            while unknown:
                self.steps.append(self._next_step(unknown))
                unknown.remove(self.steps[-1][0])
            roots = (*program.inputs, *program.outputs, *program.requires)
            self.is_deep = max(root.depth for root in roots) > _SHALLOW

    def _next_step(self, unknown: list[e.Param]) -> tuple[e.Param, list[Linear]]:
        for size in unknown:
            forms = []
            for axis in self._computed:
                scale, rest = split_linear(axis.extent, size)
                if scale and scale is not e.ZERO and (scale.names | rest.names).isdisjoint(unknown):
                    forms.append(Linear(axis, scale, rest))
            if forms:
                return size, forms
        name = unknown[0].name
        raise CompileError.at(
            self.program.where,
            f"the size '{name}' cannot be worked out from the shapes of the inputs",
            f"some extent must be a * {name} + b, with a and b known; or make it an int attribute",
        )

    def solve(self, shapes: Sequence[Shape], values: Values) -> None:
        """Add the sizes to the attributes in `values`, and test the `require`s and every shape."""
        for place in self.plain:
            extent, size = shapes[place.input][place.axis], place.extent
            assert isinstance(size, e.Param)
            if values.setdefault(size, extent) != extent or extent > limits.SIZE:
                raise self._mismatch(place, shapes, self._origin(size, values[size]))
        try:
            for size, forms in self.steps:
                values[size] = self._solve_size(size, forms, shapes, values)
        except (ValueError, ZeroDivisionError):
            # A `require` may have been written to explain this very case.
            check([x for x in self.program.requires if x.test.names <= values.keys()], values)
            raise
        check(self.program.requires, values)
        for place in self._computed:
            expected = _value(place.extent, values, self.program.inputs[place.input])
            if shapes[place.input][place.axis] != expected:
                raise self._mismatch(place, shapes, f"{expected}{_given(place.extent, values)}")

    def solution(self, shapes: Sequence[Sequence[e.Expr]]) -> dict[e.Param, e.Expr]:
        """The sizes that `solve` finds, as expressions. Whether the shapes agree is not tested."""
        sizes: dict[Any, e.Expr] = {}
        for place in self.plain:
            sizes.setdefault(place.extent, shapes[place.input][place.axis])
        for size, forms in self.steps:
            found: e.Expr = e.ONE
            for place, *parts in reversed(forms):
                scale, rest = substitute(tuple(parts), sizes)
                is_zero = e.apply("eq", scale, e.ZERO)
                quotient = (shapes[place.input][place.axis] - rest) // e.cond(is_zero, e.ONE, scale)
                found = e.cond(is_zero, found, quotient)
            sizes[size] = e.minimum(e.maximum(found, 0), limits.SIZE)
        return sizes

    def _solve_size(
        self, size: e.Param, forms: list[Linear], shapes: Sequence[Shape], values: Values
    ) -> int:
        for place, *parts in forms:
            buffer = self.program.inputs[place.input]
            scale, rest = _value(parts[0], values, buffer), _value(parts[1], values, buffer)
            if scale:
                found, remainder = divmod(shapes[place.input][place.axis] - rest, scale)
                if remainder or not 0 <= found <= limits.SIZE:
                    term = size.name if scale == 1 else f"{scale} * {size.name}"
                    term += f" {'+' if rest > 0 else '-'} {abs(rest)}" * bool(rest)
                    raise self._mismatch(place, shapes, f"{term} for some size {size.name}")
                return found
        return 1  # It is multiplied by 0 wherever it occurs, so any value fits.

    def _origin(self, size: e.Param, value: Number) -> str:
        if value > limits.SIZE:
            return "at most 2**56"
        first = next(place for place in self.plain if place.extent is size)
        name = self.program.inputs[first.input].name
        return f"{size.name} = {value}, like axis {first.axis} of {name}"

    def _mismatch(self, place: Axis, shapes: Sequence[Shape], expected: str) -> ValueError:
        name, shape = self.program.inputs[place.input].name, shapes[place.input]
        return ValueError(
            f"{self.program.name}: axis {place.axis} of {name} must be {expected},"
            f" not {shape[place.axis]}: its shape is {shape}"
        )


def check(requires: Iterable[Require], values: Mapping[e.Param, Number]) -> None:
    for requirement in requires:
        if not e.formula(requirement.test, False)(values):
            given = _given(requirement.test, values).strip(" ()")
            raise ValueError(requirement.where.show(requirement.message, *[given] * bool(given)))


def shape_of(buffer: Buffer, values: Mapping[e.Param, Number]) -> Shape:
    shape = tuple([_value(extent, values, buffer) for extent in buffer.shape])
    if 0 < math.prod(shape) <= limits.SIZE and (len(shape) < 2 or min(shape) > 0):
        return shape
    if min(shape, default=0) < 0:
        given = _given(buffer, values)
        raise ValueError(f"{buffer.name} would have the negative shape {shape}{given}")
    elements = math.prod([extent or 1 for extent in shape])
    if max(shape, default=0) > limits.SIZE or elements * buffer.type.bytes >= 2**63:
        raise ValueError(f"{buffer.name} would have the shape {shape}, which is too large")
    return shape


def _value(extent: e.Expr, values: Mapping[e.Param, Number], buffer: Buffer) -> int:
    try:
        return int(e.formula(extent, True)(values))
    except OverflowError:
        given = _given(extent, values)
        raise ValueError(f"the shape of {buffer.name} overflows 64 bits{given}") from None


def _given(node: e.Expr | Buffer, values: Mapping[e.Param, Number]) -> str:
    """The values that something depends on, to end a message."""
    found = sorted(f"{param.name} = {values[param]}" for param in values if param in node.names)
    return f" (with {', '.join(found)})" if found else ""
