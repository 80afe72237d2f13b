"""Calls on the CPU. This slow path checks a call, runs it, and records it for the dispatcher."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from kachel.dsl.definition import Definition
from kachel.dsl.printing import new_log, write_log
from kachel.ir.program import Role
from kachel.lowering.codegen.frame import Slot
from kachel.runtime import memory
from kachel.runtime.call.caller import Caller, Request
from kachel.runtime.call.dispatcher import generated_dispatcher, shared_dispatcher
from kachel.runtime.call.faults import depends_on_updates
from kachel.runtime.call.recorder import CallRecords
from kachel.runtime.call.results import deliver, write_back
from kachel.runtime.call.stand_ins import with_stand_ins
from kachel.runtime.jit import threads
from kachel.runtime.memory import Array
from kachel.runtime.strides import copy_with_strides
from kachel.runtime.tensors.dynamo import untraced
from kachel.runtime.tensors.views import Args, Kwargs, call_on_arrays, first_tensor
from kachel.runtime.variants import Compiler, HostKernel

Report = Sequence[int]
"""The slots of a frame up to `STOP`, after its kernel has run."""


class HostCaller(Caller):
    def __init__(self, definition: Definition, compiler: Compiler, bound: Kwargs) -> None:
        super().__init__(definition, compiler, bound)
        self.records = CallRecords()
        self._held: WeakKeyDictionary[HostKernel, Array] = WeakKeyDictionary()
        self._distinct_held: list[ref[Array]] = []

    def function(self) -> Callable[..., Any]:
        if (dispatcher := shared_dispatcher()) is None:
            return partial(self._call_with_anything, self)
        wrap = partial(dispatcher.wrap, after_fault=self._after_fault, records=self.records)
        return wrap(partial(self._call_with_anything, wrap(self)))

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
        return self._check_and_run(args, kwargs, key)

    def _after_fault(self, report: bytes, args: Args, kwargs: Kwargs | None) -> Any:
        return self._check_and_run(args, kwargs or {}, None, memoryview(report).cast("q"))

    def request(self, args: Args, kwargs: Kwargs) -> Request:
        return with_stand_ins(*self.checked(args, kwargs), self._request_for)

    def _check_and_run(
        self, args: Args, kwargs: Kwargs, key: bytes | None, report: Report | None = None
    ) -> Any:
        """It records the call under `key`, if any. With a `report`, a replay has run it already."""
        checked, given_outs = self.checked(args, kwargs)
        request = with_stand_ins(checked, given_outs, self._request_for)
        call, outs, inputs, usable, spec, params = request
        triples = zip(usable, call.output_shapes, call.program.outputs, strict=True)
        outputs = [memory.empty(shape, y.type.dtype) if x is None else x for x, shape, y in triples]
        kernel = self.compiler.kernel(call.program, spec)
        logs = [new_log()] if kernel.prints else []
        frame = new_frame(map(memory.address, inputs + outputs + logs), params)
        if logs:
            frame[Slot.THREADS] = 1  # So a fault needs no second run, which would print again.
        if (held := self._held.get(kernel)) is None:
            held = self._held.setdefault(kernel, self._prepare(kernel, frame))
        frame[Slot.HELD] = memory.address(held)
        try:
            _run_or_raise(kernel, kernel.address, frame, inputs, report)
        finally:
            for log in logs:
                write_log(call.program, log)
        write_back(call, inputs)
        if key and call is checked and not logs:
            self.records.add(key, self.named(args, kwargs), request, kernel, frame, held)
        return deliver(call.program, outputs, outs)

    def _prepare(self, kernel: HostKernel, frame: list[int]) -> Array:
        """Variants share results that are equal."""
        others = [other for each in self._distinct_held if (other := each()) is not None]
        held = prepared(kernel, frame, others)
        self._distinct_held = [ref(x) for x in others if x is not held] + [ref(held)]
        return held


def prepared(kernel: HostKernel, frame: list[int], others: Iterable[Array]) -> Array:
    """The results of the work on bound inputs alone, or one of `others` that equals them."""
    held = memory.aligned(kernel.memory.held, np.zeros)  # Padding must compare equal too.
    if kernel.prepare:
        frame[Slot.HELD] = memory.address(held)
        _run_or_raise(kernel, kernel.prepare, frame)
    return next((other for other in others if memory.have_equal_bytes(held, other)), held)


def new_frame(addresses: Iterable[int], params: Sequence[int]) -> list[int]:
    """The slots of a call, all but `WORKSPACE` and `HELD`."""
    frame = [*[0] * Slot.ARGUMENTS, *addresses, *params]
    frame[Slot.THREADS], frame[Slot.FORK], frame[Slot.THREAD_NUMBER] = threads.team()
    dispatcher = generated_dispatcher()
    frame[Slot.POLL], frame[Slot.JOIN] = dispatcher.poll, dispatcher.join
    return frame


def _run_or_raise(
    kernel: HostKernel,
    function: int,
    frame: list[int],
    inputs: Sequence[Array] = (),
    report: Report | None = None,
) -> None:
    """After a fault on several threads it runs again on one, which is sure to report the first.

    That run updates copies of the `inout` arrays in `inputs`, so nothing is applied twice.
    """
    report = report or _run(kernel, function, frame)
    is_threaded = frame[Slot.THREADS] > 1 and kernel.memory.per_thread
    if report[Slot.FAULT] and is_threaded and not depends_on_updates(kernel.program):
        alone, copies = frame.copy(), []
        alone[Slot.THREADS] = 1
        for number, array in enumerate(inputs):
            if kernel.program.inputs[number].role is Role.INOUT:
                copies.append(copy_with_strides(array))
                alone[Slot.ARGUMENTS + number] = memory.address(copies[-1])
        again = _run(kernel, function, alone)
        report = again if again[Slot.FAULT] or not copies else report
    if number := report[Slot.FAULT]:
        raise kernel.faults[number - 1].error(*report[Slot.VALUE :])


def _run(kernel: HostKernel, function: int, frame: list[int]) -> Report:
    slots = (ctypes.c_int64 * len(frame))(*frame)
    if size := kernel.memory.workspace(frame[Slot.THREADS]):
        workspace = memory.workspace(size)
        slots[Slot.WORKSPACE] = memory.address(workspace)
    generated_dispatcher().run(function, slots, False)
    return slots[: Slot.STOP + 1]
