"""What the operators and the modules share."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def per_axis(value: Any, axes: int) -> tuple[Any, ...]:
    """One value serves every axis. Whoever takes the result checks it."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(value) if isinstance(value, (tuple, list)) else (value,) * axes


class Layer(nn.Module):
    """A weight with its output channels first, and perhaps a bias, drawn as in `nn.Conv2d`."""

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
