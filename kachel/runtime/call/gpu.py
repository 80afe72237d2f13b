"""Calls on a GPU. Its tensors are used where they are, and NumPy's arrays are copied."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kachel.dsl.printing import show
from kachel.ir.program import Program, Role
from kachel.runtime import cache, memory
from kachel.runtime.call.caller import Caller, Request
from kachel.runtime.call.results import deliver, result_type, write_back
from kachel.runtime.gpu import simulating
from kachel.runtime.gpu.arrays import DeviceArray, Place, upload_constant
from kachel.runtime.gpu.loader import Device, Gpu, GpuError, GpuKernels
from kachel.runtime.gpu.trace import Storage, TracedRun, tracing
from kachel.runtime.memory import Array
from kachel.runtime.specialise import VariantSpec
from kachel.runtime.strides import is_usable, span
from kachel.runtime.tensors.dynamo import untraced
from kachel.runtime.tensors.replay import call_on_gpu
from kachel.runtime.tensors.views import Args, Kwargs
from kachel.runtime.variants import Compiler


class GpuCaller(Caller):
    def function(self) -> Callable[..., Any]:
        name, hardware = self.definition.name, self.compiler.hardware

        @untraced
        def call(*args: Any, **kwargs: Any) -> Any:
            return call_on_gpu(self, name, args, kwargs, hardware, self.updated(args, kwargs))

        return call

    def request(self, args: Args, kwargs: Kwargs) -> Request:
        return self._request(args, kwargs)[0]

    def _request(self, args: Args, kwargs: Kwargs) -> tuple[Request, dict[int, DeviceArray]]:
        """Checks proxies in place of GPU arrays. It also maps the `id` of each to its array."""
        found: dict[int, DeviceArray] = {}

        def proxy(name: str, value: Any) -> Any:
            if type(value) is tuple and name == "out":
                return tuple(proxy(name, each) for each in value)
            if not isinstance(value, DeviceArray):
                return value
            is_array = name == "out" or name in self.definition.input_names
            if is_array and is_usable(value.proxy) and not simulating.get():
                found[id(value.proxy)] = value
                return value.proxy
            if name == "out" or name in self.definition.updated_names:
                subject = "out=" if name == "out" else f"{name}, which is inout,"
                raise TypeError(
                    f"{subject} cannot be on a GPU if it is simulated, reversed or unaligned"
                )
            return np.asarray(value)

        def needs_no_copy(array: Array) -> bool:
            """Gaps between elements are not worth a transfer, and an output's must not change."""
            return id(array) in found or (is_usable(array) and span(array) <= array.nbytes)

        names = [*self._positional, *[""] * len(args)]
        named = {name: proxy(name, value) for name, value in kwargs.items()}
        call, outs = self.checked(tuple(map(proxy, names, args)), named)
        return self._request_for(call, outs, needs_no_copy), found

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        (call, outs, inputs, usable, spec, params), found = self._request(args, kwargs)
        places = list(dict.fromkeys(array.place for array in found.values()))
        if len(places) > 1:
            names = " and ".join(f"GPU {place.ordinal} of {place.library}" for place in places)
            raise ValueError(f"{self.definition.name}: the tensors are on both {names}")
        device: Device = _simulator() if simulating.get() else places[0].gpu() if places else Gpu()
        build = for_simulator if simulating.get() else for_driver
        kernels = self.compiler.compiled(build, call.program, spec)

        outputs: list[Array] = []
        dtypes = [buffer.type.dtype for buffer in call.program.outputs]
        for array, out, shape, dtype in zip(usable, outs, call.output_shapes, dtypes, strict=True):
            if out is None and places:
                fresh = places[0].empty(shape, dtype)
                array, found[id(fresh.proxy)] = fresh.proxy, fresh  # noqa: PLW2901
            outputs.append(memory.empty(shape, dtype) if array is None else array)
        pairs = zip(call.program.inputs, inputs, strict=True)
        written = {id(x) for buffer, x in pairs if buffer.role is Role.INOUT} | {*map(id, outputs)}
        trace = tracing.get() if places else None
        with device:
            for array in inputs if trace else ():
                if id(array) not in found and id(array) not in written:
                    found[id(array)] = _as_constant(array, places[0], device)
            copied = {id(array): array for array in inputs + outputs if id(array) not in found}
            fresh_addresses = device.allocate_each(list(map(span, copied.values())))
            addresses = dict(zip(copied, fresh_addresses, strict=True))
            addresses |= {key: array.address for key, array in found.items()}
            for key in copied.keys() & map(id, inputs):
                device.upload(addresses[key], _bytes(copied[key]))
            kernels.run(device, [addresses[id(array)] for array in inputs + outputs], params, show)
            for key in copied.keys() & written:
                device.download(addresses[key], _bytes(copied[key]))
        if trace and copied:
            trace.is_replayable = False
        elif trace:
            used = [found[id(array)] for array in inputs + outputs]
            offsets = [(x.storage, x.address - trace.storages[x.storage].address) for x in used]
            trace.runs.append(TracedRun(kernels, offsets, params))
        write_back(call, inputs)
        result = deliver(call.program, outputs, outs)
        if not (kind := result_type(call.program)):
            return found.get(id(outputs[0]), result) if outputs else None
        return tuple.__new__(kind, map(found.get, map(id, outputs), result))


def for_driver(compiler: Compiler, program: Program, spec: VariantSpec) -> GpuKernels:
    def build() -> GpuKernels:
        from kachel.lowering.gpu.ptx import missing_from

        lowering = compiler.inspect(program, spec)
        if missing := missing_from(ptx := lowering.text("asm")):
            raise GpuError(
                f"{', '.join(missing)} on a GPU needs NVIDIA's libdevice: install Kachel's "
                "extra `gpu`, or set CUDA_HOME to a CUDA toolkit"
            )
        return GpuKernels(ptx, lowering.generated.manifest)

    return cache.memoised(("ptx", *compiler.cache_key(program, spec, compiler.hardware)), build)


def for_simulator(compiler: Compiler, program: Program, spec: VariantSpec) -> GpuKernels:
    lowering = compiler.inspect(program, spec)
    return GpuKernels(lowering.text("vector"), lowering.generated.manifest)


def _as_constant(array: Array, place: Place, device: Device) -> DeviceArray:
    """In a traced call, an array on the host is a constant, which is uploaded once."""
    assert isinstance(device, Gpu)
    copy = upload_constant(_bytes(array), place, device)
    return place.array(Storage(copy, copy.address), array.shape, array.strides, array.dtype)


def _bytes(array: Array) -> Array:
    """From the first element of a usable array to the end of its last."""
    corner: Any = (*[slice(1)] * array.ndim, ...)
    first = array[corner].reshape(-1).view(np.uint8)
    return np.lib.stride_tricks.as_strided(first, (span(array),), (1,))


def _simulator() -> Device:
    from kachel.runtime.gpu.simulator import Simulator

    return Simulator()
