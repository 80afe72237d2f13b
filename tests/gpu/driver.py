"""A mock of NVIDIA's driver that checks each call against the function's documentation.

Its memory is the host's, and its kernels run on the simulator. Work on a stream is put off until
someone waits for that stream, so a missing wait shows as a wrong result.
"""

import ctypes
import re
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
from cuda.bindings import driver

from kachel.runtime.call import gpu
from kachel.runtime.gpu import loader
from kachel.runtime.gpu.simulator import Simulator
from kachel.runtime.gpu.simulator.memory import Allocation
from kachel.runtime.tensors import replay

Result, Attribute = driver.CUresult, driver.CUdevice_attribute
OK = Result.CUDA_SUCCESS
DEFAULT_SHARED_BYTES = 48 << 10


def host_bytes(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Driver(Simulator):
    def __init__(self):
        self.limits = {
            Attribute.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: 2**31 - 1,
            Attribute.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: 1024,
            Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: 227 << 10,
        }
        self.capacity, self.status, self.is_initialised = 1 << 30, OK, False
        self.sources = {}
        """The `vector` stage of each text of PTX."""
        self.memory, self.owned, self.contexts = {}, set(), []
        self.is_capturing = 0
        self.fault_buffers = set()
        """The records of faults, which are kept for later calls."""
        self.modules, self.functions, self.queues = [], [], defaultdict(list)
        self.calls, self.streams, self.events = [], set(), []

    def adopt(self, array):
        """Make the memory of a dense array the GPU's, as another library's allocator would."""
        allocation = self.memory[array.ctypes.data] = Allocation(array.nbytes)
        allocation.data = array.reshape(-1).view(np.uint8)
        allocation.is_set[...] = 0xFF
        return array

    def _at(self, address, size=None):
        start = max(start for start in self.memory if start <= address)
        return self.memory[start].part(address - start, size)

    def later(self, stream, work):
        assert isinstance(stream, driver.CUstream)
        self.streams.add(int(stream))
        self.queues[int(stream)].append(work)
        return (OK,)

    def wait(self, stream):
        for work in self.queues.pop(int(stream), ()):
            work()

    def cuInit(self, flags):
        assert flags == 0
        self.is_initialised = not self.status
        return (self.status,)

    def cuDeviceGet(self, ordinal):
        return (
            (OK, driver.CUdevice(0)) if ordinal == 0 else (Result.CUDA_ERROR_INVALID_DEVICE, None)
        )

    def cuDeviceGetAttribute(self, attribute, device):
        assert isinstance(device, driver.CUdevice)
        return OK, self.limits[attribute]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, driver.CUcontext(1)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuMemAlloc(self, size):
        assert size > 0
        if size > self.capacity:
            return Result.CUDA_ERROR_OUT_OF_MEMORY, None
        allocation = Allocation(size)
        self.memory[address := allocation.data.ctypes.data] = allocation
        self.owned.add(address)
        self.newest = address
        return OK, driver.CUdeviceptr(address)

    def cuMemAllocHost(self, size):
        self.fault_buffers.add(self.newest)
        return OK, self.adopt(np.ones(size, np.uint8)).ctypes.data

    def cuMemFree(self, address):
        assert not self.queues, "the memory may still be in use"
        self.owned.remove(address)
        del self.memory[address]
        return (OK,)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        return self.later(stream, lambda: self.upload(target, host_bytes(source, size)))

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        return self.later(stream, lambda: self.download(source, host_bytes(target, size)))

    def cuMemsetD8Async(self, target, byte, size, stream):
        return self.later(stream, lambda: self._at(target, size).set(byte))

    def cuStreamSynchronize(self, stream):
        self.wait(stream)
        return (OK,)

    def cuStreamIsCapturing(self, stream):
        return OK, driver.CUstreamCaptureStatus(self.is_capturing)

    def cuEventCreate(self, flags):
        self.events.append(None)
        return OK, driver.CUevent(len(self.events))

    def cuEventRecord(self, event, stream):
        self.events[int(event) - 1] = int(stream), lambda: None
        return self.later(stream, self.events[int(event) - 1][1])

    def cuEventSynchronize(self, event):
        stream, mark = self.events[int(event) - 1]
        while mark in self.queues.get(stream, ()):
            self.queues[stream].pop(0)()
        return (OK,)

    def cuModuleLoadData(self, image):
        assert image.index(b"\0") == len(image) - 1
        if image[:-1].decode() not in self.sources:
            return Result.CUDA_ERROR_INVALID_PTX, None
        self.modules.append(image[:-1].decode())
        return OK, driver.CUmodule(len(self.modules))

    def cuCtxSynchronize(self):
        for stream in list(self.queues):
            self.wait(stream)
        return (OK,)

    def cuModuleUnload(self, module):
        assert not any(self.queues.values())
        assert self.modules[int(module) - 1]
        self.modules[int(module) - 1] = None
        return (OK,)

    def cuModuleGetFunction(self, module, name):
        ptx, name = self.modules[int(module) - 1], name.decode()
        head = re.search(rf"\.visible \.entry {name}\((.*?)\)\s*\.maxntid (\d+)", ptx, re.DOTALL)
        widths = re.findall(r"\.param \.[ubf](\d+)", head[1])
        assert set(widths) <= {"64"}
        facts = {"ptx": ptx, "kernel": name, "words": len(widths), "most_threads": int(head[2])}
        self.functions.append({**facts, "most_shared": DEFAULT_SHARED_BYTES})
        return OK, driver.CUfunction(len(self.functions))

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        assert value <= self.limits[Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN]
        self.functions[int(function) - 1]["most_shared"] = value
        return (OK,)

    def cuLaunchKernel(self, function, *rest):
        blocks, *others, threads, rows, planes, shared, stream, pointers, extra = rest
        facts = self.functions[int(function) - 1]
        assert facts["ptx"] in self.modules
        assert 1 <= blocks <= self.limits[Attribute.CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X]
        assert 1 <= threads <= min(1024, facts["most_threads"])
        assert [*others, rows, planes, extra] == [1, 1, 1, 1, 0]
        assert shared <= facts["most_shared"]
        # The parameters are copied at once, each through its own pointer.
        places = host_bytes(pointers, 8 * facts["words"]).view(np.uint64).tolist()
        words = [ctypes.c_uint64.from_address(place).value for place in places]
        code, arguments = self.sources[facts["ptx"]]
        step = {"kernel": facts["kernel"], "threads": threads, "shared_bytes": shared}
        step["arguments"] = arguments[facts["kernel"]]
        return self.later(stream, lambda: self.launch(code, step, blocks, words))

    def checked(self, name):
        def call(*arguments):
            assert self.is_initialised or name == "cuInit"
            assert self.contexts or name.startswith(("cuInit", "cuDevice", "cuCtxPush"))
            self.calls.append(name)
            return getattr(self, name)(*arguments)

        return call


def _arguments(steps):
    for step in steps:
        yield from (
            _arguments(step["steps"]) if "for" in step else [(step["kernel"], step["arguments"])]
        )


def _forget():
    for function in vars(loader).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()
    replay.replays.clear()


@contextmanager
def mocked():
    """It can run whatever is compiled within."""
    mock, compile_ptx = Driver(), gpu.for_driver

    def compile_both(compiler, program, form):
        kernels, simulated = (
            compile_ptx(compiler, program, form),
            gpu.for_simulator(compiler, program, form),
        )
        mock.sources[kernels.code] = simulated.code, dict(_arguments(kernels.manifest["steps"]))
        return kernels

    with ExitStack() as stack:
        for name in (name for name in vars(Driver) if name.startswith("cu")):
            stack.enter_context(patch.object(driver, name, mock.checked(name)))
        stack.enter_context(patch.object(gpu, "for_driver", compile_both))
        stack.callback(_forget)
        _forget()
        yield mock
        assert mock.owned == mock.fault_buffers
    assert not mock.contexts
