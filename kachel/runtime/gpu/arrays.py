"""The CUDA tensors of PyTorch and CuPy, with NumPy's view methods. Neither is imported."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kachel.runtime.gpu.loader import Gpu, dtype_named
from kachel.runtime.gpu.trace import Factory, Storage, tracing
from kachel.runtime.memory import Array

_WINDOW = 1 << 40
"""The addresses of proxies are those on the GPU, modulo this."""


class Place(NamedTuple):
    """A GPU, as one of the two libraries uses it."""

    library: str
    ordinal: int

    def stream(self) -> int:
        """The library's current stream. PyTorch's public API for it takes as long as a launch."""
        library = sys.modules[self.library]
        if self.library == "torch":
            return int(library._C._cuda_getCurrentRawStream(self.ordinal))
        return int(library.cuda.get_current_stream(self.ordinal).ptr)

    def gpu(self, stream: int | None = None) -> Gpu:
        """A `Gpu` that allocates from the library's pool."""
        return Gpu(self.ordinal, self.stream() if stream is None else stream, self.allocate)

    def allocate(self, size: int) -> tuple[Any, int]:
        library = sys.modules[self.library]
        if self.library == "torch":
            tensor = library.empty(size, dtype=library.uint8, device=_torch_device(self.ordinal))
            return tensor, tensor.data_ptr()
        with library.cuda.Device(self.ordinal):
            memory = library.cuda.alloc(size)
        return memory, memory.ptr

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        size = math.prod(shape) * dtype.itemsize
        return self.array(Storage(*self.allocate(size), size), shape, None, dtype)

    def array(
        self, storage: Storage, shape: Any, strides: Any, dtype: np.dtype[Any]
    ) -> DeviceArray:
        """Strides are in bytes, or None for a row-major array."""
        owner, address, trace = storage.owner, storage.address, tracing.get()
        start = _zeros().ctypes.data + _WINDOW + address % _WINDOW
        fields = {"shape": tuple(shape), "strides": strides and tuple(strides), "version": 3}
        fields |= {"typestr": f"|V{dtype.itemsize}", "data": (start, False)}
        proxy = np.asarray(SimpleNamespace(__array_interface__=fields)).view(dtype)
        return DeviceArray(self, owner, proxy, address - start, trace.add(storage) if trace else 0)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """An array on a GPU. `proxy` is a NumPy array of the same layout, on unbacked zero pages.

    NumPy computes views and overlaps on the proxy. Reading elements copies them to the host.
    """

    place: Place
    owner: Any
    proxy: Array
    shift: int
    """The offset from the proxy's addresses to those on the GPU."""
    storage: int
    """The index of its `Storage` in the trace of the call, if there is one."""

    @property
    def address(self) -> int:
        return self.proxy.ctypes.data + self.shift

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "strides", "ndim", "size", "dtype", "itemsize", "nbytes"):
            return getattr(self.proxy, name)
        if name in ("view", "transpose", "swapaxes"):
            return lambda *arguments: replace(self, proxy=getattr(self.proxy, name)(*arguments))
        raise AttributeError(f"an array on a GPU has no {name}")

    def __len__(self) -> int:
        return len(self.proxy)

    def reshape(self, *shape: Any) -> DeviceArray | Array:
        """A reshape that needs a copy is done on the host."""
        proxy = self.proxy.reshape(*shape)
        is_view = proxy.ctypes.data == self.proxy.ctypes.data or not proxy.size
        return replace(self, proxy=proxy) if is_view else np.asarray(self).reshape(*shape)

    def copy(self) -> Array:
        return np.array(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        proxy = self.proxy
        if not proxy.size:
            return np.empty(proxy.shape, dtype or proxy.dtype)
        if trace := tracing.get():
            trace.is_replayable = False
        low, high = byte_bounds(proxy)
        data = np.empty(high - low, np.uint8)
        with self.place.gpu() as gpu:
            gpu.download(low + self.shift, data)
        array = np.ndarray(proxy.shape, proxy.dtype, data, proxy.ctypes.data - low, proxy.strides)
        return np.asarray(array, dtype)

    def tensor(self) -> Any:
        """The library's own tensor. The array must start at memory from `Place.empty`."""
        library, proxy = sys.modules[self.place.library], self.proxy
        if self.place.library == "cupy":
            return library.ndarray(proxy.shape, proxy.dtype, self.owner, proxy.strides)
        dtype = getattr(library, proxy.dtype.name)
        if not proxy.size:
            return self.owner.new_empty(proxy.shape, dtype=dtype)
        strides = [stride // proxy.itemsize for stride in proxy.strides]
        return self.owner.view(dtype).as_strided(proxy.shape, strides)

    def factory(self) -> Factory:
        """Allocates tensors with the layout of `tensor()`, which must be dense."""
        place, like, size = self.place, self.tensor(), self.nbytes
        library, shape, dtype = sys.modules[place.library], like.shape, like.dtype
        strides = like.stride() if place.library == "torch" else like.strides

        def make() -> tuple[Any, int]:
            if place.library == "cupy":
                memory, address = place.allocate(size)
                return library.ndarray(shape, dtype, memory, strides), address
            device = _torch_device(place.ordinal)
            tensor = library.empty_strided(shape, strides, dtype=dtype, device=device)
            return tensor, tensor.data_ptr()

        return make


class DeviceConstant:
    """A constant, such as a bound input, on the GPU. It keeps the host's array alive."""

    def __init__(self, data: Array, place: Place, gpu: Gpu) -> None:
        self.data, (self.owner, self.address) = data, place.allocate(data.size)
        gpu.upload(self.address, data)


_copies: WeakValueDictionary[tuple[Any, ...], DeviceConstant] = WeakValueDictionary()
_captured: set[DeviceConstant] = set()


def upload_constant(data: Array, place: Place, gpu: Gpu) -> DeviceConstant:
    key = data.ctypes.data, data.size, place, place.stream()
    if (copy := _copies.get(key)) is None:
        copy = _copies[key] = DeviceConstant(data, place, gpu)
    keep_if_captured([copy], gpu)
    return copy


def keep_if_captured(copies: Sequence[DeviceConstant], gpu: Gpu) -> None:
    """Never free constants that a CUDA graph has captured: it may read them at any time."""
    if copies and gpu.is_capturing():
        _captured.update(copies)


def is_cupy(value: Any) -> bool:
    return (cupy := sys.modules.get("cupy")) is not None and isinstance(value, cupy.ndarray)


def on_device(value: Any) -> DeviceArray:
    """For a CUDA tensor of either library."""
    if is_cupy(value):
        place, storage = Place("cupy", value.device.id), Storage(value, value.data.ptr)
        return place.array(storage, value.shape, value.strides, value.dtype)
    value = value.resolve_conj().resolve_neg()
    dtype = dtype_named(str(value.dtype).removeprefix("torch."))
    strides = [stride * dtype.itemsize for stride in value.stride()]
    place = Place("torch", value.get_device())
    return place.array(Storage(value, value.data_ptr()), value.shape, strides, dtype)


@cache
def _torch_device(ordinal: int) -> Any:
    return sys.modules["torch"].device("cuda", ordinal)


@cache
def _zeros() -> Array:
    """Three windows of address space. Proxies start in the middle one, and may reach either way."""
    return np.frombuffer(mmap.mmap(-1, 3 * _WINDOW, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
