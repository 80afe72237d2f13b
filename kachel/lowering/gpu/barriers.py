"""Insert a barrier between any two accesses by a block's threads that could race."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from operator import or_
from typing import Any

from kachel.ir.expr import ONE, ZERO, Index, apply
from kachel.ir.kernel import REGISTERS, Alloc, Barrier, Generic, groups, map_bodies, written
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Body, Buffer, For, If, Statement
from kachel.lowering.codegen.lanes import is_register
from kachel.lowering.gpu.faults import may_fault
from kachel.lowering.gpu.grids import GridStrideLoop, Launch


class _SingleThread(If):
    """Statements that the first thread runs for the whole block."""


@dataclass(frozen=True)
class _Accesses:
    used: frozenset[Buffer] = frozenset()
    changed: frozenset[Buffer] = frozenset()

    @classmethod
    def by(cls, tree: Any, body: Body = ()) -> _Accesses:
        return cls(_in_memory(names_in(tree)), _in_memory(written(body)))

    def __or__(self, other: _Accesses) -> _Accesses:
        return _Accesses(self.used | other.used, self.changed | other.changed)

    def conflicts(self, other: _Accesses) -> frozenset[Buffer]:
        return self.changed & other.used | self.used & other.changed


def _in_memory(names: frozenset[Any]) -> frozenset[Buffer]:
    buffers = (name for name in names if isinstance(name, Buffer))
    return frozenset(b for b in buffers if not is_register(b) and b.level != REGISTERS)


def insert_barriers(launch: Launch) -> Body:
    """Every thread runs the loops, branches and scalars around groups, and so has the same values.

    Before:  for k: (tile[i] = x[k, i];  y[i] += tile[255 - i])
    After:   for k: (tile[i] = x[k, i];  barrier;  y[i] += tile[255 - i];  barrier)

    A loop that ends after a fault learns at a barrier whether any thread has met one.
    """
    thread, can_fault = launch.indices[1], may_fault(launch.body)

    def block(body: Body, pending: _Accesses) -> tuple[Body, _Accesses]:
        """`pending` has the accesses since the last barrier, before `body` and then after it."""
        result: list[Statement] = []
        for item in groups(tuple(_on_first_thread(body, thread))):
            own = item if isinstance(item, tuple) else (item,)
            if isinstance(item, Alloc):
                result.append(item)
                continue
            accessed = _Accesses.by(own, own)
            if pending.conflicts(accessed) or (
                can_fault and isinstance(item, For) and item.running
            ):
                result.append(Barrier())
                pending = _Accesses()
            if isinstance(item, For | If) and not isinstance(item, _SingleThread):
                statement, pending = compound(item, pending)
                result.append(statement)
            else:
                result += own
                pending |= accessed
        return tuple(result), pending

    def compound(statement: For | If, before: _Accesses) -> tuple[Statement, _Accesses]:
        before |= _Accesses.by(statement.test if isinstance(statement, If) else statement.index)
        ends = [before]

        def inside(body: Body) -> Body:
            new, pending = block(body, before)
            if isinstance(statement, For):
                carried = pending.conflicts(_Accesses.by(body, body))
                if isinstance(statement, GridStrideLoop):
                    carried &= {alloc.buffer for alloc in find(body, Alloc)}
                if carried or (can_fault and statement.running):
                    new, pending = (*new, Barrier()), _Accesses()
            ends.append(pending)
            return new

        return map_bodies(statement, inside), reduce(or_, ends)

    return launch.body if thread.stop is ONE else block(launch.body, _Accesses())[0]


def _on_first_thread(body: Body, thread: Index) -> Iterator[Statement]:
    for is_serial, run in groupby(body, _suits_one_thread):
        own = tuple(run)
        yield from [_SingleThread(apply("eq", thread, ZERO), own)] if is_serial else own


def _suits_one_thread(statement: Statement) -> bool:
    """Whether it has no group, and neither declares nor sets a scalar that outlives it."""
    scalars = set(filter(is_register, written([statement])))
    own = {alloc.buffer for alloc in find(statement, Alloc)}
    return not (isinstance(statement, Alloc) or find(statement, Generic)) and scalars <= own
