"""What `print` writes, and the log in which compiled code keeps it until its call ends.

The log is one more argument, after the outputs: `LOG_WORDS` words of 64 bits, zeros on entry.
A record is the position of its statement in `prints_of(program)`, and then a word for each value:
an integer or a bool, or the bits of an `f64`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from typing import Any

import numpy as np

from kachel.ir.expr import Expr
from kachel.ir.nodes import find
from kachel.ir.program import Print, Program
from kachel.ir.scalars import convert
from kachel.ir.types import Type

LOG = "print.log"
"""The name of the argument."""
LOG_WORDS = 1 << 20
LOG_FULL = "(the rest of what was printed did not fit in the log)"

_is_silenced = ContextVar("is_silenced", default=False)


class LogWord(IntEnum):
    USED = 0
    """The words of all records, with those that did not fit."""
    FAULTED = 1
    """0, or one more than `USED` at the first fault. Code carries on, but its records are void."""
    RECORDS = 2


def prints_of(program: Program) -> list[Print]:
    return find(program.body, Print)


def values_of(statement: Print) -> list[Expr]:
    return [part for part in statement.parts if isinstance(part, Expr)]


def longest_record(prints: Iterable[Print]) -> int:
    return max(1 + len(values_of(each)) for each in prints)


def log_capacity(prints: Iterable[Print]) -> int:
    """A record is kept if it starts before this. All others are written past the last of those."""
    return LOG_WORDS - LogWord.RECORDS - 2 * longest_record(prints)


def new_log() -> np.ndarray[Any, Any]:
    return np.zeros(LOG_WORDS, np.int64)


@contextmanager
def silenced() -> Iterator[None]:
    """For the runs that only check or time a call."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def show(*parts: object) -> None:
    """`print`, unless it is silenced."""
    if not _is_silenced.get():
        print(*parts)


def write_line(statement: Print, values: Iterable[Any]) -> None:
    """Each value is a number, or an array of one."""
    found = iter(values)
    show(*[x if isinstance(x, str) else _shown(x.type, next(found)) for x in statement.parts])


def _shown(type: Type, value: Any) -> object:
    """A float has the fewest digits that tell it from the others of its type."""
    number = value.item() if isinstance(value, np.ndarray | np.generic) else value
    return type.dtype.type(number) if type.is_float else convert(number, type)


def write_log(program: Program, log: np.ndarray[Any, Any]) -> None:
    if _is_silenced.get():
        return
    prints, records = prints_of(program), log[LogWord.RECORDS :]
    used = log[LogWord.FAULTED] - 1 if log[LogWord.FAULTED] else log[LogWord.USED]
    floats = records.view(np.float64)
    sources = [[floats if x.type.is_float else records for x in values_of(each)] for each in prints]
    at, stop = 0, min(used, log_capacity(prints))
    while at < stop:
        number = records[at]
        write_line(prints[number], [words[n] for n, words in enumerate(sources[number], at + 1)])
        at += 1 + len(sources[number])
    if at < used:
        show(LOG_FULL)
