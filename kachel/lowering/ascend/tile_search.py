"""The search for tile sizes where every buffer must fit a scratchpad."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

from kachel.hardware import Hardware
from kachel.ir.expr import Param, ceil_div, round_up
from kachel.ir.kernel import Generic, TileSize, indices_of, walk
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Statement
from kachel.lowering.analysis.capacity import CapacityConstraints, largest
from kachel.lowering.analysis.extents import WHOLE, most
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.ascend.cost_model import PipeModel
from kachel.lowering.ascend.partition_across_cores import runs_on_cube
from kachel.lowering.transforms.search import descend

_AT_ONCE = 7
"""The most sizes that are searched together. Neighbours belong to one statement."""


def choose_tile_sizes(
    nest: Statement,
    free: list[TileSize],
    smallest: Sizes,
    room: CapacityConstraints,
    hardware: Hardware,
    own: frozenset[str],
) -> dict[Param, int]:
    """Start from tiles that fill the scratchpads, go downhill, then take what is left."""
    model = PipeModel(nest, smallest, hardware, on_cube=runs_on_cube(nest, hardware, own))
    stops = {i.step: i.stop for statement, _ in walk([nest]) for i in indices_of(statement)}
    whole = {**smallest, **{tile.param: WHOLE for tile in free}}
    options = {tile.param: _options(tile, most(stops[tile.param], whole)) for tile in free}
    sizes = dict(smallest)

    def cost(choice: Mapping[Param, int]) -> float:
        trial = {**sizes, **choice}
        return math.inf if room.overfull(trial) else model.cycles(trial)

    # Long sums only save on starting transfers, whereas wide results save the transfers.
    summed = names_in([axis.stop for generic in find(nest, Generic) for axis in generic.serial])
    wide = {param: each for param, each in options.items() if param not in summed}
    starts = [sizes, _filled(sizes, wide, room)] if len(wide) < len(options) else [sizes]
    sizes |= min((_filled(start, options, room) for start in starts), key=cost)
    for first in range(0, len(free), _AT_ONCE):
        some = {tile.param: options[tile.param] for tile in free[first : first + _AT_ONCE]}
        sizes |= descend(some, [{param: sizes[param] for param in some}], cost)
    least = cost({})
    for tile in free:
        extent = min(options[tile.param][0], _aligned(most(stops[tile.param], sizes), tile))
        fits = partial(room.fits, sizes, tile.param)
        size = largest(fits, tile.align, min(extent, sizes[tile.param]), extent)
        if size != sizes[tile.param] and (cycles := cost({tile.param: size})) <= least * 1.000001:
            sizes[tile.param], least = size, cycles
    return {tile.param: sizes[tile.param] for tile in free}


def _filled(
    start: Sizes, options: Mapping[Param, list[int]], room: CapacityConstraints
) -> dict[Param, int]:
    """Double the smallest size that still can be."""
    sizes, growing = dict(start), list(options)
    while growing:
        param = min(growing, key=sizes.__getitem__)
        whole = options[param][0]
        larger = min((size for size in options[param] if size >= 2 * sizes[param]), default=whole)
        if larger > sizes[param] and room.fits(sizes, param, larger):
            sizes[param] = larger
        else:
            growing.remove(param)
    return sizes


def _aligned(extent: int, tile: TileSize) -> int:
    return round_up(min(max(1, extent), WHOLE), tile.align)


def _options(tile: TileSize, extent: int) -> list[int]:
    """Even cuts, and small multiples of the alignment, largest first."""
    whole = _aligned(extent, tile)
    sizes = {_aligned(ceil_div(extent, parts), tile) for parts in (1, 2, 3, 4)}
    sizes |= {tile.align * base << shift for base in (1, 3) for shift in range(20)}
    return sorted((size for size in sizes if size <= whole), reverse=True)
