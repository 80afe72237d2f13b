"""Solve the sizes of the program's own `tiles`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kachel.dialect.kernel import Kernel, TileSize, bodies, indices_of, walk
from kachel.dsl.errors import CompileError, Where
from kachel.dsl.expr import Param, index
from kachel.dsl.nodes import find, substitute
from kachel.dsl.program import Body, Buffer, Statement
from kachel.hardware import Hardware
from kachel.lowering.cost.loops import LoopModel
from kachel.lowering.cost.search import descend
from kachel.lowering.estimate import Sizes
from kachel.lowering.placement import overflow

_FIRST_GUESS = 192


def solve_tile_sizes(
    kernel: Kernel, hardware: Hardware, places: Mapping[str, Where]
) -> tuple[Kernel, dict[Param, int]]:
    """Replace each `tile.size` by the constant that the cost model likes best.

    Larger tiles fetch shared operands less often; smaller ones keep buffers near and cores even.
    """
    steps = {index.step for statement, _ in walk(kernel.body) for index in indices_of(statement)}
    tiles = [tile for tile in kernel.tiles if tile.param in steps]
    sizes = {tile.param: tile.pinned or tile.align for tile in kernel.tiles}
    if problem := overflow(kernel.body, sizes, hardware):
        buffer, message, notes = problem
        raise CompileError.at(
            places[buffer.name], message, *notes, *_advice(kernel, sizes, hardware, places)
        )
    for nest in _nests(kernel.body):
        if free := [tile for tile in tiles if not tile.pinned and tile.param in nest.names]:
            sizes |= _solve(nest, free, sizes, kernel, hardware)
    body = substitute(kernel.body, {param: index(size) for param, size in sizes.items()})
    return replace(kernel, tiles=(), body=body), {tile.param: sizes[tile.param] for tile in tiles}


def _nests(body: Body) -> Iterator[Statement]:
    """The outermost statements that loop, whose tiles can be solved one statement at a time."""
    for statement in body:
        if indices_of(statement):
            yield statement
        else:
            for inner in bodies(statement):
                yield from _nests(inner)


def _solve(
    nest: Statement, free: list[TileSize], sizes: Sizes, kernel: Kernel, hardware: Hardware
) -> dict[Param, int]:
    loops = {index.step: index for inner, _ in walk([nest]) for index in indices_of(inner)}
    model = LoopModel((nest,), {**sizes, **{tile.param: _FIRST_GUESS for tile in free}}, hardware)
    whole = {**sizes, **{tile.param: 2**40 for tile in free}}
    options = {tile.param: model.sizes_for(tile, loops[tile.param], whole) for tile in free}
    has_pins = any(buffer.level for buffer in find(nest, Buffer))

    def cost(choice: Mapping[Param, int]) -> float:
        trial = {**sizes, **choice}
        return (
            math.inf if has_pins and overflow(kernel.body, trial, hardware) else model.cycles(trial)
        )

    ends = [{param: each[end] for param, each in options.items()} for end in (-1, 0)]
    return descend(options, ends, cost)


def _advice(
    kernel: Kernel, sizes: Sizes, hardware: Hardware, places: Mapping[str, Where]
) -> Iterator[str]:
    for tile in kernel.tiles:
        low, high = 0, (tile.pinned or 0) // tile.align
        while low < high:
            middle = (low + high + 1) // 2
            fits = not overflow(kernel.body, {**sizes, tile.param: middle * tile.align}, hardware)
            low, high = (middle, high) if fits else (low, middle - 1)
        if low:
            line = places[tile.param.name].line
            pin = f"{tile.param.label} is pinned to {tile.pinned} on line {line}"
            yield f"{pin}; the largest size that fits is {low * tile.align}"
