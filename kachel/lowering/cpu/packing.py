"""Packing: copy an operand into the order in which a register tile reads it.

Whatever else the operand does, such as testing bounds, gathering rows or widening, is done in the
copy, once for each value.
"""

from __future__ import annotations

from collections.abc import Sequence

from kachel.ir.expr import (
    ZERO,
    Expr,
    Index,
    all_of,
    apply,
    ceil_div,
    const,
    index,
    known,
    linear,
    maximum,
    round_up,
)
from kachel.ir.kernel import Alloc, Check, Load, Store, pointwise
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, Buffer, If, Parallel
from kachel.lowering.analysis.footprints import Ranges, covered, hull
from kachel.lowering.analysis.operands import Operand, placing
from kachel.lowering.cpu.cost.cache_tile import Tiling
from kachel.lowering.cpu.cost.loop_order import has_panels, layout
from kachel.lowering.cpu.cost.machine import PAGE
from kachel.lowering.transforms.simplify import simplified


def pack(
    name: str, operand: Operand, tiling: Tiling, ranges: Ranges, loops: Sequence[Index] = ()
) -> tuple[Load, Body]:
    """Copy an operand over `ranges`, for each iteration of `loops`.

    Returns where it then is, in terms of the group's axes, and the statements that put it there.
    """
    registers, axes, positions, moves = tiling.registers, [], [], {}
    coordinates = layout(operand, tiling.parallel + tiling.serial, registers)
    for number, coordinate in enumerate(coordinates):
        part = covered(coordinate, ranges)
        axes.append(Index(f"{next(iter(coordinate)).label}.{name}.{number}", part.length))
        positions.append(linear(coordinate.items()) - part.start)
        moves.update(placing(coordinate, part.start + axes[-1]))
    value = substitute(operand.value, moves)
    *shape, last = (maximum(hull(a.stop, loops)[1] if loops else a.stop, 0) for a in axes)
    outer = tuple(loop // loop.step for loop in loops)
    counts = tuple(maximum(loop.count, 0) for loop in loops)
    if has_panels(operand, tiling.work, registers):
        width = registers.width
        buffer = Buffer(name, value.type, (*counts, ceil_div(last, width), *shape, index(width)))
        positions = [positions[-1] // width, *positions[:-1], positions[-1] % width]
        copies = _panel_copies(buffer, outer, axes, value, width, registers.lanes)
    else:
        pitch = _pitch(last, registers.lanes, value.type.bytes) if shape else last
        buffer = Buffer(name, value.type, (*counts, *shape, pitch))
        copies = (pointwise(axes, Store(buffer, (*outer, *axes), value)),)
    if find(value, Check):  # The copy must raise nothing if the statement does not run.
        copies = (If(all_of(apply("lt", ZERO, part.length) for part in ranges.values()), copies),)
    statements = simplified((Alloc(buffer), Parallel(tuple(loops), copies)))
    return Load(buffer, (*outer, *positions)), statements or (Alloc(buffer),)


def _pitch(length: Expr, lanes: int, width: int) -> Expr:
    """Pad long rows to whole vectors, and by one more if their starts would alias in a cache."""
    count = known(length)
    if not count or not count > 2 * lanes > 2:
        return length
    count = round_up(count, lanes)
    return index(count + lanes if count * width % (PAGE // 4) == 0 else count)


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
