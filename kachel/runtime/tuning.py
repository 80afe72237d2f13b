"""Time the planner's other candidates for one call, and keep the fastest."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from kachel.dsl.compare import Judge
from kachel.dsl.printing import silenced
from kachel.hardware import Hardware, writer
from kachel.hardware.tuned import Tuned
from kachel.plan.words import duration
from kachel.runtime.call.trial import Trial

_MAX_WINNING_RATIO = 0.97
"""A candidate must take at most this fraction of the best time. A smaller gain is noise."""
_HOPELESS_RATIO = 1.2
"""A candidate that is this much slower is not timed again."""
_TURNS = 4
_TURN_SECONDS = 0.01


@dataclass(frozen=True)
class Tuning:
    hardware: Hardware
    """The op's description, with the record of the fastest plan."""
    untuned: float
    tuned: float
    """Like `untuned`, the seconds of one call."""
    tried: int

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the description as TOML. An existing file keeps its comments and other records."""
        writer.save(self.hardware, path)

    def __str__(self) -> str:
        times = f"{duration(self.untuned)} untuned, {duration(self.tuned)} tuned"
        return f"{self.tried} plans tried: {times}, {self.untuned / self.tuned:.2f} times as fast"


class Candidate(NamedTuple):
    """The call that is tuned, compiled for one description."""

    hardware: Hardware
    op: Callable[..., object]
    neighbours: Callable[[], list[Tuned]]


@silenced()
def tune(
    trial: Trial,
    hardware: Hardware,
    candidate_for: Callable[[Hardware], Candidate],
    seconds: float,
    progress: bool,
) -> Tuning:
    """Hill climbing: time a plan's neighbours in the model's order, and move to any that wins."""
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be finite and not negative, not {seconds}")
    best = first = candidate_for(hardware)
    pending, tried, title = first.neighbours(), set[Tuned](), f"tuning {trial.call.program.name}"
    columns = TextColumn("{task.description}", markup=False), BarColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not progress) as bar:
        task, judge = bar.add_task(title, total=seconds), Judge(trial.call)
        judge.check(trial.results(first.op))
        start = perf_counter()
        while pending and perf_counter() - start < seconds:
            tried.add(record := pending.pop(0))
            other = candidate_for(hardware.with_records(record))
            judge.check(trial.results(other.op))
            best_time, other_time = _race(trial, best, other)
            if other_time < _MAX_WINNING_RATIO * best_time:
                best, pending = other, [each for each in other.neighbours() if each not in tried]
            text = f"{title}: {len(tried)} tried, best {duration(min(best_time, other_time))}"
            bar.update(task, completed=perf_counter() - start, description=text)
        bar.update(task, completed=seconds)
    untuned, tuned = _race(trial, first, best)
    if best is first or tuned > untuned:
        return Tuning(hardware, untuned, untuned, len(tried))
    return Tuning(best.hardware, untuned, tuned, len(tried))


def _race(trial: Trial, best: Candidate, other: Candidate) -> tuple[float, float]:
    """Their times, from interleaved runs, so that a noisy machine slows both alike."""
    best_time = other_time = math.inf
    for _ in range(_TURNS):
        best_time = min(best_time, trial.measure(best.op, _TURN_SECONDS).median)
        other_time = min(other_time, trial.measure(other.op, _TURN_SECONDS).median)
        if other_time > _HOPELESS_RATIO * best_time:
            break
    return best_time, other_time
