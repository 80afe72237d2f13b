"""The exported functions: they check their arguments, choose a variant and run it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from kachel.dsl import limits
from kachel.ir import expr as e
from kachel.lowering.pipeline import Lowering
from kachel.runtime.export import symbols
from kachel.runtime.export.interface import Argument
from kachel.runtime.export.parameters import Parameter, Passes, parameters_of, shapes_symbol
from kachel.runtime.export.runner import LIBC, Runner, Status
from kachel.runtime.export.sizing import Sizing
from kachel.runtime.export.variants import Case
from kachel.runtime.jit.builder import Operand, Value

_MAX_BYTES = 2**62


def entry_module(
    symbol: str, sizing: Sizing, cases: Sequence[Case], lowerings: Sequence[Lowering]
) -> str:
    """The whole module, in the LLVM dialect."""
    writer = _Writer(symbol, sizing)
    writer.define_shapes()
    writer.define_call(cases, lowerings)
    return "\n".join([*symbols.joined([sizing.lowering, *lowerings], list(LIBC)), writer.text()])


class _Writer(Runner):
    def __init__(self, symbol: str, sizing: Sizing) -> None:
        super().__init__()
        self.symbol, self.sizing, self.interface = symbol, sizing, sizing.interface

    def define_shapes(self) -> None:
        with self.entry(shapes_symbol(self.symbol), with_data=False):
            for argument in self.interface.outputs:
                for axis, extent in enumerate(argument.shape):
                    self.given[Passes.SHAPE, argument][axis] = self.computed(extent)
            self.give(Status.OK)

    def define_call(self, cases: Sequence[Case], lowerings: Sequence[Lowering]) -> None:
        with self.entry(self.symbol, with_data=True):
            for argument in self.interface.outputs:
                self.check_shape(argument)
            self.check_data()
            data = [self.given[Passes.DATA, argument] for argument in self.interface.arguments]
            for number, (case, lowering) in enumerate(zip(cases, lowerings, strict=True), 1):
                with self.when(self.is_case(case)):
                    params = [self.param(each) for each in lowering.variant.params]
                    function = symbols.run_of(number)
                    self.run(function, [*data, *params], lowering.memory, lowering.faults)
                    self.give(Status.OK)
            self.fail(Status.VALUE_ERROR, f"{self.symbol} has no code for these sizes")

    @contextmanager
    def entry(self, name: str, *, with_data: bool) -> Iterator[None]:
        """A function whose sizes are worked out, and whose inputs' shapes agree with them."""
        parameters = parameters_of(self.interface, with_data=with_data)
        kinds = [(each.passes, each.type) for each in parameters]
        floats = [at for at, kind in enumerate(kinds) if kind == (Passes.VALUE, "double")]
        with self.function(name, len(parameters) + 1, floats=floats) as (*values, self.context):
            pairs = list(zip(parameters, values, strict=True))
            self.given = {(each.passes, each.subject): value for each, value in pairs}
            for parameter, value in pairs:
                self.check_parameter(parameter, value)
            self.find_sizes()
            for argument in self.interface.inputs:
                self.check_shape(argument)
            for param in self.interface.dynamic:
                self.check_range(param, self.computed(param))
            for argument in self.interface.outputs:
                self.check_extents(argument, list(map(self.computed, argument.shape)), "would be")
            yield

    def check_parameter(self, parameter: Parameter, value: Value) -> None:
        if parameter.passes is Passes.SHAPE:
            self.require(value, f"{self.symbol}: {parameter.name} is null")
        elif isinstance(parameter.subject, e.Param) and parameter.subject in self.sizing.ranges:
            self.check_range(parameter.subject, value)

    def check_range(self, param: e.Param, value: Value) -> None:
        low, high = self.sizing.ranges[param]
        message = f"{self.symbol}: {param.label} must be from {low} to {high}, not %lld"
        self.require(value.within(low, high), message, value)

    def check_extents(self, argument: Argument, extents: Sequence[Value], verb: str) -> None:
        for axis, extent in enumerate(extents):
            message = f"{self.subject(argument, axis)} {verb} %lld, which is not from 0 to 2**56"
            self.require(extent.within(0, limits.SIZE), message, extent)

    def find_sizes(self) -> None:
        extents: list[Value] = []
        for argument in self.interface.inputs:
            self.check_extents(argument, shape := self.shape(argument), "is")
            extents += shape
        attributes = [self.given[Passes.VALUE, param] for param in self.interface.attributes]
        self.results, lowering = self.stack(1 + len(self.sizing.results)), self.sizing.lowering
        arguments = [self.results, *extents, *attributes]
        self.run(symbols.run_of(0), arguments, lowering.memory, lowering.faults)

    def check_shape(self, argument: Argument) -> None:
        for axis, given in enumerate(self.shape(argument)):
            expected = self.computed(argument.shape[axis])
            message = f"{self.subject(argument, axis)} must be %lld, not %lld"
            self.require(given.equals(expected), message, expected, given)

    def check_data(self) -> None:
        spans: list[tuple[str, Value, Value]] = []
        for argument in self.interface.arguments:
            name, element = argument.buffer.label, argument.buffer.type.bytes
            start, size = self.given[Passes.DATA, argument], self.value(element)
            for extent in self.shape(argument):
                room = self.value(_MAX_BYTES) // (size + size.equals(0))
                self.require((extent > room).equals(0), f"{self.symbol}: {name} is too large")
                size *= extent
            self.require((start > 0) | size.equals(0), f"{self.symbol}: {name} is null")
            self.require((start & element - 1).equals(0), f"{self.symbol}: {name} is misaligned")
            for other, other_start, other_size in (
                spans if argument in self.interface.outputs else ()
            ):
                meet = (start < other_start + other_size) & (other_start < start + size)
                overlap = meet & (size > 0) & (other_size > 0)
                self.require(overlap.equals(0), f"{self.symbol}: {name} overlaps {other}")
            spans.append((name, start, size))

    def is_case(self, case: Case) -> Value:
        tests = [self.computed(param).within(*each) for param, each in case.box.items()]
        for extent, is_empty in case.empty.items():
            tests.append(self.computed(extent).within(*(0, 0) if is_empty else (1, limits.SIZE)))
        return reduce(Value.__and__, tests, self.value(1))

    def param(self, param: e.Param) -> Operand:
        """The slot for a variant's param: a dynamic value, or the bits of a float."""
        if param.type.is_float:
            return self.given[Passes.VALUE, param]
        return self.computed(next(x for x in self.interface.dynamic if x.name == param.name))

    def shape(self, argument: Argument) -> list[Value]:
        return [self.given[Passes.SHAPE, argument][axis] for axis in range(len(argument.shape))]

    def computed(self, value: e.Expr) -> Value:
        if (number := e.known(value)) is not None:
            return self.value(number)
        return self.results[self.sizing.results.index(value)]

    def subject(self, argument: Argument, axis: int) -> str:
        return f"{self.symbol}: axis {axis} of {argument.buffer.label}"
