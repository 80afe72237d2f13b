"""Choose the vector axis and the register tile of a group."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations, product

from kachel.dialect.kernel import Alloc, Generic, Schedule
from kachel.dsl.expr import Index
from kachel.dsl.nodes import find
from kachel.dsl.program import Role
from kachel.hardware import Hardware
from kachel.lowering.work import Access, Extents, Operand, Part, Work

LONGEST_SHUFFLED_STEP = 8
"""Up to this stride, a vector is loaded whole and shuffled rather than gathered."""

PAGE = 4096
"""Addresses this far apart compete for the ways of one set of the nearest cache."""

WAYS = 8

_ADDRESS_REGISTERS = 8
_MOST_ROWS = 16
_MOST_UNROLLED_TAPS = 9
_MOST_ARITHMETIC = 256


@dataclass(frozen=True)
class RegisterTile:
    vector: Index | None
    lanes: int
    counts: dict[Index, int]
    """The unrolling of each axis: in vectors along the vector axis."""

    def step(self, axis: Index) -> int:
        return self.counts.get(axis, 1) * (self.lanes if axis is self.vector else 1)

    def schedule(self, generic: Generic) -> Schedule:
        steps = tuple(map(self.step, generic.axes))
        if self.vector not in generic.axes:
            return Schedule(steps)
        return Schedule(steps, generic.axes.index(self.vector), self.lanes)

    def __str__(self) -> str:
        axes = [*(axis for axis in self.counts if axis is not self.vector), self.vector]
        shown = [f"{axis.label}={self.step(axis)}" for axis in axes if axis and self.step(axis) > 1]
        return " x ".join(shown) or "1"


def best_tiles(work: Work, hardware: Hardware) -> list[tuple[float, RegisterTile]]:
    """For each possible vector axis, the cheapest tiles and their cycles. The cheapest comes first.

    Tiles of other widths that cost about the same are kept, as they may need less from memory.
    """
    best = []
    for vector in _vector_axes(work):
        widths: dict[int, tuple[float, RegisterTile]] = {}
        for tile in _candidates(work, vector, hardware):
            cost, width = (
                cycles(work, tile, work.extents, hardware),
                tile.step(vector) if vector else 1,
            )
            if width not in widths or cost < widths[width][0]:
                widths[width] = cost, tile
        ranked = sorted(widths.values(), key=lambda item: item[0])[:3]
        best += [item for item in ranked if item[0] <= 1.03 * ranked[0][0]]
    return sorted(best, key=lambda item: item[0])


def obstacle(work: Work) -> str | None:
    """Why a group cannot be vectorised."""
    if any(alloc.buffer.shape for p in work.parts for alloc in find(p.generic.body, Alloc)):
        return "it declares a buffer for each element"
    if not work.parallel and not work.regroups:
        return "its updates must run in input order"
    return None


def _vector_axes(work: Work) -> list[Index | None]:
    if obstacle(work):
        return [None]
    axes = work.parallel + work.serial * work.regroups
    return [*(axis for axis in reversed(axes) if axis not in work.unrolled), None]


def _candidates(work: Work, vector: Index | None, hardware: Hardware) -> Iterator[RegisterTile]:
    extents, registers = work.extents, hardware.vector.registers
    fixed = {axis: extents[axis] for axis in extents if axis in work.unrolled}
    if vector is None:
        yield RegisterTile(None, 1, fixed)
        return
    lanes = max(2, hardware.vector.bytes // work.element_bytes)
    lanes = min(lanes, max(2, 1 << (vector.stop.interval[1] - 1).bit_length()))
    vectors = -(-extents[vector] // lanes)
    rows = [a for a in work.parallel if a is not vector and a not in fixed and extents[a] > 1]
    targets = [a for p in work.parts for o in p.operands if o.is_target for a in o.accesses[:1]]
    size = sum(part.arithmetic // max(1, _weight(part)) + 1 for part in work.parts)
    if not work.accumulates or fixed:
        longest = 4 if work.main.has_loops and size < 16 else 1
        for count in {1, min(longest, vectors)}:
            yield RegisterTile(vector, lanes, {**fixed, vector: count})
        for axis in rows if not work.serial or work.accumulates else ():
            if any(access.step(axis) == 1 for access in targets):
                yield RegisterTile(vector, lanes, {**fixed, axis: min(lanes, extents[axis])})
        return
    most = max(1, min(registers - 2, _MOST_ARITHMETIC // (work.main.arithmetic or 1)))
    for count in sorted({min(count, vectors, most) for count in (1, 2, 3, 4, 5, 6, 8)}):
        room = min(_MOST_ROWS, max(1, (most - count + 1) // count))
        for counts in _row_counts(rows, extents, room, 4 * (vector in work.serial)):
            for taps in _tap_counts(work, vector, counts):
                yield RegisterTile(vector, lanes, {**counts, vector: count, **taps})


def _weight(part: Part) -> int:
    return max((operand.weight for operand in part.operands), default=1)


def _row_counts(
    rows: list[Index], extents: Extents, room: int, side: int
) -> Iterator[dict[Index, int]]:
    """Ways to spend `room` rows of registers. `side` asks for tiles about that wide as well."""

    def even(axis: Index, most: int) -> int:
        return -(-extents[axis] // -(-extents[axis] // most))

    yield {}
    for axis in rows:
        limits = {room, max(1, room - 1), max(1, room // 2), max(1, room // 3)}
        for count in sorted({min(room, extents[axis]), *(even(axis, most) for most in limits)}):
            yield {axis: count}
    for inner, outer in permutations(rows, 2):
        for count in {extents[inner], min(side, extents[inner])}:
            if 1 < count <= room // 2:
                yield {outer: even(outer, room // count), inner: count}


def _tap_counts(work: Work, vector: Index, counts: Extents) -> Iterator[dict[Index, int]]:
    """Unrolling the short axis of a window lets neighbouring rows share their loads."""
    yield {}
    short = [a for a in work.serial if not a.stop.names and work.extents[a] <= _MOST_UNROLLED_TAPS]
    if vector in work.serial:
        return
    if (
        len(short) == len(work.serial)
        and math.prod(work.extents[a] for a in short) <= _MOST_UNROLLED_TAPS
    ):
        yield {axis: work.extents[axis] for axis in short}
    elif work.regroups:
        for operand in work.main.operands:
            for window in operand.coordinates or () if vector in operand.axes else ():
                if any(axis in counts for axis in window):
                    yield {axis: work.extents[axis] for axis in short if axis in window}


def must_stage(operand: Operand, vector: Index | None) -> bool:
    """Whether using an operand where it lies would take more than a plain load."""
    scattered = any(access.step(vector) not in (0, 1) for access in operand.accesses)
    return operand.arithmetic > 0 or scattered


def is_reused(operand: Operand, work: Work, tile: RegisterTile) -> bool:
    """Whether its values are loaded again and again, so that a copy may pay."""
    if operand.coordinates is None:
        return False
    others = (axis for axis in work.main.generic.axes if axis not in operand.axes)
    return operand.has_window or any(work.extents[axis] > tile.step(axis) for axis in others)


def cycles(work: Work, tile: RegisterTile, extents: Extents, hardware: Hardware) -> float:
    """One core's time for a box if its data are near, and reused operands have been staged."""
    total = 0.0
    horizontal = tile.vector in work.serial
    staged = {o for o in work.main.operands if is_reused(o, work, tile)}
    for part in work.parts:
        if horizontal and part is not work.main:
            total += (
                (part.arithmetic + 1) * math.prod(extents[a] for a in work.parallel) / tile.lanes
            )
            continue
        serial = part.generic.serial
        repeats = math.prod([-(-extents[axis] // tile.step(axis)) for axis in serial])
        others = math.prod([extents[a] for a in work.parallel if tile.step(a) == 1])
        taps = {axis: tile.counts[axis] for axis in serial if axis in tile.counts}
        for times, counts in _pieces(work, tile, extents):
            inner, once = _step_cycles(part, tile, {**counts, **taps}, staged, work, hardware)
            total += others * times * (repeats * inner + once)
    return total


def _pieces(
    work: Work, tile: RegisterTile, extents: Extents
) -> Iterator[tuple[int, dict[Index, int]]]:
    """The whole and the partial tiles that cover a box: how many of each, and their counts."""
    axes = [axis for axis in work.parallel if tile.step(axis) > 1]
    choices = []
    for axis in axes:
        whole, rest = divmod(extents[axis], tile.step(axis))
        partial = -(-rest // tile.lanes) if axis is tile.vector else rest
        choices.append(
            [(whole, tile.counts.get(axis, 1))] * bool(whole) + [(1, partial)] * bool(rest)
        )
    for choice in product(*choices):
        yield (
            math.prod([n for n, _ in choice]),
            {a: c for a, (_, c) in zip(axes, choice, strict=True)},
        )


def _step_cycles(
    part: Part,
    tile: RegisterTile,
    counts: Extents,
    staged: set[Operand],
    work: Work,
    hardware: Hardware,
) -> tuple[float, float]:
    """The cycles of one step along the serial axes, and those spent once for the tile."""
    unit, vector, serial = hardware.vector, tile.vector, part.generic.serial
    instances = math.prod(counts.values())
    results = math.prod([n for axis, n in counts.items() if axis not in serial or axis is vector])
    arithmetic = part.arithmetic * instances * (work.density if serial else 1)
    loads = once = streamed = 0.0
    kept = []
    for operand in part.operands:
        count = _distinct(operand, counts, vector) * operand.weight
        cost = sum(
            _access_cost(a, operand, tile, counts, operand in staged) for a in operand.accesses
        )
        if serial and operand.axes.isdisjoint(serial) and operand.weight == 1:
            once += count * cost / unit.loads
            continue
        if operand in staged:
            cost = min(cost, _access_cost(operand.accesses[0], operand, tile, counts, True))
        else:
            arithmetic += count * operand.arithmetic
        if serial and operand.accesses and not _is_rearranged(operand, staged, vector):
            cost *= max(1, crowding(operand.accesses[0], counts) / WAYS)
        loads += count * cost
        if serial and not _is_rearranged(operand, staged, vector):
            # Each gathered row takes a check, and a register for its address.
            rows = math.prod([n for a, n in counts.items() if _is_gathered(operand, a)])
            once += 6 * rows * (rows > 1)
            loads += 2 * max(0, rows - _ADDRESS_REGISTERS)
        streamed += count * (vector in operand.axes) / (3 if operand.has_window else 1)
        kept.append(count if count < instances else 0)
    latency = 0.0
    if serial or part.has_loops:
        latency = unit.fma_latency * _weight(part) * instances / results * (not work.unrolled)
    if serial and work.accumulates:
        if instances == results:
            needed = results + sum(kept) - max(kept, default=0) + 1 + (part.arithmetic > 1)
        else:
            needed = 2 * results + 2
        loads += 4 * max(0, needed - unit.registers) * instances / results
        once += 8 * (not work.unrolled) + (
            results + 8 * results / counts.get(vector, 1) if vector in serial else 0
        )
    second = hardware.levels[min(1, len(hardware.levels) - 1)]
    limits = (
        arithmetic / unit.fma_units,
        loads / unit.loads,
        1.5 * streamed * unit.bytes / second.rate,
    )
    return max(*limits, latency) + 0.06 * (limits[1] + limits[2]) + 0.3, once


def _is_rearranged(operand: Operand, staged: set[Operand], vector: Index | None) -> bool:
    return operand in staged and must_stage(operand, vector)


def _is_gathered(operand: Operand, axis: Index) -> bool:
    return any(access.step(axis) is None for access in operand.accesses)


def crowding(access: Access, counts: Extents) -> float:
    """How many of the rows that one step reads fall into the same set of the cache."""
    share = 1.0
    for axis, count in counts.items():
        if count > 1 and abs(step := access.step(axis) or 0) > 1:
            share *= max(1, count * math.gcd(step * access.buffer.type.bytes, PAGE) / PAGE)
    return share


def _distinct(operand: Operand, counts: Extents, vector: Index | None) -> int:
    """How many different registers an operand fills in one step."""
    if not operand.has_window:
        return operand.count(counts)
    total = 1
    for coordinate in operand.coordinates or ():
        every = math.prod([counts.get(axis, 1) for axis in coordinate])
        shared = 1 + sum([abs(step) * (counts.get(a, 1) - 1) for a, step in coordinate.items()])
        total *= every if vector in coordinate else min(every, shared)
    return total


def _access_cost(
    access: Access, operand: Operand, tile: RegisterTile, counts: Extents, staged: bool
) -> float:
    """In plain loads."""
    step, lanes = access.step(tile.vector), tile.lanes
    if staged and tile.vector in operand.axes:
        window = next(c for c in operand.coordinates or () if tile.vector in c)
        if len(window) == 1:
            return 1
        step = window[tile.vector]
    if step == 0:
        return (
            2 * lanes if operand.is_target and counts.get(tile.vector) and operand.weight > 1 else 1
        )
    if step == 1:
        is_aligned = access.buffer.role is Role.LOCAL
        return (1 if is_aligned else 1.7) * (1.5 if operand.is_target else 1)
    if not operand.is_target:
        return 2.5 * abs(step) if step and abs(step) <= LONGEST_SHUFFLED_STEP else 2.5 * lanes
    width = max((min(n, lanes) for a, n in counts.items() if access.step(a) == 1), default=1)
    if step is None or width == 1:
        return 4 * lanes
    padded = 1 << (width - 1).bit_length()
    evicted = width < lanes and crowding(access, {tile.vector: tile.step(tile.vector)}) > WAYS
    return (padded * math.log2(padded) + (24 if evicted else 4) * lanes) / width
