"""The executor for clustered points: each owner scans all blocks, and runs its own points."""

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
from kachel.lowering.cpu.owner_computes.inspector import Inspector
from kachel.lowering.transforms.indexed_update import IndexedUpdate

_UNROLLED = 8


def by_scanning(inspector: Inspector, fill: Statement | None, is_alone: Expr) -> Parallel:
    """The rows are divided evenly, or all go to the first owner if it `is_alone`.

    The first owner also has row -1: the points that hit no row, and may raise.
    """
    update, cores = inspector.update, inspector.cores
    owner = update.index("owner", cores)
    chunk = cond(is_alone, update.rows, ceil_div(update.rows, cores))
    start, find_start = update.let("start", cond(apply("eq", owner, ZERO), -ONE, owner * chunk))
    stop, find_stop = update.let("stop", minimum((owner + 1) * chunk, update.rows))
    fills = update.start_rows(fill, maximum(start, 0), stop)
    blocks = For(inspector.block, _own_part(inspector, start, stop))
    work = If(apply("lt", start, stop), (*fills, blocks))
    return Parallel((owner,), (*find_start, *find_stop, work), line=update.generic.line)


def _own_part(inspector: Inspector, start: Expr, stop: Expr) -> Body:
    """Run one block's points in rows `start` to `stop`. Its bounds spare most of the tests."""
    update, block = inspector.update, inspector.block
    low, find_low = update.let("least", cast(inspector.low, Type.INDEX))
    high, find_high = update.let("most", cast(inspector.high, Type.INDEX))
    point = update.index("point", block.length)
    is_own = within(update.row(block + point), start, stop)
    has_one_row = all_of([apply("le", ZERO, low), apply("eq", low, high)])
    has_all = all_of([apply("le", start, low), apply("lt", high, stop)])
    has_some = all_of([apply("le", start, high), apply("lt", low, stop)])
    whole = If(has_one_row, (update.run(block, block.length, low),), _every_point(update, block))
    some = If(has_some, (For(point, (If(is_own, update.at(block + point)),)),))
    return (*find_low, *find_high, If(has_all, (whole,), (some,)))


def _every_point(update: IndexedUpdate, block: Index) -> Body:
    """Scalar updates are unrolled, so that one prefetch serves several."""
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
