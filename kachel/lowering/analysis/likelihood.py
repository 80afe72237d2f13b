"""Branches that a program marks as unlikely. They are compiled as usual, but not planned for."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir.expr import Apply, Cond, Const
from kachel.ir.kernel import map_bodies
from kachel.ir.program import Body, If, Statement


def is_unlikely(statement: Statement) -> bool:
    """Whether this is `if (0 if usual else 2) > 1`, or the same with other constants.

    Estimates take the first arm of a conditional expression, and with that arm the test fails.
    """
    match statement:
        case If(Apply("lt", (Const() as threshold, Cond(_, Const() as usual, _)))):
            return usual.value <= threshold.value
    return False


def likely_path(body: Body) -> Body:
    """A block without its unlikely branches."""

    def kept(block: Body) -> Iterator[Statement]:
        for statement in block:
            if isinstance(statement, If) and is_unlikely(statement):
                yield from kept(statement.otherwise)
            else:
                yield map_bodies(statement, kept)

    return tuple(kept(body))
