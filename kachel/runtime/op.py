"""The object that users call."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from kachel import hardware as descriptions
from kachel.dsl.binding import bind_call
from kachel.dsl.module import Definition, load_module, parse_module
from kachel.dsl.program import Call
from kachel.hardware import Hardware
from kachel.lowering.frame import Slot
from kachel.runtime import compiler, memory
from kachel.runtime.arrays import checked_outs, copy_of, is_usable
from kachel.runtime.kernel import Kernel
from kachel.runtime.memory import Array
from kachel.runtime.results import result_of
from kachel.runtime.specialise import Form, form_of

if TYPE_CHECKING:
    from kachel.lowering.pipeline import Lowering
    from kachel.lowering.plan import Plan

Target = str | os.PathLike[str] | Hardware
STAGES = ("tile", "linalg", "vector", "llvm", "asm")


def compile(
    source: str, name: str | None = None, hardware: Target = "host", *, warn: bool = True
) -> Op:
    """Check a source and return its op. `name` picks among several.

    Code is generated when the op is first called. With `warn=False` it may be generated for any
    number of sizes without a `RecompileWarning`.
    """
    if not isinstance(source, str):
        raise TypeError(f"source must be a str, not {type(source).__name__}; `load` takes a path")
    return Op(parse_module(source).op(name), hardware, warn=warn)


def load(
    path: str | os.PathLike[str],
    name: str | None = None,
    hardware: Target = "host",
    *,
    warn: bool = True,
) -> Op:
    """Like `compile`, for a `.tile` file."""
    return Op(load_module(path).op(name), hardware, warn=warn)


class _Request(NamedTuple):
    """The checked arguments of a call."""

    call: Call
    outs: list[Array | None]
    arrays: list[Array | None]
    """What compiled code takes: the inputs, then the outputs, with None for one to allocate."""
    form: Form
    params: list[int]


class Op:
    """An op, for one hardware description. Call it with NumPy arrays, then attributes by name."""

    def __init__(self, definition: Definition, hardware: Target = "host", *, warn: bool = True):
        self.definition = definition
        self.name = definition.name
        self.hardware = descriptions.load(hardware)
        self._compiler = compiler.Compiler(self.hardware, warn)
        self._start({})

    def _start(self, bound: Mapping[str, Any]) -> None:
        self._bound = bound
        self._bound_inputs = frozenset(bound).intersection(self.definition.input_names)
        self._free_inputs = [name for name in self.definition.input_names if name not in bound]
        self._held: WeakKeyDictionary[Kernel, Array] = WeakKeyDictionary()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the op. `out=` takes an array, or a tuple with an array or None for each output."""
        return self._call_slowly(args, kwargs)

    def bind(self, /, **arguments: Any) -> Op:
        """This op with copies of some arguments fixed. Work on them alone is done only once."""
        for name in arguments:
            if name not in self.__signature__.parameters:
                raise TypeError(f"{self.name} has no argument {name!r} to bind")
        copies = {
            name: copy_of(value) if isinstance(value, np.ndarray) else copy.deepcopy(value)
            for name, value in arguments.items()
        }
        op = copy.copy(self)
        op._start({**self._bound, **copies})
        return op

    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same result, evaluated by NumPy with no MLIR."""
        from kachel.dsl.evaluator import evaluate

        call, outs = self._bind_call(args, kwargs)
        return _deliver(call, list(evaluate(call)), outs)

    def check(self, /, *args: Any, **kwargs: Any) -> float:
        """Run the op and its reference, and raise an `AssertionError` if they disagree.

        Returns the largest error, relative to the largest output.
        """
        from kachel.dsl.compare import check_outputs

        result = self(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        return check_outputs(self._bind_call(args, kwargs)[0], [np.asarray(x) for x in outputs])

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The tiles, buffers and shares of the cores that these arguments get."""
        with compiler.lock:
            return self._lower(args, kwargs).plan

    def ir(self, /, *args: Any, stage: str = "linalg", **kwargs: Any) -> str:
        """The code for these arguments at a stage: tile, linalg, vector, llvm or asm."""
        from kachel.runtime.engine import assembly

        if stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(STAGES)}, not {stage!r}")
        with compiler.lock:
            lowering = self._lower(args, kwargs)
            if stage == "asm":
                return assembly(lowering.module(), self.hardware)
            return lowering.text(stage)

    def passes(self, /, *args: Any, **kwargs: Any) -> list[tuple[str, str]]:
        """The name of each pass, in order, with the code that it leaves."""
        with compiler.lock:
            return self._lower(args, kwargs).passes()

    @property
    def __signature__(self) -> inspect.Signature:
        parameters = self.definition.signature.parameters.values()
        return inspect.Signature([each for each in parameters if each.name not in self._bound])

    def __repr__(self) -> str:
        return f"<kachel op {self.name}{self.__signature__} for {self.hardware.name}>"

    def _bind_call(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Call, list[Array | None]]:
        if len(args) > len(self._free_inputs):
            raise TypeError(
                f"{self.name} takes {len(self._free_inputs)} inputs "
                f"({', '.join(self._free_inputs)}), not {len(args)}; attributes go by name"
            )
        named = {**self._bound, **dict(zip(self._free_inputs, args, strict=False))}
        for name in named.keys() & kwargs.keys():
            reason = "is already bound" if name in self._bound else "was given twice"
            raise TypeError(f"{self.name}: the argument {name!r} {reason}")
        named.update(kwargs)
        out = named.pop("out", None)
        call = bind_call(self.definition, (), named)
        return call, checked_outs(call, out, [named[name] for name in self.definition.input_names])

    def _request(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _Request:
        call, outs = self._bind_call(args, kwargs)
        arrays: list[Array | None] = [x if is_usable(x) else copy_of(x) for x in call.arrays]
        arrays += [out if out is not None and is_usable(out) else None for out in outs]
        return _Request(call, outs, arrays, *form_of(call, arrays, self._bound_inputs))

    def _lower(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Lowering:
        request = self._request(args, kwargs)
        return compiler.lower(request.call.program, request.form, self.hardware)

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, outs, arrays, form, params = self._request(args, kwargs)
        inputs = [x for x in arrays[: len(call.arrays)] if x is not None]
        outputs = [
            memory.empty(shape, buffer.type.dtype) if array is None else array
            for array, shape, buffer in zip(
                arrays[len(inputs) :], call.output_shapes, call.program.outputs, strict=True
            )
        ]
        kernel = self._compiler.kernel(call.program, form)
        frame = kernel.frame([*inputs, *outputs], params)
        if kernel not in self._held:
            self._held.setdefault(kernel, kernel.prepare(frame))
        held = self._held[kernel]
        frame[Slot.HELD] = memory.address(held)
        kernel.run(frame)
        return _deliver(call, outputs, outs)


def _deliver(call: Call, outputs: list[Array], outs: list[Array | None]) -> Any:
    for number, out in enumerate(outs):
        if out is not None and out is not outputs[number]:
            out[...] = outputs[number]
            outputs[number] = out
    return result_of(call.program, outputs)
