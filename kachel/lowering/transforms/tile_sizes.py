"""Solve the sizes of `tiles`: the program's own, and those that passes have added."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from kachel.hardware import Hardware, Level
from kachel.ir.expr import Expr, Index, Param, index
from kachel.ir.kernel import Kernel, TileSize, bodies, indices_of, walk
from kachel.ir.nodes import Node, substitute
from kachel.ir.program import Body, Parallel, Statement
from kachel.lowering.analysis.allocation import Allocation, smallest_sizes
from kachel.lowering.analysis.capacity import CapacityConstraints
from kachel.lowering.analysis.extents import most
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.transforms.refusals import Places, require_fit

WHOLE_AXIS = "the whole axis"
PREDICTED = "the predicted time"

Choose = Callable[[Statement, list[TileSize], Sizes, CapacityConstraints], dict[Param, int]]
"""A target's search: the sizes of some tiles of a loop nest, given those of the others."""


@dataclass(frozen=True)
class Solution:
    kernel: Kernel
    """With its sizes still unknown."""
    hardware: Hardware
    places: Places
    room: CapacityConstraints
    sizes: dict[Param, int]
    reasons: Mapping[Param, str]
    """For the sizes that a pass pinned."""

    def spots(self) -> Iterator[tuple[Level, list[Allocation]]]:
        return self.room.scratchpads.spots({**smallest_sizes(self.kernel), **self.sizes})

    def solved(self) -> Kernel:
        """A buffer in a scratchpad gets the very shape that was counted."""
        sizes = {**smallest_sizes(self.kernel), **self.sizes}
        values: dict[Node, Node] = {param: index(size) for param, size in sizes.items()}
        for buffer in (spot.life.buffer for _, spots in self.spots() for spot in spots):
            values[buffer] = buffer.but(
                shape=tuple(index(most(n, sizes) or 1) for n in buffer.shape)
            )
        return replace(self.kernel, tiles=(), body=substitute(self.kernel.body, values))

    def limits(self, *, has_shares: bool = False) -> dict[Param, str]:
        """What keeps each tile from being larger. With `has_shares`, a `parallel` splits cores."""
        sizes = {**smallest_sizes(self.kernel), **self.sizes}
        loops: dict[Expr, Index] = {}
        ends: dict[Expr, tuple[Index, str]] = {}
        for statement, _ in walk(self.kernel.body) if self.sizes else ():
            for loop in indices_of(statement):
                loops[loop.step] = loop
                if loop not in loop.length.names:
                    continue
                if isinstance(statement, Parallel) and has_shares:
                    ends[loop.length] = loop, "a core's share"
                elif isinstance(loop.step, Param) and loop.step in sizes:
                    ends[loop.length] = loop, f"the tile {loop.step.label} around it"

        def limit(tile: TileSize) -> str:
            param, stop = tile.param, loops[tile.param].stop
            if tile.pinned:
                return self.reasons.get(param) or f"size= on line {self.places[param.name].line}"
            if sizes[param] >= most(stop, sizes):
                is_all = most(stop, sizes) >= _whole(stop, ends, sizes)
                return WHOLE_AXIS if is_all else ends[stop][1]
            level = self.room.overfull({**sizes, param: sizes[param] + tile.align})
            return f"the capacity of {level.name}" if level else PREDICTED

        return {tile.param: limit(tile) for tile in self.kernel.tiles if tile.param in self.sizes}


def _whole(stop: Expr, ends: Mapping[Expr, tuple[Index, str]], sizes: Sizes) -> int:
    return _whole(ends[stop][0].stop, ends, sizes) if stop in ends else most(stop, sizes)


def solve_tile_sizes(
    kernel: Kernel,
    hardware: Hardware,
    places: Places,
    choose: Choose,
    reasons: Mapping[Param, str] | None = None,
) -> tuple[Kernel, Solution]:
    """Choose for each `tile.size` the constant that the cost model likes best, of those that fit.

    Larger tiles fetch shared operands less often; smaller ones keep buffers near and cores even.
    """
    steps = {index.step for statement, _ in walk(kernel.body) for index in indices_of(statement)}
    tiles = [tile for tile in kernel.tiles if tile.param in steps]
    sizes, room = smallest_sizes(kernel), CapacityConstraints(kernel, hardware)
    require_fit(kernel, room, sizes, hardware, places)
    for nest in nests(kernel.body):
        free = [tile for tile in tiles if not tile.pinned and tile.param in nest.names]
        sizes = sizes | (choose(nest, free, sizes, room) if free else {})
    solved = {tile.param: sizes[tile.param] for tile in tiles}
    solution = Solution(kernel, hardware, places, room, solved, reasons or {})
    return solution.solved(), solution


def nests(body: Body) -> Iterator[Statement]:
    """The outermost statements that loop, whose tiles can be solved one statement at a time."""
    for statement in body:
        if indices_of(statement):
            yield statement
        else:
            for inner in bodies(statement):
                yield from nests(inner)
