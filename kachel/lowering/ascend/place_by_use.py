"""Assigns each buffer that a program declares to a scratchpad, by how it is used."""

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
    allocated_bytes,
    bytes_at,
    first_fit,
    peak_bytes,
    smallest_sizes,
)
from kachel.lowering.analysis.contractions import fill_of, only_store
from kachel.lowering.analysis.dependences import private_buffers
from kachel.lowering.analysis.extents import upper_bound
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.analysis.liveness import live_ranges
from kachel.lowering.ascend.cost_model import COSTS
from kachel.lowering.ascend.patterns import CubeProduct, copy_source, holds
from kachel.lowering.transforms.simplify import simplified


def place_by_use(kernel: Kernel, hardware: Hardware, assumed: Sizes) -> Kernel:
    """A buffer stays in memory if the cores share it, or if it is too large for any tile.

    A dynamic size counts as its `assumed` value, or else as its largest.

    Before:  parallel ps: (picked: f32[ps, C];  picked = x[rows[ps]];  y[ps] = picked @ w)
    After:   parallel ps: (picked: f32[ps, C] @ L1;  ...)
    """
    sizes, placed = {**smallest_sizes(kernel), **assumed}, dict[Buffer, Buffer]()
    for nest in _core_nests(kernel.body):
        levels = _on_cube(nest, sizes, hardware) or _on_vector_core(nest, sizes, hardware)
        placed |= {buffer: buffer.but(level=level.name) for buffer, level in levels.items()}
    body = substitute(kernel.body, placed)
    if sums := {b for b in find(body, Buffer) if holds(b, hardware) is Holds.SUMS}:
        body = simplified(_sum_in_place(body, sums, hardware))
    return kernel.with_body(body)


def is_core_nest(statement: Statement) -> bool:
    """Whether each iteration of a loop runs on one core, and so can use its scratchpads."""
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
    ranges = [live for live in live_ranges((nest,)) if live.buffer in declared]
    needs = {
        live: allocated_bytes(live.buffer, level, bytes_at(live.buffer, sizes)) for live in ranges
    }
    pinned = [live for live in ranges if live.buffer.level == level.name]
    free = sorted((live for live in ranges if not live.buffer.level), key=needs.__getitem__)
    taken = peak_bytes(first_fit(pinned, [needs[live] for live in pinned]))
    limit = taken + COSTS.declared_fraction * (level.free - taken)
    while (
        free
        and peak_bytes(first_fit(pinned + free, [needs[live] for live in pinned + free])) > limit
    ):
        free.pop()
    return {live.buffer: level for live in free}


def _on_cube(nest: Statement, sizes: Sizes, hardware: Hardware) -> dict[Buffer, Level]:
    """All or nothing: a loop runs on the cube cores only if each of its buffers suits them."""
    declared = _declared(nest)
    free = [buffer for buffer in declared if not buffer.level]
    if not (hardware.cube and free) or any(holds(b, hardware) is Holds.VECTORS for b in declared):
        return {}
    members = find(_sum_in_place((nest,), set(declared), hardware), Generic)
    outside = rewrite(nest, lambda node: node.but(body=()) if isinstance(node, Generic) else None)
    if any(element.buffer in free for element in accesses(outside)):
        return {}
    levels, taken = {}, dict.fromkeys(hardware.levels, 0)
    side = max(hardware.cube.m, hardware.cube.n)
    for buffer in free:
        use = _use(buffer, members, hardware)
        if not (level := use and hardware.holder(use)):
            return {}
        *outer, rows, columns = 1, *(max(1, upper_bound(extent, sizes)) for extent in buffer.shape)
        padded = math.prod([*outer, *(round_up(n, side) for n in (rows, columns))])
        taken[level] += allocated_bytes(buffer, level, padded * buffer.type.bytes)
        if taken[level] > COSTS.staged_fraction * level.free:
            return {}
        levels[buffer] = level
    return levels


def _use(buffer: Buffer, members: list[Generic], hardware: Hardware) -> Holds | None:
    """`SUMS` for an accumulator of contractions, or `FACTORS` for a copy that only they read."""
    uses = set()
    for member in (member for member in members if buffer in member.names):
        writes = buffer in written([member])
        if CubeProduct.of(member, hardware):
            uses.add(Holds.SUMS if writes else Holds.FACTORS)
        elif not writes and only_store(member) and not member.serial:
            uses.add(Holds.VECTORS)
        elif not (writes and (fill_of(member) or copy_source(member))):
            return None
    if uses - {Holds.VECTORS} == {Holds.SUMS}:
        return Holds.SUMS
    return Holds.FACTORS if uses == {Holds.FACTORS} else None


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
    start, store, product = fill_of(fill), only_store(last), CubeProduct.of(main, hardware)
    if not (start and store and product and store.buffer in sums and not last.serial):
        return []
    total, target, zero = product.target, store.target, const(0, store.buffer.type)
    is_fresh = start.target is total and start.value is zero and total.buffer in private
    if not is_fresh or store.buffer in main.names:
        return []
    update = product.on(target, product.left, product.right).generic
    if store.value is total:
        return [last.but(body=(store.but(value=zero),)), update]
    return [update] if store.value is Apply("add", (target, total), total.type) else []
