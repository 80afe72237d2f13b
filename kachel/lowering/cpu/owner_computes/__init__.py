"""Run an indexed update on all cores, and still in input order.

Each row of the target has one owner, which runs the points that hit it in their order. So no result
depends on who the owners are, and the code may choose them by looking at the data.
"""

from __future__ import annotations

from itertools import count

from kachel.hardware import Hardware
from kachel.ir.expr import FALSE, TRUE, Expr, all_of, apply, index, negate
from kachel.ir.kernel import Generic, Kernel, map_bodies
from kachel.ir.program import Body, If, Parallel, Statement
from kachel.lowering.analysis.caches import budget
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.cpu.owner_computes.scanning import by_scanning
from kachel.lowering.cpu.owner_computes.sorting import by_sorting
from kachel.lowering.cpu.owner_computes.survey import Survey
from kachel.lowering.transforms.indexed_update import Update, as_update

_MIN_BYTES = 1 << 18
"""Of updates, in all. Fewer are done before a team has divided them."""
_MIN_POINTS = 64
_LONG_SHARE = 1 << 13
"""If each core can have this many bytes of a row, the tiler's split of the rows is enough."""
_SCANNED_BYTES = 256
"""A row is short if its bytes times the number of cores are fewer than this."""


def owner_computes(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Before:  for p in order: y[ids[p], c] += v[p, c]
    After:   parallel rows: for p in order if ids[p] in rows: y[ids[p], c] += v[p, c]
    """
    numbers = count()

    def block(body: Body) -> Body:
        result: list[Statement] = []
        for statement, following in zip(body, (*body[1:], None), strict=False):
            stands_alone = not (isinstance(following, Generic) and following.joined)
            update = as_update(statement, f"o{next(numbers)}") if stands_alone else None
            if not update or not _is_worth_sharing(update, hardware):
                is_inside = isinstance(statement, Parallel | Generic)
                result.append(statement if is_inside else map_bodies(statement, block))
            else:
                result += _shared(update, result, hardware)
        return tuple(result)

    return kernel.with_body(block(kernel.body))


def _shared(update: Update, before: list[Statement], hardware: Hardware) -> Body:
    """Choose the method as it runs. It may take over the last statement `before` it.

    Points that come nearly in the order of their rows need no sort. Nor do short rows that seldom
    miss the cache: running such a point costs less than finding its owner, so one core runs all.
    """
    survey = Survey(update, hardware.cores)
    is_spread, is_crowded, look = survey.take()
    is_near: Expr = FALSE
    if update.row_bytes * hardware.cores < _SCANNED_BYTES:
        near_rows = index(int(budget(hardware.levels[-1])) // update.row_bytes)
        is_near = apply("or", apply("le", update.rows, near_rows), is_crowded)
    fill = before.pop() if before and update.is_started_by(before[-1]) else None
    scan = by_scanning(survey, fill, is_alone=all_of([is_spread, is_near]))
    if is_near is TRUE:  # No sort can run, so none takes memory.
        return *look, scan
    sort = by_sorting(update, fill, hardware.cores)
    return *look, If(all_of([is_spread, negate(is_near)]), sort, (scan,))


def _is_worth_sharing(update: Update, hardware: Hardware) -> bool:
    points = typical(update.points)
    return (
        hardware.cores > 1
        and points >= _MIN_POINTS
        and points * update.row_bytes >= _MIN_BYTES
        and update.row_bytes < hardware.cores * _LONG_SHARE
    )
