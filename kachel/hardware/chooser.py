"""The planner's free choices: those where every answer gives correct code."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Chooser:
    """Follows the cost model. The fuzzer passes in one that answers at random."""

    def threshold(self, name: str, default: T) -> T:
        """A limit that keeps a transformation to the problems where it pays."""
        return default

    def cheapest(self, candidates: Iterable[T], cost: Callable[[T], float]) -> T:
        return min(candidates, key=cost)

    def estimate(self, cycles: float) -> float:
        """A predicted time, as candidates are to be ranked by it."""
        return cycles
