"""The CUDA tensors of PyTorch and CuPy, with the views of NumPy's arrays. Neither is imported."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from kachel.dsl.types import Type
from kachel.runtime.gpu.loader import Gpu
from kachel.runtime.memory import Array

_WINDOW = 1 << 40
"""The addresses of ghosts are those on the GPU, modulo this."""


@dataclass(frozen=True)
class Place:
    """A GPU, as one of the two libraries uses it."""

    library: str
    ordinal: int

    def gpu(self) -> Gpu:
        """On the library's current stream, with memory from its pool."""
        cuda = sys.modules[self.library].cuda
        if self.library == "torch":
            return Gpu(self.ordinal, cuda.current_stream(self.ordinal).cuda_stream, self.allocate)
        with cuda.Device(self.ordinal):
            return Gpu(self.ordinal, cuda.get_current_stream().ptr, self.allocate)

    def allocate(self, size: int) -> tuple[Any, int]:
        library = sys.modules[self.library]
        if self.library == "torch":
            tensor = library.empty(size, dtype=library.uint8, device=f"cuda:{self.ordinal}")
            return tensor, tensor.data_ptr()
        with library.cuda.Device(self.ordinal):
            memory = library.cuda.alloc(size)
        return memory, memory.ptr

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        owner, address = self.allocate(math.prod(shape) * dtype.itemsize)
        return DeviceArray.at(self, owner, address, shape, None, dtype)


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

    @classmethod
    def at(
        cls,
        place: Place,
        owner: Any,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int] | None,
        dtype: np.dtype[Any],
    ) -> DeviceArray:
        start = _zeros().ctypes.data + _WINDOW + address % _WINDOW
        layout = {"shape": tuple(shape), "strides": strides and tuple(strides)}
        facts = {**layout, "typestr": f"u{dtype.itemsize}", "data": (start, False), "version": 3}
        ghost = np.asarray(SimpleNamespace(__array_interface__=facts)).view(dtype)
        return cls(place, owner, ghost, address - start)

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


def on_device(value: Any) -> DeviceArray | None:
    """None for anything but a CUDA tensor."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(value, torch.Tensor) and value.is_cuda:
        value, name = value.resolve_neg(), str(value.dtype).removeprefix("torch.")
        dtype = Type.BF16.dtype if name == "bfloat16" else np.dtype(name)
        strides = [stride * dtype.itemsize for stride in value.stride()]
        place = Place("torch", value.get_device())
        return DeviceArray.at(place, value, value.data_ptr(), value.shape, strides, dtype)
    if cupy and isinstance(value, cupy.ndarray):
        place = Place("cupy", value.device.id)
        return DeviceArray.at(place, value, value.data.ptr, value.shape, value.strides, value.dtype)
    return None


@cache
def _zeros() -> Array:
    """With room for an array to reach either way from any address in the middle third."""
    return np.frombuffer(mmap.mmap(-1, 3 * _WINDOW, mmap.MAP_PRIVATE, mmap.PROT_READ), np.uint8)
