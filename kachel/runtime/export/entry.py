"""The exported functions: they check their arguments, choose a variant and run it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from mlir import ir

from kachel.dsl import limits
from kachel.ir import expr as e
from kachel.lowering.codegen.frame import RUN
from kachel.lowering.pipeline import Lowering
from kachel.runtime.export.interface import Argument
from kachel.runtime.export.parameters import Carries, Parameter, parameters_of, shapes_symbol
from kachel.runtime.export.runner import LIBC, Status, SupportBuilder
from kachel.runtime.export.sizing import Sizing
from kachel.runtime.export.variants import Case
from kachel.runtime.jit.builder import I64, Operand

_MAX_BYTES = 2**62
_DOUBLE = Carries.VALUE, "double"


def entry_module(
    symbol: str, sizing: Sizing, cases: Sequence[Case], lowerings: Sequence[Lowering]
) -> str:
    """The whole module, in the LLVM dialect."""
    writer = _EntryBuilder(symbol, sizing)
    writer.define_shapes()
    writer.define_call(cases, lowerings)
    operations: dict[str, str] = {}
    for number, lowering in enumerate([sizing.lowering, *lowerings]):
        operations.update(_internalised(lowering.module(), f"variant{number}."))
    texts = [text for name, text in operations.items() if name not in LIBC]
    return "\n".join([*texts, writer.text()])


def _internalised(module: Any, prefix: str) -> Iterator[tuple[str, str]]:
    """The name and text of each operation, once all definitions are internal and prefixed."""
    internal = ir.Attribute.parse("#llvm.linkage<internal>", module.context)
    for op in module.body.operations:
        if op.operation.name != "llvm.func" or len(op.regions[0].blocks):
            name = ir.SymbolTable.get_symbol_name(op).value
            ir.SymbolTable.replace_all_symbol_uses(name, prefix + name, module.operation)
            ir.SymbolTable.set_symbol_name(op, prefix + name)
            op.attributes["linkage"] = internal
    for op in module.body.operations:
        yield ir.SymbolTable.get_symbol_name(op).value, op.operation.get_asm(use_local_scope=True)


class _EntryBuilder(SupportBuilder):
    def __init__(self, symbol: str, sizing: Sizing) -> None:
        super().__init__()
        self.symbol, self.sizing, self.interface = symbol, sizing, sizing.interface

    def define_shapes(self) -> None:
        with self.entry(shapes_symbol(self.symbol), with_data=False):
            for argument in self.interface.outputs:
                for axis, extent in enumerate(argument.shape):
                    self.given[Carries.SHAPE, argument][axis] = self.computed(extent)
            self.ret(Status.OK)

    def define_call(self, cases: Sequence[Case], lowerings: Sequence[Lowering]) -> None:
        with self.entry(self.symbol, with_data=True):
            for argument in self.interface.outputs:
                self.check_shape(argument)
            self.check_data()
            data = [self.given[Carries.DATA, argument] for argument in self.interface.arguments]
            for number, (case, lowering) in enumerate(zip(cases, lowerings, strict=True), 1):
                with self.when(self.is_case(case)):
                    params = [self.param(each) for each in lowering.variant.params]
                    self.run(f"variant{number}.{RUN}", lowering, data, params)
                    self.ret(Status.OK)
            self.fail(Status.VALUE_ERROR, f"{self.symbol} has no code for these sizes")

    @contextmanager
    def entry(self, name: str, *, with_data: bool) -> Iterator[None]:
        """Open a function, with a prologue that solves the sizes and checks the inputs' shapes."""
        parameters = parameters_of(self.interface, with_data=with_data)
        floats = [at for at, x in enumerate(parameters) if (x.carries, x.type) == _DOUBLE]
        with self.function(name, len(parameters) + 1, floats=floats) as (*values, self.context):
            pairs = list(zip(parameters, values, strict=True))
            self.given = {(each.carries, each.subject): value for each, value in pairs}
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

    def check_parameter(self, parameter: Parameter, value: I64) -> None:
        if parameter.carries is Carries.SHAPE:
            self.require(value, f"{self.symbol}: {parameter.name} is null")
        elif isinstance(parameter.subject, e.Param) and parameter.subject in self.sizing.ranges:
            self.check_range(parameter.subject, value)

    def check_range(self, param: e.Param, value: I64) -> None:
        low, high = self.sizing.ranges[param]
        message = f"{self.symbol}: {param.name} must be from {low} to {high}, not %lld"
        self.require(value.within(low, high), message, value)

    def check_extents(self, argument: Argument, extents: Sequence[I64], verb: str) -> None:
        for axis, extent in enumerate(extents):
            message = f"{self.subject(argument, axis)} {verb} %lld, which is not from 0 to 2**56"
            self.require(extent.within(0, limits.SIZE), message, extent)

    def find_sizes(self) -> None:
        extents: list[I64] = []
        for argument in self.interface.inputs:
            self.check_extents(argument, shape := self.shape(argument), "is")
            extents += shape
        attributes = [self.given[Carries.VALUE, param] for param in self.interface.attributes]
        self.results = self.stack(1 + len(self.sizing.results))
        self.run(f"variant0.{RUN}", self.sizing.lowering, [self.results], extents + attributes)

    def check_shape(self, argument: Argument) -> None:
        for axis, given in enumerate(self.shape(argument)):
            expected = self.computed(argument.shape[axis])
            message = f"{self.subject(argument, axis)} must be %lld, not %lld"
            self.require(given.equals(expected), message, expected, given)

    def check_data(self) -> None:
        spans: list[tuple[str, I64, I64]] = []
        for argument in sorted(self.interface.arguments, key=lambda each: each.is_written):
            name, type = argument.buffer.label, argument.buffer.type
            start, size = self.given[Carries.DATA, argument], self.value(type.bytes)
            for extent in self.shape(argument):
                max_extent = self.value(_MAX_BYTES) // (size + size.equals(0))
                self.require((extent > max_extent).equals(0), f"{self.symbol}: {name} is too large")
                size *= extent
            self.require((start > 0) | size.equals(0), f"{self.symbol}: {name} is null")
            is_aligned = (start & type.part.bytes - 1).equals(0)
            self.require(is_aligned, f"{self.symbol}: {name} is misaligned")
            for other, other_start, other_size in spans if argument.is_written else ():
                meet = (start < other_start + other_size) & (other_start < start + size)
                overlap = meet & (size > 0) & (other_size > 0)
                self.require(overlap.equals(0), f"{self.symbol}: {name} overlaps {other}")
            spans.append((name, start, size))

    def is_case(self, case: Case) -> I64:
        tests = [self.computed(param).within(*each) for param, each in case.box.items()]
        for extent, is_empty in case.empty.items():
            tests.append(self.computed(extent).within(*(0, 0) if is_empty else (1, limits.SIZE)))
        return reduce(I64.__and__, tests, self.value(1))

    def param(self, param: e.Param) -> Operand:
        """The slot for a variant's param: a dynamic value, or the bits of a float."""
        if param.type.is_float:
            return self.given[Carries.VALUE, param]
        return self.computed(next(x for x in self.interface.dynamic if x.name == param.name))

    def shape(self, argument: Argument) -> list[I64]:
        return [self.given[Carries.SHAPE, argument][axis] for axis in range(len(argument.shape))]

    def computed(self, value: e.Expr) -> I64:
        if (number := e.known(value)) is not None:
            return self.value(number)
        return self.results[self.sizing.results.index(value)]

    def subject(self, argument: Argument, axis: int) -> str:
        return f"{self.symbol}: axis {axis} of {argument.buffer.label}"
