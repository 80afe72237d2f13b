"""Decorators that let a function of NumPy arrays take the tensors of other libraries."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from kachel.runtime.gpu.arrays import is_cupy
from kachel.runtime.tensors.dynamo import untraced
from kachel.runtime.tensors.replay import call_on_gpu
from kachel.runtime.tensors.views import call_on_arrays, first_tensor

P = ParamSpec("P")
R = TypeVar("R")


def takes_tensors(function: Callable[P, R]) -> Callable[P, R]:
    """Let a function of NumPy arrays take tensors, and return PyTorch's if it is given one.

    It converts the arguments themselves, a tuple in `out=`, and a tuple that is returned.
    CUDA tensors need a GPU in the keyword `hardware`, or in that attribute of the first argument.
    """
    return _converting(function, is_pure=False)


def replayable(function: Callable[P, R]) -> Callable[P, R]:
    """`takes_tensors`, for a function that only calls ops on views of its arguments.

    On CUDA tensors it is traced once, and later calls like that one only repeat its launches.
    """
    return _converting(function, is_pure=True)


def _converting(function: Callable[P, R], *, is_pure: bool) -> Callable[P, R]:
    @untraced
    @wraps(function)
    def converting(*args: P.args, **kwargs: P.kwargs) -> Any:
        if (tensor := first_tensor(args, kwargs)) is None:
            return function(*args, **kwargs)
        hardware = kwargs.get("hardware") or getattr(args and args[0], "hardware", None)
        may_replay = is_pure and (getattr(tensor, "is_cuda", False) or is_cupy(tensor))
        call = call_on_gpu if may_replay else call_on_arrays
        return call(function, function.__name__, args, kwargs, hardware)

    return converting
