"""The compiled variants of one op."""

from __future__ import annotations

import inspect
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from kachel.dsl.origin import Origin
from kachel.errors import internal_errors
from kachel.hardware import Hardware, for_host
from kachel.ir.program import Program
from kachel.runtime import cache
from kachel.runtime.jit.code import code_for, compiles
from kachel.runtime.jit.kernel import Kernel, build_kernel
from kachel.runtime.specialise import Form, Limits, params_of, variant_of

if TYPE_CHECKING:
    from kachel.lowering.pipeline import Lowering
    from kachel.runtime.gpu.loader import Kernels

K = TypeVar("K")

MAX_KERNELS = 128
MAX_INSPECTED = 4
VALUES_BEFORE_WARNING = 8


class RecompileWarning(UserWarning):
    """An op has been compiled for many values of a size that is not declared `dynamic`."""


def lower(program: Program, form: Form, hardware: Hardware) -> Lowering:
    from kachel.lowering.pipeline import Lowering

    return Lowering(variant_of(program, form), hardware)


class Compiler:
    """Keeps the kernels that were used last. An op shares it with those bound from it."""

    def __init__(self, origin: Origin, hardware: Hardware, warn: bool) -> None:
        self._origin, self._hardware, self._warn = origin, hardware, warn
        self._kernels: OrderedDict[Form, Kernel] = OrderedDict()
        self._on_gpu: OrderedDict[Form, Kernels] = OrderedDict()
        self._simulated: OrderedDict[Form, Kernels] = OrderedDict()
        self._inspected: deque[tuple[Form, Lowering]] = deque(maxlen=MAX_INSPECTED)
        self._constants: defaultdict[str, set[Limits | None]] = defaultdict(set)

    @compiles
    def inspect(self, program: Program, form: Form) -> Lowering:
        """The lowering for the description itself. A call that follows does not plan again."""
        lowering = self._lowering(program, form, self._hardware)
        if (form, lowering) not in self._inspected:
            self._inspected.append((form, lowering))
        return lowering

    @compiles
    def cycles(self, program: Program, form: Form, params: Sequence[int]) -> int:
        key = "cycles", *self._key(program, form, self._hardware), params
        return cache.remembered(key, lambda: self.inspect(program, form).plan(params).cycles)

    def _key(self, program: Program, form: Form, hardware: Hardware) -> cache.Key:
        """All that a `Lowering` is made from."""
        types = [buffer.type for buffer in program.inputs]
        variant = program.name, types, form.values, form.arrays, sorted(form.bound)
        return self._origin, variant, hardware.to_dict()

    def _lowering(self, program: Program, form: Form, hardware: Hardware) -> Lowering:
        known = dict(self._inspected).get(form)
        return known if known and known.hardware == hardware else lower(program, form, hardware)

    def kernel(self, program: Program, form: Form) -> Kernel:
        return self._kept(self._kernels, program, form, self._for_cpu)

    def for_gpu(self, program: Program, form: Form, *, is_simulated: bool) -> Kernels:
        """Their code is PTX, or the `vector` stage for the simulator."""
        if is_simulated:
            return self._kept(self._simulated, program, form, self._for_simulator)
        return self._kept(self._on_gpu, program, form, self._for_driver)

    def _for_cpu(self, program: Program, form: Form) -> Kernel:
        hardware = for_host(self._hardware)
        with internal_errors(program.name, "llvm"):
            code = code_for(
                ("kernel", *self._key(program, form, hardware)),
                lambda: build_kernel(self._lowering(program, form, hardware)),
            )
        return Kernel(program, code)

    def _for_driver(self, program: Program, form: Form) -> Kernels:
        from kachel.runtime.gpu.loader import GpuError, Kernels

        def build() -> Kernels:
            from kachel.lowering.gpu.ptx import missing_from

            lowering = self.inspect(program, form)
            if missing := missing_from(ptx := lowering.text("asm")):
                raise GpuError(
                    f"{', '.join(missing)} on a GPU needs NVIDIA's libdevice: install Kachel's "
                    "extra `gpu`, or set CUDA_HOME to a CUDA toolkit"
                )
            return Kernels(ptx, lowering.generated.manifest)

        return cache.remembered(("ptx", *self._key(program, form, self._hardware)), build)

    def _for_simulator(self, program: Program, form: Form) -> Kernels:
        from kachel.runtime.gpu.loader import Kernels

        lowering = self.inspect(program, form)
        return Kernels(lowering.text("vector"), lowering.generated.manifest)

    def _kept(
        self,
        kept: OrderedDict[Form, K],
        program: Program,
        form: Form,
        build: Callable[[Program, Form], K],
    ) -> K:
        with suppress(KeyError):
            kept.move_to_end(form)
            return kept[form]

        @compiles
        def add() -> tuple[K, str | None]:
            if form in kept:
                return kept[form], None
            kept[form] = kernel = build(program, form)
            if len(kept) > MAX_KERNELS:
                kept.popitem(last=False)
            return kernel, self._count_constants(program, form) if self._warn else None

        kernel, warning = add()
        if warning:
            warnings.warn(warning, RecompileWarning, stacklevel=_frames_in_runtime())
        return kernel

    def _count_constants(self, program: Program, form: Form) -> str | None:
        """The text of a `RecompileWarning`, if it is time for one."""
        for param, limits in zip(params_of(program), form.values, strict=True):
            if param not in program.dynamic:
                self._constants[param.name].add(limits)
        varied = [n for n, seen in self._constants.items() if len(seen) >= VALUES_BEFORE_WARNING]
        if not varied:
            return None
        self._warn = False
        names = ", ".join(dict.fromkeys(name.partition(".")[0] for name in varied))
        return (
            f"{program.name} keeps recompiling, for {VALUES_BEFORE_WARNING} values of {names} "
            f"so far; add the line `dynamic {names}` to it"
        )


def _frames_in_runtime() -> int:
    """The `stacklevel`, for the caller of this, of the code that called the op."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("kachel.runtime."):
        level, frame = level + 1, frame.f_back
    return level
