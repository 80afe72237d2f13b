"""Put a barrier wherever the threads of a block could otherwise meet in memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from operator import or_
from typing import Any

from kachel.ir.kernel import REGISTERS, Alloc, Generic, groups, indices_of, map_bodies, written
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Body, Buffer, For, If, Statement
from kachel.lowering.codegen.lanes import is_register


class Barrier(Statement):
    """All threads of the block wait here for each other."""


class Alone(Statement):
    """Statements that one thread runs for the block."""

    body: Body


class Round(For):
    """A loop over the tasks of one block. They share nothing but the block's own buffers."""


@dataclass(frozen=True)
class _Touched:
    used: frozenset[Buffer] = frozenset()
    changed: frozenset[Buffer] = frozenset()

    @classmethod
    def by(cls, tree: Any, body: Body = ()) -> _Touched:
        return cls(_in_memory(names_in(tree)), _in_memory(written(body)))

    def __or__(self, other: _Touched) -> _Touched:
        return _Touched(self.used | other.used, self.changed | other.changed)

    def clashes(self, other: _Touched) -> frozenset[Buffer]:
        return self.changed & other.used | self.used & other.changed


def _in_memory(names: frozenset[Any]) -> frozenset[Buffer]:
    buffers = (name for name in names if isinstance(name, Buffer))
    return frozenset(b for b in buffers if not is_register(b) and b.level != REGISTERS)


def with_barriers(body: Body, may_fault: bool) -> Body:
    """Every thread runs the loops, branches and scalars around groups, and so has the same values.

    Before:  for k: (tile[i] = x[k, i];  y[i] += tile[255 - i])
    After:   for k: (tile[i] = x[k, i];  barrier;  y[i] += tile[255 - i];  barrier)

    If the block `may_fault`, a loop that ends after a fault learns of it at a barrier.
    """
    return _block(body, _Touched(), may_fault)[0]


def _block(body: Body, pending: _Touched, may_fault: bool) -> tuple[Body, _Touched]:
    """`pending` is what has been touched since the last barrier, before `body` and after it."""
    result: list[Statement] = []
    for item in groups(tuple(_marked(body))):
        own = item if isinstance(item, tuple) else (item,)
        touched = _Touched.by(own, item.body if isinstance(item, Alone) else own)
        may_stop = may_fault and isinstance(item, For) and item.running
        if not isinstance(item, Alloc) and (pending.clashes(touched) or may_stop):
            result.append(Barrier())
            pending = _Touched()
        if isinstance(item, For | If):
            statement, pending = _compound(item, pending, may_fault)
            result.append(statement)
        else:
            result += own
            pending = pending if isinstance(item, Alloc) else pending | touched
    return tuple(result), pending


def _marked(body: Body) -> Iterator[Statement]:
    for is_alone, run in groupby(body, _suits_one_thread):
        statements = tuple(run)
        yield from [Alone(statements)] if is_alone else statements


def _suits_one_thread(statement: Statement) -> bool:
    """Whether it has no group, and neither declares nor sets a scalar that outlives it."""
    scalars = set(filter(is_register, written([statement])))
    own = {alloc.buffer for alloc in find(statement, Alloc)}
    return not (isinstance(statement, Alloc) or find(statement, Generic)) and scalars <= own


def _compound(statement: For | If, before: _Touched, may_fault: bool) -> tuple[Statement, _Touched]:
    head = statement.test if isinstance(statement, If) else indices_of(statement)
    before |= _Touched.by(head)
    ends = [before]

    def inside(body: Body) -> Body:
        new, pending = _block(body, before, may_fault)
        if isinstance(statement, For):
            clashes = pending.clashes(_Touched.by(body, body))
            if isinstance(statement, Round):
                clashes &= {alloc.buffer for alloc in find(body, Alloc)}
            if clashes or (may_fault and statement.running):
                new, pending = (*new, Barrier()), _Touched()
        ends.append(pending)
        return new

    result = map_bodies(statement, inside)
    return result, reduce(or_, ends)
