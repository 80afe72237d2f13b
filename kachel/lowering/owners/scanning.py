"""Owners that each go through all the points, a block at a time, and run their own."""

from __future__ import annotations

from collections.abc import Callable

from kachel.dialect.kernel import Alloc, Load, pointwise
from kachel.dsl.expr import (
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
from kachel.dsl.program import Body, For, If, Parallel, Statement
from kachel.dsl.types import Type
from kachel.lowering.owners.survey import BLOCK, Survey
from kachel.lowering.owners.update import Update, as_index, put

_UNROLLED = 8
_LINE = 64


def by_scanning(survey: Survey, fill: Statement | None, is_alone: Expr) -> Parallel:
    """The rows are shared evenly, or all go to the first owner if it `is_alone`.

    That one also has row -1, which stands for the points that hit no row.
    """
    update, cores = survey.update, survey.hardware.cores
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
    if update.generic.parallel:
        step = update.index("point", block.length)
        every: Body = (For(step, update.at(block + step, ahead=block + step + update.lead)),)
    else:
        every = _each_point(update, block, update.lead, lambda at: update.at(block + at))
    has_one_row = all_of([apply("le", ZERO, low), apply("eq", low, high)])
    has_all = all_of([apply("le", start, low), apply("lt", high, stop)])
    has_some = all_of([apply("le", start, high), apply("lt", low, stop)])
    whole = If(has_one_row, (update.run(block, block.length, low),), every)
    some = If(has_some, _picked(update, block, start, stop))
    return (*find_low, *find_high, If(has_all, (whole,), (some,)))


def _picked(update: Update, block: Index, start: Expr, stop: Expr) -> Body:
    """List the owner's points without a branch, which would often be mispredicted, and run them."""
    flags, picks = (update.buffer(label, Type.I64, BLOCK) for label in ("flags", "picks"))
    point = update.index("point", block.length)
    is_own = within(update.row(block + point), start, stop)
    count, start_count = update.let("count", ZERO)

    def pick(at: Expr) -> Body:
        return put(Load(picks, (count,)), block + at), put(count, count + as_index(flags, at))

    entry = update.index("entry", count)
    picked, find_picked = update.let("picked", as_index(picks, entry))
    return (
        Alloc(flags),
        Alloc(picks),
        pointwise([point], put(Load(flags, (point,)), is_own)),
        *start_count,
        *_each_point(update, block, BLOCK, pick),
        For(entry, (*find_picked, *update.at(picked))),
    )


def _each_point(update: Update, block: Index, lead: int, action: Callable[[Expr], Body]) -> Body:
    """An unrolled loop over a block, which asks for operands `lead` points ahead."""
    group = update.index("group", block.length // _UNROLLED)
    rest = update.index("rest", block.length % _UNROLLED)
    first = group * _UNROLLED
    apart = max(1, min(_UNROLLED, _LINE // update.row_bytes))
    body = [
        s for n in range(0, _UNROLLED, apart) for s in update.prefetches(block + first + lead + n)
    ]
    body += [If(TRUE, action(first + n)) for n in range(_UNROLLED)]
    return For(group, tuple(body)), For(rest, action(group.stop * _UNROLLED + rest))
