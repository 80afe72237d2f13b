"""The compiled variants of one op."""

from __future__ import annotations

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from kachel.dsl.origin import Origin
from kachel.dsl.printing import prints_of
from kachel.errors import Fault, internal_errors
from kachel.hardware import Hardware, for_host
from kachel.ir.program import Program
from kachel.lowering.codegen.frame import POLL, PREPARE, RUN, MemorySizes
from kachel.runtime import cache
from kachel.runtime.jit.code import Build, Code, code_for, compiles
from kachel.runtime.specialise import Limits, VariantSpec, params_of, variant_of
from kachel.runtime.tables import BoundedTable

if TYPE_CHECKING:
    from kachel.lowering.pipeline import Lowering

K = TypeVar("K")
Metadata = tuple[MemorySizes, tuple[Fault, ...], bool]

MAX_KERNELS = 128
MAX_INSPECTED = 4
VALUES_BEFORE_WARNING = 8
_MAX_BRIEF_FLOPS = 20_000
"""A kernel this short keeps the GIL."""


class RecompileWarning(UserWarning):
    """An op has been compiled for many values of a size that is not declared `dynamic`."""


class HostKernel:
    """The machine code of one variant, for the host."""

    def __init__(self, program: Program, code: Code[Metadata]) -> None:
        self.program, self._code = program, code
        self.address, self.prepare = code.addresses[RUN], code.addresses.get(PREPARE)
        self.memory, self.faults, self.is_brief = code.metadata
        self.prints = bool(prints_of(program))


def lower(program: Program, spec: VariantSpec, hardware: Hardware) -> Lowering:
    from kachel.lowering.pipeline import Lowering

    return Lowering(variant_of(program, spec), hardware)


class Compiler:
    """An LRU cache of an op's compiled variants. The ops made by `bind` share it."""

    def __init__(self, origin: Origin, hardware: Hardware, warn: bool) -> None:
        self._origin, self.hardware, self._warn = origin, hardware, warn
        self._kernels = BoundedTable[tuple[object, VariantSpec], Any](MAX_KERNELS)
        self._inspected = BoundedTable[VariantSpec, "Lowering"](MAX_INSPECTED)
        self._constants: defaultdict[tuple[str, str], set[Limits | None]] = defaultdict(set)

    @compiles
    def inspect(self, program: Program, spec: VariantSpec) -> Lowering:
        """The lowering for the description itself. A call that follows does not plan again."""
        self._inspected.add(spec, lowering := self._lowering(program, spec, self.hardware))
        return lowering

    @compiles
    def cycles(self, program: Program, spec: VariantSpec, params: Sequence[int]) -> int:
        key = "cycles", *self.cache_key(program, spec, self.hardware), params
        return cache.memoised(key, lambda: self.inspect(program, spec).plan(params).cycles)

    def cache_key(self, program: Program, spec: VariantSpec, hardware: Hardware) -> cache.Key:
        """For the disk cache: everything that a `Lowering` depends on."""
        arguments = [(x.name, x.type, len(x.shape)) for x in program.inputs + program.outputs]
        variant = program.name, arguments, spec.values, spec.arrays, sorted(spec.bound)
        return self._origin, variant, hardware.to_dict()

    def _lowering(self, program: Program, spec: VariantSpec, hardware: Hardware) -> Lowering:
        known = self._inspected.get(spec)
        return known if known and known.hardware == hardware else lower(program, spec, hardware)

    def kernel(self, program: Program, spec: VariantSpec) -> HostKernel:
        return self.compiled(Compiler._for_host, program, spec)

    def _for_host(self, program: Program, spec: VariantSpec) -> HostKernel:
        hardware = for_host(self.hardware)

        def build() -> Build[Metadata]:
            lowering = self._lowering(program, spec, hardware)
            module, may_be_long = lowering.module(), f"@{POLL}(" in lowering.text("vector")
            is_brief = not may_be_long and lowering.plan().flops <= _MAX_BRIEF_FLOPS
            functions = (RUN, PREPARE) if lowering.has_prepare else (RUN,)
            return module, functions, (lowering.memory, lowering.faults, is_brief)

        with internal_errors(program.name, "llvm"):
            code = code_for(("kernel", *self.cache_key(program, spec, hardware)), build)
        return HostKernel(program, code)

    def compiled(
        self,
        build: Callable[[Compiler, Program, VariantSpec], K],
        program: Program,
        spec: VariantSpec,
    ) -> K:
        """What `build` makes of this variant. It runs only if that is not in the table."""
        key = build, spec
        with suppress(KeyError):
            self._kernels.move_to_end(key)
            kernel: K = self._kernels[key]
            return kernel

        @compiles
        def add() -> tuple[K, str | None]:
            if key in self._kernels:
                return self._kernels[key], None
            self._kernels.add(key, kernel := build(self, program, spec))
            return kernel, self._count_constants(program, spec) if self._warn else None

        kernel, warning = add()
        if warning:
            warnings.warn(warning, RecompileWarning, stacklevel=_frames_in_runtime())
        return kernel

    def _count_constants(self, program: Program, spec: VariantSpec) -> str | None:
        """The text of a `RecompileWarning`, if it is time for one."""
        for param, limits in zip(params_of(program), spec.values, strict=True):
            if param not in program.dynamic:
                self._constants[param.label, param.name].add(limits)
        varied = [n for n, seen in self._constants.items() if len(seen) >= VALUES_BEFORE_WARNING]
        if not varied:
            return None
        self._warn = False
        names = ", ".join(dict.fromkeys(label for label, _ in varied))
        return (
            f"{program.name} keeps recompiling, for {VALUES_BEFORE_WARNING} values of {names} "
            f"so far; add the line `dynamic {names}` to it"
        )


def _frames_in_runtime() -> int:
    """The `stacklevel` that attributes a warning to the code that called the op."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("kachel.runtime."):
        level, frame = level + 1, frame.f_back
    return level
