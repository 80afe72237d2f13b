"""A statement whose target moves with data, as a sequence of points that each hit one row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kachel.ir.expr import (
    ZERO,
    Apply,
    Cond,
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
    indices_of,
    unchecked,
    walk,
    written,
)
from kachel.ir.nodes import Node, find, names_in, rewrite, substitute
from kachel.ir.program import Body, Buffer, If, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.transforms.simplify import simplified

_LEAD_BYTES = 6 << 10
_LONGEST_TAIL = 16


@dataclass(frozen=True)
class Update:
    generic: Generic
    store: Store
    keyed: tuple[int, ...]
    """The axes of the target that the data pick. Together they number its rows."""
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
        """How many points ahead of its use an operand is asked for."""
        return ceil_div(_LEAD_BYTES, max(self.row_bytes, 16))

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
            subscript = unchecked(_unclamped(self.store.indices[axis]))
            extent = self.store.buffer.shape[axis]
            row = row * extent + subscript
            tests.append(within(subscript, ZERO, extent))
        return substitute(cond(all_of(tests), row, index(-1)), self._axes_at(point))

    def at(self, point: Expr, row: Expr | None = None, ahead: Expr | None = None) -> Body:
        """The work of one point. It starts to fetch the operands of the point `ahead`."""
        body, axes = self._body(point, row, ahead), self.generic.parallel
        if not axes:
            return body
        whole = Generic(axes, (Kind.PARALLEL,) * len(axes), body, self.generic.line)
        return tuple(_without_masks(whole))

    def statements(self, point: Expr, row: Expr | None = None) -> Body:
        """The work of one point, at any values of the parallel axes."""
        return self._body(point, row, None)

    def run(self, start: Expr, length: Expr, row: Expr) -> Generic:
        """The work of consecutive points that all hit one row, which can stay in registers."""
        step, axes = self.index("point", length), self.generic.parallel
        kinds = (Kind.ORDERED,) + (Kind.PARALLEL,) * len(axes)
        body = self._body(start + step, row, start + step + self.lead)
        return Generic((step, *axes), kinds, body, self.generic.line)

    def _body(self, point: Expr, row: Expr | None, ahead: Expr | None) -> Body:
        """A `row` that is given must be the point's own, and not -1."""
        body = self.generic.body
        if row and not find(list(map(_unclamped, self.store.indices)), Check):
            body = self._aimed_at(row)
        early = self.prefetches(body, ahead) if ahead else ()
        return *early, *substitute(body, self._axes_at(point))

    def prefetches(self, body: Body, point: Expr) -> Body:
        """For the elements of a point that `body` reads in step with the points."""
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

    def _aimed_at(self, row: Expr) -> Body:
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
        """Whether a statement only sets the whole target, so that each owner can do its part."""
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


def as_update(statement: Statement, suffix: str) -> Update | None:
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
    is_keyed_by_points = (
        bool(find(subscripts, Load))
        and names_in(subscripts).isdisjoint(written([statement]))
        and set(find(subscripts, Index)).isdisjoint(_inner_indices(statement))
    )
    has_cheap_numbers = all(known(axis.stop) for axis in serial[1:])
    update = Update(statement, store, keyed, suffix)
    is_countable = span_of(update.points)[1] + span_of(update.rows)[1] < 2**56
    return update if is_keyed_by_points and has_cheap_numbers and is_countable else None


def _inner_indices(generic: Generic) -> set[Index]:
    return {*generic.parallel, *(i for s, _ in walk(generic.body) for i in indices_of(s))}


def _without_masks(row: Generic) -> Iterator[Statement]:
    """A load waits for any recent masked store near it, so cut a row's tail into powers of two."""
    *outer, axis = row.axes
    length = known(axis.stop)
    if outer or not length:
        yield row
        return
    tail = length % _LONGEST_TAIL
    sizes = length - tail, *(tail & 1 << n for n in reversed(range(tail.bit_length())))
    start = 0
    for size in filter(None, sizes):
        piece = Index(axis.name, index(size))
        body = substitute(row.body, {axis: piece + start})
        if start > length - tail:  # One prefetch serves the whole tail.
            body = tuple(statement for statement in body if not isinstance(statement, Prefetch))
        yield from simplified((row.but(axes=(piece,), body=body),))
        start += size


def _unclamped(subscript: Expr) -> Expr:
    """A subscript that is data is replaced by 0 if its check fails."""
    match subscript:
        case Cond(Check(), inner, otherwise) if otherwise is ZERO:
            return inner
    return subscript


def as_index(buffer: Buffer, *indices: Expr) -> Expr:
    return cast(Load(buffer, indices), Type.INDEX)


def put(element: Load, value: Expr) -> Store:
    return Store(element.buffer, element.indices, cast(value, element.type))


def reduction(total: Load, op: str, axis: Index, value: Expr) -> Generic:
    combined = Apply(op, (total, cast(value, total.type)), total.type)
    return Generic((axis,), (Kind.REDUCTION,), (put(total, combined),))
