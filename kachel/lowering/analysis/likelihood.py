"""Branches that a program marks as unlikely. They are compiled as usual, but not planned for."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir.expr import Apply
from kachel.ir.kernel import map_bodies
from kachel.ir.program import Body, If, Statement
from kachel.ir.scalars import UNLIKELY


def is_unlikely(statement: Statement) -> bool:
    test = statement.test if isinstance(statement, If) else None
    return isinstance(test, Apply) and test.op == UNLIKELY


def likely_path(body: Body) -> Body:
    """A block without its unlikely branches."""

    def kept(block: Body) -> Iterator[Statement]:
        for statement in block:
            if isinstance(statement, If) and is_unlikely(statement):
                yield from kept(statement.otherwise)
            else:
                yield map_bodies(statement, kept)

    return tuple(kept(body))
