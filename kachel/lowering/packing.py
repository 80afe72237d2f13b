"""Copy an operand into the order in which a register tile reads it.

Whatever else the operand does, such as testing bounds, gathering rows or widening, is done in the
copy, once for each value.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kachel.dialect.access import hull
from kachel.dialect.kernel import Alloc, Load, Store, pointwise
from kachel.dsl.expr import Expr, Index, ceil_div, const, index, known, linear, maximum, minimum
from kachel.dsl.nodes import substitute
from kachel.dsl.program import Body, Buffer, Parallel
from kachel.lowering.register_tile import PAGE, RegisterTile
from kachel.lowering.work import Operand, solve_window


@dataclass(frozen=True)
class Range:
    """The part of an axis that a copy covers."""

    start: Expr
    length: Expr


@dataclass(frozen=True)
class Packed:
    element: Load
    """Where the operand now is, in terms of the group's axes."""
    statements: Body


def layout(
    operand: Operand, order: Sequence[Index], registers: RegisterTile
) -> list[dict[Index, int]]:
    """The coordinates of a copy, outermost first: as the loops run, with the lanes last.

    Windows lie as in the source instead, since the loops go over them many times.
    """
    access = operand.accesses[0]

    def key(coordinate: dict[Index, int]) -> tuple[bool, float]:
        steps = (abs(access.step(axis) or math.inf) for axis in coordinate)
        place = -min(steps) if operand.has_window else max(map(order.index, coordinate))
        return registers.vector in coordinate, place

    return sorted(operand.coordinates or (), key=key)


def has_panels(operand: Operand, parallel: Sequence[Index], registers: RegisterTile) -> bool:
    """Whether its copy is cut along the lanes into panels, each as wide as the register tile."""
    vector = registers.vector
    return vector in operand.axes and vector in parallel and not operand.has_window


def pack(
    name: str,
    value: Expr,
    coordinates: list[dict[Index, int]],
    ranges: Mapping[Index, Range],
    panel_width: int | None,
    lanes: int,
    loops: Sequence[Index] = (),
) -> Packed:
    """Copy `value` over `ranges`, and for each iteration of `loops`.

    With a `panel_width`, the last coordinate is cut into panels, which become the outermost.
    """
    axes, positions, values = [], [], {}
    for number, coordinate in enumerate(coordinates):
        ends = [(a, step, ranges[a]) for a, step in coordinate.items()]
        low = linear((r.start if step > 0 else r.start + r.length - 1, step) for _, step, r in ends)
        length = linear(((r.length - 1, abs(step)) for _, step, r in ends), 1)
        if len(ends) > 1:  # An empty axis must leave the window empty.
            for _, _, part in ends:
                length = length * minimum(maximum(part.length, 0), 1)
        axes.append(Index(f"{next(iter(coordinate)).label}.{name}.{number}", length))
        positions.append(linear(coordinate.items()) - low)
        values.update(solve_window(coordinate, low + axes[-1]) or {})
    value = substitute(value, values)
    shape = [maximum(hull(axis.stop, loops)[1], 0) for axis in axes]
    outer = tuple(loop // loop.step for loop in loops)
    counts = tuple(maximum(loop.count, 0) for loop in loops)
    if panel_width is None:
        if (last := known(shape[-1])) and last > 2 * lanes > 2:
            last = -(-last // lanes) * lanes
            is_crowded = last * value.type.bytes % (PAGE // 4) == 0 and len(shape) > 1
            shape[-1] = index(last + lanes * is_crowded)
        buffer = Buffer(name, value.type, (*counts, *shape))
        element = Load(buffer, (*outer, *positions))
        copies: Body = (pointwise(axes, Store(buffer, (*outer, *axes), value)),)
    else:
        panels = ceil_div(shape[-1], panel_width)
        buffer = Buffer(name, value.type, (*counts, panels, *shape[:-1], index(panel_width)))
        number, lane = positions[-1] // panel_width, positions[-1] % panel_width
        element = Load(buffer, (*outer, number, *positions[:-1], lane))
        copies = _panel_copies(buffer, outer, axes, value, panel_width, lanes)
    return Packed(
        element, (Alloc(buffer), *([Parallel(tuple(loops), copies)] if loops else copies))
    )


def _panel_copies(
    buffer: Buffer, outer: tuple[Expr, ...], axes: list[Index], value: Expr, width: int, lanes: int
) -> Body:
    """The whole panels, the partial one, and zeros to the end of its last vector."""
    *rows, cut = axes
    length = maximum(cut.stop, 0)
    whole, rest = length // width, length % width
    panel, lane = Index(f"panel.{cut.name}", whole), Index(cut.name, index(width))
    last, padding = Index(cut.name, rest), Index(cut.name, -rest % lanes)

    def copy(indices: list[Index], number: Expr, position: Expr, element: Expr) -> Body:
        return (pointwise(indices, Store(buffer, (*outer, number, *rows, position), element)),)

    return (
        *copy([*rows, panel, lane], panel, lane, substitute(value, {cut: panel * width + lane})),
        *copy([*rows, last], whole, last, substitute(value, {cut: whole * width + last})),
        *copy([*rows, padding], whole, rest + padding, const(0, value.type)),
    )
