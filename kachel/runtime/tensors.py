"""The tensors of PyTorch and of other DLPack producers, seen as NumPy arrays without a copy.

PyTorch is never imported here: whoever has one of its tensors has imported it already.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from kachel.dsl.types import Type
from kachel.runtime import dlpack
from kachel.runtime.memory import Array

P = ParamSpec("P")
R = TypeVar("R")

_PLAIN = frozenset([np.ndarray, int, float, bool, str, type(None)])
_REFUSALS = (TypeError, ValueError, RuntimeError, BufferError)


def takes_tensors(function: Callable[P, R]) -> Callable[P, R]:
    """Let a function of NumPy arrays take tensors, and return PyTorch's if it is given one.

    It sees to the arguments themselves, to a tuple in `out=`, and to a tuple that is returned.
    """

    @wraps(function)
    def converting(*args: P.args, **kwargs: P.kwargs) -> Any:
        if has_tensors(args, kwargs):
            return call_on_arrays(function, function.__name__, args, kwargs)
        return function(*args, **kwargs)

    return converting


def has_tensors(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    for value in (*args, *kwargs.values(), *_outs(kwargs)) if kwargs else args:
        if type(value) not in _PLAIN and _is_tensor(value):
            return True
    return False


def call_on_arrays(
    function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    views = Views(name)
    arrays, named = views.of_arguments(args, kwargs)
    if "out" not in kwargs:
        result = function(*arrays, **named)
        if not views.saw_torch:
            return result
        return as_tensor(result) if type(result) is np.ndarray else _restored(result, {})
    outs = _outs(kwargs)
    torch = sys.modules.get("torch")
    for out in outs:
        if torch and isinstance(out, torch.Tensor):  # Autograd may have saved what it holds now.
            torch.autograd.graph.increment_version(out)
    given = dict(zip(map(id, _outs(named)), outs, strict=True))
    return _restored(function(*arrays, **named), given, views.saw_torch)


class Views:
    """Makes the arrays for one call of `name`. With `detach`, no gradient is in question."""

    def __init__(self, name: str, detach: bool = False) -> None:
        self._name, self._detach = name, detach
        self.saw_torch = False

    def of_arguments(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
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
                return _torch_view(torch, value.detach() if self._detach else value)
            return dlpack.view(value) if _is_tensor(value) else value
        except _REFUSALS as error:
            subject = f"argument {argument!r}"
            raise TypeError(f"{self._name} cannot take the tensor in {subject}: {error}") from None


def as_tensor(array: Array) -> Any:
    """PyTorch's tensor on the memory of a writable array. PyTorch must have been imported."""
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _torch_view(torch: Any, tensor: Any) -> Any:
    """`Tensor.numpy` takes a quarter of the time of `Tensor.__dlpack__`."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            "it requires a gradient, which would be lost; "
            "use kachel.torch, or else detach it or call under torch.no_grad()"
        )
    forward = torch.autograd.forward_ad
    if forward._current_level >= 0 and forward.unpack_dual(tensor).tangent is not None:
        raise TypeError("it has a forward-mode gradient, which would be lost; detach it")
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(Type.BF16.dtype)
    return tensor.numpy()


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def _outs(kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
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
    return result
