"""Custom operators that go round the dispatcher when it has nothing to do."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kachel.runtime import threads

_PLAIN = (Tensor, torch.nn.Parameter)


class Operator:
    """A function that changes none of its arguments. `custom` is PyTorch's handle on it."""

    def __init__(self, name: str, function: Callable[..., Any], schema: str | None = None) -> None:
        self._function = function
        schema = schema or torch.library.infer_schema(function, mutates_args=())
        self.custom = torch.library.custom_op(name, self._run, mutates_args=(), schema=schema)

    def __call__(self, *args: Any) -> Any:
        # With cold caches the dispatcher takes 40 us, which is a tenth of a small layer.
        if torch.compiler.is_compiling() or _needs_dispatch(args):
            return self.custom(*args)
        return self._run(*args)

    def _run(self, *args: Any) -> Any:
        # The two share a pool, which ends and starts threads if its teams differ in size.
        count = min(torch.get_num_threads(), threads.MOST_THREADS)
        if count != threads.get_num_threads():
            threads.set_num_threads(count)
        return self._function(*args)


def operator(name: str) -> Callable[[Callable[..., Any]], Operator]:
    return partial(Operator, f"kachel::{name}")


def _needs_dispatch(args: tuple[Any, ...]) -> bool:
    """Whether anything records, transforms or watches this call."""
    records = torch.is_grad_enabled()
    for value in args:
        if isinstance(value, Tensor) and (
            type(value) not in _PLAIN or not value.is_cpu or (records and value.requires_grad)
        ):
            return True
    return bool(
        torch.is_autocast_enabled("cpu")
        or torch.overrides.has_torch_function(args)
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd._profiler_enabled()
    )
