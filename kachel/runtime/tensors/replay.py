"""Trace and replay for CUDA tensors: a call like an earlier one only allocates and launches.

Calls are alike if their tensors have the same types and layouts, and all else is the same.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kachel import hardware as descriptions
from kachel.dsl.printing import show
from kachel.runtime.gpu import simulating
from kachel.runtime.gpu.arrays import DeviceArray, Place, is_cupy, keep_if_captured, on_device
from kachel.runtime.gpu.trace import Factory, Storage, Trace, tracing
from kachel.runtime.strides import span
from kachel.runtime.tables import MAX_REPLAYS, BoundedTable
from kachel.runtime.tensors.views import Args, Kwargs, call_on_arrays, mark_as_written, outs_of

_FAULTS = (IndexError, ValueError, ZeroDivisionError, MemoryError)
_EXACT = frozenset([int, bool, str, type(None)])

replays: BoundedTable[Any, _Replay] = BoundedTable(MAX_REPLAYS)


class Constant:
    """An argument that never changes, so that a call with it can be replayed."""


class _NoReplayError(Exception):
    """The call has no key, or cannot be replayed."""


def call_on_gpu(
    function: Callable[..., Any],
    name: str,
    args: Args,
    kwargs: Kwargs,
    hardware: Any,
    updated: Sequence[Any] = (),
) -> Any:
    """Like `call_on_arrays`, for a function whose result depends on its arguments alone."""
    call = None
    with suppress(_NoReplayError, RuntimeError):  # PyTorch raises that for a tensor with no memory.
        call = _CallKey(function, args, kwargs, hardware, updated)
    if call and (replay := replays.get(call.key)):
        # The slow path gives a better message for a fault, but would update or print again.
        with suppress(_NoReplayError, *() if updated or replay.prints else _FAULTS):
            return replay(call, name)
    if not call or call.key in replays:
        return call_on_arrays(function, name, args, kwargs, hardware, updated)

    results = []

    def traced(*args: Any, **kwargs: Any) -> Any:
        results.append(function(*args, **kwargs))
        return results[0]

    token = tracing.set(trace := Trace())
    try:
        result = call_on_arrays(traced, name, args, kwargs, hardware, updated)
    finally:
        tracing.reset(token)
    with suppress(_NoReplayError):
        replays.add(call.key, _Replay(trace, call, *results))
    return result


class _CallKey:
    """The key of a call, and its tensors in the order in which `Views` converts them."""

    def __init__(
        self, function: object, args: Args, kwargs: Kwargs, hardware: Any, updated: Sequence[Any]
    ) -> None:
        is_fixed = type(hardware) is descriptions.Hardware or (
            type(hardware) is str and hardware in descriptions.builtin_names()
        )
        if not is_fixed or simulating.get():
            raise _NoReplayError
        self.torch: Any = sys.modules.get("torch")
        self.constants, self.written = [function], (*updated, *outs_of(kwargs))
        self.tensors: list[Any] = []
        self.addresses: list[int] = []
        given = [*args, *kwargs.values()]
        if type(kwargs.get("out")) is tuple:
            given.append(given.pop(len(args) + list(kwargs).index("out")))
        described = tuple(map(self.describe, given))
        if not self.tensors:
            raise _NoReplayError
        self.stream = self.place.stream()
        modes = self.torch and self.torch.is_grad_enabled()
        if self.torch and self.torch.autograd.forward_ad._current_level >= 0:
            raise _NoReplayError
        self.key = id(function), described, tuple(kwargs), self.stream, modes

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in _EXACT:
            return kind, value
        if self.torch and isinstance(value, self.torch.Tensor) and value.is_cuda:
            is_lazy = value.is_neg() or value.is_conj()
            layout = value.shape, value.stride(), value.requires_grad, is_lazy
            return self.tensor(value, "torch", value.get_device(), value.data_ptr(), layout)
        if kind is float:
            return value.hex()
        if kind is tuple or kind is list:
            return kind, tuple(map(self.describe, value))
        if isinstance(value, Constant | descriptions.Hardware):
            self.constants.append(value)
            return id(value)
        if is_cupy(value):
            layout = value.shape, value.strides, False, False
            return self.tensor(value, "cupy", value.device.id, value.data.ptr, layout)
        raise _NoReplayError

    def tensor(self, value: Any, library: str, ordinal: int, address: int, layout: Any) -> Any:
        if not self.tensors:
            self.place = Place(library, ordinal)
        self.tensors.append(value)
        self.addresses.append(address)
        return library, ordinal, value.dtype, layout, address % 8


class _Replay:
    """A traced call. It is evicted when one of its constant arguments is collected."""

    def __init__(self, trace: Trace, call: _CallKey, result: Any) -> None:
        count = len(call.tensors)
        given = [id(storage.owner) for storage in trace.storages[:count]]
        if not trace.is_replayable or given != list(map(id, call.tensors)):
            raise _NoReplayError
        self.runs, self.kind = trace.runs, type(result) if isinstance(result, tuple) else None
        self.prints = any(run.kernels.manifest["log"] for run in self.runs)
        outs = [number for number in range(count) if given[number] in map(id, call.written)]
        sizes = [span(on_device(tensor).proxy) for tensor in call.tensors if outs]
        self.disjoint = [(a, sizes[a], b, sizes[b]) for a in outs for b in range(count) if a != b]

        def factory(storage: Storage) -> Factory:
            if storage.size is None:
                return lambda: (storage.owner, storage.address)
            return partial(call.place.allocate, storage.size)

        self.factories = dict(enumerate(map(factory, trace.storages[count:]), count))
        self.copies = [storage.owner for storage in trace.storages[count:] if storage.size is None]
        self.results: list[int | None] = []
        for array in result if self.kind else (result,):
            if not isinstance(array, DeviceArray | None):
                raise _NoReplayError
            if array is not None and array.storage not in outs:
                _, address, size = trace.storages[array.storage]
                is_whole = (array.address, array.nbytes) == (address, size)
                if not is_whole or array.storage in self.results:
                    raise _NoReplayError
                self.factories[array.storage] = array.factory()
            self.results.append(None if array is None else array.storage)
        forget = partial(replays.pop, call.key)
        self.watched = [weakref.ref(constant, forget) for constant in call.constants]

    def __call__(self, call: _CallKey, name: str) -> Any:
        owners, addresses = call.tensors, call.addresses
        for one, size, other, other_size in self.disjoint:
            if -size < addresses[one] - addresses[other] < other_size:
                raise _NoReplayError
        mark_as_written(name, call.written)
        for make in self.factories.values():
            owner, address = make()
            owners.append(owner)
            addresses.append(address)
        with call.place.gpu(call.stream) as gpu:
            keep_if_captured(self.copies, gpu)
            for kernels, arrays, params in self.runs:
                given = [addresses[number] + offset for number, offset in arrays]
                kernels.run(gpu, given, params, show)
        results = [None if storage is None else owners[storage] for storage in self.results]
        return tuple.__new__(self.kind, results) if self.kind else results[0]
