"""Let loops that may be very long end after a fault, and print nothing after one."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from kachel.dsl.printing import LOG
from kachel.hardware.chooser import Chooser
from kachel.ir.expr import ONE, TRUE, Index, known, span_of
from kachel.ir.kernel import Alloc, Check, Store, map_bodies
from kachel.ir.nodes import find
from kachel.ir.program import Body, Buffer, For, Statement
from kachel.ir.types import Type
from kachel.lowering.codegen.polls import strip_mine
from kachel.lowering.gpu.grids import Launch

_STRETCH = 1 << 20


def poll_for_faults(launch: Launch, chooser: Chooser) -> Body:
    """Code carries on after a fault, and the bad data may also be the bound of a loop.

    Only a `while` loop looks for faults, so a long loop is strip-mined under one.

    Before:  for z in range(ptr[m], ptr[m + 1]): ...
    After:   for zs in tiles(range(ptr[m], ptr[m + 1]), size=2**20), until a fault: for z in zs: ...
    """
    length = chooser.threshold("stretch", _STRETCH)

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            match loop := map_bodies(statement, block):
                case For(index, _, None) if _may_be_longer(index, length):
                    strip, inner = strip_mine(loop, length, "stretch")
                    yield from _until_a_fault(strip, inner)
                case _:
                    yield loop

    return tuple(block(launch.body)) if find(launch.body, Check) else launch.body


def print_until_fault(launch: Launch) -> Body:
    """Before:  log[0] += 2
    After:   for once in 1, until a fault: log[0] += 2

    Every check reads the log, so a barrier has told the thread of the faults of the others.
    """
    numbers = count()

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, Store) and statement.buffer.name == LOG:
                yield from _until_a_fault(Index(f"print.{next(numbers)}", ONE), statement)
            else:
                yield map_bodies(statement, block)

    return tuple(block(launch.body)) if find(launch.body, Check) else launch.body


def _until_a_fault(index: Index, statement: Statement) -> Body:
    running = Buffer(f"{index.name}.running", Type.BOOL, ())
    return Alloc(running), Store(running, (), TRUE), For(index, (statement,), running)


def _may_be_longer(index: Index, trips: int) -> bool:
    step = known(index.step)
    return step is not None and span_of(index.stop)[1] > step * trips
