"""Runs the kernels that Kachel wrote for an NVIDIA GPU. It needs NumPy and `cuda-bindings` alone.

    import kachel_loader

    linear = kachel_loader.load("kachel_linear.json")
    y = linear(x, w, bias)

Kachel launches through this file itself, and `kachel export` copies it.
"""

from __future__ import annotations

import builtins
import ctypes
import json
import operator
import os
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

FORMAT = 1

Array = NDArray[Any]
Step = Mapping[str, Any]

_RECORD, _LAUNCH = "kachel.record", "kachel.launch"
_NO_FAULT = b"\xff" * 64
_MOST_ARGUMENTS = 4096 // 8
_ALIGNMENT = 256
_LIMITS = {
    "blocks": "MAX_GRID_DIM_X",
    "threads": "MAX_THREADS_PER_BLOCK",
    "shared_bytes": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
}


class GpuError(RuntimeError):
    """There is no GPU, or its driver has refused something."""


def _truncated(top: int, bottom: int) -> int:
    return abs(top) // abs(bottom) * (1 if (top < 0) == (bottom < 0) else -1)


_OPERATIONS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("mul", "floordiv", "mod", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "shrsi": operator.rshift,
    "min": min,
    "max": max,
    "sum": lambda *terms: sum(terms),
    "select": lambda test, then, otherwise: then if test else otherwise,
    "divsi": _truncated,
    "remsi": lambda top, bottom: top - bottom * _truncated(top, bottom),
}


def evaluate(formula: Any, values: Mapping[str, Any]) -> int:
    """A formula is a number, a name, or a list of an operation and its operands."""
    if isinstance(formula, list):
        return _OPERATIONS[formula[0]](*[evaluate(part, values) for part in formula[1:]])
    return int(values[formula] if isinstance(formula, str) else formula)


@cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        message = "running on a GPU needs the package cuda-bindings, which the extra `gpu` installs"
        raise GpuError(message) from None
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise GpuError(f"there is no NVIDIA GPU here: its driver did not load ({error})") from None
    if status:
        raise GpuError(f"there is no NVIDIA GPU here: cuInit gave {status.name}")
    return driver


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if status:
        kind = MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else GpuError
        raise kind(f"{name} gave {status.name}")
    return results[0] if results else None


@cache
def _context(ordinal: int) -> tuple[Any, dict[str, int]]:
    """The primary context, which PyTorch and CuPy use too, and the limits on a launch."""
    device, attributes = _call("cuDeviceGet", ordinal), _driver().CUdevice_attribute
    limits = {
        key: _call(
            "cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), device
        )
        for key, name in _LIMITS.items()
    }
    return _call("cuDevicePrimaryCtxRetain", device), limits


@cache
def _module(ordinal: int, ptx: str) -> Any:
    try:
        return _call("cuModuleLoadData", ptx.encode() + b"\0")
    except GpuError as error:
        target = ptx.partition(".target ")[2].partition("\n")[0]
        raise GpuError(f"GPU {ordinal} cannot load code for {target}: {error}") from None


@cache
def _function(ordinal: int, ptx: str, name: str, threads: int, shared_bytes: int) -> Any:
    _require_within(ordinal, name, threads=threads, shared_bytes=shared_bytes)
    function = _call("cuModuleGetFunction", _module(ordinal, ptx), name.encode())
    attribute = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call("cuFuncSetAttribute", function, attribute, shared_bytes)
    return function


def _require_within(ordinal: int, kernel: str, **needs: int) -> None:
    limits = {**_context(ordinal)[1], "arguments": _MOST_ARGUMENTS}
    for key, need in needs.items():
        if need > limits[key]:
            raise GpuError(f"{kernel} needs {need:,} {key}, and the GPU allows {limits[key]:,}")


class _Words(threading.local):
    """Room for the arguments of a launch. The driver copies them, each through a pointer."""

    def __init__(self) -> None:
        array = ctypes.c_int64 * _MOST_ARGUMENTS
        self.values = array()
        start = ctypes.addressof(self.values)
        self._pointers = array(*range(start, start + ctypes.sizeof(array), 8))
        self.address = ctypes.addressof(self._pointers)


_words = _Words()


class Device(Protocol):
    """What it allocates lasts until its `with` block ends. Copies are of dense arrays of bytes."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *error: object) -> None: ...
    def allocate_each(self, sizes: Sequence[int]) -> list[int]: ...
    def upload(self, address: int, data: Array) -> None: ...
    def download(self, address: int, data: Array) -> None: ...
    def fill(self, address: int, byte: int, size: int) -> None: ...
    def launch(self, code: str, step: Step, blocks: int, words: Sequence[int]) -> None: ...


class Gpu:
    """One stream of one GPU, within a `with` block.

    An `allocator` gives an object and its address. Its memory must be safe to release while the
    stream still runs, as that of PyTorch and of CuPy is; then nothing waits unless data is copied.
    """

    def __init__(
        self,
        ordinal: int = 0,
        stream: int = 0,
        allocator: Callable[[int], tuple[object, int]] | None = None,
    ) -> None:
        self._context, self._limits = _context(ordinal)
        self._ordinal, self._stream = ordinal, _driver().CUstream(stream)
        self._allocator = allocator
        self._owned: list[int] = []
        self._borrowed: list[object] = []
        self._sources: list[Array] = []

    def __enter__(self) -> Self:
        _call("cuCtxPushCurrent", self._context)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            if self._owned or self._sources:
                _call("cuStreamSynchronize", self._stream)
            while self._owned:
                _call("cuMemFree", self._owned.pop())
        finally:
            self._borrowed, self._sources = [], []
            _call("cuCtxPopCurrent")

    def allocate(self, size: int) -> int:
        if size >= 2**62:
            raise MemoryError(f"cannot allocate {size:,} bytes on the GPU")
        if self._allocator:
            owner, address = self._allocator(max(1, size))
            self._borrowed.append(owner)
            return address
        self._owned.append(int(_call("cuMemAlloc", max(1, size))))
        return self._owned[-1]

    def allocate_each(self, sizes: Sequence[int]) -> list[int]:
        if not sizes:
            return []
        *offsets, total = accumulate([size + -size % _ALIGNMENT for size in sizes], initial=0)
        start = self.allocate(total)
        return [start + offset for offset in offsets]

    def upload(self, address: int, data: Array) -> None:
        self._sources.append(data)
        if data.size:
            _call("cuMemcpyHtoDAsync", address, data.ctypes.data, data.size, self._stream)

    def download(self, address: int, data: Array) -> None:
        if data.size:
            _call("cuMemcpyDtoHAsync", data.ctypes.data, address, data.size, self._stream)
            _call("cuStreamSynchronize", self._stream)

    def fill(self, address: int, byte: int, size: int) -> None:
        _call("cuMemsetD8Async", address, byte, size, self._stream)

    def launch(self, code: str, step: Step, blocks: int, words: Sequence[int]) -> None:
        name, threads, shared = step["kernel"], step["threads"], step["shared_bytes"]
        if blocks > self._limits["blocks"] or len(words) > _MOST_ARGUMENTS:
            _require_within(self._ordinal, name, blocks=blocks, arguments=len(words))
        function = _function(self._ordinal, code, name, threads, shared)
        struct.pack_into(f"{len(words)}q", _words.values, 0, *words)
        shape = blocks, 1, 1, threads, 1, 1
        _call("cuLaunchKernel", function, *shape, shared, self._stream, _words.address, 0)


@dataclass(frozen=True, eq=False)
class Kernels:
    code: str
    manifest: Mapping[str, Any]

    def run(self, device: Device, addresses: Sequence[int], params: Sequence[int]) -> None:
        """It waits only for the kernels that can meet a fault. A float is given by its bits."""
        names, sizes, checked, unchecked = _schedule(self, tuple(params))
        values = dict(zip(names, (*addresses, *params, *device.allocate_each(sizes)), strict=True))
        if checked:
            record = np.empty(len(_NO_FAULT), np.uint8)
            device.fill(values[_RECORD], 0xFF, record.size)
            self._launch(device, checked, values)
            device.download(values[_RECORD], record)
            if record.tobytes() != _NO_FAULT:
                halves = record.view(np.uint64)[1:].astype("<u4")
                number, *details = struct.unpack("<I3q", halves.tobytes())
                raise _error(self.manifest["faults"][number - 1], *details)
        self._launch(device, unchecked, values)

    def _launch(self, device: Device, steps: Sequence[Step], values: dict[str, int]) -> None:
        for number, step in enumerate(_launches(steps, values)):
            values[_LAUNCH] = number
            if (blocks := evaluate(step["blocks"], values)) > 0:
                device.launch(self.code, step, blocks, [values[name] for name in step["arguments"]])


@lru_cache(maxsize=256)
def _schedule(
    kernels: Kernels, params: tuple[int, ...]
) -> tuple[list[str], list[int], list[Step], list[Step]]:
    """The names of all words, the sizes to allocate, and the steps before and after the wait."""
    manifest = kernels.manifest
    values = dict(zip(manifest["params"], params, strict=True))
    sizes = {name: evaluate(size, values) for name, size in manifest["workspace"].items()}
    steps = [
        step if "for" in step else {**step, "blocks": evaluate(step["blocks"], values)}
        for step in manifest["steps"]
    ]
    checked = max((at + 1 for at, step in enumerate(steps) if _takes_record(step)), default=0)
    if checked:
        sizes[_RECORD] = len(_NO_FAULT)
    names = [*manifest["arrays"], *manifest["params"], *sizes]
    return names, list(sizes.values()), steps[:checked], steps[checked:]


def _takes_record(step: Step) -> bool:
    return any(map(_takes_record, step["steps"])) if "for" in step else _RECORD in step["arguments"]


def _launches(steps: Sequence[Step], values: dict[str, int]) -> Iterator[Step]:
    for step in steps:
        if "for" not in step:
            yield step
            continue
        for position in range(0, evaluate(step["stop"], values), step["step"]):
            values[step["for"]] = position
            yield from _launches(step["steps"], values)


def _error(fault: Mapping[str, str], *details: int) -> Exception:
    error: Exception = getattr(builtins, fault["error"])(fault["message"].format(*details))
    return error


class Exported(Kernels):
    """An op, for the types of the call that was exported, and for sizes near those."""

    def __call__(self, *arrays: Any, device: Device | None = None, **attributes: Any) -> Any:
        """NumPy arrays are copied there and back. Several outputs come as a tuple."""
        arrays = tuple(map(np.asarray, arrays))
        inputs, outputs = self.manifest["inputs"], self.manifest["outputs"]
        params, shapes = self.arguments([array.shape for array in arrays], **attributes)
        for array, facts in zip(arrays, inputs, strict=True):
            if array.dtype != _dtype(facts["type"]):
                raise TypeError(f"{facts['name']} must be {facts['type']}, not {array.dtype}")
        results = [
            np.empty([shape[axis] for axis in facts["order"]], _dtype(facts["type"]))
            for shape, facts in zip(shapes, outputs, strict=True)
        ]
        dense = [
            np.asarray(x.transpose(f["order"]), order="C")
            for x, f in zip(arrays, inputs, strict=True)
        ]
        with device or Gpu() as gpu:
            addresses = gpu.allocate_each([array.nbytes for array in dense + results])
            for address, array in zip(addresses, dense, strict=False):
                gpu.upload(address, array.reshape(-1).view(np.uint8))
            self.run(gpu, addresses, params)
            for address, array in zip(addresses[len(dense) :], results, strict=True):
                gpu.download(address, array.reshape(-1).view(np.uint8))
        ordered = [
            x.transpose(np.argsort(f["order"])) for x, f in zip(results, outputs, strict=True)
        ]
        return tuple(ordered) if len(ordered) > 1 else ordered[0]

    def arguments(
        self, shapes: Sequence[Sequence[int]], /, **attributes: Any
    ) -> tuple[list[int], list[tuple[int, ...]]]:
        """Check the shapes of the inputs. Returns the params for `run`, and the outputs' shapes."""
        manifest, inputs = self.manifest, self.manifest["inputs"]
        if len(shapes) != len(inputs):
            raise TypeError(f"{manifest['op']} takes {len(inputs)} arrays, not {len(shapes)}")
        for name in attributes.keys() - manifest["attributes"].keys():
            raise TypeError(f"{manifest['op']} was exported with no attribute {name} left open")
        values = {}
        for name, default in manifest["attributes"].items():
            read: Any = float if isinstance(default, float) else operator.index
            values[name] = read(attributes.get(name, default))
        for shape, facts in zip(shapes, inputs, strict=True):
            if len(shape) != len(facts["shape"]):
                raise ValueError(f"{facts['name']} must have {len(facts['shape'])} axes")
            values |= {f"{facts['name']}.extent{axis}": n for axis, n in enumerate(shape)}
        values |= {name: evaluate(size, values) for name, size in manifest["sizes"].items()}
        for name, (low, high) in manifest["limits"].items():
            if not low <= values[name] <= high:
                raise ValueError(f"{name} was exported for {low} to {high}, not {values[name]}")
        for test, fault in manifest["requires"]:
            if not evaluate(test, values):
                raise _error(fault)
        expected = [
            tuple(evaluate(n, values) for n in f["shape"]) for f in inputs + manifest["outputs"]
        ]
        for shape, right, facts in zip(shapes, expected, inputs, strict=False):
            if tuple(shape) != right:
                raise ValueError(f"{facts['name']} must have shape {right}, not {tuple(shape)}")
        params = [values[name] for name in manifest["params"]]
        bits = [int(np.float64(x).view(np.int64)) if isinstance(x, float) else x for x in params]
        return bits, expected[len(inputs) :]


def _dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes

    scalar: type[np.generic] = ml_dtypes.bfloat16
    return np.dtype(scalar)


def load(path: str | os.PathLike[str]) -> Exported:
    """From the launch description, which has its PTX beside it."""
    manifest = json.loads(Path(path).read_text(encoding="utf-8"))
    if manifest.get("format") != FORMAT:
        raise ValueError(f"{path} is not a launch description of format {FORMAT}")
    return Exported(Path(path).with_suffix(".ptx").read_text(encoding="utf-8"), manifest)
