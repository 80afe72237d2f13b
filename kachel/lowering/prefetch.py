"""Ask early for the data that a CPU's own prefetcher would bring late."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from kachel.dialect.kernel import Load, Prefetch
from kachel.dsl.expr import Expr, Index
from kachel.dsl.nodes import Node, find, substitute
from kachel.hardware import Hardware
from kachel.lowering.cache_tile import STREAMS, Packing, Tiling, budget, home_level
from kachel.lowering.packing import has_panels
from kachel.lowering.work import Access, Work, access_of

_PANEL_LEAD = 4096
"""In bytes. A panel is read at nearly the rate of the level that it comes from."""
_ROW_LEAD = 2048
_LONG_RUN = 4096


def prefetches(
    work: Work, tiling: Tiling, packed: Mapping[Node, Load], hardware: Hardware
) -> Iterator[Prefetch]:
    """For the body of the main part. `packed` has the elements that stand for packed operands."""
    near, line = budget(home_level(hardware)), hardware.levels[0].alignment
    for operand in work.main.operands if not work.main.has_loops else ():
        far = [access for access in operand.accesses if access.size > near]
        packing, element = tiling.packing.get(operand), packed.get(operand.value)
        if not far or operand.is_target or packing is Packing.EACH_TILE:
            continue
        if element and has_panels(operand, work.parallel, tiling.registers):
            *rows, column = element.indices
            yield Prefetch(element.buffer, (*rows, column + _PANEL_LEAD // element.type.bytes))
            continue
        for access in [access_of(element, work.main.generic.axes, {})] if element else far:
            if not find(access.element.indices, Load) and (
                moves := _lead(access, work, tiling, line)
            ):
                yield Prefetch(access.buffer, substitute(access.element.indices, moves))


def _lead(access: Access, work: Work, tiling: Tiling, line: int) -> dict[Index, Expr] | None:
    """The axes of an element that will be needed soon, in terms of those of the present one."""
    registers, width = tiling.registers, access.buffer.type.bytes
    count, length = access.runs(tiling.sizes)
    vector = registers.vector
    if vector and access.step(vector) in (1, 2):
        if work.accumulates and vector in work.parallel:
            rows, _ = access.runs({axis: tiling.sizes[axis] for axis in work.serial})
            return {vector: vector + registers.step(vector)} if rows > STREAMS else None
        # Short runs end before the prefetcher has found them, so ask for a later run.
        for axis, step in access.steps.items() if count > STREAMS and length < _LONG_RUN else ():
            if step and abs(step) * width > length and tiling.sizes[axis] > registers.step(axis):
                return {axis: axis + max(registers.step(axis), -(-_ROW_LEAD // length))}
    elif work.accumulates and access.step(vector) == 0:
        # While a register tile walks along its rows, fetch the next tile's, a line at each step.
        along, per_line = tiling.serial[-1], max(1, line // width)
        rows_ = [axis for axis in work.parallel if registers.step(axis) > 1 and access.step(axis)]
        if access.step(along) == 1 and len(rows_) == 1:
            row, step = rows_[0], registers.step(rows_[0])
            following = (row // step + 1) * step + along % min(
                per_line, 1 << (step - 1).bit_length()
            )
            return {row: following, along: along // per_line * per_line}
    return None
