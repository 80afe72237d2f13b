"""From the work of a block to the scalar program that each of its threads runs."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir.expr import ZERO, Index, apply, ceil_div, product
from kachel.ir.kernel import (
    REGISTERS,
    Alloc,
    Generic,
    Group,
    Kind,
    Load,
    Schedule,
    Store,
    accesses,
    address,
    groups,
    map_bodies,
)
from kachel.ir.nodes import Node, rewrite, substitute, transform
from kachel.ir.program import Body, Buffer, For, Statement
from kachel.lowering.codegen.tails import when
from kachel.lowering.gpu.atomics import with_atomic_stores
from kachel.lowering.gpu.axes import points_of, values_at
from kachel.lowering.gpu.grids import Launch
from kachel.lowering.transforms.simplify import runs_once

_OWN = "thread"
"""The level of one thread's part of a register tile, until its elements become scalars."""


def distribute(launch: Launch) -> Body:
    """Cyclic distribution of each group's points among the threads.

    Before:  generic i in 1000: y[i] = x[i]
    After:   for turn in 4: if 256 * turn + thread < 1000: y[256 * turn + thread] = x[...]
    """

    def block(body: Body) -> Iterator[Statement]:
        for item in groups(body):
            if isinstance(item, tuple):
                yield from _distributed(item, launch.indices[1])
            elif isinstance(item, Alloc) and item.buffer.level == REGISTERS:
                yield Alloc(_own_part(item.buffer))
            else:
                yield map_bodies(item, block)

    return tuple(block(launch.body))


def _distributed(group: Group, thread: Index) -> Body:
    def steps(member: Generic) -> dict[Index, int]:
        sizes = member.schedule.steps if member.schedule else (1,) * len(member.axes)
        return dict(zip(member.axes, sizes, strict=True))

    if not group[0].parallel:
        (update,) = group
        kinds = (Kind.PARALLEL,) * len(update.axes)
        group = (update.but(kinds=kinds, body=with_atomic_stores(update)),)
    spread = [axis for axis in group[0].parallel if steps(group[0])[axis] == 1]
    points = points_of(spread)
    turn = Index(f"turn.{group[0].parallel[0].name}", ceil_div(points, thread.stop))
    number = thread if runs_once(turn) else turn * thread.stop + thread

    def localised(node: Node) -> Node | None:
        if not (isinstance(node, Load | Store) and node.buffer.level == REGISTERS):
            return None
        offset = substitute(address(node), dict.fromkeys(spread, ZERO))
        return node.but(buffer=_own_part(node.buffer), indices=(offset,))

    members = []
    for member in group:
        kept = tuple(axis for axis in member.axes if axis not in spread)
        body = substitute(transform(member.body, localised), values_at(number, spread))
        schedule = Schedule(tuple(map(steps(member).__getitem__, kept))) if kept else None
        members.append(member.along(kept).but(body=body, schedule=schedule))
    body = when(apply("lt", number, points), tuple(members))
    return body if runs_once(turn) else (For(turn, body),)


def _own_part(buffer: Buffer) -> Buffer:
    """The first axis of a register tile is the thread."""
    return Buffer(buffer.name, buffer.type, (product(buffer.shape[1:]),), level=_OWN)


def promote_registers(launch: Launch) -> Body:
    """Scalar replacement of register tiles, whose subscripts unrolling has made constant.

    Before:  sums[0] += a;  sums[1] += b
    After:   sums0 += a;  sums1 += b
    """
    scalars = {
        element: Buffer(f"{element.buffer.name}.{number}", element.type, ())
        for number, element in enumerate(accesses(launch.body))
        if element.buffer.level == _OWN
    }

    def rule(node: Node) -> Node | None:
        if isinstance(node, Store) and node.target in scalars:
            return Store(scalars[node.target], (), rewrite(node.value, rule))
        return Load(scalars[node]) if isinstance(node, Load) and node in scalars else None

    def declared(body: Body) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, Alloc) and statement.buffer.level == _OWN:
                yield from (Alloc(s) for e, s in scalars.items() if e.buffer is statement.buffer)
            else:
                yield map_bodies(statement, declared)

    return tuple(declared(rewrite(launch.body, rule)))
