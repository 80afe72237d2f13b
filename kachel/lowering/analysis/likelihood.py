"""Branches that a program marks as unlikely. They are compiled as usual, but not planned for."""

from __future__ import annotations

from kachel.ir.expr import Apply
from kachel.ir.kernel import map_bodies
from kachel.ir.program import Body, If, Statement
from kachel.ir.scalars import UNLIKELY


def is_unlikely(statement: Statement) -> bool:
    test = statement.test if isinstance(statement, If) else None
    return isinstance(test, Apply) and test.op == UNLIKELY


def likely_path(body: Body) -> Body:
    """A block without its unlikely branches."""
    kept: list[Statement] = []
    for statement in body:
        if isinstance(statement, If) and is_unlikely(statement):
            kept += likely_path(statement.otherwise)
        else:
            kept.append(map_bodies(statement, likely_path))
    return tuple(kept)
