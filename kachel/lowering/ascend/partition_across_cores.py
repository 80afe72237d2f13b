"""Block partitioning: each core gets one contiguous part of each outermost parallel loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from kachel.hardware import Hardware
from kachel.ir.expr import ONE, Expr, Index, Param, ceil_div, digits, index, maximum, product
from kachel.ir.kernel import Alloc, Kernel, TileSize, in_sequence, loops, map_bodies, written
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Parallel, Statement
from kachel.lowering.analysis.allocation import smallest_sizes
from kachel.lowering.analysis.extents import WHOLE
from kachel.lowering.analysis.iteration_counts import size_of, typical
from kachel.lowering.analysis.workspace import workers_within_budget
from kachel.lowering.ascend.cost_model import COSTS, CoreMapping
from kachel.lowering.ascend.patterns import holds
from kachel.lowering.transforms.fuse import fuse
from kachel.lowering.transforms.scalar_loops import vectorise_scalar_loops
from kachel.lowering.transforms.simplify import simplify
from kachel.lowering.transforms.split_reductions import split_reductions

Tiles = Mapping[Expr, TileSize]
Choice = tuple[float, tuple[int, ...]]
"""The cost of a grid, and its count of parts along each axis."""


def split_sums(kernel: Kernel, hardware: Hardware) -> tuple[Kernel, frozenset[str]]:
    """`split_reductions`, with parts that need not be whole tiles. Also names the loops it adds."""
    tiles: Tiles = {tile.param: tile for tile in kernel.tiles}
    ones: dict[Node, Node] = {}

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if not isinstance(statement, Parallel):
                yield map_bodies(statement, block)
            elif statement.accumulated and any(each.step is not ONE for each in statement.indices):
                longest = max(statement.indices, key=lambda each: _units(each, tiles))
                loop = _split(statement, {longest: hardware.cores}, tiles)
                # No core gets two parts, though that cannot be proved of a dynamic size.
                ones[maximum(ceil_div(loop.indices[0].count, hardware.cores), 1)] = ONE
                yield loop
            else:
                yield statement

    before = kernel.with_body(block(kernel.body))
    kernel = split_reductions(before, hardware)
    split = _parallel_names(kernel) - _parallel_names(before)
    kernel = kernel.with_body(rewrite(kernel.body, ones.get)) if ones else kernel
    return fuse(simplify(vectorise_scalar_loops(kernel))), split


def _parallel_names(kernel: Kernel) -> frozenset[str]:
    return frozenset(s.indices[0].name for s in find(kernel.body, Parallel) if not s.accumulated)


def partition_across_cores(kernel: Kernel, cores: CoreMapping) -> Kernel:
    """Afterwards each iteration of a `Parallel` is one core's.

    Before:  parallel ps in tiles(100_000): ...
    After:   parallel part in tiles(100_000, size=2084): for ps in tiles(part): ...
    """
    hardware = cores.hardware
    tiles: Tiles = {tile.param: tile for tile in kernel.tiles}

    def bytes_in_memory(loop: Parallel) -> int:
        own = (alloc.buffer for alloc in find(loop, Alloc) if not holds(alloc.buffer, hardware))
        return sum(size_of(buffer, smallest_sizes(kernel)) for buffer in own)

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if not isinstance(statement, Parallel):
                yield map_bodies(statement, block)
            elif statement.accumulated or _writes_outer_scratchpad(statement, hardware):
                yield from _serialised((statement,))
            elif cores.is_split(statement):
                yield statement.but(body=tuple(_serialised(statement.body)))
            else:
                on_cube = cores.on_cube(statement)
                count = hardware.cube.count if hardware.cube and on_cube else hardware.cores
                count = workers_within_budget(kernel, count, bytes_in_memory(statement))
                loop = _coalesced(statement.but(body=tuple(_serialised(statement.body))))
                yield _split(loop, _grid(loop.indices, tiles, count, on_cube=on_cube), tiles)

    return kernel.with_body(block(kernel.body))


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


def _extent(value: Expr, tiles: Tiles) -> int:
    return max(1, typical(value, {tile.param: WHOLE for tile in tiles.values()}))


def _units(loop: Index, tiles: Tiles) -> int:
    return ceil_div(_extent(loop.stop, tiles), _extent(_unit(loop, tiles), tiles))


def _grid(indices: Sequence[Index], tiles: Tiles, cores: int, *, on_cube: bool) -> dict[Index, int]:
    """Into how many parts to cut each axis, so that the busiest core has least to do."""
    best: dict[int, Choice] = {cores: (1, ())}  # By the number of cores left for the other axes.
    for each in indices:
        tile, units, extent = tiles.get(each.step), _units(each, tiles), _extent(each.stop, tiles)
        is_side = tile and (tile.align > 1 if on_cube else each is indices[-1])
        overhead = COSTS.side_overhead if is_side else 0
        unit, after = _extent(_unit(each, tiles), tiles), dict[int, Choice]()
        for left, (cost, counts) in best.items():
            for count in sorted({left // n for n in range(1, left + 1)}, reverse=True):
                part = min(extent, ceil_div(units, count) * unit) + overhead
                choice = cost * part, (*counts, count)
                after[left // count] = min(after.get(left // count, choice), choice, key=_rank)
        best = after
    return dict(zip(indices, min(best.values(), key=_rank)[1], strict=True))


def _rank(choice: Choice) -> Choice:
    """Ties go to the grid that cuts the outer axes."""
    return choice[0], tuple(-count for count in choice[1])


def _split(loop: Parallel, counts: Mapping[Index, int], tiles: Tiles) -> Parallel:
    parts, inner, moves = [], [], dict[Node, Node]()
    for each in loop.indices:
        unit = _unit(each, tiles) if _allows_partial_tiles(each, loop.body) else each.step
        count = counts.get(each, 1)
        size = maximum(ceil_div(ceil_div(each.stop, unit), count), 1) * unit
        part = Index(f"{each.name}.core", each.stop, size if count > 1 else maximum(each.stop, 1))
        parts += [part] * (each in counts)
        inner.append(Index(each.name, part.length, each.step) if count > 1 else each)
        if count > 1:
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
