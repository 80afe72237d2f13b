"""Solve the sizes of `tiles`: the program's own, and those that passes have added."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from kachel.hardware import Hardware, Level
from kachel.ir.expr import Expr, Param, index
from kachel.ir.kernel import Kernel, TileSize, bodies, indices_of, walk
from kachel.ir.nodes import Node, cached_property, substitute
from kachel.ir.program import Body, Parallel, Statement
from kachel.lowering.analysis.allocation import Allocation, smallest_sizes
from kachel.lowering.analysis.capacity import CapacityConstraints
from kachel.lowering.analysis.extents import upper_bound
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
    capacity: CapacityConstraints
    sizes: dict[Param, int]
    """Of the tiles that some loop steps by."""
    reasons: Mapping[Param, str]
    """For the sizes that a pass pinned or limited."""

    @cached_property
    def all_sizes(self) -> Sizes:
        return smallest_sizes(self.kernel) | self.sizes

    def allocations(self) -> Iterator[tuple[Level, list[Allocation]]]:
        return self.capacity.scratchpads.allocations(self.all_sizes)

    def solved(self) -> Kernel:
        """With the sizes as constants. Scratchpad buffers get the shapes that were allocated."""
        sizes = self.all_sizes
        values: dict[Node, Node] = {param: index(size) for param, size in sizes.items()}
        for _, ranges in self.capacity.scratchpads.levels:
            for buffer in (live.buffer for live in ranges):
                shape = tuple(index(upper_bound(extent, sizes) or 1) for extent in buffer.shape)
                values[buffer] = buffer.but(shape=shape)
        arguments, body = substitute((self.kernel.arguments, self.kernel.body), values)
        return replace(self.kernel, arguments=arguments, tiles=(), body=body)

    def limits(self, *, per_core: bool = False) -> dict[Param, str]:
        """What keeps each tile from being larger. `per_core`: each core has one iteration."""
        sizes, stops = self.all_sizes, dict[Expr, Expr]()
        outer: dict[Expr, tuple[Expr, str]] = {}  # By a tile's length: its loop's stop, and name.
        for statement, _ in walk(self.kernel.body) if self.sizes else ():
            for loop in indices_of(statement):
                stops[loop.step] = loop.stop
                if loop not in loop.length.names:
                    continue
                if isinstance(statement, Parallel) and per_core:
                    outer[loop.length] = loop.stop, "a core's share"
                elif isinstance(loop.step, Param) and loop.step in sizes:
                    outer[loop.length] = loop.stop, f"the tile {loop.step.label} around it"

        def limit(tile: TileSize) -> str:
            param, stop = tile.param, stops[tile.param]
            if tile.pinned:
                return self.reasons.get(param) or f"size= on line {self.places[param.name].line}"
            if sizes[param] >= upper_bound(whole := stop, sizes):
                while whole in outer:
                    whole = outer[whole][0]
                return (
                    WHOLE_AXIS
                    if upper_bound(stop, sizes) >= upper_bound(whole, sizes)
                    else outer[stop][1]
                )
            level = self.capacity.overfull({**sizes, param: sizes[param] + tile.align})
            return f"the capacity of {level.name}" if level else self.reasons.get(param, PREDICTED)

        return {tile.param: limit(tile) for tile in self.kernel.tiles if tile.param in stops}


def solve_tile_sizes(
    kernel: Kernel,
    hardware: Hardware,
    places: Places,
    choose: Choose,
    reasons: Mapping[Param, str] | None = None,
) -> tuple[Kernel, Solution]:
    """Choose for each `tile.size` the constant that the cost model likes best, of those that fit.

    Larger tiles fetch shared operands less often; smaller ones fit caches and balance the cores.
    """
    steps = {index.step for statement, _ in walk(kernel.body) for index in indices_of(statement)}
    tiles = [tile for tile in kernel.tiles if tile.param in steps]
    sizes, capacity = smallest_sizes(kernel), CapacityConstraints(kernel, hardware)
    require_fit(kernel, capacity, sizes, hardware, places)
    for nest in nests(kernel.body):
        free = [tile for tile in tiles if not tile.pinned and tile.param in nest.names]
        sizes = sizes | (choose(nest, free, sizes, capacity) if free else {})
    solved = {tile.param: sizes[tile.param] for tile in tiles}
    solution = Solution(kernel, hardware, places, capacity, solved, reasons or {})
    return solution.solved(), solution


def nests(body: Body) -> Iterator[Statement]:
    """The outermost statements that loop, whose tiles can be solved one statement at a time."""
    for statement in body:
        if indices_of(statement):
            yield statement
        else:
            for inner in bodies(statement):
                yield from nests(inner)
