"""Parallelise an indexed update by the owner-computes rule, which keeps its input order.

Each row of the target has one owner, which runs the points that hit it in order. No result depends
on who the owners are, so the generated code picks them by inspecting the indices.
"""

from __future__ import annotations

from itertools import count

from kachel.hardware import Hardware
from kachel.ir.expr import FALSE, TRUE, Expr, all_of, apply, index, negate
from kachel.ir.kernel import Generic, Kernel, map_bodies
from kachel.ir.program import Body, If, Parallel, Statement
from kachel.lowering.analysis.caches import budget
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.cpu.cost.parameters import COSTS, threshold
from kachel.lowering.cpu.owner_computes.inspector import Inspector
from kachel.lowering.cpu.owner_computes.scanning import by_scanning
from kachel.lowering.cpu.owner_computes.sorting import by_sorting
from kachel.lowering.transforms.indexed_update import IndexedUpdate, as_update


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
            if not update or not _is_worth_threads(update, hardware):
                is_inside = isinstance(statement, Parallel | Generic)
                result.append(statement if is_inside else map_bodies(statement, block))
            else:
                result += _parallelised(update, result, hardware)
        return tuple(result)

    return kernel.with_body(block(kernel.body))


def _parallelised(update: IndexedUpdate, before: list[Statement], hardware: Hardware) -> Body:
    """Inspector-executor: scan or sort, as the data suit. It may absorb a fill just `before` it.

    Points that are nearly in row order need no sort. Nor do short rows that seldom miss the cache:
    such a point costs less to run than to assign to an owner, so one core runs them all.
    """
    inspector = Inspector(update, hardware.cores)
    is_scattered, repeats, inspect = inspector.build()
    is_cached: Expr = FALSE
    if update.row_bytes * hardware.cores < threshold("min_sorted_row", hardware):
        cached_rows = index(int(budget(hardware.levels[-1])) // update.row_bytes)
        is_cached = apply("or", apply("le", update.rows, cached_rows), repeats)
    fill = before.pop() if before and update.is_started_by(before[-1]) else None
    scan = by_scanning(inspector, fill, is_alone=all_of([is_scattered, is_cached]))
    if is_cached is TRUE:  # No sort can run, so none takes memory.
        return *inspect, scan
    sort = by_sorting(update, fill, hardware.cores)
    return *inspect, If(all_of([is_scattered, negate(is_cached)]), sort, (scan,))


def _is_worth_threads(update: IndexedUpdate, hardware: Hardware) -> bool:
    points = typical(update.points)
    return (
        hardware.cores > 1
        and points >= threshold("min_owned_points", hardware)
        and points * update.row_bytes >= threshold("min_owned_bytes", hardware)
        and update.row_bytes < hardware.cores * COSTS.max_owned_row
    )
