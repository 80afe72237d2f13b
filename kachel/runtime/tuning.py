"""Time the planner's other candidates for one call, and keep the fastest."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from kachel.dsl.compare import Judge
from kachel.hardware import Hardware, writer
from kachel.hardware.tuned import Tuned
from kachel.plan.words import duration
from kachel.runtime.call.caller import Args, Kwargs
from kachel.runtime.call.results import as_tuple
from kachel.runtime.jit.code import compiles
from kachel.runtime.memory import Array
from kachel.runtime.timing import measure

if TYPE_CHECKING:
    from kachel.runtime.op import Op

_GAIN = 0.97
"""A candidate must take at most this share of the best time. Less is noise."""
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


def tune(op: Op, args: Args, kwargs: Kwargs, seconds: float, *, progress: bool) -> Tuning:
    """Try candidates in the model's order, and start again from each that wins."""
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be finite and not negative, not {seconds}")

    def alternatives(op: Op) -> list[Tuned]:
        return [r for r in compiles(op._lower(args, kwargs).alternatives)() if r not in tried]

    def call(op: Op) -> Callable[[], object]:
        return partial(op, *args, **kwargs)

    def outputs(op: Op) -> list[Array]:
        return list(map(np.asarray, as_tuple(op(*args, **kwargs))))

    best = op
    tried: set[Tuned] = set()
    pending = alternatives(op)
    columns = TextColumn("{task.description}", markup=False), BarColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not progress) as bar:
        task = bar.add_task(f"tuning {op.name}", total=seconds)
        judge = Judge(op._request(args, kwargs).call)
        judge.check(outputs(op))
        start = perf_counter()
        while pending and perf_counter() - start < seconds:
            tried.add(record := pending.pop(0))
            rival = op.on(op.hardware.with_records(record))
            judge.check(outputs(rival))
            present, time_of_rival = _race(call(best), call(rival))
            if time_of_rival < _GAIN * present:
                best, pending = rival, alternatives(rival)
            least = duration(min(present, time_of_rival))
            text = f"tuning {op.name}: {len(tried)} tried, best {least}"
            bar.update(task, completed=perf_counter() - start, description=text)
        bar.update(task, completed=seconds)
    untuned, tuned = _race(call(op), call(best))
    if best is op or tuned > untuned:
        return Tuning(op.hardware, untuned, untuned, len(tried))
    return Tuning(best.hardware, untuned, tuned, len(tried))


def _race(holder: Callable[[], object], rival: Callable[[], object]) -> tuple[float, float]:
    """Their times, taken in turns, so that a noisy machine slows both alike."""
    held = challenged = math.inf
    for _ in range(_TURNS):
        held = min(held, measure(holder, _TURN_SECONDS).median)
        challenged = min(challenged, measure(rival, _TURN_SECONDS).median)
        if challenged > 1.2 * held:
            break
    return held, challenged
