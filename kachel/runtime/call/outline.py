"""The outline of a call: all that its checks read, except for shapes, strides and numbers.

A stream of calls with new sizes has few outlines. Once one call has passed every check, the next
with its outline needs neither its names resolved nor its types inferred.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from kachel.dsl.binding import call_of, checked_input
from kachel.dsl.definition import Definition
from kachel.ir.expr import Param
from kachel.ir.program import Call
from kachel.ir.types import Type
from kachel.runtime.call.arrays import is_usable, may_overlap_itself
from kachel.runtime.memory import Array


class Outline:
    """Where a checked call had its arguments: `given` is their values in the order written.

    It keeps the others, which are bound or left to their defaults.
    """

    def __init__(
        self,
        definition: Definition,
        call: Call,
        inputs: Sequence[Array],
        names: Sequence[str],
        given: Sequence[Any],
    ) -> None:
        program = call.program
        variables = zip(definition.input_type_variables, program.inputs, strict=True)
        self._equations = definition.equations({word: x.type for word, x in variables if word})
        at = {name: position for position, name in enumerate(names)}
        self._kept = [
            None if buffer.name in at else array
            for buffer, array in zip(program.inputs, inputs, strict=True)
        ]
        self._inputs = [
            (number, at.pop(buffer.name))
            for number, buffer in enumerate(program.inputs)
            if buffer.name in at
        ]
        self._values = {p: call.values[p] for each in program.attributes for p in each.params}
        self._numbers: list[tuple[Param, type[int | float], int, int | None]] = []
        """Each with its position, and its place there if that is a tuple."""
        self.is_complete = True
        """False if there is a number that `checked` would not check."""
        for attribute in program.attributes:
            if (position := at.pop(attribute.name, None)) is None:
                continue
            is_tuple = type(given[position]) is tuple
            for item, param in enumerate(attribute.params):
                if param.type is Type.BOOL:
                    self.is_complete &= type(given[position]) is bool
                else:
                    read = float if param.type.is_float else int
                    self._numbers.append((param, read, position, item if is_tuple else None))
        self._out = at.get("out")

    def checked(self, given: Sequence[Any]) -> tuple[Call, list[Array | None]] | None:
        """The call, with its inputs and then its `out=` arrays; None if it needs every check.

        Whether those arrays overlap each other is left to the entry.
        """
        program = self._equations.program
        inputs: list[Any] = self._kept.copy()
        for number, position in self._inputs:
            inputs[number] = value = given[position]
            if type(value) is not np.ndarray:
                inputs[number] = checked_input(program, program.inputs[number], value)
            elif not is_usable(value):
                return None
        values = self._values.copy()
        for param, read, position, item in self._numbers:
            values[param] = read(given[position] if item is None else given[position][item])
        call = call_of(self._equations, tuple(inputs), values)

        out = None if self._out is None else given[self._out]
        if out is None:
            return call, inputs + [None] * len(program.outputs)
        outs = list(out) if type(out) is tuple else [out]
        for array, shape in zip(outs, call.output_shapes, strict=True):
            if array is None:
                continue
            if array.shape != shape or not is_usable(array) or may_overlap_itself(array):
                return None
        return call, inputs + outs
