"""Forward substitution: statements around a row's maximum, as reductions over its columns.

Before:  s[i, j] = f(i, j) for j in i + 1;  top[i] = max(s[i, j] for j in i + 1);  ...
After:   peak = max(f(i, c) for c in N if c <= i);  ...
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.dependences import defined_in
from kachel.ir.expr import Apply, Cond, Expr, Index
from kachel.ir.kernel import always_evaluated
from kachel.ir.nodes import Node, find, names_in, rewrite, substitute
from kachel.ir.presburger import strip_locations
from kachel.ir.program import (
    Assign,
    Block,
    Bound,
    Buffer,
    Read,
    Reduce,
    nonzero_entries,
)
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
    epilogue: list[Assign] = field(default_factory=list)
    """What is left to do for each row."""
    current: Assign | None = None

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
        extents = tuple(map(count_of, layout))
        is_whole = extents == tuple(e.maximum(extent, 0) for extent in read.buffer.shape)
        is_plain = not read.bounds and len(layout) == len(axes) and set(layout) == set(axes)
        return layout if is_whole and is_plain else None

    def _tracked(self, tree: object) -> Iterator[tuple[Expr, Index]]:
        """Each subscript of a known buffer, and the variable that it stands for."""
        for read in (read for read in find(tree, Read) if read.buffer in self.layouts):
            yield from zip(_offsets(read), self.layouts[read.buffer], strict=True)

    def renaming(self, tree: object, axes: tuple[Index, ...]) -> dict[Expr, Index] | None:
        renaming = {at: row for at, row in self._tracked(tree) if row is not self.column}
        is_plain = all(at in axes and count_of(at) is count_of(row) for at, row in renaming.items())
        is_paired = len(renaming) == len(set(renaming.values())) == len(self.rows)
        return renaming if is_plain and is_paired else None

    def renamed(self, statement: Assign) -> Assign:
        """With `rows` as its own, and with `column` if it has a point for each."""
        if not set(self.rows) <= set(statement.axes):
            if (renaming := self.renaming(statement, statement.axes)) is None:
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
        if start is e.ZERO and count_of(axis) is count_of(self.column):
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
                if not (is_total(node) or self._is_certain(node)):
                    raise UnsuitedError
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

    def _is_certain(self, node: Reduce) -> bool:
        """Whether the statement evaluates it for every row, and so has its faults."""
        assert self.current
        is_plain = self.current.condition is e.TRUE
        return is_plain and node in always_evaluated(self.current.value, (Reduce, Block))

    def _is_fold(self, node: Reduce) -> bool:
        (axis, *others), is_peak = node.axes, find_peak(node) is node
        return (
            not others and self.column not in node.names and (is_peak or self._is_along(axis, node))
        )

    def _element(self, read: Read, axes: tuple[Index, ...]) -> Expr:
        subscripts = dict(zip(self.layouts[read.buffer], _offsets(read), strict=True))
        at = subscripts.pop(self.column, self.column)
        value = self.values.get(read.buffer) or self.declared.get(read.buffer)
        is_own_row = all(own is row for row, own in subscripts.items())
        if read.default or read.bounds or not (value and is_own_row):
            raise UnsuitedError
        if at is self.column:
            return value
        # One column of each row, such as the label's, is picked up as the columns pass.
        if self.column in at.names or self.resolved(at, axes) is not at or not is_total(at):
            raise UnsuitedError
        checks = tuple(bound for bound in read.all_bounds if bound.test is not e.TRUE)

        def picked(part: Node) -> Node | None:
            """What needs the whole row, as in a log-softmax, is applied to the picked value."""
            if not isinstance(part, Expr) or self.column not in part.names:
                return part if isinstance(part, Expr) or part.is_name else None
            if self.is_late(part):
                if isinstance(part, Reduce):
                    raise UnsuitedError
                return None
            if not part.type.is_float:
                raise UnsuitedError
            wide = e.cast(part, part.type.wide)
            term = e.cond(e.apply("eq", self.column, at), wide, e.identity_of("max", wide.type))
            result = self._result("max", term, {}, axes)
            return e.cast(result.but(where=read.where, bounds=checks), part.type)

        if self.column not in value.names or (self.is_late(value) and find(value, Cond)):
            raise UnsuitedError
        return rewrite(value, picked)

    def _result(self, op: str, term: Expr, mask: Mask, axes: tuple[Index, ...]) -> Read:
        term, test = assuming(term, mask), holds(mask.values())
        used = names_in([term, test])
        extra = tuple(a for a in axes if a in used and a not in (*self.rows, self.column))
        is_plain = op in ("add", "max", "min") and term.type.is_float and not nonzero_entries(term)
        is_box = all(axis.stop.names.isdisjoint(axes) for axis in extra)
        if not (used - defined_in([term, test])).isdisjoint(defined_in(self.current) - {*axes}):
            raise UnsuitedError  # It depends on the variable of a sum around it.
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
        statement = self.current = self.renamed(statement)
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


def count_of(axis: Expr) -> Expr:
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
    axis: Index, reads: list[Read], stored: Container[Buffer]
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
