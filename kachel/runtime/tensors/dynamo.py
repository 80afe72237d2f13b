"""Keeps `torch.compile` from tracing Kachel's own Python, whose NumPy it would take for tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_REASON = "a Kachel op runs between graphs; kachel.torch.register makes it part of one"

_is_marked = False


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """In a compiled function, a call of it ends the graph and runs as plain Python.

    That is `torch.compiler.disable`, without importing PyTorch or slowing every call.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        if _is_marked or "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        return sys.modules["torch"].compiler.disable(_mark_and_call)(call, args, kwargs)

    vars(call).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_REASON)
    return call


def _mark_and_call(call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Tell Dynamo to skip the frames of `call`, and all below them. Every wrapper has its code."""
    global _is_marked  # noqa: PLW0603
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(call.__code__, frames._FrameExecStrategy(skip, skip))
    _is_marked = True
    return call(*args, **kwargs)
