"""Loads the library's ops, and says which of them suit a description."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from kachel import hardware as descriptions
from kachel import runtime
from kachel.hardware import Hardware
from kachel.runtime.op import Target

Invocation = tuple[runtime.Op, tuple[Any, ...], dict[str, Any]]
"""An op, with the positional and keyword arguments of one call."""


class Preferences(NamedTuple):
    """Which of the library's kernels suit a machine."""

    whole_tensors: bool = False
    """Use the kernels with no tile loop, since one tile is too little work for its threads."""
    reduction_parts: int = 16
    """The most parts that a long reduction is split into to occupy its cores."""
    winograd: bool = True
    """Consider Winograd's method. It does not pay beside a matrix unit."""


@lru_cache(maxsize=64)
def preferences(hardware: str | Hardware) -> Preferences:
    machine = descriptions.load(hardware)
    if machine.gpu:
        return Preferences(whole_tensors=True, reduction_parts=96, winograd=False)
    return Preferences(winograd=not machine.cube)


def hardware_key(hardware: Target) -> str | Hardware:
    """A hashable form for cache keys. A file is read each time, as it may have been edited."""
    if isinstance(hardware, str) and hardware in descriptions.builtin_names():
        return hardware
    return hardware if isinstance(hardware, Hardware) else descriptions.load(hardware)


@lru_cache(maxsize=256)
def library_op(file: str, name: str, hardware: str | Hardware) -> runtime.Op:
    """It does not warn of recompiling: each layer of a network is meant to get its own code."""
    return runtime.load(Path(__file__).parent / file, name, hardware, warn=False)
