"""The CUDA tensors of PyTorch and CuPy, with the views of NumPy's arrays. Neither is imported."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kachel.ir.types import Type
from kachel.runtime.gpu.loader import Gpu
from kachel.runtime.gpu.trace import Source, tracing
from kachel.runtime.memory import Array

_WINDOW = 1 << 40
"""The addresses of ghosts are those on the GPU, modulo this."""


Maker = Callable[[], tuple[Any, int]]
"""It gives an object that owns some memory, and the address."""


class Place(NamedTuple):
    """A GPU, as one of the two libraries uses it."""

    library: str
    ordinal: int

    def stream(self) -> int:
        """The library's current one. PyTorch's public way to it takes as long as a launch."""
        library = sys.modules[self.library]
        if self.library == "torch":
            return int(library._C._cuda_getCurrentRawStream(self.ordinal))
        return int(library.cuda.get_current_stream(self.ordinal).ptr)

    def gpu(self, stream: int | None = None) -> Gpu:
        """With memory from the library's pool."""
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
        return DeviceArray.at(self, Source(*self.allocate(size), size), shape, None, dtype)


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Its `ghost` is a NumPy array of the same layout, on zeros that take no memory.

    NumPy thus makes the views and tests the overlaps. Whatever needs the elements copies them.
    """

    place: Place
    owner: Any
    ghost: Array
    shift: int
    """From the ghost's addresses to those on the GPU."""
    source: int
    """The number of its memory in the trace of the call, if there is one."""

    @classmethod
    def at(
        cls,
        place: Place,
        source: Source,
        shape: Sequence[int],
        strides: Sequence[int] | None,
        dtype: np.dtype[Any],
    ) -> DeviceArray:
        owner, address, trace = source.owner, source.address, tracing.get()
        start = _zeros().ctypes.data + _WINDOW + address % _WINDOW
        layout = {"shape": tuple(shape), "strides": strides and tuple(strides)}
        facts = {**layout, "typestr": f"u{dtype.itemsize}", "data": (start, False), "version": 3}
        ghost = np.asarray(SimpleNamespace(__array_interface__=facts)).view(dtype)
        return cls(place, owner, ghost, address - start, trace.add(source) if trace else 0)

    @property
    def address(self) -> int:
        return self.ghost.ctypes.data + self.shift

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "strides", "ndim", "size", "dtype", "itemsize", "nbytes"):
            return getattr(self.ghost, name)
        if name in ("view", "transpose", "swapaxes"):
            return lambda *arguments: replace(self, ghost=getattr(self.ghost, name)(*arguments))
        raise AttributeError(f"an array on a GPU has no {name}")

    def __len__(self) -> int:
        return len(self.ghost)

    def reshape(self, *shape: Any) -> DeviceArray | Array:
        """What no view can give goes through the host."""
        ghost = self.ghost.reshape(*shape)
        is_view = ghost.ctypes.data == self.ghost.ctypes.data or not ghost.size
        return replace(self, ghost=ghost) if is_view else np.asarray(self).reshape(*shape)

    def copy(self) -> Array:
        return np.array(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        ghost = self.ghost
        if not ghost.size:
            return np.empty(ghost.shape, dtype or ghost.dtype)
        if trace := tracing.get():
            trace.is_whole = False
        low, high = byte_bounds(ghost)
        data = np.empty(high - low, np.uint8)
        with self.place.gpu() as gpu:
            gpu.download(low + self.shift, data)
        array = np.ndarray(ghost.shape, ghost.dtype, data, ghost.ctypes.data - low, ghost.strides)
        return np.asarray(array, dtype)

    def tensor(self) -> Any:
        """That of its library, if it starts where some memory from `Place.empty` does."""
        library, ghost = sys.modules[self.place.library], self.ghost
        if self.place.library == "cupy":
            return library.ndarray(ghost.shape, ghost.dtype, self.owner, ghost.strides)
        dtype = getattr(library, ghost.dtype.name)
        if not ghost.size:
            return self.owner.new_empty(ghost.shape, dtype=dtype)
        strides = [stride // ghost.itemsize for stride in ghost.strides]
        return self.owner.view(dtype).as_strided(ghost.shape, strides)

    def maker(self) -> Maker:
        """Of new tensors like `tensor()`, which must have no gaps."""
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


def on_device(value: Any) -> DeviceArray | None:
    """None for anything but a CUDA tensor."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(value, torch.Tensor) and value.is_cuda:
        value, name = value.resolve_neg(), str(value.dtype).removeprefix("torch.")
        dtype = Type.BF16.dtype if name == "bfloat16" else np.dtype(name)
        strides = [stride * dtype.itemsize for stride in value.stride()]
        place = Place("torch", value.get_device())
        return DeviceArray.at(place, Source(value, value.data_ptr()), value.shape, strides, dtype)
    if cupy and isinstance(value, cupy.ndarray):
        place, source = Place("cupy", value.device.id), Source(value, value.data.ptr)
        return DeviceArray.at(place, source, value.shape, value.strides, value.dtype)
    return None


@cache
def _torch_device(ordinal: int) -> Any:
    return sys.modules["torch"].device("cuda", ordinal)


@cache
def _zeros() -> Array:
    """With room for an array to reach either way from any address in the middle third."""
    return np.frombuffer(mmap.mmap(-1, 3 * _WINDOW, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
