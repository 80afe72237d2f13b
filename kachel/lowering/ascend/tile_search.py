"""Searches for the fastest tile sizes with which every buffer fits its scratchpad."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

from kachel.ir.expr import Param, ceil_div, round_up
from kachel.ir.kernel import Generic, TileSize, indices_of, walk
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Statement
from kachel.lowering.analysis.capacity import CapacityConstraints, largest
from kachel.lowering.analysis.extents import WHOLE, upper_bound
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.ascend.cost_model import CoreMapping, PipeModel
from kachel.lowering.transforms.search import descend

_MAX_JOINT_SIZES = 7
"""The most sizes that are searched together. Neighbours belong to one statement."""


def choose_tile_sizes(
    nest: Statement,
    free: list[TileSize],
    smallest: Sizes,
    capacity: CapacityConstraints,
    cores: CoreMapping,
) -> dict[Param, int]:
    """Local search from tiles that fill the scratchpads. Then each grows if that costs nothing."""
    model = PipeModel(nest, smallest, cores)
    stops = {i.step: i.stop for statement, _ in walk([nest]) for i in indices_of(statement)}
    whole = {**smallest, **{tile.param: WHOLE for tile in free}}
    options = {tile.param: _options(tile, upper_bound(stops[tile.param], whole)) for tile in free}
    sizes = dict(smallest)

    def cost(choice: Mapping[Param, int]) -> float:
        trial = {**sizes, **choice}
        return math.inf if capacity.overfull(trial) else model.cycles(trial)

    # Also try growing the parallel axes first: they add reuse, and reduction axes do not.
    summed = names_in([axis.stop for generic in find(nest, Generic) for axis in generic.serial])
    wide = {param: each for param, each in options.items() if param not in summed}
    starts = [sizes, _grown(sizes, wide, capacity)] if len(wide) < len(options) else [sizes]
    sizes |= min((_grown(start, options, capacity) for start in starts), key=cost)
    for first in range(0, len(free), _MAX_JOINT_SIZES):
        some = {tile.param: options[tile.param] for tile in free[first : first + _MAX_JOINT_SIZES]}
        sizes |= descend(some, [{param: sizes[param] for param in some}], cost)
    least = cost({})
    for tile in free:
        extent = min(options[tile.param][0], _aligned(upper_bound(stops[tile.param], sizes), tile))
        fits = partial(capacity.fits, sizes, tile.param)
        size = largest(fits, tile.align, min(extent, sizes[tile.param]), extent)
        if size != sizes[tile.param] and (cycles := cost({tile.param: size})) <= least * 1.000001:
            sizes[tile.param], least = size, cycles
    return {tile.param: sizes[tile.param] for tile in free}


def _grown(
    start: Sizes, options: Mapping[Param, list[int]], capacity: CapacityConstraints
) -> dict[Param, int]:
    """Greedily double the smallest size that has space to grow."""
    sizes, growing = dict(start), list(options)
    while growing:
        param = min(growing, key=sizes.__getitem__)
        whole = options[param][0]
        larger = min((size for size in options[param] if size >= 2 * sizes[param]), default=whole)
        if larger > sizes[param] and capacity.fits(sizes, param, larger):
            sizes[param] = larger
        else:
            growing.remove(param)
    return sizes


def _aligned(extent: int, tile: TileSize) -> int:
    return round_up(min(max(1, extent), WHOLE), tile.align)


def _options(tile: TileSize, extent: int) -> list[int]:
    """Divisions into 1 to 4 even parts, and small multiples of the alignment, largest first."""
    whole = _aligned(extent, tile)
    sizes = {_aligned(ceil_div(extent, parts), tile) for parts in (1, 2, 3, 4)}
    sizes |= {tile.align * base << shift for base in (1, 3) for shift in range(20)}
    return sorted((size for size in sizes if size <= whole), reverse=True)
