"""The object that users call."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable, Mapping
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
from kachel.runtime.entry import shared_entry
from kachel.runtime.kernel import Kernel
from kachel.runtime.memory import Array
from kachel.runtime.record import MOST_SLOTS, Record, record_of
from kachel.runtime.results import result_of
from kachel.runtime.specialise import Form, form_of

if TYPE_CHECKING:
    from kachel.lowering.pipeline import Lowering
    from kachel.lowering.plan import Plan

Target = str | os.PathLike[str] | Hardware
STAGES = ("tile", "linalg", "vector", "llvm", "asm")
MOST_RECORDS = 1024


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
        parameters = self.__signature__.parameters.values()
        self._positional = [each.name for each in parameters if each.kind != each.KEYWORD_ONLY]
        self._held: WeakKeyDictionary[Kernel, Array] = WeakKeyDictionary()
        self._records: dict[bytes, Record] = {}
        self._repeat: Callable[..., Any] = _no_record

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the op. `out=` takes an array, or a tuple with an array or None for each output."""
        result = self._repeat(args, kwargs)
        return self._call_slowly(args, kwargs) if result is None else result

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
        with compiler.compiling():
            return self._lower(args, kwargs).plan

    def ir(self, /, *args: Any, stage: str = "linalg", **kwargs: Any) -> str:
        """The code for these arguments at a stage: tile, linalg, vector, llvm or asm."""
        from kachel.runtime.engine import assembly

        if stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(STAGES)}, not {stage!r}")
        with compiler.compiling():
            lowering = self._lower(args, kwargs)
            if stage == "asm":
                return assembly(lowering.module(), self.hardware)
            return lowering.text(stage)

    def passes(self, /, *args: Any, **kwargs: Any) -> list[tuple[str, str]]:
        """The name of each pass, in order, with the code that it leaves."""
        with compiler.compiling():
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
        if len(args) > len(self._positional):
            takes = f"{len(self._positional)} by position ({', '.join(self._positional)})"
            raise TypeError(f"{self.name}: too many arguments: it takes {takes}, not {len(args)}")
        named = {**self._bound, **dict(zip(self._positional, args, strict=False))}
        for name in named.keys() & kwargs.keys():
            reason = "is already bound" if name in self._bound else "is given twice"
            raise TypeError(f"{self.name}: the argument {name!r} {reason}")
        named.update(kwargs)
        out = None if "out" in self.definition.signature.parameters else named.pop("out", None)
        call = bind_call(self.definition, (), named)
        return call, checked_outs(call, out, list(map(named.get, self.definition.input_names)))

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
        kernel = self._compiler.kernel(call.program, form)
        entry = shared_entry()
        # Taken before the frame is, so that a change in the threads leaves no stale record.
        key = entry.fingerprint(args, kwargs) if entry else None
        inputs = [x for x in arrays[: len(call.arrays)] if x is not None]
        outputs = [
            memory.empty(shape, buffer.type.dtype) if array is None else array
            for array, shape, buffer in zip(
                arrays[len(inputs) :], call.output_shapes, call.program.outputs, strict=True
            )
        ]
        used = [*inputs, *outputs]
        frame = kernel.frame(used, params)
        if kernel not in self._held:
            self._held.setdefault(kernel, kernel.prepare(frame))
        held = self._held[kernel]
        frame[Slot.HELD] = memory.address(held)
        kernel.run(frame)

        positions = self._positions(args, kwargs, used, outs)
        if entry and key and positions is not None and len(frame) <= MOST_SLOTS:
            alive = held, tuple(kwargs)
            self._remember(key, record_of(kernel, frame, used, positions, alive))
            if self._repeat is _no_record:
                self._repeat = entry.over(self._records)
        return _deliver(call, outputs, outs)

    def _positions(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        used: list[Array],
        outs: list[Array | None],
    ) -> dict[int, int] | None:
        """For `record_of`. None unless the arrays given are just those that the kernel used."""
        names = self.definition.input_names
        numbers, given = [], []
        for name, value in (*zip(self._positional, args, strict=False), *kwargs.items()):
            given += _arrays_in(value)
            if name in names and isinstance(value, np.ndarray):
                numbers.append(names.index(name))
            elif name == "out":
                numbers += [len(names) + n for n, out in enumerate(outs) if out is not None]
        if list(map(id, given)) != [id(used[number]) for number in numbers]:
            return None
        return {number: position for position, number in enumerate(numbers)}

    def _remember(self, key: bytes, record: Record) -> None:
        if len(self._records) >= MOST_RECORDS:
            for oldest in list(self._records)[: MOST_RECORDS // 4]:
                self._records.pop(oldest, None)
        self._records[key] = record


def _no_record(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    return None


def _arrays_in(value: Any) -> list[Array]:
    if type(value) is tuple:
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []


def _deliver(call: Call, outputs: list[Array], outs: list[Array | None]) -> Any:
    for number, out in enumerate(outs):
        if out is not None and out is not outputs[number]:
            out[...] = outputs[number]
            outputs[number] = out
    return result_of(call.program, outputs)
