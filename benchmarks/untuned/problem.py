"""A kernel with its inputs and its peers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

from benchmarks.peers import NUMBA

THREADED = "Numba, threads"


@dataclass(frozen=True)
class Problem:
    source: str
    """One op with one output, and the functions that it calls."""
    arguments: Sequence[Any]
    peers: Mapping[str, Callable[[], Any]]
    """Each computes the op's output from scratch. The first is the reference."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    tolerance: float = 2e-5
    """On the error, relative to the largest expected value."""


def with_numba(loops: Any, *arguments: Any, parallel: bool = True) -> dict[str, Callable[[], Any]]:
    """Numba's serial and threaded builds of a function, as peers that pass it these arguments."""
    import numba

    peers: dict[str, Callable[[], Any]] = {}
    for name in (NUMBA, THREADED)[: 1 + parallel]:
        # Numba's cache tells functions apart by name, and not by their options.
        twin = FunctionType(loops.__code__, loops.__globals__, closure=loops.__closure__)
        twin.__qualname__ = f"{loops.__qualname__}_{name == THREADED}"
        options = {"fastmath": True, "error_model": "numpy", "cache": True}
        peers[name] = partial(numba.njit(twin, parallel=name == THREADED, **options), *arguments)
    return peers
