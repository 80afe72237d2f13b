"""The autotuner's neighbourhood: the tilings that differ from a given one in one choice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from kachel.lowering.cpu.cost.cache_tile import Tiling, TilingProblem
from kachel.lowering.cpu.cost.packing_model import Packing
from kachel.lowering.cpu.cost.register_choice import every_tile
from kachel.lowering.cpu.cost.register_tile import cycles

K = TypeVar("K")

_TILES_A_SHAPE = 2
"""Register tiles that are tried for each vector axis, width and set of unrolled axes."""
_MAX_TILES = 16
_SCALES = (2.1, 0.5, 4, 0.25, 16, 1 / 16)


def nearest(size: float, allowed: Sequence[int]) -> int:
    return min(allowed, key=lambda other: abs(other - size))


def resized(sizes: Mapping[K, int], options: Mapping[K, Sequence[int]]) -> Iterator[dict[K, int]]:
    """With one size scaled, or at its largest."""
    for key, allowed in options.items():
        wanted = (sizes[key] * factor for factor in (*_SCALES, allowed[0]))
        for size in dict.fromkeys(nearest(each, allowed) for each in wanted):
            if size != sizes[key]:
                yield {**sizes, key: size}


def neighbours(tiling: Tiling, problem: TilingProblem) -> Iterator[Tiling]:
    work, hardware = problem.work, problem.hardware
    search = problem.search(tiling.registers, tiling.threaded)
    sizes = {axis: tiling.sizes[axis] for axis in search.options}
    yield from (search.tiling(other, tiling.packing) for other in resized(sizes, search.options))
    for operand in work.main.operands:
        others = {other: how for other, how in tiling.packing.items() if other is not operand}
        for packing in (others, *({**others, operand: how} for how in Packing)):
            if (neighbour := search.tiling(sizes, packing)).packing != tiling.packing:
                yield neighbour
    if problem.cores > 1:
        yield problem.search(tiling.registers, not tiling.threaded).best()
    shapes: Counter[object] = Counter()
    tiles = every_tile(work, hardware)
    for tile in sorted(tiles, key=lambda tile: cycles(work, tile, work.extents, hardware)):
        shape = tile.vector, tile.width, frozenset(tile.counts)
        if tile != tiling.registers and shapes[shape] < _TILES_A_SHAPE:
            shapes[shape] += 1
            yield problem.search(tile, tiling.threaded).best()
        if shapes.total() == _MAX_TILES:
            return
