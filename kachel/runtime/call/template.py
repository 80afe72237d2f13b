"""A call's template: all that its checks read, except for shapes, strides and numbers.

A stream of calls with new sizes has few templates. Once one call has passed every check, the next
with its template skips name resolution and type inference.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kachel.dsl.binding import call_of, checked_input
from kachel.dsl.sizes import Equations
from kachel.ir.expr import Param
from kachel.ir.program import Call
from kachel.ir.types import Type
from kachel.runtime.memory import Array
from kachel.runtime.strides import is_usable, may_overlap_itself

Checked = tuple[Call, list[Array | None]]
"""A call, with its inputs and then its `out=` arrays. None is an output to allocate."""


class CallTemplate:
    """Where a checked call had each argument, and the values of bound and default ones."""

    def __init__(
        self,
        call: Call,
        inputs: Sequence[Array],
        given: Mapping[str, Any],
        positions: Mapping[int, int],
    ) -> None:
        # A key holds the addresses of the keywords, so their strings must stay alive with it.
        self.names, self.positions = tuple(given), positions
        program = call.program
        self._equations = Equations(program)
        at = {name: position for position, name in enumerate(given)}
        names = [buffer.name for buffer in program.inputs]
        self._kept = [None if name in at else x for name, x in zip(names, inputs, strict=True)]
        self._inputs = [(number, at.pop(name)) for number, name in enumerate(names) if name in at]
        self._values = {p: call.values[p] for each in program.attributes for p in each.params}
        self._numbers: list[tuple[Param, type[int | float], int, int | None]] = []
        """Each numeric attribute, with its position in the call and its index in a tuple."""
        self.is_complete = True
        """False if there is a number that `checked` would not check."""
        for attribute in program.attributes:
            if (position := at.pop(attribute.name, None)) is None:
                continue
            kind = type(given[attribute.name])
            for item, param in enumerate(attribute.params):
                if param.type is Type.BOOL:
                    self.is_complete &= kind is bool
                else:
                    read = float if param.type.is_float else int
                    self._numbers.append((param, read, position, item if kind is tuple else None))
        self._out = at.get("out")

    def checked(self, given: Sequence[Any]) -> Checked | None:
        """None if the call needs every check. The dispatcher tests whether its arrays overlap."""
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
