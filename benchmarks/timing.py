"""Times several calls in turns, so that a noisy machine slows them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from timeit import Timer

_WARM_UP = 0.01
_SHORTEST_SAMPLE = 1e-4
_NEEDS_NO_WARM_UP = 0.3
_LONGEST_PAUSE = 1.0
_GLANCE = 0.012
"""Longer than a scheduler tick, at which the CPU time of other threads is counted."""


def median_times(calls: Mapping[str, Callable[[], object]], *, quick: bool) -> dict[str, float]:
    """Each call's median over the rounds of its median in a round, in seconds."""
    rounds, seconds = (3, 0.01) if quick else (5, 0.04)
    times: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    for _ in range(rounds):
        for name in order:
            pause()
            times[name].append(_turn(Timer(calls[name]), seconds))
        order.reverse()
    return {name: statistics.median(each) for name, each in times.items()}


def pause() -> None:
    """Wait until the idle thread pools of this process have stopped spinning."""
    deadline = time.perf_counter() + _LONGEST_PAUSE
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - used < _GLANCE / 10:
            return


def _turn(timer: Timer, seconds: float) -> float:
    warming = _samples(timer, 1, _WARM_UP)
    if warming[0] > _NEEDS_NO_WARM_UP:
        return warming[0]
    batch = 1 + int(_SHORTEST_SAMPLE / max(min(warming), 1e-7))
    return statistics.median(_samples(timer, batch, seconds))


def _samples(timer: Timer, batch: int, seconds: float) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while not samples or time.perf_counter() < deadline:
        samples.append(timer.timeit(batch) / batch)
    return samples
