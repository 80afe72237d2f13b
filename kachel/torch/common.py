"""What the operators and the modules share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_F = TypeVar("_F", bound=Callable[..., Any])


def scripted_as(plain: Callable[..., Any]) -> Callable[[_F], _F]:
    """Make `torch.jit.script` compile `plain` instead of the decorated function."""

    def decorate(function: _F) -> _F:
        vars(function)["__prepare_scriptable__"] = lambda: plain
        return function

    return decorate


def traced_sizes(sizes: Sequence[Any]) -> Tensor:
    """Sizes as a tensor, for a scripted function to unpack during `torch.jit.trace`.

    The tracer would record them as constants if a custom operator took them directly.
    """
    parts = [n if isinstance(n, Tensor) else torch.full((), n) for n in sizes]
    return torch.stack(parts) if parts else torch.zeros(0, dtype=torch.int64)


class WeightedModule(nn.Module):
    """A weight with output channels first, and an optional bias, initialised like `nn.Conv2d`."""

    def __init__(self, shape: tuple[int, ...], bias: bool) -> None:
        super().__init__()
        self.weight: Tensor = nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(shape[0])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]) or 1)
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def describe(self, *names: str) -> str:
        options = [f"{name}={getattr(self, name)!r}" for name in names]
        channels = f"{self.in_channels}, {self.out_channels}"
        return ", ".join([channels, *options, *["bias=False"] * (self.bias is None)])
