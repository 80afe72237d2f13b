"""Block partitioning: each core gets one contiguous part of each outermost parallel loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from kachel.hardware import Hardware
from kachel.hardware.reader import MAX_CORES
from kachel.ir.expr import ONE, Expr, Index, Param, ceil_div, digits, index, maximum, product
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    TileSize,
    in_sequence,
    loops,
    map_bodies,
    written,
)
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.allocation import smallest_sizes
from kachel.lowering.analysis.extents import WHOLE
from kachel.lowering.analysis.iteration_counts import Sizes, size_of, typical
from kachel.lowering.analysis.symbolic import least, limits, most, select
from kachel.lowering.analysis.workspace import workers_within_budget
from kachel.lowering.ascend.convolutions import WindowAxes, convolution_of
from kachel.lowering.ascend.cost_model import COSTS, CoreMapping
from kachel.lowering.ascend.patterns import CubeProduct, holds
from kachel.lowering.transforms.fuse import fuse
from kachel.lowering.transforms.scalar_loops import vectorise_scalar_loops
from kachel.lowering.transforms.simplify import simplify
from kachel.lowering.transforms.split_reductions import split_reductions

Tiles = Mapping[Expr, TileSize]


@dataclass(frozen=True)
class Grid:
    """Into how many parts to cut each axis of a loop, so that the busiest core has least to do."""

    kernel: Kernel
    loop: Parallel
    hardware: Hardware
    on_cube: bool
    params: tuple[Param, ...]
    """The counts of parts, where they are left open."""

    def counts(self, values: Sizes) -> list[int]:
        """Dynamic programming over the axes. `values` has the dynamic sizes that are known."""
        tiles: Tiles = {tile.param: tile for tile in self.kernel.tiles}
        cores, indices = self._cores(values), self.loop.indices
        # By the number of cores left for the other axes: the least cost, and its counts.
        best: dict[int, tuple[float, list[int]]] = {limits(cores)[1]: (1.0, [])}
        for each in indices:
            tile, units = tiles.get(each.step), _units(each, tiles, values)
            is_side = tile and (tile.align > 1 if self.on_cube else each is indices[-1])
            overhead = COSTS.side_overhead if is_side else 0
            extent, unit = (_extent(x, tiles, values) for x in (each.stop, _unit(each, tiles)))
            before, best = best, {}
            for left, (cost, counts) in sorted(before.items()):  # Ties go to cutting outer axes.
                options = [1] if each is indices[-1] else range(1, left + 1)
                for count in {left // n for n in options}:
                    part = least(extent, ceil_div(units, count) * unit) + overhead
                    new = cost * part, [*counts, count]
                    old = best.get(left // count, new)
                    pick = partial(select, new[0] < old[0])
                    best[left // count] = least(new[0], old[0]), list(map(pick, new[1], old[1]))
        counts = []
        for count in best[1][1]:  # This only matters if the number of cores is `Symbolic`.
            counts.append(least(count, cores))
            cores = most(1, cores // counts[-1])
        return counts

    def _cores(self, values: Sizes) -> int:
        hardware, sizes = self.hardware, {**smallest_sizes(self.kernel), **values}
        own = (a.buffer for a in find(self.loop, Alloc) if not holds(a.buffer, hardware))
        count = hardware.cube.count if hardware.cube and self.on_cube else hardware.cores
        each = sum(size_of(buffer, sizes) for buffer in own)
        return workers_within_budget(self.kernel, count, each, values)


def split_sums(
    kernel: Kernel, hardware: Hardware, windows: WindowAxes
) -> tuple[Kernel, frozenset[str]]:
    """`split_reductions`, with parts that need not be whole tiles. Also names the loops it adds.

    A convolution is not split: the loader sums whole blocks of channels and whole windows. A loop
    that its author tiled is split even if the partial results are large, as one core is far slower.
    """
    tiles: Tiles = {tile.param: tile for tile in kernel.tiles}
    ones, tiled = dict[Node, Node](), set[Statement]()

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if not isinstance(statement, Parallel):
                yield map_bodies(statement, block)
            elif statement.accumulated and any(each.step is not ONE for each in statement.indices):
                longest = max(statement.indices, key=lambda each: _units(each, tiles, {}))
                loop = _split(statement, {longest: index(hardware.cores)}, tiles)
                # No core gets two parts, though that cannot be proved of a dynamic size.
                ones[maximum(ceil_div(loop.indices[0].count, hardware.cores), 1)] = ONE
                tiled.add(loop)
                yield loop
            else:
                yield statement

    before = kernel.with_body(block(kernel.body))
    products = (CubeProduct.of(generic, hardware) for generic in find(before.body, Generic))
    convolutions = {each.generic for each in products if each and convolution_of(each, windows)}
    kernel = split_reductions(before, hardware, kept=convolutions, unbudgeted=tiled)
    split = _parallel_names(kernel) - _parallel_names(before)
    kernel = kernel.with_body(rewrite(kernel.body, ones.get)) if ones else kernel
    return fuse(simplify(vectorise_scalar_loops(kernel))), split


def _parallel_names(kernel: Kernel) -> frozenset[str]:
    return frozenset(s.indices[0].name for s in find(kernel.body, Parallel) if not s.accumulated)


def partition_across_cores(
    kernel: Kernel, cores: CoreMapping, *, is_open: bool = False
) -> tuple[Kernel, dict[Statement, Grid]]:
    """Afterwards each iteration of a `Parallel` is one core's.

    If it `is_open`, the counts of parts stay params, and it also gives the `Grid` of each new loop.

    Before:  parallel ps in tiles(100_000): ...
    After:   parallel part in tiles(100_000, size=2084): for ps in tiles(part): ...
    """
    hardware = cores.hardware
    tiles: Tiles = {tile.param: tile for tile in kernel.tiles}

    grids: dict[Statement, Grid] = {}

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if not isinstance(statement, Parallel):
                yield map_bodies(statement, block)
            elif statement.accumulated or _writes_outer_scratchpad(statement, hardware):
                yield from _serialised((statement,))
            elif cores.is_split(statement):
                yield statement.but(body=tuple(_serialised(statement.body)))
            else:
                loop = _coalesced(statement.but(body=tuple(_serialised(statement.body))))
                names = (f"{each.name}.cores{len(grids)}" for each in loop.indices)
                params = tuple(Param(name, Type.INDEX, (1, MAX_CORES)) for name in names)
                grid = Grid(kernel, loop, hardware, cores.on_cube(statement), params)
                parts = params if is_open else map(index, grid.counts({}))
                yield (new := _split(loop, dict(zip(loop.indices, parts, strict=True)), tiles))
                grids[new] = grid

    body = tuple(block(kernel.body))
    counts = (TileSize(param, 1, None) for g in grids.values() for param in g.params if is_open)
    return replace(kernel, body=body, tiles=(*kernel.tiles, *counts)), grids


def _writes_outer_scratchpad(loop: Parallel, hardware: Hardware) -> bool:
    outer = written([loop]) - {alloc.buffer for alloc in find(loop, Alloc)}
    return any(holds(buffer, hardware) for buffer in outer)


def _serialised(body: Body) -> Iterator[Statement]:
    for statement in body:
        if isinstance(statement, Parallel):
            yield from in_sequence(statement, tuple(_serialised(statement.body)))
        else:
            yield map_bodies(statement, _serialised)


def _coalesced(loop: Parallel) -> Parallel:
    """Loop coalescing: the untiled axes become one, which divides evenly among the cores."""
    plain = [each for each in loop.indices if each.step is ONE]
    total = product(maximum(each.stop, 0) for each in plain)
    if len(plain) < 2 or total.interval[1] >= WHOLE:
        return loop
    task = Index("_".join(each.label for each in plain) + f".{plain[0].name}.flat", total)
    values = digits(task, [ONE, *(maximum(each.stop, 1) for each in plain)])[1:]
    body = substitute(loop.body, dict(zip(plain, values, strict=True)))
    others = (each for each in loop.indices if each not in plain)
    return loop.but(indices=(task, *others), body=body)


def _unit(loop: Index, tiles: Tiles) -> Expr:
    """Parts start at multiples of this."""
    tile = tiles.get(loop.step)
    return index(tile.pinned or tile.align) if tile else loop.step


def _extent(value: Expr, tiles: Tiles, values: Sizes) -> int:
    return most(1, typical(value, {**{tile.param: WHOLE for tile in tiles.values()}, **values}))


def _units(loop: Index, tiles: Tiles, values: Sizes) -> int:
    return ceil_div(_extent(loop.stop, tiles, values), _extent(_unit(loop, tiles), tiles, values))


def _split(loop: Parallel, counts: Mapping[Index, Expr], tiles: Tiles) -> Parallel:
    parts, inner, moves = [], [], dict[Node, Node]()
    for each in loop.indices:
        unit = _unit(each, tiles) if _allows_partial_tiles(each, loop.body) else each.step
        count = counts.get(each, ONE)
        size = maximum(ceil_div(ceil_div(each.stop, unit), count), 1) * unit
        part = Index(
            f"{each.name}.core", each.stop, maximum(each.stop, 1) if count is ONE else size
        )
        parts += [part] * (each in counts)
        inner.append(each if count is ONE else Index(each.name, part.length, each.step))
        if count is not ONE:
            moves |= {each.length: inner[-1].length} if each in each.length.names else {}
            moves[each] = part + inner[-1]
    body = rewrite(loop.body, lambda n: n if n.names.isdisjoint(moves) else moves.get(n))
    if loop.accumulated:
        return loop.but(indices=tuple(parts), body=(loop.but(indices=tuple(inner), body=body),))
    return loop.but(indices=tuple(parts), body=loops(inner, body))


def _allows_partial_tiles(loop: Index, body: Body) -> bool:
    """Whether a body uses the tile size only through `loop.length`, so tiles may end early."""

    def hide(node: Node) -> Node | None:
        if node in (loop, loop.length) or loop.step not in node.names:
            return node
        return ONE if node is loop.step else None

    return not isinstance(loop.step, Param) or rewrite(body, hide) == body
