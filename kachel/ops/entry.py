"""What the command needs to know about a library operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ir.types import Type
from kachel.ops.sources import Invocation
from kachel.runtime.memory import Array

Sizes = Mapping[str, int]
Settings = Mapping[str, Any]
Random = np.random.Generator
Maker = Callable[[Sizes, Settings, np.dtype[Any], Random], Array]


@dataclass(frozen=True)
class CatalogEntry:
    """`sizes` and `settings` are defaults. The functions get them all, with the user's changes."""

    summary: str
    sizes: dict[str, int]
    settings: dict[str, Any]
    input_shapes: Callable[[Sizes, Settings], dict[str, Shape]]
    function: Callable[..., Any]
    """Takes the inputs, the settings and `hardware` by name. It gives an array or a tuple."""
    reference: Callable[..., Any]
    """Takes the inputs and the settings by name."""
    invocation: Callable[..., Invocation]
    """Takes the same arguments as `function`, and returns the op call that it would make."""
    makers: Mapping[str, Maker] = field(default_factory=dict)
    """Generators for the inputs that cannot be random floats. Each is told the op's float type."""
    outputs: tuple[str, ...] = ("y",)
    types: tuple[Type, ...] = (Type.F32, Type.F16, Type.BF16, Type.F64)
    flops: Callable[[Mapping[str, Array], Settings], int] | None = None
    """Counts the arithmetic of `function`, where the plan's count is not the conventional one."""
    dynamic: tuple[str, ...] = ()
    """The sizes and attributes of its op that its tiling function takes."""
