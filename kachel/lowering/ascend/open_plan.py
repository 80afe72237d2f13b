"""A kernel whose dynamic sizes, tile sizes and shares are all left open.

Each method takes numbers, and then plans in Python, or `Symbolic` values, and then gives what the
tiling function computes. So there is one definition of what fits and of what the struct holds.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce

from kachel.hardware import Hardware, Holds
from kachel.ir.expr import Param
from kachel.ir.kernel import Generic, Kernel, TileSize, indices_of, walk
from kachel.ir.nodes import find
from kachel.ir.program import Buffer, Statement
from kachel.lowering.analysis.allocation import (
    allocated_bytes,
    bytes_at,
    peak_bytes,
    stacked,
)
from kachel.lowering.analysis.capacity import CapacityConstraints
from kachel.lowering.analysis.extents import WHOLE, upper_bound
from kachel.lowering.analysis.iteration_counts import Sizes, typical
from kachel.lowering.analysis.symbolic import SATURATED, symbolic
from kachel.lowering.ascend.cost_model import CoreMapping, guessed
from kachel.lowering.ascend.cube_rules import CubeRules
from kachel.lowering.ascend.partition_across_cores import Grid
from kachel.lowering.ascend.patterns import CubeProduct, holds
from kachel.lowering.ascend.report import layout_of, loop_plans, ranked_loops, workspace_of
from kachel.lowering.ascend.tile_search import choose_tile_sizes
from kachel.lowering.report import argument_bytes
from kachel.lowering.transforms.refusals import Places
from kachel.lowering.transforms.tile_sizes import Solution, nests
from kachel.plan.header import Figures
from kachel.plan.records import unique


class OpenPlan:
    """`grids` has the counts of parts that `partition_across_cores` left open.

    With `only_if`, it is for the dynamic values that pass that test, and is tried first.
    """

    def __init__(
        self,
        kernel: Kernel,
        cores: CoreMapping,
        rules: CubeRules,
        grids: Mapping[Statement, Grid],
        places: Places,
        only_if: Callable[[Sizes], bool] | None,
    ) -> None:
        self.kernel, self.cores, self.rules, self.only_if = kernel, cores, rules, only_if
        self.grids, self.places, self.hardware = grids, places, cores.hardware
        steps = {i.step for statement, _ in walk(kernel.body) for i in indices_of(statement)}
        self.tiles: dict[str, TileSize] = {}
        for tile in (tile for tile in kernel.tiles if tile.param in steps):
            self.tiles[unique(tile.param.label, self.tiles)] = tile
        # The orders of the loops and of the buffers are part of the struct, so they are fixed here.
        usual = self.start(guessed({p: symbolic(p) for p in kernel.params if p.limits}))
        self.loops = ranked_loops(kernel, cores, usual)
        self.capacity = CapacityConstraints(kernel, self.hardware)
        placed = [each for _, own in self.capacity.scratchpads.allocations(usual) for each in own]
        order = [each.live_range for each in sorted(placed, key=lambda each: each.offset)]
        self.capacity.scratchpads.place = partial(stacked, order)

    def start(self, values: Sizes) -> dict[Param, int]:
        """The dynamic values, with the counts of parts that suit them and the smallest tiles."""
        sizes = {**values, **{t.param: t.pinned or t.align for t in self.tiles.values()}}
        for grid in self.grids.values():
            sizes |= zip(grid.params, grid.counts(values), strict=True)
        return sizes

    def searches(self) -> Iterator[tuple[Statement, list[TileSize]]]:
        """Each loop nest that has tile sizes to choose, with those."""
        for nest in nests(self.kernel.body):
            if free := [t for t in self.tiles.values() if not t.pinned and t.param in nest.names]:
                yield nest, free

    def _needs(self, sizes: Sizes) -> Iterator[tuple[int, int]]:
        """What is needed of each memory, and what it has. No field may have saturated, either."""
        for level, placed in self.capacity.scratchpads.allocations(sizes):
            yield peak_bytes(placed), level.free
        for level, buffers in self.capacity.stacks:
            each = (allocated_bytes(buffer, level, bytes_at(buffer, sizes)) for buffer in buffers)
            yield sum(each), level.free
        workspace = workspace_of(self.kernel.body, self.hardware, sizes)
        capacity = min(self.hardware.memory_capacity or SATURATED, SATURATED - 1)
        yield argument_bytes(self.kernel, sizes) + workspace, capacity
        extents = (extent for argument in self.kernel.arguments for extent in argument.shape)
        shares = (loop.cores.main for loop in loop_plans(self.loops, self.cores, sizes))
        for number in (*(typical(extent, sizes) for extent in extents), *shares):
            yield number, SATURATED - 1

    def fits(self, sizes: Sizes) -> bool:
        return reduce(operator.and_, (needed <= free for needed, free in self._needs(sizes)))

    def solve(self, values: Sizes) -> dict[Param, int]:
        """By the planner's own search. The smallest tiles must fit."""
        sizes = self.start(values)
        for nest, free in self.searches():
            sizes |= choose_tile_sizes(nest, free, sizes, self.capacity, self.cores, self.rules)
        return sizes

    def solution(self, sizes: Sizes) -> Solution:
        facts = self.kernel, self.hardware, self.places, self.capacity
        return Solution(*facts, dict(sizes), self.rules.reasons)

    def figures(self, sizes: Sizes) -> Figures:
        return Figures(
            loop_plans(self.loops, self.cores, sizes),
            {name: sizes[tile.param] for name, tile in self.tiles.items()},
            layout_of(self.solution(sizes)),
            workspace_of(self.kernel.body, self.hardware, sizes),
            {x.label: [typical(n, sizes) for n in x.shape] for x in self.kernel.arguments},
        )


def has_no_matrices(kernel: Kernel, hardware: Hardware, values: Sizes) -> bool:
    """Whether each product has one row or one column. The planner leaves those to vector cores."""
    sizes = {**{tile.param: tile.pinned or WHOLE for tile in kernel.tiles}, **values}
    result = True
    for product in filter(None, (CubeProduct.of(x, hardware) for x in find(kernel.body, Generic))):
        sides = product.rows, product.columns
        rows, columns = (math.prod(upper_bound(a.stop, sizes) for a in axes) for axes in sides)
        result &= (rows <= 1) | (columns <= 1)
    return result


def may_avoid_cube(kernel: Kernel, hardware: Hardware) -> bool:
    """Whether it `has_no_matrices` for some dynamic values, and no buffer is pinned to the cube."""
    values = {param: symbolic(param) for param in kernel.params if param.limits}
    kinds = {holds(buffer, hardware) for buffer in find(kernel.body, Buffer)}
    is_open = not isinstance(has_no_matrices(kernel, hardware, values), bool)
    return is_open and kinds <= {None, Holds.VECTORS}
