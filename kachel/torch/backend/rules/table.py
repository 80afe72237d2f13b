"""The table of rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch

from kachel.torch.backend.sizes import UnsupportedError

_F = TypeVar("_F", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
"""A rule takes the `Spec` of the result, or a list of them, and then every argument in the order of
the operator's schema. It gives a `Value` for each result, or raises `UnsupportedError`."""


def rule(names: str) -> Callable[[_F], _F]:
    """For these overloads, of ATen unless they start with `prims::`. A bare name is the default."""

    def register(function: _F) -> _F:
        for name in names.split():
            library, _, qualified = name.rpartition("::")
            packet, _, overload = qualified.partition(".")
            path = f"{library or 'aten'}.{packet}.{overload or 'default'}"
            RULES[attrgetter(path)(torch.ops)] = function
        return function

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def per_axis(values: Sequence[Any] | int, axes: int) -> list[Any]:
    """An option that may be given once for all spatial axes."""
    values = [values] if isinstance(values, int) else list(values)
    return values * axes if len(values) == 1 else values
