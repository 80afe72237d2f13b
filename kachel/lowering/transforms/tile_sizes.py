"""Solve the sizes of `tiles`: the program's own, and those that passes have added."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from kachel.hardware import Hardware, Level
from kachel.ir.expr import Expr, Index, Param, ceil_div, index
from kachel.ir.kernel import Kernel, TileSize, bodies, indices_of, walk
from kachel.ir.nodes import Node, substitute
from kachel.ir.program import Body, Parallel, Statement
from kachel.lowering.analysis.allocation import Allocation, smallest_sizes
from kachel.lowering.analysis.capacity import CapacityConstraints
from kachel.lowering.analysis.extents import WHOLE, most
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.analysis.likelihood import likely_path
from kachel.lowering.ascend.partition_across_cores import runs_on_cube
from kachel.lowering.ascend.solve import solve_for_scratchpads
from kachel.lowering.ascend.timing import PipeModel
from kachel.lowering.cpu.cost.loops import LoopModel
from kachel.lowering.cpu.tuning_records import Choices
from kachel.lowering.gpu.cost import Model
from kachel.lowering.transforms.refusals import Places, require_fit
from kachel.lowering.transforms.search import descend

WHOLE_AXIS = "the whole axis"
PREDICTED = "the predicted time"

_FIRST_GUESS = 192


@dataclass(frozen=True)
class Solution:
    kernel: Kernel
    """With its sizes still unknown."""
    hardware: Hardware
    places: Places
    own: frozenset[str]
    """The names of the buffers that were not added to stage a statement."""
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

    def limits(self) -> dict[Param, str]:
        """What keeps each tile from being larger."""
        sizes = {**smallest_sizes(self.kernel), **self.sizes}
        loops: dict[Expr, Index] = {}
        ends: dict[Expr, tuple[Index, str]] = {}
        for statement, _ in walk(self.kernel.body) if self.sizes else ():
            for loop in indices_of(statement):
                loops[loop.step] = loop
                if loop not in loop.length.names:
                    continue
                if isinstance(statement, Parallel) and self.hardware.scratchpads:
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
    own: frozenset[str],
    reasons: Mapping[Param, str],
    choices: Choices,
) -> Solution:
    """Choose for each `tile.size` the constant that the cost model likes best, of those that fit.

    Larger tiles fetch shared operands less often; smaller ones keep buffers near and cores even.
    """
    steps = {index.step for statement, _ in walk(kernel.body) for index in indices_of(statement)}
    tiles = [tile for tile in kernel.tiles if tile.param in steps]
    sizes, room = smallest_sizes(kernel), CapacityConstraints(kernel, hardware)
    require_fit(kernel, room, sizes, hardware, places)
    for nest in nests(kernel.body):
        free = [tile for tile in tiles if not tile.pinned and tile.param in nest.names]
        if free and hardware.scratchpads:
            model = PipeModel(nest, sizes, hardware, on_cube=runs_on_cube(nest, hardware, own))
            sizes = sizes | solve_for_scratchpads(nest, free, sizes, room, model)
        elif free and hardware.gpu:
            sizes = sizes | _solve_for_gpu(nest, free, sizes, room, Model(hardware.gpu, hardware))
        elif free:
            sizes = sizes | _solve_for_caches(nest, free, sizes, room, hardware, choices)
    solved = {tile.param: sizes[tile.param] for tile in tiles}
    return Solution(kernel, hardware, places, own, room, solved, reasons)


def nests(body: Body) -> Iterator[Statement]:
    """The outermost statements that loop, whose tiles can be solved one statement at a time."""
    for statement in body:
        if indices_of(statement):
            yield statement
        else:
            for inner in bodies(statement):
                yield from nests(inner)


def _solve_for_gpu(
    nest: Statement, free: list[TileSize], sizes: Sizes, room: CapacityConstraints, model: Model
) -> dict[Param, int]:
    """A size is its whole axis, or its alignment times a power of two."""
    loops = {index.step: index for inner, _ in walk([nest]) for index in indices_of(inner)}
    largest = {**sizes, **{tile.param: WHOLE for tile in free}}
    options = {}
    for tile in free:
        units = max(1, ceil_div(min(WHOLE, most(loops[tile.param].stop, largest)), tile.align))
        counts = {units, *(1 << power for power in range(units.bit_length()))}
        options[tile.param] = [count * tile.align for count in sorted(counts, reverse=True)]

    def cost(choice: Mapping[Param, int]) -> float:
        trial = {**sizes, **choice}
        return math.inf if room.overfull(trial) else model.grid((nest,), trial)

    ends = [{param: each[end] for param, each in options.items()} for end in (0, -1)]
    return descend(options, ends, cost)


def _solve_for_caches(
    nest: Statement,
    free: list[TileSize],
    sizes: Sizes,
    room: CapacityConstraints,
    hardware: Hardware,
    choices: Choices,
) -> dict[Param, int]:
    loops = {index.step: index for inner, _ in walk([nest]) for index in indices_of(inner)}
    guess = {**sizes, **{tile.param: _FIRST_GUESS for tile in free}}
    model = LoopModel(likely_path((nest,)), guess, hardware)
    whole = {**sizes, **{tile.param: WHOLE for tile in free}}
    options = {tile.param: model.sizes_for(tile, loops[tile.param], whole) for tile in free}

    def cost(choice: Mapping[Param, int]) -> float:
        trial = {**sizes, **choice}
        return math.inf if room.overfull(trial) else model.cycles(trial)

    ends = [{param: each[end] for param, each in options.items()} for end in (-1, 0)]
    return choices.tile_sizes(descend(options, ends, cost), options, cost)
