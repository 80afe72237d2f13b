"""The vector axes and register tiles worth considering for a group."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import permutations

from kachel.hardware import Hardware
from kachel.ir.expr import Expr, Index, ceil_div
from kachel.ir.kernel import Load, Store
from kachel.ir.nodes import find, names_in
from kachel.ir.program import For
from kachel.ir.types import Type
from kachel.lowering.analysis.channels import channel_axis, spread_of, stays_interleaved
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.analysis.operands import (
    Extents,
    arrays_in,
    instructions,
)
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.cpu.cost.interleaved_streams import is_read_in_order
from kachel.lowering.cpu.cost.machine import PAGE, exceeds_caches
from kachel.lowering.cpu.cost.parameters import COSTS, threshold
from kachel.lowering.cpu.cost.register_tile import SHORT_SUM, RegisterTile, cycles, live_totals

_MAX_ROWS = 16
_MAX_UNROLLED_TAPS = 9
_MAX_ARITHMETIC = 256
"""In one unrolled step, to keep code small."""
_ARITHMETIC_PER_SPILL = 6
_STENCIL_ROWS = 3
_JAMMED_ROWS = 4
_MIN_JAMMED_STEPS = 16
"""Along an axis of unknown length, whose last step is masked and so slow."""
_MAX_WIDTHS = 3
_MAX_TRANSPOSED = 16
_WHILE_LANES = 16
"""A `while` loop is one chain of latencies, so it runs on several vectors at once."""


def best_tiles(work: GroupProfile, hardware: Hardware) -> list[tuple[float, RegisterTile]]:
    """For each possible vector axis, the cheapest tiles and their cycles. The cheapest comes first.

    Tiles of other widths that cost about the same are kept, as they may need less from memory.
    """
    best = []
    for vector in _vector_axes(work):
        widths: dict[int, tuple[float, float, RegisterTile]] = {}
        for tile in _candidates(work, vector, hardware):
            cost = hardware.chooser.estimate(cycles(work, tile, work.extents, hardware))
            packed = (o for o in work.main.operands if o.arithmetic and tile.reuses(o, work))
            in_copies = sum([o.arithmetic * o.count(work.extents) for o in packed]) / tile.lanes
            total = cost + in_copies / hardware.vector.fma_units
            if tile.width not in widths or total < widths[tile.width][0]:
                widths[tile.width] = total, cost, tile
        ranked = sorted(widths.values(), key=lambda item: item[0])[:_MAX_WIDTHS]
        limit = COSTS.near_tie * ranked[0][0]
        best += [(cost, tile) for total, cost, tile in ranked if total <= limit]
    return sorted(best, key=lambda item: item[0])


def every_tile(work: GroupProfile, hardware: Hardware) -> Iterator[RegisterTile]:
    for vector in _vector_axes(work):
        yield from _candidates(work, vector, hardware)


def _vector_axes(work: GroupProfile) -> list[Index | None]:
    if work.main.generic.schedule:
        return [*work.parallel]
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
            yield RegisterTile(None, 1, {work.parallel[-1]: _JAMMED_ROWS})  # To hide latency.
        return
    if pinned := work.main.generic.schedule:
        lanes = min(pinned.lanes, max(1, hardware.vector.bytes // _lane_bytes(work)))
        yield RegisterTile(vector, lanes, {vector: pinned.lanes // lanes}, is_jammed=True)
        return
    enough = 1 << (vector.stop.interval[1] - 1).bit_length()
    lanes = max(2, min(hardware.vector.bytes // _lane_bytes(work), enough))
    vectors = ceil_div(extents[vector], lanes)
    rows = [a for a in work.parallel if a is not vector and a not in fixed and extents[a] > 1]
    if vectors >= _JAMMED_ROWS and any(
        is_read_in_order(o.access, work) for o in work.main.operands
    ):
        rows = []  # A panel has enough results to hide their latency, and is best read alone.
    is_local = not work.serial or (work.accumulates and trips(work.serial) <= SHORT_SUM)
    is_local &= vector in work.parallel and work.main.repeats == 1 and not work.main.has_dots
    is_local &= not _is_outer_product(work)
    channel, packed = channel_axis(work, vector), _packed_vectors(work, vector)
    if any(loop.running for loop in find(work.main.generic.body, For)) and not fixed:
        count = min(1 << vectors.bit_length() - 1, max(2, _WHILE_LANES // lanes))
        yield RegisterTile(vector, lanes, {vector: count}, is_jammed=True)
    elif is_local and (channel or packed > 1 or _lane_bytes(work) < 4):
        yield from _pixel_tiles(work, RegisterTile(vector, lanes, fixed), channel, rows, hardware)
    elif packed > 1 and not work.parallel and not fixed:
        yield RegisterTile(
            vector, lanes, {vector: min(packed, vectors)}, is_jammed=vectors >= packed
        )
    elif not fixed and (axis := _invariant_axis(work, vector, rows, hardware)):
        yield RegisterTile(vector, lanes, {vector: 1, axis: min(_JAMMED_ROWS, extents[axis])})
    elif not fixed and (count := _jammed_vectors(work, vector, vectors)) > 1:
        yield RegisterTile(vector, lanes, {vector: count}, is_jammed=True)
    elif fixed or not work.accumulates:
        for counts in _pointwise_counts(work, vector, lanes, rows, hardware):
            yield RegisterTile(vector, lanes, {**fixed, **counts})
    else:
        free = max(1, (hardware.vector.registers - 2) // live_totals(work, work.main))
        most = min(free, _MAX_ARITHMETIC * work.main.repeats // (work.main.arithmetic or 1))
        for count in sorted({min(count, vectors, most or 1) for count in (1, 2, 3, 4, 5, 6, 8)}):
            max_rows = min(_MAX_ROWS, max(1, (most - count + 1) // count))
            for counts in _row_counts(rows, extents, max_rows, 4 * (vector in work.serial)):
                for taps in _tap_counts(work, vector, {**counts, vector: count}):
                    yield RegisterTile(vector, lanes, {**counts, vector: count, **taps})


def _is_outer_product(work: GroupProfile) -> bool:
    """Whether each of many steps combines values of rows with values of columns."""
    terms = [o for o in work.main.operands if not o.axes.isdisjoint(work.serial)]
    is_whole = any(o.has_window or o.axes.issuperset(work.parallel) for o in terms)
    return len(terms) > 1 and not is_whole and trips(work.serial) > _MAX_UNROLLED_TAPS


@lru_cache(maxsize=4)
def _lane_bytes(work: GroupProfile) -> int:
    """The width of the main part's arithmetic, which sets the number of lanes."""
    body = work.main.generic.body
    values: list[Expr] = [store.target for store in find(body, Store)]
    if not all(value.type.is_narrow_integer for value in values):
        return work.element_bytes
    if not work.accumulates:
        values += (e for e in find(body, Expr) if e.type is not Type.INDEX and arrays_in(e))
    return min(max([value.type.bytes for value in values], default=8), work.element_bytes)


def _packed_vectors(work: GroupProfile, vector: Index) -> int:
    """How many vectors of the arithmetic make one of its narrowest array. With gathers, two."""
    accesses = [a for operand in work.operands for a in operand.accesses if a.step(vector) != 0]
    sizes = [a.buffer.type.bytes for a in accesses if a.buffer.type.is_narrow_integer]
    most = 2 if any(spread_of(a, vector) is None for a in accesses) else _lane_bytes(work)
    return min(most, max(1, _lane_bytes(work) // min(sizes))) if sizes else 1


def _pixel_tiles(
    work: GroupProfile,
    one: RegisterTile,
    channel: Index | None,
    rows: list[Index],
    hardware: Hardware,
) -> Iterator[RegisterTile]:
    """For narrow or interleaved data. Channels and taps are unrolled, and vectors are jammed.

    `one` has a single vector. Packing several into one takes fewer shuffles than packing each.
    """
    vector, extents, counts = one.vector, work.extents, dict(one.counts)
    assert vector
    taps = [axis for axis in work.serial if not axis.stop.names]
    counts |= {axis: extents[axis] for axis in taps if work.may_unroll(frozenset(taps))}
    counts |= {channel: extents[channel]} if channel else {}
    if channel and stays_interleaved(work, vector, channel):
        one = replace(one, channel=channel)
    size = sum(part.arithmetic for part in work.parts) * (extents[channel] if channel else 1)
    count = min(_packed_vectors(work, vector), ceil_div(extents[vector], one.lanes))
    count = min(count, 4 if size <= _MAX_ARITHMETIC // 8 else 2)
    yield replace(one, counts={**counts, vector: count}, is_jammed=count.bit_count() == 1)
    for axis in rows if not work.serial else ():
        if axis is not channel and any(
            o.is_target and o.access.step(axis) == 1 for o in work.operands
        ):
            side = min(one.lanes, _MAX_TRANSPOSED)
            yield RegisterTile(vector, side, {**counts, vector: 1, axis: min(side, extents[axis])})


def _invariant_axis(
    work: GroupProfile, vector: Index, rows: list[Index], hardware: Hardware
) -> Index | None:
    """An axis to unroll and jam, as much arithmetic is invariant in it: a warp's channels, say."""
    if work.serial or work.main.repeats > 1:
        return None
    parts = [e for e in find([p.generic.body for p in work.parts], Expr) if vector in e.names]
    parts = [e for e in parts if e.type is not Type.INDEX or find(e, Load)]  # The others fold.
    shared = {axis: sum(instructions(e) for e in parts if axis not in e.names) for axis in rows}
    best = max(rows, key=shared.__getitem__, default=None)
    if not best or shared[best] < threshold("min_invariant_arithmetic", hardware):
        return None
    own = sum(map(instructions, parts)) - shared[best]
    return best if own <= min(2 * shared[best], _MAX_ARITHMETIC // _JAMMED_ROWS) else None


def _jammed_vectors(work: GroupProfile, vector: Index, vectors: int) -> int:
    """How many vectors to interleave, so that a long dependence chain does not stall the core."""
    parts = [work.main] if work.serial else work.parts
    size = sum(part.arithmetic for part in parts)
    if (work.serial and not work.accumulates) or any(part.repeats != 1 for part in work.parts):
        return 1
    operands = (operand for part in parts for operand in part.operands)
    is_dense = all(a.step(vector) in (0, 1) for operand in operands for a in operand.accesses)
    most = vectors // _MIN_JAMMED_STEPS if vector.stop.names else vectors
    counts = (count for count in (4, 2) if count <= most and count * size <= _MAX_ARITHMETIC)
    return next(counts, 1) if is_dense and size >= COSTS.long_chain else 1


def _pointwise_counts(
    work: GroupProfile, vector: Index, lanes: int, rows: list[Index], hardware: Hardware
) -> Iterator[dict[Index, int]]:
    """With no accumulators, unrolling hides a loop's latency, shares loads or transposes stores."""
    vectors = ceil_div(work.extents[vector], lanes)
    size = sum(part.arithmetic // part.repeats + 1 for part in work.parts)
    chain = work.main.arithmetic * work.density * trips(work.unrolled.intersection(work.serial))
    is_long = bool(work.serial) and COSTS.long_chain <= chain <= _MAX_ARITHMETIC // 4
    yield {vector: 2 if is_long and vectors >= _MIN_JAMMED_STEPS else 1}
    if work.main.repeats > 1:
        ranges = names_in([loop.index for loop in find(work.main.generic.body, For)])
        even = [axis for axis in rows if axis not in ranges]  # Others could not share their loops.
        # Scalars that spill cost little beside much arithmetic.
        fitting = (hardware.vector.registers - 4) // max(1, work.main.carried)
        most = 8 if size >= _ARITHMETIC_PER_SPILL * work.main.carried else min(8, max(2, fitting))
        for count in (n for n in (2, 4, most) if n <= most and n * size <= 2 * _MAX_ARITHMETIC):
            yield {vector: min(count, vectors)}
            if (more := count // vectors) > 1:
                yield from ({vector: vectors, axis: min(more, work.extents[axis])} for axis in even)
    if not work.serial and 2 * _STENCIL_ROWS * size <= _MAX_ARITHMETIC:
        for axis in rows:
            if _rows_share_loads(work, axis, hardware):
                count = 2 if size < COSTS.long_chain else 1  # More would spill the shared loads.
                yield {vector: min(vectors, count), axis: min(_STENCIL_ROWS, work.extents[axis])}
    for axis in rows if not work.serial or work.accumulates else ():
        for target in (o for o in work.operands if o.is_target and o.access.step(axis) == 1):
            # A transpose reads whole lines: the second half would be evicted before its turn.
            is_uncached = exceeds_caches(target.access, hardware) and not work.serial
            has_halves = hardware.vector.bytes < hardware.levels[0].alignment
            count = min(vectors, 2) if is_uncached and has_halves else 1
            yield {vector: count, axis: min(lanes, work.extents[axis])}


def _rows_share_loads(work: GroupProfile, axis: Index, hardware: Hardware) -> bool:
    """Uncached rows must also be a page apart, as a prefetcher follows only one in a page."""
    large = (o.access for o in work.operands if exceeds_caches(o.access, hardware))
    are_apart = all(access.stride(axis) * access.buffer.type.bytes >= PAGE for access in large)
    return are_apart and work.main.repeats == 1 and work.main.fresh_share(axis, _STENCIL_ROWS) < 1


def _row_counts(
    rows: list[Index], extents: Extents, limit: int, side: int
) -> Iterator[dict[Index, int]]:
    """Unroll factors for up to `limit` rows, on one axis or two. `side` is a width to try too."""

    def even(axis: Index, most: int) -> int:
        return ceil_div(extents[axis], ceil_div(extents[axis], most))

    yield {}
    for axis in rows:
        limits = {limit, max(1, limit - 1), max(1, limit // 2), max(1, limit // 3)}
        for count in sorted({min(limit, extents[axis]), *(even(axis, most) for most in limits)}):
            yield {axis: count}
    for inner, outer in permutations(rows, 2):
        for count in {extents[inner], min(side, extents[inner])}:
            if 1 < count <= limit // 2:
                yield {outer: even(outer, limit // count), inner: count}


def _tap_counts(work: GroupProfile, vector: Index, counts: Extents) -> Iterator[dict[Index, int]]:
    """Unroll factors for the taps of a sliding window, so that adjacent rows share loads."""
    yield {}
    if vector in work.serial:
        return
    short = [a for a in work.serial if not a.stop.names and work.extents[a] <= _MAX_UNROLLED_TAPS]
    choices, rows = [short], counts.keys() - {vector}
    taps = math.prod(work.extents[axis] for axis in short)
    if len(short) < len(work.serial) or taps > _MAX_UNROLLED_TAPS:
        windows = (c for o in work.main.operands if vector in o.axes for c in o.coordinates)
        choices = [[a for a in short if a in window] for window in windows if window.keys() & rows]
    elif math.prod(counts.values()) > _MAX_ROWS // 2:
        return  # Do not unroll the taps: there are too few FMAs for each load to hide its latency.
    for axes in choices:
        if axes and work.may_unroll(frozenset(axes)):
            yield {axis: work.extents[axis] for axis in axes}
