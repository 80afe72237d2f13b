"""From the work of a block to the scalar program that each of its threads runs."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir.expr import ONE, ZERO, Index, apply, ceil_div
from kachel.ir.kernel import (
    REGISTERS,
    Alloc,
    Generic,
    Group,
    Kernel,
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
from kachel.ir.program import Body, Buffer, For, If, Statement
from kachel.lowering.codegen.flatten import flatten
from kachel.lowering.codegen.tails import when
from kachel.lowering.codegen.unroll import unroll
from kachel.lowering.gpu.atomics import with_atomic_stores
from kachel.lowering.gpu.axes import points_of, values_at
from kachel.lowering.gpu.barriers import Alone, with_barriers
from kachel.lowering.gpu.faults import may_fault
from kachel.lowering.gpu.grids import Launch
from kachel.lowering.gpu.poll_for_faults import poll_for_faults
from kachel.lowering.transforms.simplify import runs_once

_OWN = "thread"
"""The level of a thread's part of a buffer in registers, until its elements become scalars."""


def for_threads(launch: Launch, kernel: Kernel) -> Body:
    """Before:  generic i in 1000: y[i] = x[i]
    After:   for turn in 4: if 256 * turn + thread < 1000: y[256 * turn + thread] = x[...]
    """

    def block(body: Body) -> Iterator[Statement]:
        for item in groups(body):
            if isinstance(item, tuple):
                yield from _shared_out(item, launch.thread)
            elif isinstance(item, Alone):
                yield If(apply("eq", launch.thread, ZERO), item.body)
            elif isinstance(item, Alloc) and item.buffer.level == REGISTERS:
                yield Alloc(_own_part(item.buffer))
            else:
                yield map_bodies(item, block)

    # The block's loops are cut before they get barriers, and a thread's own when they exist.
    body = poll_for_faults(kernel.with_body(launch.body)).body
    if launch.thread.stop is not ONE:
        body = with_barriers(body, may_fault(body))
    unrolled = unroll(flatten(kernel.with_body(block(body))))
    return _in_scalars(poll_for_faults(unrolled).body)


def _shared_out(group: Group, thread: Index) -> Body:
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
        kept = {
            a: kind for a, kind in zip(member.axes, member.kinds, strict=True) if a not in spread
        }
        body = substitute(transform(member.body, localised), values_at(number, spread))
        schedule = Schedule(tuple(map(steps(member).__getitem__, kept)))
        members.append(
            member.but(axes=tuple(kept), kinds=tuple(kept.values()), body=body, schedule=schedule)
        )
    body = when(apply("lt", number, points), tuple(members))
    return body if runs_once(turn) else (For(turn, body),)


def _own_part(buffer: Buffer) -> Buffer:
    return Buffer(buffer.name, buffer.type, (ONE,), level=_OWN)


def _in_scalars(body: Body) -> Body:
    """Unrolling has left a constant in each subscript of a buffer in registers."""
    scalars = {
        element: Buffer(f"{element.buffer.name}.{number}", element.type, ())
        for number, element in enumerate(accesses(body))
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

    return tuple(declared(rewrite(body, rule)))
