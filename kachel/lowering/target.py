"""What the pipeline asks of a kind of machine. Each folder with a `target.py` implements it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

from kachel.errors import CompileError, NoTilingFunctionError
from kachel.hardware import Hardware
from kachel.hardware.tuned import Tuned
from kachel.ir.expr import Param
from kachel.ir.program import Body
from kachel.ir.scalars import Number
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.codegen import llvm
from kachel.lowering.codegen.arena import Arena, lay_out
from kachel.lowering.codegen.flatten import flatten
from kachel.lowering.codegen.polls import insert_polls
from kachel.lowering.codegen.streaming import stream_stores
from kachel.lowering.codegen.to_llvm import to_llvm
from kachel.lowering.codegen.unroll import unroll
from kachel.lowering.codegen.vectorise import vectorise
from kachel.lowering.emit import Emitted, Scope
from kachel.lowering.passes import PassManager
from kachel.lowering.report import Report
from kachel.lowering.transforms.tile_sizes import Solution
from kachel.plan.header import Field


@dataclass(frozen=True)
class Scheduled:
    """What a target's passes decided."""

    tile_sizes: Solution
    report: Callable[[Sizes], Report]
    """The target's part of the plan, given the dynamic sizes of a call."""
    alternatives: Callable[[], list[Tuned]] | None = None
    """The tuning records of other plans, the most promising first. None if it cannot be tuned."""
    legalise: Callable[[PassManager], None] | None = None
    """Runs the passes that are left before the `linalg` stage. A plan does not wait for them."""


class Tilings(Protocol):
    """The kernels that a tiling function plans. `data` has its struct's numbers, by name."""

    @property
    def fields(self) -> Mapping[str, Field]: ...

    def header(self) -> str: ...

    def solution(self, data: Mapping[str, Number]) -> object:
        """Raises a `ValueError` if the numbers are no valid plan."""

    def schedule(self, data: Mapping[str, Number]) -> tuple[PassManager, Scheduled]: ...


@dataclass(frozen=True)
class Generated:
    """The `vector` stage, and what its caller must know."""

    text: str
    arena: Arena | None = None
    """The workspace of code for a CPU."""
    manifest: dict[str, Any] = field(default_factory=dict)
    """How to launch code for a device."""


class Target(ABC):
    """Only `schedule` is required. The other methods default to generating code for a CPU."""

    assembly_suffix = "s"
    why_no_object_file: str | None = None
    """The message that refuses an export to C. `{}` stands for the description's name."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware

    def before_narrowing(self, body: Body, scope: Scope) -> Body:
        """Rewrite the statements of the checked op, while its integers are 64-bit."""
        return body

    def before_emitting(self, body: Body, scope: Scope) -> Body:
        """The same, once they are narrowed."""
        return body

    @abstractmethod
    def schedule(self, passes: PassManager, source: Emitted) -> Scheduled:
        """Run the passes that make every choice in the plan, starting from the `tile` stage."""

    def tilings(
        self, passes: PassManager, source: Emitted, example: Mapping[Param, Number]
    ) -> Tilings:
        """Like `schedule`, with the choices that depend on the variant's `params` left open."""
        raise NoTilingFunctionError(f"plans for {self.hardware.name} have no tiling function")

    def generate(self, passes: PassManager, source: Emitted, scheduled: Scheduled) -> Generated:
        arena = lay_out(passes.kernel, scheduled.tile_sizes.allocations(), self.hardware.chooser)
        passes.run("flatten", flatten)
        passes.run("stream-stores", stream_stores, self.hardware)
        passes.run("unroll", unroll, self.hardware.chooser)
        passes.run("insert-polls", insert_polls)
        with passes.step("vectorise") as record:
            record.output = text = vectorise(
                passes.kernel, arena, self.hardware.isa, source.out_of_memory
            )
        return Generated(text, arena)

    def to_llvm(self, module: Any) -> None:
        """Convert a module of the `vector` stage in place."""
        to_llvm(module, self.hardware.isa)

    def assembly(self, module: Any) -> str:
        return llvm.assembly(module, self.hardware.isa)


def target_for(hardware: Hardware) -> Target:
    """Imports the folder that the description names, and no other target's."""
    package = f"kachel.lowering.{hardware.target}"
    spec = find_spec(package)
    if not (spec and spec.submodule_search_locations and find_spec(f"{package}.target")):
        raise CompileError(f"{hardware.name} names the target {hardware.target}, which is unknown")
    target: Target = import_module(f"{package}.target").TARGET(hardware)
    return target
