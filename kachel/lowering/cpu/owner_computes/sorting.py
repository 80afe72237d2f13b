"""The executor for scattered points: a stable counting sort groups them by bucket of rows."""

from __future__ import annotations

from dataclasses import replace

from kachel.ir.expr import (
    ZERO,
    Expr,
    apply,
    cast,
    ceil_div,
    index,
    linear,
    maximum,
    minimum,
    span_of,
)
from kachel.ir.kernel import Alloc, Load, pointwise, put
from kachel.ir.program import Body, For, If, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.transforms.indexed_update import IndexedUpdate, as_index

_POINTS_A_BUCKET = 16
_MAX_BUCKETS = 512
_MAX_PARTS = 16
_TASKS_A_CORE = 8
_PADDING = 64
"""Avoids false sharing between the counts of two parts."""
_MIN_BATCH, _MAX_BATCH = 1 << 22, 1 << 30
"""How many points are sorted at a time."""
_ENTRY_BYTES = 8
_POINT, _ROW = index(0), index(1)


def by_sorting(update: IndexedUpdate, fill: Statement | None, cores: int) -> Body:
    """A bucket's rows get their `fill` just before their points, while they are in the cache.

    for batch of the points, in order:
        parallel part of the batch: sort it by bucket
        parallel equal part of the work: for bucket: (fill its rows; for part: run its points)

    Batches bound the scratch memory. Each one sweeps the target, so a large target gets batches
    whose entries take as many bytes as it does.
    """
    size = typical(update.rows) * update.row_bytes // _ENTRY_BYTES
    size = min(max(size, _MIN_BATCH), _MAX_BATCH)
    if span_of(update.points)[1] > size:
        # With no points, one batch still runs the fill.
        update = replace(update, batch=update.index("batch", maximum(update.points, 1), size))
    sort = _Sort(update, cores)
    body = Alloc(sort.starts), Alloc(sort.entries), sort.sort(), sort.run(fill)
    return (For(update.batch, body),) if update.batch else body


class _Sort:
    def __init__(self, update: IndexedUpdate, cores: int) -> None:
        self.update, self.tasks = update, _TASKS_A_CORE * cores
        self.parts = min(cores, _MAX_PARTS)
        self.part = update.index("part", self.parts)
        most = max(2, min(_MAX_BUCKETS, typical(update.points) // _POINTS_A_BUCKET))
        too_many = (apply("lt", index(most << n), update.rows) for n in range(52))
        self.shift = linear((cast(test, Type.INDEX), 1) for test in too_many)
        self.buckets = minimum(self.bucket_of(update.rows - 1) + 1, most)
        largest = max(span_of(count)[1] for count in (update.points, update.rows))
        type = Type.I32 if largest < 2**31 else Type.I64
        self.entries = update.buffer("entries", type, update.points, 2)
        """Each point with its row, by part, then by bucket, then in input order."""
        self.starts = update.buffer("starts", type, self.parts, most + _PADDING)
        """Where each bucket of a part starts in `entries`."""

    def bucket_of(self, row: Expr) -> Expr:
        return apply("shr", maximum(row, 0), self.shift)

    def start_of(self, bucket: Expr) -> Load:
        return Load(self.starts, (self.part, bucket))

    def sort(self) -> Parallel:
        """Counts go in `starts[b + 2]`. After the prefix sum, `starts[b + 1]` is b's cursor."""
        update = self.update
        chunk = ceil_div(update.points, self.parts)
        first = minimum(self.part * chunk, update.points)
        step = update.index("point", minimum(chunk, update.points - first))
        row, find_row = update.let("row", update.row(first + step))
        bucket, find_bucket = update.let("bucket", self.bucket_of(row))
        count, cursor = self.start_of(bucket + 2), self.start_of(bucket + 1)
        place, find_place = update.let("place", cast(cursor, Type.INDEX))
        slot = update.index("slot", self.buckets + 2)
        total, start_total = update.let("total", first)
        running_sum = put(total, total + cast(self.start_of(slot), Type.INDEX))
        entry = (Load(self.entries, (place, field)) for field in (_POINT, _ROW))
        scatter = *find_place, *map(put, entry, (first + step, row)), put(cursor, place + 1)
        body = (
            pointwise([slot], put(self.start_of(slot), ZERO)),
            For(step, (*find_row, *find_bucket, put(count, cast(count, Type.INDEX) + 1))),
            *start_total,
            For(slot, (running_sum, put(self.start_of(slot), total))),
            For(step, (*find_row, *find_bucket, *scatter)),
        )
        return Parallel((self.part,), body)

    def run(self, fill: Statement | None) -> Parallel:
        update = self.update
        task = update.index("task", self.tasks)
        first, find_first = self.buckets_before("first", task)
        last, find_last = self.buckets_before("last", task + 1)
        step = update.index("step", last - first)
        bucket, find_bucket = update.let("own", first + step)
        low, high = (apply("shl", end, self.shift) for end in (bucket, bucket + 1))
        fills = update.start_rows(fill, low, minimum(high, update.rows))
        buckets = For(step, (*find_bucket, *fills, For(self.part, self.points_of(bucket))))
        return Parallel((task,), (*find_first, *find_last, buckets), line=update.generic.line)

    def buckets_before(self, label: str, task: Expr) -> tuple[Expr, Body]:
        """A task's first bucket. For load balance, each point and each row counts as one unit."""
        update = self.update
        bucket = update.index("each", self.buckets)
        work = apply("shl", bucket, self.shift)
        for part in map(index, range(self.parts)):
            work += as_index(self.starts, part, bucket) - as_index(self.starts, part, ZERO)
        chunk = (update.points + update.rows) // self.tasks + 1
        return update.tally(label, bucket, apply("lt", work, task * chunk))

    def points_of(self, bucket: Expr) -> Body:
        update = self.update
        start, find_start = update.let("start", cast(self.start_of(bucket), Type.INDEX))
        stop, find_stop = update.let("stop", cast(self.start_of(bucket + 1), Type.INDEX))
        step = update.index("entry", stop - start)
        later = minimum(start + step + update.lead, update.points - 1)
        point, find_point = update.let("at", as_index(self.entries, start + step, _POINT))
        row, find_row = update.let("hit", as_index(self.entries, start + step, _ROW))
        ahead, find_ahead = update.let("ahead", as_index(self.entries, later, _POINT))
        work = If(apply("le", ZERO, row), update.at(point, row, ahead), update.at(point))
        return (*find_start, *find_stop, For(step, (*find_point, *find_row, *find_ahead, work)))
