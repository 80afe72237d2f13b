"""Lowers `print` to stores in the log that `dsl/printing.py` describes, for every target.

print("x", x[i])

at = log[USED] if there is room else spill
    log[at + 2] = 0;  log[at + 3] = bits(x[i]);  log[USED] += 2
"""

from __future__ import annotations

from kachel.dsl.printing import (
    LOG,
    LOG_WORDS,
    LogWord,
    log_capacity,
    longest_record,
    prints_of,
    values_of,
)
from kachel.ir.expr import ONE, TRUE, ZERO, Expr, apply, cast, cond, index, minimum
from kachel.ir.kernel import Check, Load
from kachel.ir.nodes import Node, transform
from kachel.ir.program import (
    Assign,
    Body,
    Buffer,
    Print,
    Program,
    Read,
    Role,
    Statement,
    expand_statements,
)
from kachel.ir.types import Type

_LOG = Buffer(LOG, Type.I64, (index(LOG_WORDS),), Role.OUTPUT, strides=(ONE,))


def with_log(program: Program) -> tuple[Body, tuple[Buffer, ...]]:
    """The body without prints, and the arguments that it needs besides the program's."""
    if not (prints := prints_of(program)):
        return program.body, ()
    used = cast(Read(_LOG, (index(LogWord.USED),)), Type.INDEX)
    capacity = index(log_capacity(prints))
    spill = capacity + longest_record(prints)
    start = cond(apply("lt", used, capacity), used, spill) + LogWord.RECORDS

    def stores(statement: Statement) -> Body | None:
        if not isinstance(statement, Print):
            return None
        record = [index(prints.index(statement)), *values_of(statement)]
        writes = [(start + at, value) for at, value in enumerate(record)]
        writes.append((index(LogWord.USED), used + len(record)))
        return tuple(
            Assign((), Read(_LOG, (at,)), None, _word(value), TRUE, statement.where)
            for at, value in writes
        )

    return expand_statements(program.body, stores), (_LOG,)


def _word(value: Expr) -> Expr:
    if value.type.is_float:
        return apply("bitcast", cast(value, Type.F64), type=Type.I64)
    return cast(value, Type.I64)


def order_checks(body: Body) -> Body:
    """Make each check read the log, so that no pass moves it past a print.

    What it reads adds 0 to the value that its fault reports.
    """
    nothing = minimum(cast(Load(_LOG, (index(LogWord.USED),)), Type.INDEX), 0)

    def ordered(node: Node) -> Node | None:
        if not isinstance(node, Check):
            return None
        value, *others = node.details or (ZERO,)
        return node.but(details=(value + nothing, *others))

    return transform(body, ordered)
