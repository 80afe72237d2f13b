"""The library's compiled ops, one for each source and description."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import Any

from kachel import hardware as descriptions
from kachel import runtime
from kachel.hardware import Hardware
from kachel.runtime.memory import Array
from kachel.runtime.op import Target

Invocation = tuple[runtime.Op, tuple[Array, ...], dict[str, Any]]
"""An op, with the positional and keyword arguments of one call."""


def hardware_key(hardware: Target) -> str | Hardware:
    """What caches can be keyed by. A file is read each time, as it may have been edited."""
    if isinstance(hardware, str) and hardware in descriptions.builtin_names():
        return hardware
    return hardware if isinstance(hardware, Hardware) else descriptions.load(hardware)


@lru_cache(maxsize=256)
def library_op(file: str, name: str, hardware: str | Hardware) -> runtime.Op:
    """It does not warn of recompiling: each layer of a network is meant to get its own code."""
    return runtime.load(Path(__file__).parent / file, name, hardware, warn=False)
