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
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import accumulate, count
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

FORMAT = 3
_FORMATS_READ = (2, 3)

Array = NDArray[Any]
Step = Mapping[str, Any]
Word = ctypes.c_int64
Launcher = Callable[[Any], None]
Show = Callable[..., None]

RECORD, ALARM, _LAUNCH = "kachel.record", "kachel.alarm", "kachel.launch"
NO_FAULT = b"\xff" * 64
_MAX_ARGUMENTS = 4096 // 8
_ALIGNMENT = 256
_LOG_HEADER_WORDS = 2
_MAX_KEPT_LAUNCHES = 1024
_MAX_SCHEDULES = 256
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


def _evaluate(formula: Any, values: Mapping[str, Any]) -> int:
    """A formula is a number, a name, or a list of an operation and its operands."""
    if isinstance(formula, list):
        return _OPERATIONS[formula[0]](*[_evaluate(part, values) for part in formula[1:]])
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
    results = getattr(_driver(), name)(*arguments)
    if status := results[0]:
        kind = MemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else GpuError
        raise kind(f"{name} gave {status.name}")
    return results[-1]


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


class _Modules:
    """The code on one GPU. A module is unloaded once nothing can launch it any more."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.loaded: weakref.WeakValueDictionary[str, _Module] = weakref.WeakValueDictionary()
        self.captured: set[_Module] = set()
        """A CUDA graph may launch these at any later time."""
        self.unused: list[Any] = []
        """Unloading waits for the GPU, so it is left to the next load, not to a finaliser."""

    def get(self, ptx: str) -> _Module:
        if module := self.loaded.get(ptx):
            return module
        if self.unused:
            handles = [self.unused.pop() for _ in range(len(self.unused))]
            _call("cuCtxSynchronize")
            for handle in handles:
                _call("cuModuleUnload", handle)
        try:
            module = self.loaded[ptx] = _Module(_call("cuModuleLoadData", ptx.encode() + b"\0"))
        except GpuError as error:
            target = ptx.partition(".target ")[2].partition("\n")[0]
            raise GpuError(f"GPU {self.ordinal} cannot load code for {target}: {error}") from None
        weakref.finalize(module, self.unused.append, module.handle)
        return module


class _Module:
    def __init__(self, handle: Any) -> None:
        self.handle, self.functions = handle, dict[str, Any]()

    def function(self, name: str, shared_bytes: int) -> Any:
        if name not in self.functions:
            function = _call("cuModuleGetFunction", self.handle, name.encode())
            size = _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, size, shared_bytes)
            self.functions[name] = function
        return self.functions[name]


_modules = cache(_Modules)


@lru_cache(maxsize=64)
def _stream(handle: int) -> Any:
    return _driver().CUstream(handle)


@cache
def _spare_fault_buffers(ordinal: int) -> list[FaultBuffer]:
    return []


class FaultBuffer(NamedTuple):
    """Where kernels report a fault: a record on the GPU, and a flag in pinned host memory."""

    record: int
    alarm: int
    event: Any = None


class Device(Protocol):
    """What it allocates lasts until its `with` block ends. Copies are of dense arrays of bytes."""

    ordinal: int

    def __enter__(self) -> Self: ...
    def __exit__(self, *error: object) -> None: ...
    def allocate_each(self, sizes: Sequence[int]) -> list[int]: ...
    def upload(self, address: int, data: Array) -> None: ...
    def download(self, address: int, data: Array) -> None: ...

    def launcher(self, code: str, step: Step, blocks: int, words: Sequence[Word]) -> Launcher:
        """A function that launches on this GPU. It reads `words` anew at each launch."""

    def fault_buffer(self) -> FaultBuffer: ...

    def record_event(self, faults: FaultBuffer) -> None:
        """Called after the last launch that can report a fault."""

    def read_faults(self, faults: FaultBuffer) -> bytes:
        """Wait for the event, release the buffer, and return its record."""


class Gpu:
    """One stream of one GPU, within a `with` block.

    An `allocator` gives an object and its address, a multiple of 16. Its memory must be safe to
    release while the stream still runs, as that of PyTorch and of CuPy is; then only copies wait.
    """

    def __init__(
        self,
        ordinal: int = 0,
        stream: int = 0,
        allocator: Callable[[int], tuple[object, int]] | None = None,
    ) -> None:
        self._context, self._limits = _context(ordinal)
        self.ordinal, self._handle, self._stream = ordinal, stream, _stream(stream)
        self._allocator = allocator
        self._owned: list[int] = []
        self._borrowed: list[object] = []
        self._sources: list[Array] = []
        self._is_capturing: bool | None = None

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
            self._borrowed, self._sources, self._is_capturing = [], [], None
            _call("cuCtxPopCurrent")

    def is_capturing(self) -> bool:
        if self._is_capturing is None:
            # The default stream cannot be captured, and asking the driver takes microseconds.
            self._is_capturing = bool(self._handle and _call("cuStreamIsCapturing", self._stream))
        return self._is_capturing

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

    def launcher(self, code: str, step: Step, blocks: int, words: Sequence[Word]) -> Launcher:
        name, threads, shared = step["kernel"], step["threads"], step["shared_bytes"]
        needs = {**step, "blocks": blocks, "arguments": len(words)}
        for key, limit in {**self._limits, "arguments": _MAX_ARGUMENTS}.items():
            if needs[key] > limit:
                raise GpuError(f"{name} needs {needs[key]:,} {key}, and the GPU allows {limit:,}")
        module = _modules(self.ordinal).get(code)
        head = module.function(name, shared), blocks, 1, 1, threads, 1, 1, shared
        pointers = (Word * len(words))(*map(ctypes.addressof, words))

        def launch(gpu: Gpu, _alive: object = words) -> None:
            if gpu.is_capturing():
                _modules(gpu.ordinal).captured.add(module)
            _call("cuLaunchKernel", *head, gpu._stream, ctypes.addressof(pointers), 0)

        return launch

    def fault_buffer(self) -> FaultBuffer:
        with suppress(IndexError):
            return _spare_fault_buffers(self.ordinal).pop()
        record, alarm = int(_call("cuMemAlloc", len(NO_FAULT))), int(_call("cuMemAllocHost", 8))
        event = _call("cuEventCreate", _driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._reset(faults := FaultBuffer(record, alarm, event))
        return faults

    def record_event(self, faults: FaultBuffer) -> None:
        _call("cuEventRecord", faults.event, self._stream)

    def read_faults(self, faults: FaultBuffer) -> bytes:
        _call("cuEventSynchronize", faults.event)
        found = NO_FAULT
        if Word.from_address(faults.alarm).value:
            self.download(faults.record, data := np.empty(len(NO_FAULT), np.uint8))
            self._reset(faults)
            found = data.tobytes()
        _spare_fault_buffers(self.ordinal).append(faults)
        return found

    def _reset(self, faults: FaultBuffer) -> None:
        Word.from_address(faults.alarm).value = 0
        _call("cuMemsetD8Async", faults.record, NO_FAULT[0], len(NO_FAULT), self._stream)
        _call("cuStreamSynchronize", self._stream)


@dataclass(frozen=True, eq=False)
class GpuKernels:
    code: str
    manifest: Mapping[str, Any]

    def run(
        self, device: Device, addresses: Sequence[int], params: Sequence[int], show: Show = print
    ) -> None:
        """It waits only for the kernels that can report a fault, or print through `show`.

        A float is given by its bits.
        """
        if (schedule := _schedules().get(self)) is None:
            make = partial(_Schedule, self.code, self.manifest)
            schedule = _schedules()[self] = lru_cache(maxsize=_MAX_SCHEDULES)(make)
        schedule(tuple(params), device.ordinal).run(device, addresses, show)


@cache
def _schedules() -> weakref.WeakKeyDictionary[GpuKernels, Callable[..., _Schedule]]:
    """Weakly keyed, because a schedule keeps the module of its kernels loaded."""
    return weakref.WeakKeyDictionary()


class _Schedule:
    """The launches for some params. From one call to the next, only addresses change."""

    def __init__(
        self, code: str, manifest: Mapping[str, Any], params: tuple[int, ...], ordinal: int
    ) -> None:
        self.code, self.manifest = code, manifest
        self.values = dict(zip(self.manifest["params"], params, strict=True))
        self.sizes = [_evaluate(size, self.values) for size in self.manifest["workspace"].values()]
        names = [*self.manifest["arrays"], *self.manifest["workspace"], RECORD, ALARM]
        self.addresses, self.lock = (Word * len(names))(), threading.RLock()
        self.words = {name: Word.from_buffer(self.addresses, 8 * n) for n, name in enumerate(names)}
        self.number = self.words[_LAUNCH] = Word()
        steps = self.manifest["steps"]
        checked = max((at + 1 for at, step in enumerate(steps) if _may_fault(step)), default=0)
        self.steps = {"checked": steps[:checked], "unchecked": steps[checked:]}
        self.kept: dict[str, list[Launcher]] = {}

    def run(self, device: Device, addresses: Sequence[int], show: Show) -> None:
        if len(addresses) != len(self.manifest["arrays"]):
            raise TypeError(f"it takes an address for each of {self.manifest['arrays']}")
        given = [*addresses, *device.allocate_each(self.sizes)]
        if not (log := self.manifest.get("log")):
            self.run_on(device, given)
            return
        address = given[len(addresses)]  # The log is the first buffer of the workspace.
        device.upload(address, data := np.zeros(self.sizes[0], np.uint8))
        try:
            self.run_on(device, given)
        finally:
            device.download(address, data)
            _show_log(data.view(np.int64), log, show)

    def run_on(self, device: Device, given: list[Any]) -> None:
        if not self.steps["checked"]:
            with self.lock:
                self.addresses[: len(given)] = given
                self.launch(device, "unchecked")
            return
        faults = device.fault_buffer()
        with self.lock:
            self.addresses[:] = [*given, faults.record, faults.alarm]
            self.launch(device, "checked")
            device.record_event(faults)
            self.launch(device, "unchecked")
        if (record := device.read_faults(faults)) != NO_FAULT:
            halves = np.frombuffer(record, np.uint64)[1:].astype("<u4")
            number, *details = struct.unpack("<I3q", halves.tobytes())
            raise _error(self.manifest["faults"][number - 1], *details)

    def launch(self, device: Device, part: str) -> None:
        for launch in self.kept[part] if part in self.kept else self.prepared(device, part):
            self.number.value = next(_numbers)
            launch(device)

    def prepared(self, device: Device, part: str) -> Iterator[Launcher]:
        values, kept = dict(self.values), list[Launcher]()
        for step in _launches(self.steps[part], values):
            if (blocks := _evaluate(step["blocks"], values)) > 0:
                names = step["arguments"]
                words = [
                    Word(values[name]) if name in values else self.words[name] for name in names
                ]
                # The last launcher keeps the module loaded, even if there are too many to keep.
                self.last = launcher = device.launcher(self.code, step, blocks, words)
                yield launcher
                kept += [launcher] * (len(kept) <= _MAX_KEPT_LAUNCHES)
        if len(kept) <= _MAX_KEPT_LAUNCHES:
            self.kept[part] = kept


_numbers = count()


def _may_fault(step: Step) -> bool:
    return any(map(_may_fault, step["steps"])) if "for" in step else ALARM in step["arguments"]


def _launches(steps: Sequence[Step], values: dict[str, int]) -> Iterator[Step]:
    for step in steps:
        if "for" not in step:
            yield step
            continue
        for position in range(0, _evaluate(step["stop"], values), step["step"]):
            values[step["for"]] = position
            yield from _launches(step["steps"], values)


def _show_log(words: Array, log: Mapping[str, Any], show: Show) -> None:
    """The log has the count of its words in use, and records: a line's number, then its values."""
    at, used, records = 0, words[0], words[_LOG_HEADER_WORDS:]
    while at < min(used, log["capacity"]):
        parts = list(log["lines"][records[at]])
        for position, part in enumerate(parts):
            if not isinstance(part, str):
                at += 1
                word = records[at].view(np.float64) if "float" in part["type"] else records[at]
                parts[position] = word.astype(dtype_named(part["type"]))
        show(*parts)
        at += 1
    if at < used:
        show(log["full"])


def _error(fault: Mapping[str, str], *details: int) -> Exception:
    error: Exception = getattr(builtins, fault["error"])(fault["message"].format(*details))
    return error


class Exported(GpuKernels):
    """An op, for the types of the call that was exported, and for sizes near those."""

    def __call__(self, *arrays: Any, device: Device | None = None, **attributes: Any) -> Any:
        """NumPy arrays are copied there and back. Several outputs come as a tuple."""
        inputs, outputs = self.manifest["inputs"], self.manifest["outputs"]
        params, shapes = self.arguments(list(map(np.shape, arrays)), **attributes)
        updated = [at for at, spec in enumerate(inputs) if spec.get("inout")]
        for at in updated:
            _require_updatable(inputs[at]["name"], arrays[at], arrays[:at] + arrays[at + 1 :])
        arrays = tuple(map(np.asarray, arrays))
        for array, spec in zip(arrays, inputs, strict=True):
            if array.dtype != dtype_named(spec["type"]):
                raise TypeError(f"{spec['name']} must be {spec['type']}, not {array.dtype}")
        results = [
            np.empty([shape[axis] for axis in spec["order"]], dtype_named(spec["type"]))
            for shape, spec in zip(shapes, outputs, strict=True)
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
            for at in updated:
                gpu.download(addresses[at], dense[at].reshape(-1).view(np.uint8))
                arrays[at].transpose(inputs[at]["order"])[...] = dense[at]
        ordered = [
            x.transpose(np.argsort(f["order"])) for x, f in zip(results, outputs, strict=True)
        ]
        return tuple(ordered) if len(ordered) > 1 else next(iter(ordered), None)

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
        for shape, spec in zip(shapes, inputs, strict=True):
            if len(shape) != len(spec["shape"]):
                raise ValueError(f"{spec['name']} must have {len(spec['shape'])} axes")
            values |= {f"{spec['name']}.extent{axis}": n for axis, n in enumerate(shape)}
        values |= {name: _evaluate(size, values) for name, size in manifest["sizes"].items()}
        for name, (low, high) in manifest["limits"].items():
            if not low <= values[name] <= high:
                raise ValueError(f"{name} was exported for {low} to {high}, not {values[name]}")
        for test, fault in manifest["requires"]:
            if not _evaluate(test, values):
                raise _error(fault)
        expected = [
            tuple(_evaluate(n, values) for n in f["shape"]) for f in inputs + manifest["outputs"]
        ]
        for shape, right, spec in zip(shapes, expected, inputs, strict=False):
            if tuple(shape) != right:
                raise ValueError(f"{spec['name']} must have shape {right}, not {tuple(shape)}")
        params = [values[name] for name in manifest["params"]]
        bits = [int(np.float64(x).view(np.int64)) if isinstance(x, float) else x for x in params]
        return bits, expected[len(inputs) :]


def _require_updatable(name: str, array: Any, others: Sequence[Any]) -> None:
    if not (isinstance(array, np.ndarray) and array.flags.writeable):
        raise ValueError(f"{name} is inout, so it must be a writable NumPy array")
    if any(np.shares_memory(array, other) for other in others):
        raise ValueError(f"{name} is inout, and overlaps another argument")


def dtype_named(name: str) -> np.dtype[Any]:
    """That of NumPy, or else that of `ml_dtypes`, which is imported only if it is needed."""
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


def load(path: str | os.PathLike[str]) -> Exported:
    """From the launch description, which has its PTX beside it."""
    manifest = json.loads(Path(path).read_text(encoding="utf-8"))
    if manifest.get("format") not in _FORMATS_READ:
        raise ValueError(f"{path} is not a launch description of format {FORMAT} or earlier")
    return Exported(Path(path).with_suffix(".ptx").read_text(encoding="utf-8"), manifest)
