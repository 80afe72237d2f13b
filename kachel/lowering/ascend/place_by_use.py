"""Put the buffers that a program declares in the scratchpads that suit their use."""

from __future__ import annotations

import math
from collections.abc import Iterator

from kachel.hardware import Hardware, Holds, Level
from kachel.ir.expr import ONE, Apply, const, round_up
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    accesses,
    bodies,
    groups,
    join,
    map_bodies,
    written,
)
from kachel.ir.nodes import find, rewrite, substitute
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.lowering.analysis.allocation import (
    arrange,
    bytes_at,
    footprint,
    height,
    lifetimes,
    smallest_sizes,
)
from kachel.lowering.analysis.dependences import private_buffers
from kachel.lowering.analysis.extents import most
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.ascend.forms import Contraction, holds, is_fill, moved_by, only_store
from kachel.lowering.transforms.simplify import simplified

_OWN_SHARE = 7 / 8
"""Of a scratchpad. The rest is kept for the operands of the statements."""


def place_by_use(kernel: Kernel, hardware: Hardware) -> Kernel:
    """A buffer stays in memory if the cores share it, or if it is too large for any tile.

    Before:  parallel ps: (picked: f32[ps, C];  picked = x[rows[ps]];  y[ps] = picked @ w)
    After:   parallel ps: (picked: f32[ps, C] @ L1;  ...)
    """
    sizes, placed = smallest_sizes(kernel), dict[Buffer, Buffer]()
    for nest in _core_nests(kernel.body):
        levels = _on_cube(nest, sizes, hardware) or _on_vector_core(nest, sizes, hardware)
        placed |= {buffer: buffer.but(level=level.name) for buffer, level in levels.items()}
    body = substitute(kernel.body, placed)
    if sums := {b for b in find(body, Buffer) if holds(b, hardware) is Holds.SUMS}:
        body = simplified(_sum_in_place(body, sums, hardware))
    return kernel.with_body(body)


def is_core_nest(statement: Statement) -> bool:
    """Whether one core runs each pass through a loop, so that it can keep buffers near."""
    if isinstance(statement, For) and statement.index.step is not ONE:
        return not find(statement, Parallel) and bool(_declared(statement))
    return isinstance(statement, Parallel)


def _core_nests(body: Body) -> Iterator[Statement]:
    for statement in body:
        if is_core_nest(statement):
            yield statement
        elif not isinstance(statement, Generic):
            for inner in bodies(statement):
                yield from _core_nests(inner)


def _declared(statement: Statement) -> list[Buffer]:
    """The arrays that pass values from one group of statements to another."""
    found = []
    for body in () if isinstance(statement, Generic) else bodies(statement):
        private = frozenset().union(*private_buffers(body).values())
        for inner in body:
            if isinstance(inner, Alloc) and inner.buffer.shape and inner.buffer not in private:
                found.append(inner.buffer)
            found += _declared(inner)
    return found


def _on_vector_core(nest: Statement, sizes: Sizes, hardware: Hardware) -> dict[Buffer, Level]:
    level, declared = hardware.holder(Holds.VECTORS), _declared(nest)
    assert level
    lives = [life for life in lifetimes((nest,)) if life.buffer in declared]
    needs = {life: footprint(life.buffer, level, bytes_at(life.buffer, sizes)) for life in lives}
    pinned = [life for life in lives if life.buffer.level == level.name]
    free = sorted((life for life in lives if not life.buffer.level), key=needs.__getitem__)
    taken = height(arrange(pinned, [needs[life] for life in pinned]))
    room = taken + _OWN_SHARE * (level.free - taken)
    while free and height(arrange(pinned + free, [needs[life] for life in pinned + free])) > room:
        free.pop()
    return {life.buffer: level for life in free}


def _on_cube(nest: Statement, sizes: Sizes, hardware: Hardware) -> dict[Buffer, Level]:
    """Nothing, unless every buffer suits a cube core: then the vector cores have no part."""
    declared = _declared(nest)
    free = [buffer for buffer in declared if not buffer.level]
    if not hardware.cube or any(holds(b, hardware) is Holds.VECTORS for b in declared):
        return {}
    members = find(_sum_in_place((nest,), set(declared), hardware) if free else (), Generic)
    levels, taken = {}, dict.fromkeys(hardware.levels, 0)
    side = max(hardware.cube.m, hardware.cube.n)
    for buffer in free:
        use = _use(buffer, nest, members, hardware)
        if not (level := use and hardware.holder(use)):
            return {}
        *outer, rows, columns = 1, *(max(1, most(extent, sizes)) for extent in buffer.shape)
        padded = math.prod([*outer, *(round_up(n, side) for n in (rows, columns))])
        taken[level] += footprint(buffer, level, padded * buffer.type.bytes)
        if taken[level] > level.free / 2:
            return {}
        levels[buffer] = level
    return levels


def _use(
    buffer: Buffer, nest: Statement, members: list[Generic], hardware: Hardware
) -> Holds | None:
    """For the sums of contractions, or for a copy that only they read."""
    outside = rewrite(nest, lambda node: node.but(body=()) if isinstance(node, Generic) else None)
    if any(element.buffer is buffer for element in accesses(outside)):
        return None
    sums = factors = others = 0
    for member in (member for member in members if buffer in member.names):
        writes = buffer in written([member])
        if Contraction.of(member, hardware):
            sums, factors = sums + writes, factors + (not writes)
        elif not (is_fill(member) or moved_by(member) if writes else _is_pointwise(member)):
            return None
        else:
            others += not writes
    if sums:
        return None if factors else Holds.SUMS
    return Holds.FACTORS if factors and not others else None


def _is_pointwise(member: Generic) -> bool:
    return bool(only_store(member)) and not member.serial


def _sum_in_place(body: Body, sums: set[Buffer], hardware: Hardware) -> Body:
    """Before: t = 0;  t += a * b;  acc += t.  After: acc += a * b, as a cube does it."""
    result: list[Statement] = []
    private = private_buffers(body)
    for item in groups(body):
        if not isinstance(item, tuple):
            result.append(map_bodies(item, lambda inner: _sum_in_place(inner, sums, hardware)))
            continue
        members = list(item)
        for at in reversed(range(len(item) - 2)):
            three = members[at : at + 3]
            if len(three) == 3 and (new := _merged(three, sums, private[item], hardware)):
                members[at : at + 3] = new
        result += join(members)
    return tuple(result)


def _merged(
    members: list[Generic], sums: set[Buffer], private: frozenset[Buffer], hardware: Hardware
) -> list[Generic]:
    fill, main, last = members
    start, store, product = only_store(fill), only_store(last), Contraction.of(main, hardware)
    if not (start and store and product and store.buffer in sums and not last.serial):
        return []
    total, target, zero = product.target, store.target, const(0, store.buffer.type)
    is_fresh = start.target is total and start.value is zero and total.buffer in private
    if not is_fresh or store.buffer in main.names:
        return []
    update = product.update(target, product.left, product.right)
    if store.value is total:
        return [last.but(body=(store.but(value=zero),)), update]
    return [update] if store.value is Apply("add", (target, total), total.type) else []
