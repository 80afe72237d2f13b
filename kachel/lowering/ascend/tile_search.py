"""Searches for the fastest tile sizes with which every buffer fits its scratchpad."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

from kachel.ir.expr import Expr, Param, ceil_div, round_up
from kachel.ir.kernel import Generic, TileSize, indices_of, walk
from kachel.ir.nodes import Node, find, names_in
from kachel.ir.program import Statement
from kachel.lowering.analysis.capacity import CapacityConstraints, largest
from kachel.lowering.analysis.extents import WHOLE, upper_bound
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.analysis.symbolic import least, most
from kachel.lowering.ascend.cost_model import CoreMapping, PipeModel
from kachel.lowering.ascend.cube_rules import CubeRules
from kachel.lowering.transforms.search import descend

_MAX_JOINT_SIZES = 7
"""The most sizes that are searched together. Neighbours belong to one statement."""


def choose_tile_sizes(
    nest: Statement,
    free: list[TileSize],
    smallest: Sizes,
    capacity: CapacityConstraints,
    cores: CoreMapping,
    rules: CubeRules,
) -> dict[Param, int]:
    """Local search from tiles that fill the scratchpads. Then each grows if that costs nothing."""
    model = PipeModel(nest, smallest, cores)
    stops, extents = _stops(nest), tile_extents(nest, free, smallest)
    options = {tile.param: _options(tile, extents[tile.param]) for tile in free}
    sizes = dict(smallest)

    def fits(others: Sizes, param: Param, size: int) -> bool:
        return not capacity.overfull(rules.obeyed(free, {**others, param: size}))

    def cost(choice: Mapping[Param, int]) -> float:
        trial = rules.obeyed(free, {**sizes, **choice})
        return math.inf if capacity.overfull(trial) else model.cycles(trial)

    # Also try growing the parallel axes first: they add reuse, and reduction axes do not.
    summed = summed_tiles(nest)
    wide = {param: each for param, each in options.items() if param not in summed}
    starts = [sizes, _grown(sizes, wide, fits)] if len(wide) < len(options) else [sizes]
    sizes |= min((_grown(start, options, fits) for start in starts), key=cost)
    for first in range(0, len(free), _MAX_JOINT_SIZES):
        some = {tile.param: options[tile.param] for tile in free[first : first + _MAX_JOINT_SIZES]}
        sizes |= descend(some, [{param: sizes[param] for param in some}], cost)
    fewest = cost({})
    for tile in free:
        extent = min(options[tile.param][0], _aligned(upper_bound(stops[tile.param], sizes), tile))
        size = largest(
            partial(fits, sizes, tile.param), tile.align, min(extent, sizes[tile.param]), extent
        )
        if size != sizes[tile.param] and (cycles := cost({tile.param: size})) <= fewest * 1.000001:
            sizes[tile.param], fewest = size, cycles
    obeyed = rules.obeyed(free, sizes)
    return {tile.param: obeyed[tile.param] for tile in free}


def tile_extents(nest: Statement, free: list[TileSize], sizes: Sizes) -> dict[Param, int]:
    """The longest range that each tile could cover."""
    stops, whole = _stops(nest), {**sizes, **{tile.param: WHOLE for tile in free}}
    return {t.param: most(1, least(upper_bound(stops[t.param], whole), WHOLE)) for t in free}


def summed_tiles(nest: Statement) -> frozenset[Node]:
    """The sizes of the tiles along reductions, among other names."""
    return names_in([axis.stop for generic in find(nest, Generic) for axis in generic.serial])


def _stops(nest: Statement) -> dict[Expr, Expr]:
    return {i.step: i.stop for statement, _ in walk([nest]) for i in indices_of(statement)}


def _grown(
    start: Sizes, options: Mapping[Param, list[int]], fits: Callable[[Sizes, Param, int], bool]
) -> dict[Param, int]:
    """Greedily double the smallest size that has space to grow."""
    sizes, growing = dict(start), list(options)
    while growing:
        param = min(growing, key=sizes.__getitem__)
        whole = options[param][0]
        larger = min((size for size in options[param] if size >= 2 * sizes[param]), default=whole)
        if larger > sizes[param] and fits(sizes, param, larger):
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
