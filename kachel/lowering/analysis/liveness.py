"""Liveness analysis: when each buffer is in use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from kachel.ir.kernel import REGISTERS, Alloc, bodies, groups, loaded
from kachel.ir.nodes import Node, names_in
from kachel.ir.program import Body, Buffer


@dataclass(frozen=True, eq=False)
class Declaration:
    """Of a buffer that takes memory, with the statements that enclose it."""

    buffer: Buffer
    around: Body

    def is_in(self, kind: type) -> bool:
        return any(isinstance(statement, kind) for statement in self.around)


def live_declarations(
    body: Body, around: Body = (), live: tuple[Declaration, ...] = ()
) -> Iterator[tuple[Declaration, ...]]:
    """Liveness by scope, as on a stack: at each declaration, those in scope, the new one last."""
    for statement in body:
        match statement:
            case Alloc(buffer) if buffer.shape and buffer.level != REGISTERS:
                yield (live := (*live, Declaration(buffer, around)))
        for inner in bodies(statement):
            yield from live_declarations(inner, (*around, statement), live)


def live_buffers(body: Body) -> Iterator[list[Buffer]]:
    return ([each.buffer for each in live] for live in live_declarations(body))


def movable_buffers(body: Body) -> list[Buffer]:
    """Those that a block could declare anywhere before their first use, and that are not placed."""
    declared = (statement.buffer for statement in body if isinstance(statement, Alloc))
    return [buffer for buffer in declared if not buffer.level and not loaded(buffer.shape)]


def use_counts(body: Body) -> Counter[Node]:
    """For each name, how many statements of a block use it. A group counts as one."""
    users = (item for item in groups(body) if not isinstance(item, Alloc))
    return Counter(name for item in users for name in names_in(item))


def without_dead_buffers(body: Body) -> Body:
    used = names_in([statement for statement in body if not isinstance(statement, Alloc)])
    return tuple(s for s in body if not isinstance(s, Alloc) or s.buffer in used)


@dataclass(frozen=True, eq=False)
class LiveRange:
    """The first and the last step that need a buffer. Steps number the statements in order."""

    buffer: Buffer
    first: int
    last: int

    def overlaps(self, other: LiveRange) -> bool:
        return self.first <= other.last and other.first <= self.last


def live_ranges(body: Body) -> list[LiveRange]:
    """Liveness by use: from the first statement of its block that uses a buffer to the last.

    A double buffer is live for its whole block, as one copy fills while the other is in use.
    """
    steps, found = count(), list[LiveRange]()

    def block(body: Body) -> None:
        spans = []
        for item in groups(body):
            if not isinstance(item, Alloc):
                first = next(steps)
                for member in item if isinstance(item, tuple) else (item,):
                    for inner in bodies(member):
                        block(inner)
                spans.append((first, next(steps), names_in(item)))
        for buffer in (s.buffer for s in body if isinstance(s, Alloc) and s.buffer.shape):
            if uses := [span for span in spans if buffer in span[2] or buffer.copies > 1]:
                found.append(LiveRange(buffer, uses[0][0], uses[-1][1]))

    block(body)
    return sorted(found, key=lambda live: live.first)
