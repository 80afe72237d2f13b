"""What the command needs to know about a library operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ir.types import Type
from kachel.runtime import Op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target

Sizes = Mapping[str, int]
Settings = Mapping[str, Any]
Invocation = tuple[Op, tuple[Array, ...], dict[str, Any]]
Maker = Callable[[Sizes, Settings, np.dtype[Any], np.random.Generator], Array]


@dataclass(frozen=True)
class Entry:
    """The functions take whole sets of sizes and settings: these defaults, with any changes."""

    summary: str
    sizes: dict[str, int]
    settings: dict[str, Any]
    input_shapes: Callable[[Sizes, Settings], dict[str, Shape]]
    function: Callable[..., Any]
    """Takes the inputs, the settings and `hardware` by name. It gives an array or a tuple."""
    reference: Callable[..., Any]
    """Takes the inputs and the settings by name."""
    invocation: Callable[[Mapping[str, Array], Settings, Target], Invocation]
    """The op that `function` calls, with its positional and keyword arguments."""
    makers: Mapping[str, Maker] = field(default_factory=dict)
    """For the inputs that normal floats will not do for. The type given is that of the floats."""
    outputs: tuple[str, ...] = ("y",)
    types: tuple[Type, ...] = (Type.F32, Type.F16, Type.BF16, Type.F64)
    flops: Callable[[Mapping[str, Array], Settings], int] | None = None
    """Of one call of `function`, where those of the plan are not the work that users count."""
