"""Calls on the CPU. This slow path checks a call, runs it, and records it for the dispatcher."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from kachel.dsl.definition import Definition
from kachel.ir.program import Program
from kachel.lowering.codegen.frame import Slot
from kachel.runtime import memory
from kachel.runtime.call.abi import MAX_SLOTS
from kachel.runtime.call.caller import Caller
from kachel.runtime.call.dispatcher import generated_dispatcher, shared_dispatcher
from kachel.runtime.call.record import CallRecord, record_of
from kachel.runtime.call.results import deliver, write_back
from kachel.runtime.call.template import CallTemplate, Checked
from kachel.runtime.jit import threads
from kachel.runtime.memory import Array
from kachel.runtime.specialise import spec_of
from kachel.runtime.tables import MAX_REPLAYS, BoundedTable
from kachel.runtime.tensors.dynamo import untraced
from kachel.runtime.tensors.views import Args, Kwargs, call_on_arrays, first_tensor
from kachel.runtime.variants import Compiler, HostKernel


class HostCaller(Caller):
    def __init__(self, definition: Definition, compiler: Compiler, bound: Kwargs) -> None:
        super().__init__(definition, compiler, bound)
        self.records = BoundedTable[bytes, CallRecord](MAX_REPLAYS)
        self._templates = BoundedTable[bytes, CallTemplate](MAX_REPLAYS)
        self._replay: Callable[..., Any] | None = None
        self._held: WeakKeyDictionary[HostKernel, Array] = WeakKeyDictionary()
        self._distinct_held: list[ref[Array]] = []

    def function(self) -> Callable[..., Any]:
        if (dispatcher := shared_dispatcher()) is None:
            return partial(self._call_with_anything, self)
        on_arrays = dispatcher.wrap(self, self.records)
        return dispatcher.wrap(partial(self._call_with_anything, on_arrays), self.records)

    @untraced
    def _call_with_anything(self, on_arrays: Any, /, *args: Any, **kwargs: Any) -> Any:
        if first_tensor(args, kwargs) is None:
            return self(*args, **kwargs)
        updated = self.updated(args, kwargs)
        return call_on_arrays(on_arrays, self.definition.name, args, kwargs, None, updated)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = shared_dispatcher()
        # The key comes before any frame, so a change in the threads leaves no stale record.
        key = dispatcher.fingerprint(*args, **kwargs) if dispatcher else None
        if dispatcher is None or key is None or key in self.records:
            return self._check_and_run(args, kwargs, None)
        template_key = dispatcher.template_key(*args, **kwargs)
        template = self._templates.get(template_key)
        if template and (checked := template.checked((*args, *kwargs.values()))):
            self._record(key, template, checked)
            self._replay = self._replay or dispatcher.wrap(lambda *_, **__: None, self.records)
            if (result := self._replay(*args, **kwargs)) is not None:
                return result
        return self._check_and_run(args, kwargs, (key, template_key))

    def _check_and_run(self, args: Args, kwargs: Kwargs, keys: tuple[bytes, bytes] | None) -> Any:
        """With `keys`, it keeps a record of the call under one, and a template under the other."""
        call, outs, inputs, usable, spec, params = self.request(args, kwargs)
        triples = zip(usable, call.output_shapes, call.program.outputs, strict=True)
        outputs = [memory.empty(shape, y.type.dtype) if x is None else x for x, shape, y in triples]
        kernel = self.compiler.kernel(call.program, spec)
        frame = _frame(map(memory.address, inputs + outputs), params)
        if (held := self._held.get(kernel)) is None:
            held = self._held.setdefault(kernel, self._prepare(kernel, frame))
        frame[Slot.HELD] = memory.address(held)
        _run(kernel, kernel.address, frame)
        write_back(call, inputs)

        positions = self._positions(call.program, args, kwargs, inputs + outputs, outs)
        if keys and positions is not None and not call.program.updated:
            given = self.named(args, kwargs)
            template = CallTemplate(call, inputs, given, positions)
            self._record(keys[0], template, (call, [*inputs, *usable]))
            if template.is_complete:
                self._templates.add(keys[1], template)
        return deliver(call.program, outputs, outs)

    def _record(self, key: bytes, template: CallTemplate, checked: Checked) -> None:
        """Store a call for replay, unless its variant has never run or its frame is too long."""
        call, arrays = checked
        spec, params = spec_of(call, arrays, self._bound_inputs)
        kernel = self.compiler.kernel(call.program, spec)
        held, frame = self._held.get(kernel), _frame([0] * len(arrays), params)
        if held is not None and len(frame) <= MAX_SLOTS:
            self.records.add(key, record_of(kernel, frame, checked, template, held))

    def _prepare(self, kernel: HostKernel, frame: list[int]) -> Array:
        """Do the work that depends on bound inputs alone. Variants share results that are equal."""
        held = memory.aligned(kernel.memory.held, np.zeros)  # Padding must compare equal too.
        if kernel.prepare:
            frame[Slot.HELD] = memory.address(held)
            _run(kernel, kernel.prepare, frame)
        others = [other for each in self._distinct_held if (other := each()) is not None]
        for other in others:
            if memory.have_equal_bytes(held, other):
                return other
        self._distinct_held = list(map(ref, [*others, held]))
        return held

    def _positions(
        self,
        program: Program,
        args: Args,
        kwargs: Kwargs,
        used: list[Array],
        outs: list[Array | None],
    ) -> dict[int, int] | None:
        """Each array's position among the array arguments. None if the kernel got a copy of one."""
        names = [buffer.name for buffer in program.inputs]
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


def _frame(addresses: Iterable[int], params: Sequence[int]) -> list[int]:
    """The slots of a call, all but `WORKSPACE` and `HELD`."""
    frame = [*[0] * Slot.ARGUMENTS, *addresses, *params]
    frame[Slot.THREADS], frame[Slot.FORK], frame[Slot.THREAD_NUMBER] = threads.team()
    dispatcher = generated_dispatcher()
    frame[Slot.POLL], frame[Slot.JOIN] = dispatcher.poll, dispatcher.join
    return frame


def _run(kernel: HostKernel, function: int, frame: list[int]) -> None:
    slots = (ctypes.c_int64 * len(frame))(*frame)
    if size := kernel.memory.workspace(frame[Slot.THREADS]):
        workspace = memory.workspace(size)
        slots[Slot.WORKSPACE] = memory.address(workspace)
    generated_dispatcher().run(function, slots, False)
    if slots[Slot.FAULT] and frame[Slot.THREADS] > 1 and not kernel.program.updated:
        # Run again on one thread, which is sure to report the first fault.
        _run(kernel, function, [*frame[: Slot.THREADS], 1, *frame[Slot.THREADS + 1 :]])
    elif slots[Slot.FAULT]:
        fault = kernel.faults[slots[Slot.FAULT] - 1]
        raise fault.error(slots[Slot.VALUE], slots[Slot.START], slots[Slot.STOP])


def _arrays_in(value: Any) -> list[Array]:
    if type(value) is tuple:
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []
