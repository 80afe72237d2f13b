"""Estimate how much memory a program needs, and choose its tile sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from kachel.ir.expr import Expr, Index, Param, const, round_up, span_of, value_of
from kachel.ir.nodes import Node, find, names_in, substitute
from kachel.ir.program import Call, Declare, Tile
from kachel.ir.scalars import Number

_MAX_BUFFER_ELEMENTS = 2**22
_DATA_TILE = 256
"""The size of a tile of a range whose length is data."""
_MAX_SMALL_TILES = 128


@dataclass
class Estimates:
    """Upper bounds, given the value of every parameter."""

    values: Mapping[Param, Number]
    _lane_elements: dict[Node, int] = field(default_factory=dict)

    def most(self, size: Expr) -> int:
        used = {p: const(value, p.type) for p, value in self.values.items() if p in size.names}
        return max(0, span_of(substitute(size, used))[1])

    def buffer_elements(self, tree: object) -> int:
        """How many elements the buffers declared in some code have."""
        buffers = [declare.buffer for declare in find(tree, Declare)]
        return sum(math.prod(map(self.most, buffer.shape)) for buffer in buffers)

    def lane_elements(self, work: Node) -> int:
        """How many numbers a lane holds while it does some work: its buffers and its values."""
        if work not in self._lane_elements:
            self._lane_elements[work] = 1 + self.buffer_elements(work) + len(find(work, Expr))
        return self._lane_elements[work]


def large_tiles(call: Call) -> dict[Param, int]:
    """Whole ranges, halved for as long as that brings oversized buffers down."""
    sizes = {tile.size: _allowed(call, tile, n) for tile, n in _lengths(call, _DATA_TILE).items()}

    def elements(choice: dict[Param, int]) -> int:
        return Estimates({**call.values, **choice}).buffer_elements(call.program.body)

    while sizes and (needed := elements(sizes)) > _MAX_BUFFER_ELEMENTS:
        halved = [
            {**sizes, tile.size: _allowed(call, tile, (sizes[tile.size] + 1) // 2)}
            for tile in sorted(call.program.tiles, key=lambda tile: -sizes[tile.size])
        ]
        smaller = next((choice for choice in halved if elements(choice) < 0.9 * needed), None)
        if smaller is None:
            break
        sizes = smaller
    return sizes


def small_tiles(call: Call) -> dict[Param, int]:
    """Tiles that leave a tail, and are as small as they can be without being very many."""
    large = large_tiles(call)
    pieces = max(3, round(_MAX_SMALL_TILES ** (1 / max(1, len(large)))))
    longest_axis = max([1, *(extent for array in call.arrays for extent in array.shape)])
    sizes = {}
    for tile, length in _lengths(call, longest_axis).items():
        least = min(max(2, length // pieces), length - 1)
        choices = [_allowed(call, tile, size) for size in range(least, least + 64)]
        uneven = (size for size in choices if size < length and length % size)
        sizes[tile.size] = min(next(uneven, choices[0]), large[tile.size])
    return sizes


def _lengths(call: Call, guess: int) -> dict[Tile, int]:
    """For each tile, a bound on the length of the range that it cuts, or else `guess`."""
    indices = [name for name in names_in(call.program.body) if isinstance(name, Index)]
    estimates = Estimates(call.values)
    bounds = {
        tile: max([1, *(estimates.most(i.stop) for i in indices if tile.size in i.step.names)])
        for tile in call.program.tiles
    }
    return {tile: bound if bound < 2**30 else guess for tile, bound in bounds.items()}


def _allowed(call: Call, tile: Tile, size: int) -> int:
    """The least size, from `size` up, that the source allows; or the one that it pins."""
    if tile.pinned is not None:
        return int(value_of(tile.pinned, call.values))
    align = int(value_of(tile.align, call.values))
    return round_up(max(1, size), align)
