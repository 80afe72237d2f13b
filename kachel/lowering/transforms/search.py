"""A local search over tile sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import permutations
from typing import TypeVar

from kachel.hardware.chooser import Chooser

K = TypeVar("K")


def descend(
    options: Mapping[K, Sequence[int]],
    starts: Iterable[dict[K, int]],
    cost: Callable[[dict[K, int]], float],
    chooser: Chooser = Chooser(),  # noqa: B008 (It is immutable.)
) -> dict[K, int]:
    """The best local minimum, by steepest descent from each start. Options go largest first."""
    known: dict[tuple[int, ...], float] = {}

    def cached(choice: dict[K, int]) -> float:
        key = tuple([choice[name] for name in options])
        if key not in known:
            known[key] = cost(choice)
        return known[key]

    def resized(choice: dict[K, int]) -> Iterator[dict[K, int]]:
        for name, sizes in options.items():
            at = sizes.index(choice[name])
            for other in sorted({0, at - 3, at - 1, at + 1, at + 3, len(sizes) - 1}):
                if 0 <= other < len(sizes):
                    yield {**choice, name: sizes[other]}

    def traded(choice: dict[K, int]) -> Iterator[dict[K, int]]:
        """Double one size and halve another, which keeps the volume. 2.1 breaks ties upwards."""
        for grown, shrunk in permutations(options, 2):
            larger = min(options[grown], key=lambda size: abs(size - 2.1 * choice[grown]))
            smaller = min(options[shrunk], key=lambda size: abs(size - choice[shrunk] / 2))
            yield {**choice, grown: larger, shrunk: smaller}

    def downhill(choice: dict[K, int]) -> dict[K, int]:
        while True:
            best = chooser.cheapest([choice, *resized(choice)], cached)
            best = chooser.cheapest([choice, *traded(choice)], cached) if best is choice else best
            if best is choice:
                return choice
            choice = best

    return chooser.cheapest(map(downhill, starts), cached)
