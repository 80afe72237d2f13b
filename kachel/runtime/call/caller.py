"""The slow call path: it checks a call, compiles it if need be, runs it, and records it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, ref

import numpy as np

from kachel.dsl.binding import bind_call
from kachel.dsl.definition import Definition
from kachel.ir.program import Call
from kachel.lowering.codegen.frame import Slot
from kachel.runtime import memory
from kachel.runtime.call.arrays import checked_outs, copy_of, is_usable
from kachel.runtime.call.entry import shared_entry
from kachel.runtime.call.outline import Outline
from kachel.runtime.call.record import MAX_SLOTS, Record, record_of
from kachel.runtime.call.results import deliver
from kachel.runtime.jit.kernel import Kernel
from kachel.runtime.memory import Array
from kachel.runtime.specialise import Form, form_of
from kachel.runtime.variants import Compiler

MAX_RECORDS = 1024

T = TypeVar("T")
Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]


class Request(NamedTuple):
    """The checked arguments of a call."""

    call: Call
    outs: list[Array | None]
    inputs: list[Array]
    outputs: list[Array | None]
    """With `inputs`, what compiled code can take. None is an output to allocate."""
    form: Form
    params: list[int]


class _Known(NamedTuple):
    outline: Outline
    positions: dict[int, int]
    names: tuple[str, ...]
    """A key holds the addresses of the keywords, so they must stay alive with it."""


class Caller:
    """Calls a definition with some arguments bound."""

    def __init__(self, definition: Definition, compiler: Compiler, bound: Kwargs) -> None:
        self.definition, self.compiler, self.bound = definition, compiler, bound
        free = [each for name, each in definition.signature.parameters.items() if name not in bound]
        self.signature = inspect.Signature(free)
        self.records: dict[bytes, Record] = {}
        self._outlines: dict[bytes, _Known] = {}
        self._replay: Callable[..., Any] | None = None
        self._positional = [each.name for each in free if each.kind != each.KEYWORD_ONLY]
        self._bound_inputs = frozenset(bound).intersection(definition.input_names)
        self._held: WeakKeyDictionary[Kernel, Array] = WeakKeyDictionary()
        self._distinct_held: list[ref[Array]] = []

    def checked(self, args: Args, kwargs: Kwargs) -> tuple[Call, list[Array | None]]:
        """The call, and the array that `out=` gives for each output."""
        definition = self.definition
        if len(args) > len(self._positional):
            takes = f"it takes {len(self._positional)} by position ({', '.join(self._positional)})"
            raise TypeError(f"{definition.name}: too many arguments: {takes}, not {len(args)}")
        named = {**self.bound, **dict(zip(self._positional, args, strict=False))}
        for name in named.keys() & kwargs.keys():
            reason = "is already bound" if name in self.bound else "is given twice"
            raise TypeError(f"{definition.name}: the argument {name!r} {reason}")
        named.update(kwargs)
        out = None if "out" in definition.signature.parameters else named.pop("out", None)
        call = bind_call(definition, (), named)
        return call, checked_outs(call, out, list(map(named.get, definition.input_names)))

    def request(self, args: Args, kwargs: Kwargs) -> Request:
        call, outs = self.checked(args, kwargs)
        inputs = [array if is_usable(array) else copy_of(array) for array in call.arrays]
        outputs = [out if out is not None and is_usable(out) else None for out in outs]
        form, params = form_of(call, [*inputs, *outputs], self._bound_inputs)
        return Request(call, outs, inputs, outputs, form, params)

    def forget(self) -> None:
        """Drop the records, so that each call asks the compiler for its kernel again."""
        self.records.clear()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        entry = shared_entry()
        # Taken before any frame is, so that a change in the threads leaves no stale record.
        key = entry.fingerprint(*args, **kwargs) if entry else None
        if entry is None or key is None or key in self.records:
            return self._check_and_run(args, kwargs, None)
        outline = entry.outline(*args, **kwargs)
        known = self._outlines.get(outline)
        if known and self._record_like(known, key, args, kwargs):
            self._replay = self._replay or entry.before(_decline, self.records)
            if (result := self._replay(*args, **kwargs)) is not NotImplemented:
                return result
        return self._check_and_run(args, kwargs, (key, outline))

    def _record_like(self, known: _Known, key: bytes, args: Args, kwargs: Kwargs) -> bool:
        """Record a call without running it, if it differs from an earlier one in numbers alone."""
        checked = known.outline.checked((*args, *kwargs.values()))
        if checked is None:
            return False
        call, arrays = checked
        form, params = form_of(call, arrays, self._bound_inputs)
        kernel = self.compiler.kernel(call.program, form)
        held = self._held.get(kernel)
        if held is None or Slot.ARGUMENTS + len(arrays) + len(params) > MAX_SLOTS:
            return False
        record = record_of(kernel, call, arrays, params, known.positions, held, known.names)
        add_bounded(self.records, key, record)
        return True

    def _check_and_run(self, args: Args, kwargs: Kwargs, keys: tuple[bytes, bytes] | None) -> Any:
        """With `keys`, the fingerprint and the outline, it records the call under both."""
        call, outs, inputs, usable, form, params = self.request(args, kwargs)
        outputs = [
            memory.empty(shape, output.type.dtype) if array is None else array
            for array, shape, output in zip(
                usable, call.output_shapes, call.program.outputs, strict=True
            )
        ]
        kernel = self.compiler.kernel(call.program, form)
        frame = kernel.frame(map(memory.address, inputs + outputs), params)
        held = self._held.get(kernel)
        if held is None:
            held = self._held.setdefault(kernel, self._shared(kernel.prepare(frame)))
        frame[Slot.HELD] = memory.address(held)
        kernel.run(frame)

        positions = self._positions(args, kwargs, inputs + outputs, outs)
        if keys and positions is not None and len(frame) <= MAX_SLOTS:
            names = (*self._positional[: len(args)], *kwargs)
            record = record_of(kernel, call, [*inputs, *usable], params, positions, held, names)
            add_bounded(self.records, keys[0], record)
            outline = Outline(self.definition, call, inputs, names, (*args, *kwargs.values()))
            if outline.is_complete:
                add_bounded(self._outlines, keys[1], _Known(outline, positions, names))
        return deliver(call.program, outputs, outs)

    def _shared(self, held: Array) -> Array:
        """Variants often pack a bound input in the same way, and then share one copy."""
        others = [other for each in self._distinct_held if (other := each()) is not None]
        for other in others:
            if memory.have_equal_bytes(held, other):
                return other
        self._distinct_held = list(map(ref, [*others, held]))
        return held

    def _positions(
        self, args: Args, kwargs: Kwargs, used: list[Array], outs: list[Array | None]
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


def add_bounded(table: dict[Any, T], key: object, value: T) -> None:
    if len(table) >= MAX_RECORDS:
        for oldest in list(table)[: MAX_RECORDS // 4]:
            table.pop(oldest, None)
    table[key] = value


def _decline(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


def _arrays_in(value: Any) -> list[Array]:
    if type(value) is tuple:
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []
