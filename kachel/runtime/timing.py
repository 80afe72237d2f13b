"""Timing calls, and formatting rates."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

_SAMPLE_SECONDS = 1e-4
"""Calls quicker than this are timed in batches, to keep the clock's own cost out."""


class Timing(NamedTuple):
    median: float
    best: float
    calls: int


def time_calls(function: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def measure(
    function: Callable[[], object], seconds: float, reset: Callable[[], None] | None = None
) -> Timing:
    """Call a function for about `seconds`, and at least once after warming it up.

    `reset` runs before every call, outside its time.
    """

    def sample(calls: int) -> float:
        if reset:
            reset()
        return time_calls(function, calls)

    deadline = time.perf_counter() + seconds
    sample(1)
    batch = 1 if reset else int(_SAMPLE_SECONDS / max(sample(1), 1e-7)) + 1
    samples = [sample(batch)]
    while time.perf_counter() < deadline:
        samples.append(sample(batch))
    return Timing(statistics.median(samples), min(samples), batch * len(samples))


def show_rate(amount: float, seconds: float) -> str:
    """In units of 1e9 a second."""
    rate = amount / seconds / 1e9
    return f"{rate:.1f}" if rate >= 1 else f"{rate:.2g}"
