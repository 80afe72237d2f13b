"""The vector axes and register tiles worth considering for a group."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import permutations

from kachel.hardware import Hardware
from kachel.ir.expr import Expr, Index, ceil_div
from kachel.ir.nodes import find
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.operands import Extents, instructions
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.cpu.cost.machine import PAGE
from kachel.lowering.cpu.cost.register_tile import RegisterTile, cycles

_MAX_ROWS = 16
_MAX_UNROLLED_TAPS = 9
_MAX_ARITHMETIC = 256
"""In one unrolled step, to keep code small."""
_LONG_CHAIN = 16
_STENCIL_ROWS = 3
_SHARING_ROWS = 4
_ARITHMETIC_WORTH_SHARING = 12


def best_tiles(work: GroupProfile, hardware: Hardware) -> list[tuple[float, RegisterTile]]:
    """For each possible vector axis, the cheapest tiles and their cycles. The cheapest comes first.

    Tiles of other widths that cost about the same are kept, as they may need less from memory.
    """
    best = []
    for vector in _vector_axes(work):
        widths: dict[int, tuple[float, float, RegisterTile]] = {}
        for tile in _candidates(work, vector, hardware):
            cost = cycles(work, tile, work.extents, hardware)
            total = cost + _computed_ahead(work, tile) / hardware.vector.fma_units
            if tile.width not in widths or total < widths[tile.width][0]:
                widths[tile.width] = total, cost, tile
        ranked = sorted(widths.values(), key=lambda item: item[0])[:3]
        best += [(cost, tile) for total, cost, tile in ranked if total <= 1.03 * ranked[0][0]]
    return sorted(best, key=lambda item: item[0])


def _computed_ahead(work: GroupProfile, tile: RegisterTile) -> float:
    """The instructions that a tile leaves to the copies of its operands."""
    packed = (o for o in work.main.operands if o.arithmetic and tile.reuses(o, work))
    return sum([o.arithmetic * o.count(work.extents) for o in packed]) / tile.lanes


def every_tile(work: GroupProfile, hardware: Hardware) -> Iterator[RegisterTile]:
    for vector in _vector_axes(work):
        yield from _candidates(work, vector, hardware)


def _vector_axes(work: GroupProfile) -> list[Index | None]:
    axes = () if work.obstacle else work.parallel + work.serial * work.regroups
    return [*(axis for axis in reversed(axes) if axis not in work.unrolled), None]


def _candidates(
    work: GroupProfile, vector: Index | None, hardware: Hardware
) -> Iterator[RegisterTile]:
    extents = work.extents
    fixed = {axis: extents[axis] for axis in extents if axis in work.unrolled}
    if vector is None:
        yield RegisterTile(None, 1, fixed)
        if work.main.repeats > 1 and not work.obstacle and not work.serial and not fixed:
            yield RegisterTile(None, 1, {work.parallel[-1]: 4})  # It hides a loop's latency.
        return
    enough = 1 << (vector.stop.interval[1] - 1).bit_length()
    lanes = max(2, min(hardware.vector.bytes // work.element_bytes, enough))
    vectors = ceil_div(extents[vector], lanes)
    rows = [a for a in work.parallel if a is not vector and a not in fixed and extents[a] > 1]
    if not fixed and (axis := _shares_arithmetic(work, vector, rows)):
        yield RegisterTile(vector, lanes, {vector: 1, axis: min(_SHARING_ROWS, extents[axis])})
        return
    if not fixed and (count := _in_step(work, vector, vectors)) > 1:
        yield RegisterTile(vector, lanes, {vector: count}, in_step=True)
        return
    if fixed or not work.accumulates:
        for counts in _plain_counts(work, vector, vectors, lanes, rows, hardware):
            yield RegisterTile(vector, lanes, {**fixed, **counts})
        return
    most = max(
        1, min(hardware.vector.registers - 2, _MAX_ARITHMETIC // (work.main.arithmetic or 1))
    )
    for count in sorted({min(count, vectors, most) for count in (1, 2, 3, 4, 5, 6, 8)}):
        room = min(_MAX_ROWS, max(1, (most - count + 1) // count))
        for counts in _row_counts(rows, extents, room, 4 * (vector in work.serial)):
            for taps in _tap_counts(work, vector, {**counts, vector: count}):
                yield RegisterTile(vector, lanes, {**counts, vector: count, **taps})


def _shares_arithmetic(work: GroupProfile, vector: Index, rows: list[Index]) -> Index | None:
    """An axis that leaves much of the lanes' work unchanged, as channels do an image's warp."""
    if work.serial or work.main.repeats > 1:
        return None
    parts = [e for e in find([p.generic.body for p in work.parts], Expr) if vector in e.names]
    shared = {axis: sum(instructions(e) for e in parts if axis not in e.names) for axis in rows}
    best = max(rows, key=shared.__getitem__, default=None)
    if not best or shared[best] < _ARITHMETIC_WORTH_SHARING:
        return None
    own = sum(map(instructions, parts)) - shared[best]
    return best if own <= min(2 * shared[best], _MAX_ARITHMETIC // _SHARING_ROWS) else None


def _in_step(work: GroupProfile, vector: Index, vectors: int) -> int:
    """A long chain of arithmetic fills a CPU's queues, unless several vectors go in step."""
    parts = [work.main] if work.serial else work.parts
    size = sum(part.arithmetic for part in parts)
    is_plain = all(part.repeats == 1 for part in work.parts) and (
        work.accumulates or not work.serial
    )
    operands = (operand for part in parts for operand in part.operands)
    is_dense = all(a.step(vector) in (0, 1) for operand in operands for a in operand.accesses)
    counts = (count for count in (4, 2) if count <= vectors and count * size <= _MAX_ARITHMETIC)
    return next(counts, 1) if is_plain and is_dense and size >= _LONG_CHAIN else 1


def _plain_counts(
    work: GroupProfile,
    vector: Index,
    vectors: int,
    lanes: int,
    rows: list[Index],
    hardware: Hardware,
) -> Iterator[dict[Index, int]]:
    """With no sums to hold, unrolling hides a loop's latency, shares loads or transposes stores."""
    yield {vector: 1}
    size = sum(part.arithmetic // part.repeats + 1 for part in work.parts)
    if work.main.repeats > 1 and size < 16:
        yield from ({vector: count} for count in sorted({min(4, vectors), min(8, vectors)}))
    if not work.serial and 2 * _STENCIL_ROWS * size <= _MAX_ARITHMETIC:
        for axis in rows:
            if _shares_loads(work, axis, hardware):
                yield {vector: min(vectors, 2), axis: min(_STENCIL_ROWS, work.extents[axis])}
    for axis in rows if not work.serial or work.accumulates else ():
        for target in (o for o in work.operands if o.is_target and o.access.step(axis) == 1):
            # Loops follow a result, so the other half of a source's line would be needed too late.
            is_far = target.access.size > budget(hardware.levels[-1]) and not work.serial
            has_halves = hardware.vector.bytes < hardware.levels[0].alignment
            count = min(vectors, 2) if is_far and has_halves else 1
            yield {vector: count, axis: min(lanes, work.extents[axis])}


def _shares_loads(work: GroupProfile, axis: Index, hardware: Hardware) -> bool:
    """Whether the rows of a stencil do, and are not far ones in a page, as no prefetcher likes."""
    far = (o.access for o in work.operands if o.access.size > budget(home_level(hardware)))
    are_apart = all(access.stride(axis) * access.buffer.type.bytes >= PAGE for access in far)
    return are_apart and work.main.repeats == 1 and work.main.fresh_share(axis, _STENCIL_ROWS) < 1


def _row_counts(
    rows: list[Index], extents: Extents, room: int, side: int
) -> Iterator[dict[Index, int]]:
    """Ways to spend `room` rows of registers. `side` asks for tiles about that wide as well."""

    def even(axis: Index, most: int) -> int:
        return ceil_div(extents[axis], ceil_div(extents[axis], most))

    yield {}
    for axis in rows:
        limits = {room, max(1, room - 1), max(1, room // 2), max(1, room // 3)}
        for count in sorted({min(room, extents[axis]), *(even(axis, most) for most in limits)}):
            yield {axis: count}
    for inner, outer in permutations(rows, 2):
        for count in {extents[inner], min(side, extents[inner])}:
            if 1 < count <= room // 2:
                yield {outer: even(outer, room // count), inner: count}


def _tap_counts(work: GroupProfile, vector: Index, counts: Extents) -> Iterator[dict[Index, int]]:
    """Unrolling the short axis of a window lets neighbouring rows share their loads."""
    yield {}
    if vector in work.serial:
        return
    short = [a for a in work.serial if not a.stop.names and work.extents[a] <= _MAX_UNROLLED_TAPS]
    choices, rows = [short], counts.keys() - {vector}
    if (
        len(short) < len(work.serial)
        or math.prod(map(work.extents.__getitem__, short)) > _MAX_UNROLLED_TAPS
    ):
        windows = (c for o in work.main.operands if vector in o.axes for c in o.coordinates)
        choices = [[a for a in short if a in window] for window in windows if window.keys() & rows]
    elif math.prod(counts.values()) > _MAX_ROWS // 2:
        return  # So little arithmetic cannot hide that many streams.
    for axes in choices:
        if axes and work.may_unroll(frozenset(axes)):
            yield {axis: work.extents[axis] for axis in axes}
