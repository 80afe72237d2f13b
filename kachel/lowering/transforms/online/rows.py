"""Forward substitution: statements around a row's maximum, as reductions over its columns.

Before:  s[i, j] = f(i, j) for j in i + 1;  top[i] = max(s[i, j] for j in i + 1);  ...
After:   peak = max(f(i, c) for c in N if c <= i);  ...
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.bounds import extremes
from kachel.ir.dependences import changed_in
from kachel.ir.expr import Apply, Expr, Index
from kachel.ir.kernel import always_evaluated
from kachel.ir.nodes import Node, contains, find, names_in, rewrite, substitute
from kachel.ir.presburger import strip_locations
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Bound,
    Buffer,
    Declare,
    Print,
    Read,
    Reduce,
    Role,
    Statement,
    nonzero_entries,
)
from kachel.lowering.analysis.dependences import determined
from kachel.lowering.emit.reductions import new_value
from kachel.lowering.transforms.online.masks import (
    Mask,
    assuming,
    holds,
    is_small,
    is_total,
    mask_of,
)

EXPONENTIALS = "exp", "exp2"
_MAX_NODES = 2000


class UnsuitedError(Exception):
    """The statements cannot run in one pass over the columns."""


class Fold(NamedTuple):
    """A reduction over the columns, for each row and each point of `extra`."""

    op: str
    term: Expr
    mask: Mask
    extra: tuple[Index, ...]


def canonical(value: Expr) -> Expr:
    """Equal for two uses of one formula, whatever their places and their own variables."""
    own = dict.fromkeys(axis for total in find(value, Reduce) for axis in total.axes)
    return strip_locations(
        substitute(value, {a: Index(f".{n}", a.stop) for n, a in enumerate(own)})
    )


def has_exponential(tree: object) -> bool:
    return any(part.op in EXPONENTIALS for part in find(tree, Apply))


@dataclass
class Rows:
    """What has been read of a block so far, in terms of one set of variables.

    A *matrix* is a buffer with an axis for each of `rows` and one for `column`. It is never stored.
    """

    rows: tuple[Index, ...]
    column: Index
    fresh: Callable[[str], str]
    declared: dict[Buffer, Expr]
    """The block's own buffers that start full of a constant."""
    layouts: dict[Buffer, tuple[Index, ...]] = field(default_factory=dict)
    values: dict[Buffer, Expr] = field(default_factory=dict)
    folds: dict[Read, Fold] = field(default_factory=dict)
    """By the element that stands for the result. Each uses only those before it."""
    bounds: list[Bound] = field(default_factory=list)
    """Those of the columns that a row visits, where they are not proved."""
    before: list[Statement] = field(default_factory=list)
    """Unrelated statements, which can run first."""
    epilogue: list[Assign] = field(default_factory=list)
    after: list[Statement] = field(default_factory=list)

    @property
    def matrices(self) -> set[Buffer]:
        return {buffer for buffer, layout in self.layouts.items() if self.column in layout}

    def is_late(self, value: Node) -> bool:
        """Whether it needs a whole row's result."""
        return any(result.buffer in value.names for result in self.folds)

    def find_matrices(self, value: Expr) -> None:
        for read in find(value, Read):
            layout = self._layout(read, (*self.rows, self.column))
            if layout and read.buffer in self.declared:
                self.layouts.setdefault(read.buffer, layout)

    def _layout(self, read: Read, axes: tuple[Index, ...]) -> tuple[Index, ...] | None:
        """Its subscripts, if they are those axes in some order, and each covers its extent."""
        layout = tuple(at for at in _offsets(read) if isinstance(at, Index))
        extents = tuple(map(_count, layout))
        is_whole = extents == tuple(e.maximum(extent, 0) for extent in read.buffer.shape)
        is_plain = not read.bounds and len(layout) == len(axes) and set(layout) == set(axes)
        return layout if is_whole and is_plain else None

    def _tracked(self, tree: object) -> Iterator[tuple[Expr, Index]]:
        """Each subscript of a known buffer, and the variable that it stands for."""
        for read in (read for read in find(tree, Read) if read.buffer in self.layouts):
            yield from zip(_offsets(read), self.layouts[read.buffer], strict=True)

    def _renaming(self, tree: object, axes: tuple[Index, ...]) -> dict[Expr, Index] | None:
        renaming = {at: row for at, row in self._tracked(tree) if row is not self.column}
        is_plain = all(at in axes and _count(at) is _count(row) for at, row in renaming.items())
        is_paired = len(renaming) == len(set(renaming.values())) == len(self.rows)
        return renaming if is_plain and is_paired else None

    def renamed(self, statement: Assign) -> Assign:
        """With `rows` as its own, and with `column` if it has a point for each."""
        if not set(self.rows) <= set(statement.axes):
            if (renaming := self._renaming(statement, statement.axes)) is None:
                raise UnsuitedError
            statement = substitute(statement, renaming)
        others = [axis for axis in statement.axes if axis not in self.rows]
        if len(others) != 1 or not self._is_along(others[0], statement):
            return statement
        target = statement.target
        moved, mask = self._on_columns(others[0], [target])
        statement = substitute(statement, {others[0]: moved})
        test = e.cond(mask, statement.condition, e.FALSE)
        return statement.but(axes=(*self.rows, self.column), condition=test)

    def _is_along(self, axis: Index, tree: Node) -> bool:
        """Whether an axis runs along a matrix, or along exponentials relative to a row's result."""
        if any(axis in at.names and kind is self.column for at, kind in self._tracked(tree)):
            return True
        powers = (p for p in find(tree, Apply) if p.op in EXPONENTIALS and axis in p.names)
        return any(not p.names.isdisjoint(self.layouts) or find_peak(p) for p in powers)

    def _on_columns(self, axis: Index, reads: list[Read]) -> tuple[Expr, Expr]:
        """An axis in terms of `column`, and the test that it is in its range."""
        start, place = first_column(axis, reads, self.layouts)
        if start is e.ZERO and _count(axis) is _count(self.column):
            return self.column, e.TRUE
        if not is_small(start) or not is_total(start + axis.stop):
            raise UnsuitedError
        if e.within(start + axis, e.ZERO, self.column.stop) is not e.TRUE:
            if not (place and is_total(self.column.stop)):
                raise UnsuitedError
            origin, is_used = place.start, e.apply("lt", e.ZERO, axis.stop)
            stop = e.cond(is_used, place.stop, origin + 1)
            for at in start, start + axis.stop - 1:
                self.bounds.append(
                    Bound(e.cond(is_used, at, e.ZERO) + origin, origin, stop, place.axis)
                )
        return self.column - start, e.within(self.column - start, e.ZERO, axis.stop)

    def resolved(self, value: Expr, axes: tuple[Index, ...]) -> Expr:
        """With definitions in the place of buffers, and results in that of column reductions."""

        def rule(node: Node) -> Node | None:
            if isinstance(node, Block) and not node.names.isdisjoint(self.layouts):
                raise UnsuitedError
            if isinstance(node, Read) and node.buffer in self.layouts:
                return self._element(node, axes)
            if isinstance(node, Reduce) and self._is_fold(node):
                (axis,) = node.axes
                moved, inside = self._on_columns(axis, find(node.value, Read))
                parts = substitute((node.value, node.condition), {axis: moved})
                term, test = (self.resolved(part, axes) for part in parts)
                return self._result(node.op, term, mask_of(inside) | mask_of(test), axes)
            return node if node.is_name else None

        result = rewrite(value, rule)
        if len(result.descendants) > _MAX_NODES:
            raise UnsuitedError
        return result

    def _is_fold(self, node: Reduce) -> bool:
        (axis, *others), is_peak = node.axes, find_peak(node) is node
        return (
            not others and self.column not in node.names and (is_peak or self._is_along(axis, node))
        )

    def _element(self, read: Read, axes: tuple[Index, ...]) -> Expr:
        subscripts = dict(zip(self.layouts[read.buffer], _offsets(read), strict=True))
        at = subscripts.pop(self.column, self.column)
        value = self.values.get(read.buffer) or self.declared.get(read.buffer)
        if (
            read.default
            or read.bounds
            or not value
            or any(a is not b for a, b in subscripts.items())
        ):
            raise UnsuitedError
        if at is self.column:
            return value
        # One column of each row, such as the label's, is picked up as the columns pass.
        if self.column in at.names or self.resolved(at, axes) is not at or not is_total(at):
            raise UnsuitedError
        wide = e.cast(value, value.type.wide)
        picked = e.cond(e.apply("eq", self.column, at), wide, e.identity_of("max", wide.type))
        result = self._result("max", picked, {}, axes)
        checks = tuple(bound for bound in read.all_bounds if bound.test is not e.TRUE)
        return e.cast(result.but(where=read.where, bounds=checks), value.type)

    def _result(self, op: str, term: Expr, mask: Mask, axes: tuple[Index, ...]) -> Read:
        term, test = assuming(term, mask), holds(mask.values())
        used = names_in([term, test])
        extra = tuple(a for a in axes if a in used and a not in (*self.rows, self.column))
        is_plain = op in ("add", "max", "min") and term.type.is_float and not nonzero_entries(term)
        is_box = all(axis.stop.names.isdisjoint(axes) for axis in extra)
        if not (is_plain and is_box) or self.is_late(test) or not test.names.isdisjoint(extra):
            raise UnsuitedError
        for result, fold in self.folds.items():
            is_alike = (fold.op, fold.mask.keys(), fold.extra) == (op, mask.keys(), extra)
            if is_alike and canonical(fold.term) is canonical(term):
                return result
        subscripts = (*self.rows, *extra)
        label = {"add": "sum"}.get(op, op)
        result = Read(
            Buffer(self.fresh(label), term.type, tuple(a.stop for a in subscripts)), subscripts
        )
        self.folds[result] = Fold(op, term, mask, extra)
        return result

    def take(self, statement: Assign) -> None:
        """Substitute into a statement. It defines a matrix, or it joins the epilogue."""
        statement = self.renamed(statement)
        target, axes = statement.target, statement.axes
        is_matrix = self.column in axes
        layout = self._layout(target, (*self.rows, self.column)[: len(self.rows) + is_matrix])
        is_defined = layout is not None and len(axes) == len(layout)
        is_new = target.buffer not in self.layouts
        if is_matrix and target.buffer not in self.declared:
            raise UnsuitedError
        if not is_matrix and (statement.condition is not e.TRUE or (statement.op and is_new)):
            is_defined = False
        if not is_defined and (is_matrix or not is_new):
            raise UnsuitedError
        if layout is not None and is_defined:
            if self.layouts.setdefault(target.buffer, layout) != layout:
                raise UnsuitedError
            mask = mask_of(self.resolved(statement.condition, axes))
            value = assuming(self.resolved(new_value(statement), axes), mask)
            value = e.cast(value, target.type)
            old = self._element(target, axes) if mask else value
            self.values[target.buffer] = e.cond(holds(mask.values()), value, old)
            statement = statement.but(op=None, value=value)
        else:
            others = (*target.subscripts, statement.condition, *(axis.stop for axis in axes))
            if not names_in(others).isdisjoint(self.layouts):
                raise UnsuitedError
            statement = statement.but(value=self.resolved(statement.value, axes))
        self.epilogue += [] if is_matrix else [statement]

    def split_off(self, statement: Assign) -> tuple[Declare, Assign, Assign] | None:
        """For a statement that combines the rows: a buffer of its terms, and its use of that."""
        totals = [part for part in always_evaluated(statement.value) if isinstance(part, Reduce)]
        nodes: list[Assign | Reduce] = [statement, *totals]
        for node in nodes if self.rows else ():
            if len(node.axes) != len(self.rows) or not self._renaming(node.value, node.axes):
                continue
            if node is statement and determined(statement.target.subscripts, node.axes) >= {
                *node.axes
            }:
                return None
            if not names_in([node.condition, statement.target]).isdisjoint(self.layouts):
                return None
            shape = tuple(map(_count, node.axes))
            terms = Read(Buffer(self.fresh("terms"), node.value.type, shape), node.axes)
            own, zero = node.but(value=terms), e.const(0, terms.type)
            value = e.cond(node.condition, node.value, zero)
            return (
                Declare(terms.buffer, zero, statement.where),
                Assign(node.axes, terms, None, value, e.TRUE, statement.where),
                rewrite(statement, {node: own}.get),
            )
        return None

    def verify(self) -> None:
        """The epilogue must keep to its own row of what it writes, which nothing else may read."""
        written: dict[Buffer, tuple[Expr | None, ...]] = {}
        for statement in self.epilogue:
            target = statement.target
            own = tuple(None if at.names.isdisjoint(self.rows) else at for at in target.subscripts)
            is_owned = determined(filter(None, own), statement.axes).issuperset(self.rows)
            if not is_owned or written.setdefault(target.buffer, own) != own:
                raise UnsuitedError
        uses: list[object] = [(fold.term, *fold.mask) for fold in self.folds.values()]
        for statement in self.epilogue:
            own_element = {strip_locations(statement.target): e.const(0, statement.target.type)}
            value = rewrite(strip_locations(statement.value), own_element.get)  # type: ignore[arg-type]
            uses += value, statement.condition, statement.target.subscripts, statement.axes
        if not names_in([uses, self.bounds]).isdisjoint(written):
            raise UnsuitedError


def _count(axis: Expr) -> Expr:
    assert isinstance(axis, Index)
    return e.maximum(axis.stop, 0)


def _offsets(read: Read) -> list[Expr]:
    starts = read.buffer.starts or (e.ZERO,) * len(read.subscripts)
    return [at - start for at, start in zip(read.subscripts, starts, strict=True)]


def find_peak(tree: Node) -> Reduce | None:
    """The first maximum of floats along one axis."""
    peaks = (r for r in find(tree, Reduce) if r.op == "max" and r.type.is_float)
    return next((peak for peak in peaks if len(peak.axes) == 1), None)


def first_column(
    axis: Index, reads: list[Read], stored: dict[Buffer, Expr] | dict[Buffer, tuple[Index, ...]]
) -> tuple[Expr, Bound | None]:
    """Where an axis starts, by a subscript that it moves. Also the bounds of that, if `stored`.

    Variables count from 0, so the `j` of `range(i, N)` appears in subscripts as `i + axis`.
    """
    for read in sorted(reads, key=lambda read: read.buffer not in stored):
        for at, bound in zip(_offsets(read), read.all_bounds[len(read.bounds) :], strict=True):
            if (form := affine(at, [axis])).step(axis) != 1:
                continue
            if read.buffer in stored:
                return form.base, bound
            if not form.base.names.isdisjoint(axis.stop.names):
                return form.base, None
    return e.ZERO, None


def read_block(body: Body, at: int, fresh: Callable[[str], str]) -> tuple[int, int, Rows]:
    """The statements that belong with the maximum in `body[at]`: their start, stop and meaning."""
    seed = body[at]
    assert isinstance(seed, Assign)
    state = _start(seed, body, fresh)
    first = at
    for position in reversed(range(at)):
        statement = body[position]
        if not changed_in(statement).isdisjoint(state.layouts) and not isinstance(
            statement, Declare
        ):
            if not isinstance(statement, Assign):
                raise UnsuitedError
            state.find_matrices(state.renamed(statement).value)
            first = position
    if not names_in([s for s in body[:first] if not isinstance(s, Declare)]).isdisjoint(
        state.layouts
    ):
        raise UnsuitedError
    last = _last_use(body, at, state)
    seen: set[Node] = set()
    for position, statement in enumerate(body[first : last + 1], first):
        if position == at or (isinstance(statement, Assign) and _uses(statement, state)):
            assert isinstance(statement, Assign)
            if position == last and (parts := state.split_off(statement)):
                state.before.append(parts[0])
                state.after.append(parts[2])
                statement = parts[1]  # noqa: PLW2901
            state.take(statement)
            seen |= statement.names
            continue
        results = {each.target.buffer for each in state.epilogue}
        is_bound = not statement.names.isdisjoint({*state.layouts, *results})
        is_declared = isinstance(statement, Declare) and statement.buffer in state.declared
        is_ordered = contains(statement, Print) or not changed_in(statement).isdisjoint(seen)
        if (is_bound or is_ordered) and not is_declared:
            raise UnsuitedError
        state.before.append(statement)
    later = names_in([state.after, body[last + 1 :]])
    if not later.isdisjoint(state.matrices):
        raise UnsuitedError
    unused = (state.values.keys() & state.declared.keys()) - later
    state.epilogue = [each for each in state.epilogue if each.target.buffer not in unused]
    state.verify()
    return first, last + 1, state


def _uses(statement: Statement, state: Rows) -> bool:
    return not statement.names.isdisjoint(state.layouts)


def _start(seed: Assign, body: Body, fresh: Callable[[str], str]) -> Rows:
    """The rows are the variables that the maximum depends on."""
    peak = find_peak(seed.value)
    assert peak
    (axis,), rows = peak.axes, tuple(axis for axis in seed.axes if axis in peak.names)
    declared = {
        each.buffer: each.fill
        for each in body
        if isinstance(each, Declare) and each.buffer.role is Role.LOCAL and not each.fill.names
        if not each.buffer.level
    }
    reads = find(peak.value, Read)
    stored = {r.buffer: r for r in reads if r.buffer in declared and r.names.issuperset(rows)}
    start, place = first_column(
        axis, reads, {b: r for b, r in stored.items() if len(b.shape) == len(rows) + 1}
    )
    ends = (None, place.stop - place.start - 1) if place else _hull(start + axis, (axis, *rows))
    column = Index(fresh(axis.label), ends[1] + 1)
    if not names_in([a.stop for a in (*rows, column)]).isdisjoint(seed.axes):
        raise UnsuitedError
    state = Rows(rows, column, fresh, declared)
    state.find_matrices(substitute(peak.value, {axis: column - start}))
    return state


def _hull(value: Expr, axes: tuple[Index, ...]) -> tuple[Expr, Expr]:
    if not (ends := extremes(value, axes)):
        raise UnsuitedError
    return ends


def _last_use(body: Body, at: int, state: Rows) -> int:
    """The last statement that reads a matrix or sums exponentials, judged by names and ranks."""
    matrices, results, last = set(state.layouts), set[Buffer](), at
    for position, statement in enumerate(body[at:], at):
        if not isinstance(statement, Assign):
            continue
        powers = [part for part in find(statement.value, Apply) if part.op in EXPONENTIALS]
        is_weighted = any(position == at or not p.names.isdisjoint(results) for p in powers)
        target, extra = statement.target.buffer, len(statement.axes) - len(state.rows)
        if not statement.names.isdisjoint(matrices) or is_weighted:
            last = position
            outside = _outside_reductions(statement.value)
            if extra == 1 and any(
                p in powers or getattr(p, "buffer", None) in matrices for p in outside
            ):
                matrices.add(target)
        if not extra and (position == last or not statement.names.isdisjoint(results)):
            results.add(target)
    return last


def _outside_reductions(value: Expr) -> list[Node]:
    seen: list[Node] = []

    def rule(node: Node) -> Node | None:
        seen.append(node)
        return node if isinstance(node, Reduce) or node.is_name else None

    rewrite(value, rule)
    return seen
