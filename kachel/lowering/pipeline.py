"""Runs a target's passes, one stage at a time. Each stage's text is parsed and verified by MLIR."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from struct import pack, unpack
from typing import Any

from kachel.dialect.context import parse
from kachel.dialect.reader import read
from kachel.dialect.writer import write
from kachel.errors import Fault, internal_errors
from kachel.hardware import Hardware
from kachel.hardware.tuned import Tuned
from kachel.ir.expr import Const, Param
from kachel.ir.kernel import Once
from kachel.ir.nodes import cached_property, deep_recursion
from kachel.ir.scalars import Number
from kachel.ir.variant import Variant
from kachel.lowering.codegen.frame import MemorySizes
from kachel.lowering.emit import Emitted, emit
from kachel.lowering.passes import PassManager, PassRecord
from kachel.lowering.report import build_plan
from kachel.lowering.target import Generated, Scheduled, Tilings, target_for
from kachel.lowering.transforms.refusals import check_levels, require_memory
from kachel.plan import Plan
from kachel.plan.origins import with_origins


class Lowering:
    """One variant of an op on its way to one machine. Each stage is computed when it is needed."""

    def __init__(self, variant: Variant, hardware: Hardware) -> None:
        self.variant, self.hardware, self.name = variant, hardware, variant.program.name
        self.target = target_for(hardware)

    @cached_property
    @deep_recursion()
    def _tile(self) -> tuple[PassManager, str, Emitted]:
        passes = PassManager(self.name)
        with passes.step("emit") as record:
            source = emit(self.variant, self.target)
            record.output = read(parse(text := write(source.kernel)))
            check_levels(record.output, self.hardware, source.places)
        return passes, text, source

    @cached_property
    @deep_recursion()
    def scheduled(self) -> tuple[PassManager, Scheduled]:
        earlier, _, source = self._tile
        passes = earlier.fork()
        return passes, self.target.schedule(passes, source)

    @cached_property
    @deep_recursion()
    def _linalg(self) -> tuple[PassManager, str]:
        passes = self.scheduled[0].fork()
        if legalise := self.scheduled[1].legalise:
            legalise(passes)
        with passes.step("reread") as record:
            record.output = read(parse(text := write(passes.kernel)))
        return passes, text

    @cached_property
    @deep_recursion()
    def _vector(self) -> tuple[PassManager, Generated]:
        passes = self._linalg[0].fork()
        return passes, self.target.generate(passes, self._tile[2], self.scheduled[1])

    @property
    def generated(self) -> Generated:
        return self._vector[1]

    def module(self, passes: PassManager | None = None) -> Any:
        """The `llvm` stage, in a context of its own."""
        text = self.generated.text
        with (passes or PassManager(self.name)).step("to-llvm"):
            self.target.to_llvm(module := parse(text))
        return module

    def text(self, stage: str) -> str:
        with internal_errors(self.name, stage):
            match stage:
                case "tile":
                    return self._tile[1]
                case "linalg":
                    return self._linalg[1]
                case "vector":
                    return self.generated.text
                case "llvm":
                    return with_origins(self.module(), self.generated.text)
            return self.target.assembly(self.module())

    def records(self) -> list[PassRecord]:
        """Of every pass, from the checked op to the `llvm` stage."""
        passes = self._vector[0].fork()
        module = self.module(passes)
        passes.records[-1].output = with_origins(module, self.generated.text)
        return passes.records

    @deep_recursion()
    def plan(self, params: Sequence[int] = ()) -> Plan:
        """With the values of the variant's `params` in one call, or else with typical ones."""
        values = dict(zip(self.variant.params, params, strict=False))
        written, scheduled = self._tile[0].kernel, self.scheduled[1]
        with internal_errors(self.name, "report"):
            plan = build_plan(written, scheduled.tile_sizes, scheduled.report(values), values)
        plan = replace(plan, attributes=dict(self._attributes(values)))
        if len(values) == len(self.variant.params):
            require_memory(plan, self.hardware, self.variant.program.where)
        return plan

    def _attributes(self, values: Mapping[Param, int]) -> Iterator[tuple[str, Number]]:
        """Those that are known. A call passes a float as its bits."""
        for name, value in self.variant.attributes.items():
            if isinstance(value, Const):
                yield name, value.value
            elif isinstance(value, Param) and value in values:
                bits = values[value]
                yield name, unpack("d", pack("q", bits))[0] if value.type.is_float else bits

    @deep_recursion()
    def tilings(self, example: Mapping[Param, Number]) -> Tilings:
        """`example` has the value of each size and attribute in one call."""
        earlier, _, source = self._tile
        return self.target.tilings(earlier.fork(), source, example)

    def with_schedule(self, scheduled: tuple[PassManager, Scheduled]) -> Lowering:
        """The same variant, carried on from one of the schedules of its `tilings`."""
        other = Lowering(self.variant, self.hardware)
        other._tile, other.scheduled = self._tile, scheduled
        return other

    @deep_recursion()
    def alternatives(self) -> list[Tuned]:
        """The tuning records of other plans, the most promising first."""
        if not (alternatives := self.scheduled[1].alternatives):
            raise ValueError(f"plans for {self.hardware.name} cannot be tuned")
        return alternatives()

    @property
    def has_prepare(self) -> bool:
        return any(isinstance(statement, Once) for statement in self._linalg[0].kernel.body)

    @property
    def memory(self) -> MemorySizes:
        assert self.generated.arena
        return self.generated.arena.memory

    @property
    def faults(self) -> tuple[Fault, ...]:
        _ = self.generated  # Generating code adds those of allocations.
        return tuple(self._tile[2].faults)
