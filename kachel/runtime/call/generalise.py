"""From one checked call, the guards for all calls of its form that have the same variant.

A call's form is all that its checks read, except for extents, strides and numbers. The guards test
those, and compute the frame's params, the scalar inputs and the outputs' shapes from them. They
accept a call only if Python would accept it, and would choose the same variant for it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from kachel.dsl.limits import SIZE
from kachel.dsl.sizes import Equations
from kachel.ir import expr as e
from kachel.ir.nodes import substitute
from kachel.ir.program import Buffer
from kachel.ir.types import Type
from kachel.ir.variant import Layout
from kachel.lowering.codegen.frame import Slot
from kachel.runtime.call.abi import NUMBER_BITS, word_count
from kachel.runtime.call.caller import Request
from kachel.runtime.call.formulas import Formulas, bits_of
from kachel.runtime.call.guards import Guards, Opcode, UnguardableError, Word
from kachel.runtime.memory import Array
from kachel.runtime.specialise import (
    ArraySpec,
    moving_axes,
    open_axes,
    params_of,
    ranged_axes,
    stride_param,
    variant_of,
)

Given = tuple[Any, int]
"""An argument, and the position of its first word."""

_LARGEST = 2**63 - 1


class Generaliser:
    """`named` has the arguments in the order written, and `words` the dispatcher's view of them."""

    def __init__(
        self, request: Request, named: Mapping[str, Any], frame: Sequence[int], words: Sequence[int]
    ) -> None:
        self._request, self._words = request, words
        self._program = request.call.program
        self._variant = variant_of(self._program, request.spec)
        self._given = dict(zip(named, _items((tuple(named.values()), 0)), strict=True))
        self.guards = Guards(frame, len(words))
        self._formulas = Formulas(self.guards)

    def output_shapes(self) -> list[list[Word]]:
        """Write the guards. Raises `UnguardableError` if there can be none."""
        program, request = self._program, self._request
        if (equations := Equations(program)).is_deep:
            raise UnguardableError
        buffers = (*program.inputs, *program.outputs)
        arrays = self._array_words()
        self._define_attributes()
        self._define_sizes(equations, arrays)
        for requirement in program.requires:
            for test in e.conjuncts(self._specialised(requirement.test)):
                self.guards.equate(self._formulas(test), 1)

        shapes = [*(array.shape for array in request.inputs), *request.call.output_shapes]
        extents = list(map(self._extents, buffers, shapes, request.spec.arrays))
        examples = [*request.inputs, *request.outputs]
        layouts = zip(buffers, examples, request.spec.arrays, self._variant.layouts, strict=True)
        for layout, words, shape in zip(layouts, arrays, extents, strict=True):
            for given, extent in zip(words[::2], shape, strict=False):
                self.guards.equate(given, extent)
            self._test_strides(*layout, shape, words[1::2])

        for slot, buffer in enumerate(program.inputs, Slot.ARGUMENTS):
            if type(self._given.get(buffer.name, (None,))[0]) in (int, *NUMBER_BITS):
                self._pass_scalar(slot, buffer.type, self._given[buffer.name])
        for slot, param in enumerate(self._variant.params, Slot.ARGUMENTS + len(buffers)):
            self.guards.set_slot(slot, self._formulas(param))
        return extents[len(program.inputs) :]

    def _specialised(self, value: e.Expr) -> e.Expr:
        return substitute(value, dict(self._variant.values))

    def _array_words(self) -> list[list[Word]]:
        """For each input and output, each axis's extent and stride. A new output has none."""
        program, request = self._program, self._request
        given = [self._given.get(buffer.name) for buffer in program.inputs]
        outs: list[Given | None] = [None] * len(program.outputs)
        if any(out is not None for out in request.outs):
            outs[:] = _items(self._given["out"])
        found: list[list[Word]] = []
        for array, each in zip([*request.inputs, *request.outputs], given + outs, strict=True):
            if array is None:
                found.append([])
            elif each:
                found.append([self.guards.word(each[1] + n) for n in range(2 * array.ndim)])
            else:
                axes = zip(array.shape, array.strides, strict=True)
                found.append([word for axis in axes for word in axis])
        return found

    def _define_attributes(self) -> None:
        for attribute in self._program.attributes:
            items = list(_items(self._given.get(attribute.name, (None, 0))))
            for param, given in zip(attribute.params, items * len(attribute.params), strict=False):
                example = self._request.call.values[param]
                is_fixed = not word_count(given[0])
                word = bits_of(example) if is_fixed else self._number(given, param.type)
                self._define(param, word)

    def _define_sizes(self, equations: Equations, arrays: list[list[Word]]) -> None:
        shapes: list[list[e.Param]] = []
        for number, example in enumerate(self._request.inputs):
            names = (f"input.{number}.extent.{axis}" for axis in range(example.ndim))
            shapes.append([e.Param(name, Type.INDEX, (0, SIZE)) for name in names])
            for param, word, extent in zip(
                shapes[-1], arrays[number][::2], example.shape, strict=True
            ):
                self.guards.limit(word, 0, SIZE)
                self._formulas.define(param, word, extent)
        for size, value in equations.solution(shapes).items():
            self._define(size, self._formulas(value))

    def _define(self, param: e.Param, word: Word) -> None:
        """A size or an attribute, which must be within the limits of the variant."""
        self._formulas.define(param, word, self._request.call.values[param])
        if limits := self._request.spec.values[params_of(self._program).index(param)]:
            self.guards.limit(word, *limits)

    def _extents(self, buffer: Buffer, example: Sequence[int], spec: ArraySpec) -> list[Word]:
        """Whether an extent is 0 is a part of the variant. With strides, so is whether it is 1."""
        extents = [self._formulas(self._specialised(extent)) for extent in buffer.shape]
        ranged = ranged_axes(self._program, buffer)
        elements: Word = 1
        for axis, (extent, length) in enumerate(zip(extents, example, strict=True)):
            least = 2 if (spec.strides or ranged) and axis not in ranged else 1
            self.guards.limit(extent, *(least, SIZE) if length >= least else (length, length))
            if length and buffer in self._program.outputs:
                elements = self.guards.compute(Opcode.MUL, elements, extent)
        self.guards.limit(elements, 1, SIZE)
        return extents

    def _test_strides(
        self,
        buffer: Buffer,
        example: Array | None,
        spec: ArraySpec,
        layout: Layout,
        shape: Sequence[Word],
        strides: Sequence[Word],
    ) -> None:
        if example is None or not example.size:
            return
        guards, item = self.guards, buffer.type.bytes
        for axis, rule in enumerate(spec.strides or ()):
            if rule.limits[0] != rule.limits[1]:
                elements = guards.compute(Opcode.SHIFT_RIGHT, strides[axis], item.bit_length() - 1)
                guards.limit(elements, *rule.limits)
                self._formulas.define(
                    stride_param(buffer, axis), elements, example.strides[axis] // item
                )
        for extent, stride, expected in zip(shape, strides, layout.strides, strict=True):
            if extent != 1:
                guards.equate(stride, guards.compute(Opcode.MUL, self._formulas(expected), item))
        if spec.strides is None:
            return
        # The axes keep their order in memory, without overlap, and no other becomes dense.
        ranged = ranged_axes(self._program, buffer)
        reach: Word = item
        for inner, outer in pairwise(moving_axes(example, ranged)):
            whole = guards.compute(Opcode.MUL, strides[inner], shape[inner])
            reach = guards.compute(
                Opcode.ADD, reach, guards.compute(Opcode.SUB, whole, strides[inner])
            )
            if spec.strides[outer].dense_on is not None:
                continue
            guards.limit(guards.compute(Opcode.SUB, strides[outer], reach), 0, _LARGEST)
            if inner in ranged:  # At length 1 it reaches nowhere, and a tie goes to the later axis.
                gap = guards.compute(Opcode.SUB, strides[outer], strides[inner])
                guards.limit(gap, int(outer in ranged and outer > inner), _LARGEST)
            if inner not in open_axes(ranged):
                guards.equate(guards.compute(Opcode.EQUAL, strides[outer], whole), 0)

    def _pass_scalar(self, slot: int, type: Type, given: Given) -> None:
        """A scalar input lies in a register. One that guards cannot convert is pinned."""
        guards, (value, position) = self.guards, given
        if (type.part.is_float and type.part.bytes < 4) or isinstance(value, np.complex64):
            for at in range(position, position + word_count(value)):
                guards.equate(guards.word(at), self._words[at])
            return
        parts = [self._number(given, type.part)]
        if type.is_complex:
            parts.append(guards.word(position + 1) if isinstance(value, complex) else 0)
        if type.part is Type.F32:
            parts = [guards.compute(Opcode.FLOAT_TO_F32, part) for part in parts]
        if type is Type.C64:
            high = guards.compute(Opcode.SHIFT_LEFT, parts[1], 32)
            parts = [guards.compute(Opcode.OR, parts[0], high)]
        # A word starts with its low bytes, so it is any narrower type too.
        guards.set_slot(slot, guards.compute(Opcode.ADDRESS, guards.array(parts)))

    def _number(self, given: Given, type: Type) -> Word:
        """A number, or the real part of one: as an `f64`, or as an integer that fits `type`."""
        guards, (value, position) = self.guards, given
        word: Word = guards.word(position)
        if isinstance(value, np.float32):
            return guards.compute(Opcode.F32_TO_FLOAT, word)
        if isinstance(value, float | complex):
            return word
        if isinstance(value, np.unsignedinteger):
            guards.limit(word, 0, _LARGEST)
        elif isinstance(value, np.integer) and (spare := 64 - 8 * value.itemsize):
            word = guards.compute(Opcode.SHIFT_LEFT, word, spare)
            word = guards.compute(Opcode.SHIFT_RIGHT, word, spare)
        if type.is_float:
            return guards.compute(Opcode.INTEGER_TO_FLOAT, word)
        guards.limit(word, *type.limits)
        return word


def _items(given: Given) -> Iterator[Given]:
    """Those of a tuple. Anything else is its own."""
    value, position = given
    for item in value if type(value) is tuple else (value,):
        yield item, position
        position += word_count(item)
