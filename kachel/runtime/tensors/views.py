"""The tensors of PyTorch and of other DLPack producers, seen as NumPy arrays without a copy.

PyTorch is never imported here: whoever has one of its tensors has imported it already.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from kachel import hardware as descriptions
from kachel.ir.types import ML_DTYPES, Type
from kachel.runtime.gpu.arrays import DeviceArray, is_cupy, on_device
from kachel.runtime.memory import Array, empty
from kachel.runtime.tensors import dlpack

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]

_PLAIN = frozenset([np.ndarray, int, float, bool, str, type(None)])
_REFUSALS = (TypeError, ValueError, RuntimeError, BufferError)


def first_tensor(args: Args, kwargs: Kwargs) -> Any:
    """None if no argument is a tensor."""
    for value in (*args, *kwargs.values(), *outs_of(kwargs)) if kwargs else args:
        if type(value) not in _PLAIN and _is_tensor(value):
            return value
    return None


def call_on_arrays(
    function: Callable[..., Any],
    name: str,
    args: Args,
    kwargs: Kwargs,
    hardware: Any = None,
    updated: Sequence[Any] = (),
) -> Any:
    """`updated` has the arguments that `function` changes, apart from those in `out=`."""
    views = Views(name, False, hardware)
    arrays, named = views.of_arguments(args, kwargs)
    if updated:
        mark_as_written(name, updated)
    if "out" not in kwargs:
        result = function(*arrays, **named)
        if views.saw_torch and type(result) is np.ndarray:
            return as_tensor(result)
        is_plain = not (views.saw_torch or views.saw_gpu)
        return result if is_plain else _restored(result, {}, views.saw_torch)
    outs = outs_of(kwargs)
    mark_as_written(name, outs)
    given = dict(zip(map(id, outs_of(named)), outs, strict=True))
    return _restored(function(*arrays, **named), given, views.saw_torch)


def mark_as_written(name: str, values: Sequence[Any]) -> None:
    """Bump the version counters of PyTorch's tensors, in case autograd has saved them."""
    if not (torch := sys.modules.get("torch")):
        return
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        if tensor.is_conj() or tensor.is_neg():  # Its array is a copy.
            raise TypeError(
                f"{name} cannot write to a lazily conjugated or negated view; "
                "pass the tensor that it is a view of"
            )
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise TypeError(
                f"{name} cannot write to an inference tensor outside inference mode; clone it"
            )
    torch.autograd.graph.increment_version(tensors)


class Views:
    """Converts the tensors of one call of `name` to arrays. `detach` ignores their gradients.

    CUDA tensors are taken only if `hardware` is a GPU.
    """

    def __init__(self, name: str, detach: bool = False, hardware: Any = None) -> None:
        self._name, self._detach, self._hardware = name, detach, hardware
        self.saw_torch = self.saw_gpu = False

    def of_arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, dict[str, Any]]:
        arrays = tuple(map(self.of, args, range(1, len(args) + 1)))
        if not kwargs:
            return arrays, {}
        named = {name: self.of(value, name) for name, value in kwargs.items()}
        if type(named.get("out")) is tuple:
            named["out"] = tuple([self.of(value, "out") for value in named["out"]])
        return arrays, named

    def of(self, value: Any, argument: str | int) -> Any:
        """Anything but a tensor stays as it is."""
        if type(value) in _PLAIN:
            return value
        torch = sys.modules.get("torch")
        try:
            if torch and isinstance(value, torch.Tensor):
                self.saw_torch = True
                return self._of_torch(torch, value.detach() if self._detach else value)
            if is_cupy(value):
                return self._on_gpu(value)
            return dlpack.view(value) if _is_tensor(value) else value
        except _REFUSALS as error:
            subject = f"argument {argument!r}"
            is_transformed = torch and torch._C._are_functorch_transforms_active()
            cause = "inside torch.func, use kachel.torch" if is_transformed else error
            raise TypeError(f"{self._name} cannot take the tensor in {subject}: {cause}") from None

    def _of_torch(self, torch: Any, tensor: Any) -> Any:
        """`Tensor.numpy` takes a quarter of the time of `Tensor.__dlpack__`."""
        if tensor.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                "it requires a gradient, which would be lost; "
                "use kachel.torch, or else detach it or call under torch.no_grad()"
            )
        forward = torch.autograd.forward_ad
        if forward._current_level >= 0 and forward.unpack_dual(tensor).tangent is not None:
            raise TypeError("it has a forward-mode gradient, which would be lost; detach it")
        if self._hardware and tensor.is_cuda:
            return self._on_gpu(tensor)
        if type := _types_that_numpy_lacks().get(tensor.dtype):
            bits = tensor.resolve_neg().view(getattr(torch, f"int{8 * type.bytes}"))
            return bits.numpy().view(type.dtype)
        return tensor.numpy(force=tensor.is_cpu)  # It resolves a lazy conjugate or negation.

    def _on_gpu(self, value: Any) -> Any:
        if not is_gpu(self._hardware):
            raise TypeError('it is on a GPU; move it to the CPU, or give hardware="h100"')
        self.saw_gpu = True
        return on_device(value)


@cache
def _types_that_numpy_lacks() -> dict[Any, Type]:
    """By PyTorch's dtype."""
    return {getattr(sys.modules["torch"], theirs): Type(ours) for ours, theirs in ML_DTYPES.items()}


@lru_cache(maxsize=64)
def is_gpu(hardware: Any) -> bool:
    return descriptions.load(hardware or "host").gpu is not None


def is_on_gpu(value: Any) -> bool:
    """Whether it is what `Views` makes of a CUDA tensor."""
    return isinstance(value, DeviceArray)


def empty_on_same_device(array: Any, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """A new array, on the GPU if `array` is."""
    if isinstance(array, np.ndarray):
        return empty(shape, dtype)
    result: Array = array.place.empty(shape, dtype)
    return result


def as_tensor(array: Array) -> Any:
    """PyTorch's tensor on the memory of a writable array. PyTorch must have been imported."""
    torch = sys.modules["torch"]
    if (name := array.dtype.type.__name__) in ML_DTYPES.values():
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(array)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def outs_of(kwargs: Kwargs) -> tuple[Any, ...]:
    out = kwargs.get("out", ())
    return out if type(out) is tuple else (out,)


def _restored(result: Any, outs: Mapping[int, Any], for_torch: bool = True) -> Any:
    """The result with what was given for `out=` in place of its views."""
    if id(result) in outs:
        return outs[id(result)]
    if isinstance(result, tuple):
        return tuple.__new__(type(result), [_restored(item, outs, for_torch) for item in result])
    if for_torch and isinstance(result, np.ndarray | np.generic):
        return as_tensor(np.asarray(result))
    return result.tensor() if is_on_gpu(result) else result
