"""The quick path for CUDA tensors. A call like an earlier one only allocates and launches.

Calls are alike if their tensors have the same types and layouts, and all else is the same.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from kachel import hardware as descriptions
from kachel.runtime.call.arrays import span
from kachel.runtime.call.caller import Args, Kwargs, add_bounded
from kachel.runtime.gpu import simulating
from kachel.runtime.gpu.arrays import DeviceArray, Maker, Place, on_device
from kachel.runtime.gpu.constants import keep_if_captured
from kachel.runtime.gpu.trace import Source, Trace, tracing
from kachel.runtime.tensors import Constant, call_on_arrays, mark_as_written, outs_of

_FAULTS = (IndexError, ValueError, ZeroDivisionError, MemoryError)
_EXACT = frozenset([int, bool, str, type(None)])

replays: dict[Any, _Replay] = {}


class _UnlikeError(Exception):
    """Nothing tells whether a call is like another."""


def call_on_gpu(
    function: Callable[..., Any], name: str, args: Args, kwargs: Kwargs, hardware: Any
) -> Any:
    """Like `call_on_arrays`, for a function whose result depends on its arguments alone."""
    call = None
    with suppress(_UnlikeError, RuntimeError):  # PyTorch raises that for a tensor with no memory.
        call = _Call(function, args, kwargs, hardware)
    if call and (replay := replays.get(call.key)):
        with suppress(_UnlikeError, *_FAULTS):  # The function may have more to say of a fault.
            return replay(call)
    if not call or call.key in replays:
        return call_on_arrays(function, name, args, kwargs, hardware)

    results = []

    def noted(*args: Any, **kwargs: Any) -> Any:
        results.append(function(*args, **kwargs))
        return results[0]

    token = tracing.set(trace := Trace())
    try:
        result = call_on_arrays(noted, name, args, kwargs, hardware)
    finally:
        tracing.reset(token)
    with suppress(_UnlikeError):
        add_bounded(replays, call.key, _Replay(trace, call, *results))
    return result


class _Call:
    """The tensors are in the order that `Views` takes them in."""

    def __init__(self, function: object, args: Args, kwargs: Kwargs, hardware: Any) -> None:
        is_fixed = type(hardware) is descriptions.Hardware or (
            type(hardware) is str and hardware in descriptions.builtin_names()
        )
        if not is_fixed or simulating.get():
            raise _UnlikeError
        self.torch: Any = sys.modules.get("torch")
        self.constants, self.outs = [function], outs_of(kwargs)
        self.tensors: list[Any] = []
        self.addresses: list[int] = []
        given = [*args, *kwargs.values()]
        if type(kwargs.get("out")) is tuple:
            given.append(given.pop(len(args) + list(kwargs).index("out")))
        facts = self.of_each(given)
        if not self.tensors:
            raise _UnlikeError
        self.stream = self.place.stream()
        modes = self.torch and self.torch.is_grad_enabled()
        if self.torch and self.torch.autograd.forward_ad._current_level >= 0:
            raise _UnlikeError
        self.key = id(function), facts, tuple(kwargs), self.stream, modes

    def of_each(self, values: Iterable[Any]) -> tuple[Any, ...]:
        return tuple([self.of(value) for value in values])

    def of(self, value: Any) -> Any:
        kind = type(value)
        if kind in _EXACT:
            return kind, value
        if self.torch and isinstance(value, self.torch.Tensor) and value.is_cuda:
            layout = value.shape, value.stride(), value.requires_grad, value.is_neg()
            return self.tensor(value, "torch", value.get_device(), value.data_ptr(), layout)
        if kind is float:
            return value.hex()
        if kind is tuple or kind is list:
            return kind, self.of_each(value)
        if isinstance(value, Constant | descriptions.Hardware):
            self.constants.append(value)
            return id(value)
        if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
            layout = value.shape, value.strides, False, False
            return self.tensor(value, "cupy", value.device.id, value.data.ptr, layout)
        raise _UnlikeError

    def tensor(self, value: Any, library: str, ordinal: int, address: int, layout: Any) -> Any:
        if not self.tensors:
            self.place = Place(library, ordinal)
        self.tensors.append(value)
        self.addresses.append(address)
        return library, ordinal, value.dtype, layout, address % 8


class _Replay:
    """It is forgotten with any of the constants of its call."""

    def __init__(self, trace: Trace, call: _Call, result: Any) -> None:
        count = len(call.tensors)
        given = [id(source.owner) for source in trace.sources[:count]]
        if not trace.is_whole or given != list(map(id, call.tensors)):
            raise _UnlikeError
        self.runs, self.kind = trace.runs, type(result) if isinstance(result, tuple) else None
        outs = [number for number in range(count) if given[number] in map(id, call.outs)]
        sizes = [_span_of(tensor) for tensor in call.tensors if outs]
        self.apart = [(a, sizes[a], b, sizes[b]) for a in outs for b in range(count) if a != b]

        def maker(source: Source) -> Maker:
            if source.size is None:
                return lambda: (source.owner, source.address)
            return partial(call.place.allocate, source.size)

        self.makers = dict(enumerate(map(maker, trace.sources[count:]), count))
        self.copies = [source.owner for source in trace.sources[count:] if source.size is None]
        self.results: list[int | None] = []
        for array in result if self.kind else (result,):
            if not isinstance(array, DeviceArray | None):
                raise _UnlikeError
            if array is not None and array.source not in outs:
                _, address, size = trace.sources[array.source]
                if (array.address, array.nbytes) != (address, size) or array.source in self.results:
                    raise _UnlikeError
                self.makers[array.source] = array.maker()
            self.results.append(None if array is None else array.source)
        forget = partial(replays.pop, call.key)
        self.watched = [weakref.ref(constant, forget) for constant in call.constants]

    def __call__(self, call: _Call) -> Any:
        owners, addresses = call.tensors, call.addresses
        for one, size, other, other_size in self.apart:
            if -size < addresses[one] - addresses[other] < other_size:
                raise _UnlikeError
        mark_as_written(call.outs)
        for make in self.makers.values():
            owner, address = make()
            owners.append(owner)
            addresses.append(address)
        with call.place.gpu(call.stream) as gpu:
            keep_if_captured(self.copies, gpu)
            for kernels, arrays, params in self.runs:
                kernels.run(gpu, [addresses[source] + offset for source, offset in arrays], params)
        results = [None if source is None else owners[source] for source in self.results]
        return tuple.__new__(self.kind, results) if self.kind else results[0]


def _span_of(tensor: Any) -> int:
    array = on_device(tensor)
    assert array is not None
    return span(array.ghost)
