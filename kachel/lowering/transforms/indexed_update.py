"""A scatter, such as `y[ids[p], c] += v[p, c]`, as a series of points that each update one row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kachel.ir.expr import (
    ZERO,
    Apply,
    Expr,
    Index,
    all_of,
    apply,
    cast,
    ceil_div,
    cond,
    const,
    digits,
    index,
    known,
    maximum,
    minimum,
    product,
    span_of,
    within,
)
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kind,
    Load,
    Prefetch,
    Store,
    accesses,
    put,
    unchecked,
    walk,
    written,
)
from kachel.ir.nodes import Node, find, names_in, rewrite, substitute
from kachel.ir.program import Body, Buffer, If, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.analysis.iteration_counts import loop_indices, trips
from kachel.lowering.analysis.windows import unguarded
from kachel.lowering.transforms.simplify import simplified
from kachel.lowering.transforms.subranges import restricted

_PREFETCH_BYTES = 6 << 10
_MIN_POINT_BYTES = 16
"""Shorter rows take as long as this, so they are prefetched no further ahead."""
_MAX_TAIL = 16


@dataclass(frozen=True)
class IndexedUpdate:
    generic: Generic
    store: Store
    keyed: tuple[int, ...]
    """The axes of the target with data-dependent subscripts. Together they number its rows."""
    suffix: str
    batch: Index | None = None
    """If given, the update is only the tile of points that starts here, numbered from 0."""

    @property
    def points(self) -> Expr:
        total = product(maximum(axis.stop, 0) for axis in self.generic.serial)
        return minimum(self.batch.step, total - self.batch) if self.batch else total

    @property
    def rows(self) -> Expr:
        return product(self.store.buffer.shape[axis] for axis in self.keyed)

    @property
    def row_bytes(self) -> int:
        return trips(self.generic.parallel) * self.store.buffer.type.bytes

    @property
    def lead(self) -> int:
        """The prefetch distance, in points."""
        return ceil_div(_PREFETCH_BYTES, max(self.row_bytes, _MIN_POINT_BYTES))

    def index(self, label: str, stop: Expr | int, step: int = 1) -> Index:
        return Index(f"{label}.{self.suffix}", index(stop), index(step))

    def buffer(self, label: str, type: Type, *shape: Expr | int) -> Buffer:
        return Buffer(f"{label}.{self.suffix}", type, tuple(map(index, shape)))

    def let(self, label: str, value: Expr) -> tuple[Load, Body]:
        """A scalar, and the statements that declare it."""
        scalar = self.buffer(label, value.type)
        return Load(scalar), (Alloc(scalar), Store(scalar, (), value))

    def tally(self, label: str, axis: Index, test: Expr) -> tuple[Expr, Body]:
        """For how many values of `axis` a test holds, and the statements that count them."""
        total, declare = self.let(label, const(0, Type.I64))
        return cast(total, Type.INDEX), (*declare, reduction(total, "add", axis, test))

    def row(self, point: Expr) -> Expr:
        """The row that a point hits, or -1. It raises nothing: that is left to the point itself."""
        row, tests = index(0), []
        for axis in self.keyed:
            subscript = unchecked(unguarded(self.store.indices[axis]))
            extent = self.store.buffer.shape[axis]
            row = row * extent + subscript
            tests.append(within(subscript, ZERO, extent))
        return substitute(cond(all_of(tests), row, index(-1)), self._axes_at(point))

    def at(self, point: Expr, row: Expr | None = None, ahead: Expr | None = None) -> Body:
        """The work of one point. It prefetches the operands of the point `ahead`."""
        body, axes = self.statements(point, row, ahead), self.generic.parallel
        if not axes:
            return body
        whole = Generic(axes, (Kind.PARALLEL,) * len(axes), body, self.generic.line)
        return tuple(_without_masks(whole))

    def run(self, start: Expr, length: Expr, row: Expr) -> Generic:
        """The work of consecutive points that all hit one row, which can stay in registers."""
        step, axes = self.index("point", length), self.generic.parallel
        kinds = (Kind.ORDERED,) + (Kind.PARALLEL,) * len(axes)
        body = self.statements(start + step, row, start + step + self.lead)
        return Generic((step, *axes), kinds, body, self.generic.line)

    def statements(self, point: Expr, row: Expr | None = None, ahead: Expr | None = None) -> Body:
        """`at`, with the parallel axes left free. A `row` must be the point's own, and not -1."""
        body = self.generic.body
        if row and not find(list(map(unguarded, self.store.indices)), Check):
            body = self._with_row(row)
        early = self.prefetches(body, ahead) if ahead else ()
        return *early, *substitute(body, self._axes_at(point))

    def prefetches(self, body: Body, point: Expr) -> Body:
        """Prefetch at `point` the operands that `body` streams through, one point after another."""
        local = written([self.generic])
        streams = tuple(
            Prefetch(element.buffer, element.indices)
            for element in find(body, Load)
            if element.names.isdisjoint(local)
            and not element.names.isdisjoint(self.generic.serial)
            and not element.buffer.values
            and not find(element.indices, Load)
            and set(find(element.indices, Index)) <= set(self.generic.axes)
        )
        return substitute(streams, self._axes_at(point))

    def _with_row(self, row: Expr) -> Body:
        target, indices = self.store.target, list(self.store.indices)
        extents = [target.buffer.shape[axis] for axis in self.keyed]
        for axis, digit in zip(self.keyed, digits(row, extents), strict=True):
            indices[axis] = digit
        moved = Load(target.buffer, tuple(indices))
        moves: dict[Node, Node] = {target: moved}
        moves[self.store] = Store(moved.buffer, moved.indices, rewrite(self.store.value, moves.get))
        return rewrite(self.generic.body, moves.get)

    def _axes_at(self, point: Expr) -> dict[Index, Expr]:
        axes, point = self.generic.serial, point + (self.batch or 0)
        return dict(zip(axes, digits(point, [axis.stop for axis in axes]), strict=True))

    def is_started_by(self, statement: Statement) -> bool:
        """Whether a statement only initialises the target, so each thread can do its own rows."""
        target = self.store.buffer
        match statement:
            case Generic(axes, _, (Store(buffer, indices, value),)) if buffer is target:
                row = indices[self.keyed[0]]
                own = [e for e in accesses(self.generic.body) if e.buffer is target]
                return (
                    len(self.keyed) == len(own) == 1
                    and row in axes
                    and axes[axes.index(row)].stop is self.rows
                    and not statement.serial
                    and target not in value.names
                )
        return False

    def start_rows(self, fill: Statement | None, start: Expr, stop: Expr) -> Body:
        """A statement that this `is_started_by`, on some of the rows, before the first batch."""
        if not isinstance(fill, Generic):
            return ()
        axis, row = find(fill, Store)[0].indices[self.keyed[0]], self.index("row", stop - start)
        axes = tuple(row if other is axis else other for other in fill.axes)
        part = fill.but(axes=axes, body=substitute(fill.body, {axis: start + row}), joined=False)
        return (If(apply("eq", self.batch, ZERO), (part,)) if self.batch else part,)


def as_update(statement: Statement, suffix: str) -> IndexedUpdate | None:
    """`suffix` makes the names of new variables unique."""
    if not isinstance(statement, Generic) or statement.joined:
        return None
    serial, declared = statement.serial, {alloc.buffer for alloc in find(statement, Alloc)}
    stores = [store for store in find(statement, Store) if store.buffer not in declared]
    if len(stores) != 1 or not serial or Kind.REDUCTION in statement.kinds:
        return None
    store = stores[0]
    keyed = tuple(n for n, at in enumerate(store.indices) if not at.names.isdisjoint(serial))
    subscripts = [store.indices[axis] for axis in keyed]
    inner = (*statement.parallel, *loop_indices(s for s, _ in walk(statement.body)))
    is_fixed = names_in(subscripts).isdisjoint(written([statement]))
    is_keyed_by_points = find(subscripts, Load) and set(find(subscripts, Index)).isdisjoint(inner)
    is_static = all(known(axis.stop) for axis in serial[1:])  # So `digits` is cheap.
    update = IndexedUpdate(statement, store, keyed, suffix)
    is_countable = span_of(update.points)[1] + span_of(update.rows)[1] < 2**56
    return update if is_fixed and is_keyed_by_points and is_static and is_countable else None


def _without_masks(row: Generic) -> Iterator[Statement]:
    """Cut a row's tail into powers of two: a masked store is not forwarded, so loads stall."""
    *outer, axis = row.axes
    length = known(axis.stop)
    if outer or not length:
        yield row
        return
    tail = length % _MAX_TAIL
    sizes = length - tail, *(tail & 1 << n for n in reversed(range(tail.bit_length())))
    start = 0
    for size in filter(None, sizes):
        piece = restricted(row, {axis: Subrange(index(start), index(size))})
        if start > length - tail:  # One prefetch serves the whole tail.
            piece = piece.but(body=tuple(s for s in piece.body if not isinstance(s, Prefetch)))
        yield from simplified((piece,))
        start += size


def as_index(buffer: Buffer, *indices: Expr) -> Expr:
    return cast(Load(buffer, indices), Type.INDEX)


def reduction(total: Load, op: str, axis: Index, value: Expr) -> Generic:
    combined = Apply(op, (total, cast(value, total.type)), total.type)
    return Generic((axis,), (Kind.REDUCTION,), (put(total, combined),))
