"""Tuning records: choices that were timed, and that the planner takes in place of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

Sizes = tuple[tuple[str, int], ...]

PACKINGS = ("for each tile", "ahead")


@dataclass(frozen=True)
class Choice:
    """The schedule of one statement, which is identified by the names of its axes."""

    statement: str
    vector: str
    """Empty for scalar code."""
    registers: Sizes
    tile: Sizes
    packed: tuple[tuple[str, str], ...]
    threaded: bool

    def to_dict(self) -> dict[str, Any]:
        pairs = {key: dict(getattr(self, key)) for key in ("registers", "tile", "packed")}
        return vars(self) | pairs


@dataclass(frozen=True)
class Tuned:
    """For one op with arguments of one form. A choice that does not apply is ignored."""

    op: str
    arguments: str
    tiles: Sizes = ()
    statements: tuple[Choice, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        statements = [choice.to_dict() for choice in self.statements]
        return vars(self) | {"tiles": dict(self.tiles), "statements": statements}

    def replaces(self, other: Tuned) -> bool:
        return (self.op, self.arguments) == (other.op, other.arguments)
