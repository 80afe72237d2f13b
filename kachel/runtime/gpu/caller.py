"""Calls on a GPU. Its tensors are used where they are, and NumPy's arrays are copied."""

from __future__ import annotations

from typing import Any

import numpy as np

from kachel.runtime import memory
from kachel.runtime.call.arrays import copy_of, is_usable, span
from kachel.runtime.call.caller import Args, Caller, Kwargs, Request
from kachel.runtime.call.results import deliver, result_type
from kachel.runtime.gpu import simulating
from kachel.runtime.gpu.arrays import DeviceArray, Place
from kachel.runtime.gpu.constants import copy_on
from kachel.runtime.gpu.loader import Device, Gpu
from kachel.runtime.gpu.trace import Run, Source, tracing
from kachel.runtime.memory import Array
from kachel.runtime.specialise import form_of


class GpuCaller(Caller):
    def request(self, args: Args, kwargs: Kwargs) -> Request:
        return self._request(args, kwargs)[0]

    def _request(self, args: Args, kwargs: Kwargs) -> tuple[Request, dict[int, DeviceArray]]:
        """With the arrays on the GPU, by the identity of the ghosts that stand for them."""
        found: dict[int, DeviceArray] = {}

        def ghost(name: str, value: Any) -> Any:
            if type(value) is tuple and name == "out":
                return tuple(ghost(name, each) for each in value)
            if not isinstance(value, DeviceArray):
                return value
            is_array = name == "out" or name in self.definition.input_names
            if is_array and is_usable(value.ghost) and not simulating.get():
                found[id(value.ghost)] = value
                return value.ghost
            if name == "out":
                raise TypeError("out= cannot be on a GPU if it is simulated, reversed or unaligned")
            return np.asarray(value)

        names = [*self._positional, *[""] * len(args)]
        named = {name: ghost(name, value) for name, value in kwargs.items()}
        request = super().request(tuple(map(ghost, names, args)), named)
        if all(id(x) in found or span(x) <= x.nbytes for x in _given(request)):
            return request, found

        # Gaps are not worth copying, and those of an output must stay as they are.
        def has_gaps(array: Array | None) -> bool:
            return array is not None and id(array) not in found and span(array) > array.nbytes

        inputs = [copy_of(array) if has_gaps(array) else array for array in request.inputs]
        outputs = [None if has_gaps(array) else array for array in request.outputs]
        form, params = form_of(request.call, [*inputs, *outputs], request.form.bound)
        return Request(request.call, request.outs, inputs, outputs, form, params), found

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        (call, outs, inputs, usable, form, params), found = self._request(args, kwargs)
        places = list(dict.fromkeys(array.place for array in found.values()))
        if len(places) > 1:
            names = " and ".join(f"GPU {place.ordinal} of {place.library}" for place in places)
            raise ValueError(f"{self.definition.name}: the tensors are on both {names}")
        device: Device = _simulator() if simulating.get() else places[0].gpu() if places else Gpu()
        kernels = self.compiler.for_gpu(call.program, form, is_simulated=simulating.get())

        outputs: list[Array] = []
        for array, out, shape, buffer in zip(
            usable, outs, call.output_shapes, call.program.outputs, strict=True
        ):
            if array is None and out is None and places:
                fresh = places[0].empty(shape, buffer.type.dtype)
                array, found[id(fresh.ghost)] = fresh.ghost, fresh  # noqa: PLW2901
            outputs.append(memory.empty(shape, buffer.type.dtype) if array is None else array)
        trace = tracing.get() if places else None
        with device:
            for array in inputs if trace else ():
                if id(array) not in found:
                    found[id(array)] = _resident(array, places[0], device)
            copied = {id(array): array for array in inputs + outputs if id(array) not in found}
            fresh_addresses = device.allocate_each(list(map(span, copied.values())))
            addresses = dict(zip(copied, fresh_addresses, strict=True))
            addresses |= {key: array.address for key, array in found.items()}
            for key in copied.keys() & map(id, inputs):
                device.upload(addresses[key], _bytes(copied[key]))
            kernels.run(device, [addresses[id(array)] for array in inputs + outputs], params)
            for key in copied.keys() & map(id, outputs):
                device.download(addresses[key], _bytes(copied[key]))
        if trace and copied:
            trace.is_whole = False
        elif trace:
            used = [found[id(array)] for array in inputs + outputs]
            offsets = [(x.source, x.address - trace.sources[x.source].address) for x in used]
            trace.runs.append(Run(kernels, offsets, params))
        result = deliver(call.program, outputs, outs)
        if not (kind := result_type(call.program)):
            return found.get(id(outputs[0]), result)
        return tuple.__new__(kind, map(found.get, map(id, outputs), result))


def _resident(array: Array, place: Place, device: Device) -> DeviceArray:
    """In a traced call, an array on the host is a constant."""
    assert isinstance(device, Gpu)
    copy = copy_on(_bytes(array), place, device)
    source = Source(copy, copy.address)
    return DeviceArray.at(place, source, array.shape, array.strides, array.dtype)


def _given(request: Request) -> list[Array]:
    return [array for array in (*request.inputs, *request.outputs) if array is not None]


def _bytes(array: Array) -> Array:
    """From the first element of a usable array to the end of its last."""
    corner: Any = (*[slice(1)] * array.ndim, ...)
    first = array[corner].reshape(-1).view(np.uint8)
    return np.lib.stride_tricks.as_strided(first, (span(array),), (1,))


def _simulator() -> Device:
    from kachel.runtime.gpu.simulator import Simulator

    return Simulator()
