"""Judges the times and writes them as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.case import KACHEL, Case

NEAR_THE_LIMIT = 0.85

_TIME_WIDTH = 9
_VERDICTS = ("ratio", "GFLOP/s", "of the limit", "met")


@dataclass(frozen=True)
class Result:
    case: Case
    seconds: dict[str, float]
    flops: int = 0
    least: float = 0.0
    """The time at the machine's limit, or 0 where there is none to speak of."""
    bound: str = ""
    peaks: dict[str, int] = field(default_factory=dict)
    """The most memory that each contender's call takes, in bytes."""

    @property
    def ratio(self) -> float | None:
        peers = [seconds for name, seconds in self.seconds.items() if name != KACHEL]
        return min(peers) / self.seconds[KACHEL] if peers else None

    @property
    def share(self) -> float:
        return self.least / self.seconds[KACHEL]

    @property
    def met(self) -> bool:
        """At the target or, where that would pass the limit, near the limit and ahead of all."""
        if self.ratio is None:
            return False
        target_passes_limit = self.share * self.case.target / self.ratio > 1
        near_limit = target_passes_limit and self.share >= NEAR_THE_LIMIT and self.ratio > 1
        return self.ratio >= self.case.target or near_limit


class Table:
    """Lines that are aligned although each is printed as soon as it is measured."""

    def __init__(self, cases: Sequence[Case], contenders: Sequence[str]) -> None:
        self._contenders = contenders
        self._titles = ["case", *contenders, *_VERDICTS]
        self._widths = [
            max(len(case.name) for case in cases),
            *(max(len(name), _TIME_WIDTH) for name in contenders),
            *(6, 7, 13, 3),
        ]

    def header(self) -> str:
        rules = ["-" * self._widths[0], *("-" * (width - 1) + ":" for width in self._widths[1:])]
        return f"{self._line(self._titles)}\n{self._line(rules)}"

    def row(self, result: Result) -> str:
        times = [_duration(result.seconds.get(name)) for name in self._contenders]
        verdicts = [
            f"{result.ratio:.2f}" if result.ratio else "",
            f"{result.flops / result.seconds[KACHEL] / 1e9:.0f}" if result.flops else "",
            f"{result.share:.0%} {result.bound}" if result.least else "",
            ("yes" if result.met else "no") if result.ratio else "",
        ]
        return self._line([result.case.name, *times, *verdicts])

    def failure(self, case: Case) -> str:
        return self._line([case.name, "failed", *[""] * (len(self._titles) - 2)])

    def _line(self, cells: Sequence[str]) -> str:
        aligned = map(str.rjust, cells[1:], self._widths[1:])
        return f"| {' | '.join([cells[0].ljust(self._widths[0]), *aligned])} |"


def summary(results: Sequence[Result], cases: int) -> str:
    ratios = [result.ratio for result in results if result.ratio]
    if not ratios:
        return "No case was compared with a peer."
    return (
        f"Geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}. "
        f"Of {cases} cases, {sum(ratio > 1 for ratio in ratios)} are ahead of every peer "
        f"and {sum(result.met for result in results)} are met."
    )


def memory_table(results: Sequence[Result], contenders: Sequence[str]) -> str:
    rows = [["peak memory, MB", *contenders], ["---", *["---:"] * len(contenders)]]
    for result in results:
        sizes = {name: f"{size / 1e6:.1f}" for name, size in result.peaks.items()}
        rows.append([result.case.name, *(sizes.get(name, "") for name in contenders)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.2f} us" if seconds < 1e-4 else f"{seconds * 1e3:.4g} ms"
