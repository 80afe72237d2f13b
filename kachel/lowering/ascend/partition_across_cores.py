"""Split each outermost parallel loop among the cores: a main share for each, and a tail."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from kachel.hardware import Hardware, Holds
from kachel.ir.expr import ONE, Expr, Index, Param, ceil_div, index, maximum, product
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
from kachel.ir.program import Body, Buffer, Parallel, Statement
from kachel.lowering.analysis.extents import WHOLE
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.ascend.forms import holds
from kachel.lowering.transforms.fuse import fuse
from kachel.lowering.transforms.scalar_loops import vectorise_scalar_loops
from kachel.lowering.transforms.simplify import simplify
from kachel.lowering.transforms.split_reductions import split_reductions

Tiles = Mapping[Expr, TileSize]
Choice = tuple[float, tuple[int, ...]]
"""The cost of a grid, and its count of shares along each axis."""

_SHORT_SIDE = 64
"""A share this narrow spends as long on fetching, or on starting transfers, as on its work."""


def share_sums(kernel: Kernel, hardware: Hardware) -> Kernel:
    """As on a CPU, each core gets a partial result. Its share need not be whole tiles."""
    tiles: Tiles = {tile.param: tile for tile in kernel.tiles}
    ones: dict[Node, Node] = {}

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if not isinstance(statement, Parallel | Generic):
                yield map_bodies(statement, block)
            elif isinstance(statement, Parallel) and statement.accumulated and _is_tiled(statement):
                longest = max(statement.indices, key=lambda each: _units(each, tiles))
                loop = _split(statement, {longest: hardware.cores}, tiles)
                # No core gets two shares, though that cannot be proved of a dynamic size.
                ones[maximum(ceil_div(loop.indices[0].count, hardware.cores), 1)] = ONE
                yield loop
            else:
                yield statement

    kernel = split_reductions(kernel.with_body(block(kernel.body)), hardware)
    kernel = kernel.with_body(rewrite(kernel.body, ones.get)) if ones else kernel
    return fuse(simplify(vectorise_scalar_loops(kernel)))


def _keeps_partial_results(statement: Statement) -> bool:
    """Whether `share_sums` has already given each vector core an iteration of a loop."""
    return isinstance(statement, Parallel) and statement.indices[0].name.endswith(".share")


def _is_tiled(loop: Parallel) -> bool:
    return any(each.step is not ONE for each in loop.indices)


def partition_across_cores(kernel: Kernel, hardware: Hardware, own: frozenset[str]) -> Kernel:
    """Afterwards each iteration of a `Parallel` is one core's. `own` names the program's buffers.

    Before:  parallel ps in tiles(100_000): ...
    After:   parallel share in tiles(100_000, size=2084): for ps in tiles(share): ...
    """
    tiles: Tiles = {tile.param: tile for tile in kernel.tiles}

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if not isinstance(statement, Parallel):
                yield map_bodies(statement, block)
            elif statement.accumulated or _writes_outer_scratchpad(statement, hardware):
                yield from _in_turn((statement,))
            elif _keeps_partial_results(statement):
                yield statement.but(body=tuple(_in_turn(statement.body)))
            else:
                on_cube = runs_on_cube(statement, hardware, own)
                cores = hardware.cube.count if hardware.cube and on_cube else hardware.cores
                loop = _flattened(statement.but(body=tuple(_in_turn(statement.body))))
                yield _split(loop, _grid(loop.indices, tiles, cores, on_cube=on_cube), tiles)

    return kernel.with_body(block(kernel.body))


def runs_on_cube(nest: Statement, hardware: Hardware, own: frozenset[str]) -> bool:
    """A loop with buffers of its own on a vector core runs there, and takes turns at a cube."""
    if _keeps_partial_results(nest):
        return False
    kinds = {buffer: holds(buffer, hardware) for buffer in find(nest, Buffer)}
    kept = [kind for buffer, kind in kinds.items() if buffer.name in own and kind]
    return any(kind not in (None, Holds.VECTORS) for kind in kept or kinds.values())


def _writes_outer_scratchpad(loop: Parallel, hardware: Hardware) -> bool:
    outer = written([loop]) - {alloc.buffer for alloc in find(loop, Alloc)}
    return any(holds(buffer, hardware) for buffer in outer)


def _in_turn(body: Body) -> Iterator[Statement]:
    for statement in body:
        if isinstance(statement, Parallel):
            yield from in_sequence(statement, tuple(_in_turn(statement.body)))
        else:
            yield statement if isinstance(statement, Generic) else map_bodies(statement, _in_turn)


def _flattened(loop: Parallel) -> Parallel:
    """The axes that are not tiled become one, which any number of cores can share evenly."""
    plain = [each for each in loop.indices if each.step is ONE]
    total = product(maximum(each.stop, 0) for each in plain)
    if len(plain) < 2 or total.interval[1] >= WHOLE:
        return loop
    task = Index("_".join(each.label for each in plain) + f".{plain[0].name}.flat", total)
    digits, rest = dict[Index, Expr](), task + 0
    for each in reversed(plain):
        base = maximum(each.stop, 1)
        digits[each], rest = rest % base, rest // base
    others = (each for each in loop.indices if each not in plain)
    return loop.but(indices=(task, *others), body=substitute(loop.body, digits))


def _unit(loop: Index, tiles: Tiles) -> Expr:
    """Shares start at multiples of this."""
    tile = tiles.get(loop.step)
    return index(tile.pinned or tile.align) if tile else loop.step


def _extent(value: Expr, tiles: Tiles) -> int:
    return max(1, typical(value, {tile.param: WHOLE for tile in tiles.values()}))


def _units(loop: Index, tiles: Tiles) -> int:
    return ceil_div(_extent(loop.stop, tiles), _extent(_unit(loop, tiles), tiles))


def _grid(indices: Sequence[Index], tiles: Tiles, cores: int, *, on_cube: bool) -> dict[Index, int]:
    """Into how many shares to cut each axis, so that the busiest core has least to do."""
    best: dict[int, Choice] = {cores: (1, ())}  # By the number of cores left for the other axes.
    for each in indices:
        tile, units, extent = tiles.get(each.step), _units(each, tiles), _extent(each.stop, tiles)
        is_side = tile and (tile.align > 1 if on_cube else each is indices[-1])
        unit, after = _extent(_unit(each, tiles), tiles), dict[int, Choice]()
        for left, (cost, counts) in best.items():
            for count in sorted({left // n for n in range(1, left + 1)}, reverse=True):
                share = min(extent, ceil_div(units, count) * unit) + _SHORT_SIDE * bool(is_side)
                choice = cost * share, (*counts, count)
                after[left // count] = min(after.get(left // count, choice), choice, key=_rank)
        best = after
    return dict(zip(indices, min(best.values(), key=_rank)[1], strict=True))


def _rank(choice: Choice) -> Choice:
    """Of equal grids, that which cuts the outer axes."""
    return choice[0], tuple(-count for count in choice[1])


def _split(loop: Parallel, counts: Mapping[Index, int], tiles: Tiles) -> Parallel:
    shares, inner, moves = [], [], dict[Node, Node]()
    for each in loop.indices:
        unit = _unit(each, tiles) if _may_start_anywhere(each, loop.body) else each.step
        count = counts.get(each, 1)
        size = maximum(ceil_div(ceil_div(each.stop, unit), count), 1) * unit
        share = Index(f"{each.name}.core", each.stop, size if count > 1 else maximum(each.stop, 1))
        shares += [share] * (each in counts)
        inner.append(Index(each.name, share.length, each.step) if count > 1 else each)
        if count > 1:
            moves |= {each.length: inner[-1].length} if each in each.length.names else {}
            moves[each] = share + inner[-1]
    body = rewrite(loop.body, lambda n: n if n.names.isdisjoint(moves) else moves.get(n))
    if loop.accumulated:
        return loop.but(indices=tuple(shares), body=(loop.but(indices=tuple(inner), body=body),))
    return loop.but(indices=tuple(shares), body=loops(inner, body))


def _may_start_anywhere(loop: Index, body: Body) -> bool:
    """Whether a body knows the size of its tile only as its length, which ends with the share."""
    strays: list[Node] = []

    def look(node: Node) -> Node | None:
        strays.extend([node] * (node is loop.step))
        return node if node in (loop, loop.length) or loop.step not in node.names else None

    if isinstance(loop.step, Param):
        rewrite(body, look)
    return not strays
