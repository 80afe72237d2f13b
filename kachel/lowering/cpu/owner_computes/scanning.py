"""Owners that each go through all the points, a block at a time, and run their own."""

from __future__ import annotations

from kachel.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Index,
    all_of,
    apply,
    cast,
    ceil_div,
    cond,
    maximum,
    minimum,
    within,
)
from kachel.ir.program import Body, For, If, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.cpu.owner_computes.survey import Survey
from kachel.lowering.transforms.indexed_update import Update

_UNROLLED = 8


def by_scanning(survey: Survey, fill: Statement | None, is_alone: Expr) -> Parallel:
    """The rows are shared evenly, or all go to the first owner if it `is_alone`.

    That one also has row -1, which stands for the points that hit no row.
    """
    update, cores = survey.update, survey.cores
    owner = update.index("owner", cores)
    share = cond(is_alone, update.rows, ceil_div(update.rows, cores))
    start, find_start = update.let("start", cond(apply("eq", owner, ZERO), -ONE, owner * share))
    stop, find_stop = update.let("stop", minimum((owner + 1) * share, update.rows))
    fills = update.start_rows(fill, maximum(start, 0), stop)
    work = If(apply("lt", start, stop), (*fills, For(survey.block, _own_part(survey, start, stop))))
    return Parallel((owner,), (*find_start, *find_stop, work), line=update.generic.line)


def _own_part(survey: Survey, start: Expr, stop: Expr) -> Body:
    """Of one block."""
    update, block = survey.update, survey.block
    low, find_low = update.let("least", cast(survey.low, Type.INDEX))
    high, find_high = update.let("most", cast(survey.high, Type.INDEX))
    point = update.index("point", block.length)
    is_own = within(update.row(block + point), start, stop)
    has_one_row = all_of([apply("le", ZERO, low), apply("eq", low, high)])
    has_all = all_of([apply("le", start, low), apply("lt", high, stop)])
    has_some = all_of([apply("le", start, high), apply("lt", low, stop)])
    whole = If(has_one_row, (update.run(block, block.length, low),), _every_point(update, block))
    some = If(has_some, (For(point, (If(is_own, update.at(block + point)),)),))
    return (*find_low, *find_high, If(has_all, (whole,), (some,)))


def _every_point(update: Update, block: Index) -> Body:
    """Single elements go several at a time, so that they share their prefetches."""
    if update.generic.parallel:
        point = update.index("point", block.length)
        return (For(point, update.at(block + point, ahead=block + point + update.lead)),)
    group = update.index("group", block.length // _UNROLLED)
    rest = update.index("rest", block.length % _UNROLLED)
    first = block + group * _UNROLLED
    points = (If(TRUE, update.at(first + n)) for n in range(_UNROLLED))
    return (
        For(group, (*update.prefetches(update.generic.body, first + update.lead), *points)),
        For(rest, update.at(block + group.stop * _UNROLLED + rest)),
    )
