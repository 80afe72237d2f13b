"""Builds the loops of an online reduction: tiles of rows, each passing once over its columns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kachel.errors import Where
from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.expr import Apply, Cond, Expr, Index
from kachel.ir.kernel import TileSize, loops
from kachel.ir.nodes import Node, contains, find, names_in, rewrite, substitute
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Buffer,
    Declare,
    For,
    If,
    NonZero,
    Parallel,
    Read,
    Reduce,
    Statement,
)
from kachel.ir.types import Type
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.analysis.operands import PANEL
from kachel.lowering.transforms.online import masks
from kachel.lowering.transforms.online.masks import Mask, holds
from kachel.lowering.transforms.online.rows import Fold, Rows, canonical
from kachel.lowering.transforms.online.weights import (
    Exponential,
    corrected,
    kept_factors,
    uncorrected,
    weighted,
)
from kachel.lowering.transforms.subranges import new_tile

_MIN_ROWS = 8
"""With fewer rows to share a column's operands, their scores are a small part of the traffic."""
_MIN_TILE_ROWS, _TILE_ROWS = 32, 64
_MIN_COLUMNS = 96
_MIN_SKIPPED_COLUMNS = 256
_TASKS_PER_CORE = 4
_MAX_PART, _MAX_TILES = 1 << 17, 512
"""One accumulator takes at most this many columns in this many tiles, which bounds its error."""


@dataclass
class Nest:
    """Builds this:

    parallel batch, tile of rows:
        for each part of the columns:             on threads instead, if the rows are few
            for each tile of its live columns:
                scores, their maximum so far, their weights;  rescale each sum, and add to it
        merge the parts and apply the late factors;  the epilogue
    """

    state: Rows
    hardware: Hardware
    where: Where

    def __post_init__(self) -> None:
        state = self.state
        self.column, self.fresh = state.column, state.fresh
        late = {result: fold for result, fold in state.folds.items() if state.is_late(fold.term)}
        self.sums = {result: weighted(fold, state) for result, fold in late.items()}
        reads = [read for fold in state.folds.values() for read in find(fold.term, Read)]
        self.streamed = [read for read in reads if self.column in read.names]
        depth = [axis for fold in state.folds.values() for axis in _inner_axes(fold)]
        self.shared = [read for read in self.streamed if not read.names.isdisjoint(depth)]
        """The operands with a vector for each column, such as keys and values."""
        tiled = (row for row in state.rows if row not in names_in(self.shared))
        self.tiled = sorted(tiled, key=lambda row: trips([row]))
        if self.shared and trips(self.tiled[-1:]) >= _MIN_TILE_ROWS:
            self.tiled = self.tiled[-1:]
        self.depth = depth
        self.staged: dict[Node, Node] = {}
        """While a tile is padded, what stands for each read that depends on its row."""
        self.out: list[Statement] = []
        self.own: dict[Index, Index] = {}
        """For the rows and the column, a variable over the current tile."""
        self.places: dict[Index, Expr] = {}

    @cached_property
    def has_reuse(self) -> bool:
        return bool(self.shared) and trips(self.tiled) >= _MIN_ROWS

    def pays(self) -> bool:
        """Otherwise whole rows stay in the cache, and fusing by rows does as well."""
        threshold, longest = self.hardware.chooser.threshold, self.column.stop.interval[1]
        least = threshold("min_online_columns", _MIN_COLUMNS)
        if (
            not self.sums
            or min(axis.stop.interval[1] for axis in (*self.state.rows, self.column)) < 1
        ):
            return False
        is_long = (
            4 * trips([self.column]) > budget(home_level(self.hardware)) * least // _MIN_COLUMNS
        )
        can_skip = bool(self.shared and self.skipping[0]) and longest >= 2 * least
        can_skip |= bool(self.shared and find(self.skipping[1], Read))  # Or no sum is tiled.
        return is_long or can_skip or (self.has_reuse and longest >= least)

    @cached_property
    def skipping(self) -> tuple[list[Expr], list[Expr], list[Expr]]:
        """The tests that every term needs, those that are filters, and what must be finite.

        A term that a filter leaves out does not exist. One whose score is `-inf` can still be NaN.
        """
        folds, needed, finite = self.state.folds, [], []
        for result, fold in folds.items():
            mask = fold.mask
            if found := self.sums.get(result):
                mask = found.mask | masks.score_mask(folds[found.exponential.peak].term)[0]
                finite.append(kept_factors(found))
            elif fold.op == "max":
                own, values = masks.score_mask(fold.term)
                mask, finite = mask | own, finite + values
            needed.append(mask)
        filters = list(masks.common(fold.mask for fold in folds.values()))
        least = self.hardware.chooser.threshold("min_online_columns", _MIN_COLUMNS)
        is_long = self.column.stop.interval[1] >= least * _MIN_SKIPPED_COLUMNS // _MIN_COLUMNS
        tests = list(dict.fromkeys([*filters, *masks.common(needed)])) if is_long else filters
        return tests, filters, finite if len(tests) > len(filters) else []

    def build(self, tiles: list[TileSize]) -> Body:
        state, tests = self.state, self.skipping
        may_skip = self.all_finite(tests[2])
        head, self.out = self.out, []
        outer = {row: row.but(name=self.fresh(row.label)) for row in state.rows}
        solved = self.tiled[: len(self.tiled) - self.is_padded]
        outer |= {row: new_tile(row, tiles) for row in solved}
        self.own = {row: Index(self.fresh(row.label), outer[row].length) for row in solved}
        for row in self.tiled[len(solved) :]:
            outer[row] = outer[row].but(step=e.index(self.tile_rows(row)))
            self.own[row] = Index(self.fresh(row.label), outer[row].step)
        self.lengths = {self.own[row]: outer[row].length for row in self.tiled}
        self.places = {row: outer[row] + self.own.get(row, 0) for row in state.rows}
        per_task = min(trips(self.tiled), 2 * _MIN_ROWS) if self.shared else 1
        is_few = trips(state.rows) < self.hardware.cores * per_task
        self.part = self.parts(_TASKS_PER_CORE * self.hardware.cores if is_few else 1)
        staged = self.stage_rows() if self.is_padded else {}
        lengths, self.lengths, self.staged = self.lengths, {}, staged
        running = {
            result: self.declare(
                result, (*self.part, *fold.extra), e.identity_of(fold.op, result.type)
            )
            for result, fold in state.folds.items()
        }
        task, self.out = self.out, []
        loop = self.pass_over_columns(running, may_skip, tiles)
        self.out = task
        self.out += [Parallel(self.part, loop)] if self.part and is_few else loops(self.part, loop)
        self.lengths, self.staged = lengths, {}
        self.finish(running)
        indices, body = tuple(outer.values()), tuple(self.out)
        is_serial = not indices or (self.part and is_few)
        return *head, *(loops(indices, body) if is_serial else [Parallel(indices, body)])

    @cached_property
    def row_reads(self) -> list[Read]:
        parts = [(fold.term, *fold.mask.values()) for fold in self.state.folds.values()]
        return [
            read
            for read in find(parts, Read)
            if self.tiled[-1] in read.names and not self.state.is_late(read)
        ]

    @cached_property
    def is_padded(self) -> bool:
        """Whether the last tile of rows is computed whole, so that no loop has a partial vector."""
        if not (self.shared and self.are_rows_last):
            return False
        terms = [(fold.term, *fold.mask.values()) for fold in self.state.folds.values()]
        is_box = names_in([axis.stop for axis in self.depth]).isdisjoint(
            (*self.state.rows, self.column, *self.depth)
        )
        return (
            is_box
            and all(map(masks.is_total, self.row_reads))
            and not contains(terms, Block, NonZero)
        )

    def tile_rows(self, row: Index) -> int:
        """More rows fetch the columns less often, but compute more of what a triangle hides."""
        unit, count = 2 * self.hardware.vector.bytes // 4, trips([row])
        is_ragged = any(row in test.names for test in self.skipping[0])
        most = _TILE_ROWS if is_ragged else 2 * _TILE_ROWS
        most = min(most, trips(self.state.rows) // (_TASKS_PER_CORE * self.hardware.cores))
        if row.stop.names:  # The padding of a short length is a large part of it.
            most = min(most, count // 4)
        return e.round_up(e.ceil_div(count, e.ceil_div(count, max(1, most // unit) * unit)), unit)

    def stage_rows(self) -> dict[Node, Node]:
        """Copy the operands of the rows, such as queries, with the rows along the lanes."""
        staged: dict[Node, Node] = {}
        for read in self.row_reads:
            row = self.tiled[-1]
            if self.column in read.names:
                staged[read] = substitute(read, {row: e.minimum(self.places[row], row.stop - 1)})
            else:
                axes = tuple(axis for axis in dict.fromkeys(self.depth) if axis in read.names)
                staged[read] = self.store(read.buffer.label + PANEL, read, axes)
        return staged

    def parts(self, least: int) -> tuple[Index, ...]:
        length = self.column.stop
        is_short = length.interval[1] <= _MAX_PART
        count = e.index(least) if is_short else e.maximum(e.ceil_div(length, _MAX_PART), least)
        return () if count is e.ONE else (Index(self.fresh("part"), count),)

    def all_finite(self, values: Iterable[Expr]) -> Expr:
        """A test that is evaluated once, before all tiles."""
        extra = [axis for fold in self.state.folds.values() for axis in fold.extra]
        axes = (*self.state.rows, self.column, *extra)
        sizes = [masks.magnitude(value, axes, self.tiled, self.column) for value in values]
        wide = (e.cast(size, size.type.wide) for size in sizes)
        test = e.all_of(e.apply("lt", size, e.const(math.inf, size.type)) for size in wide)
        return self.scalar("is_finite", test)

    # The pass over the columns

    def pass_over_columns(
        self, running: Mapping[Read, Read], may_skip: Expr, tiles: list[TileSize]
    ) -> Body:
        column, (tests, filters, _) = self.column, self.skipping
        start, stop = self.live_range(tests, filters, may_skip)
        longest = min(column.stop.interval[1], _MAX_PART)
        tile = new_tile(column.but(stop=stop - start), tiles, align=e.ceil_div(longest, _MAX_TILES))
        before, self.out = self.out, []
        self.own[column] = Index(self.fresh(column.label), tile.length)
        self.places[column] = start + tile + self.own[column]
        bounding = masks.column_range(tests, column, self.tiled)[2]
        # The range has enforced the filters that are the same for all rows of a tile.
        self.enforced = [t for t in filters if t in bounding and t.names.isdisjoint(self.tiled)]
        self.update(running)
        is_live: Expr = e.TRUE
        for test in (test for test in tests if test not in bounding):
            axes = tuple(axis for axis in (*self.tiled, column) if axis in test.names)
            somewhere = Reduce("or", tuple(map(self.own.__getitem__, axes)), self.placed(test))
            passes = somewhere if axes else self.placed(test)
            is_live = e.apply(
                "and",
                is_live,
                passes if test in filters else e.apply("or", passes, e.negate(may_skip)),
            )
        del self.own[column], self.places[column]
        body = tuple(self.out) if is_live is e.TRUE else (If(is_live, tuple(self.out)),)
        return *before, For(tile, body)

    def live_range(
        self, tests: list[Expr], filters: list[Expr], may_skip: Expr
    ) -> tuple[Expr, Expr]:
        """The columns of this part that some row of the tile needs."""
        column, rows = self.column, self.own.values()
        ends = [
            masks.column_range(self.placed(tuple(each)), column, rows) for each in (tests, filters)
        ]
        start, stop = (e.cond(may_skip, ends[0][n], ends[1][n]) for n in range(2))
        for part in self.part:
            length = e.ceil_div(column.stop, e.maximum(part.stop, 1))
            start, stop = e.maximum(start, part * length), e.minimum(stop, (part + 1) * length)
        # A bound that reads data is read once. The clamps prove the subscripts in range.
        start, stop = (
            self.scalar("bound", end) if find(end, Read) else end for end in (start, stop)
        )
        return e.minimum(e.maximum(start, 0), column.stop), e.maximum(
            e.minimum(stop, column.stop), 0
        )

    def update(self, running: Mapping[Read, Read]) -> None:
        folds, column = self.state.folds, self.column
        exponentials = dict.fromkeys(found.exponential for found in self.sums.values())
        known: list[tuple[Mask, Expr, Expr]] = []  # A value that is stored, under a mask.
        weights: dict[Exponential, tuple[Expr, Expr]] = {}

        def from_tile(value: Expr, mask: Mask) -> Expr:
            """With what the tile has stored, and with each product stored that can be."""

            def rule(node: Node) -> Node | None:
                if not isinstance(node, Apply | Cond | Reduce) or column not in node.names:
                    return node if node.is_name else None
                for own, key, element in known:
                    if own.keys() <= mask.keys() and canonical(node) is key:
                        return element
                is_matrix = node.names.isdisjoint(a for fold in folds.values() for a in fold.extra)
                if not isinstance(node, Reduce):
                    return None
                if not (is_matrix and masks.is_total(self.placed(node))):
                    return node
                known.append(({}, canonical(node), self.store("product", node, (column,))))
                return known[-1][2]

            return rewrite(value, rule)

        for peak in dict.fromkeys(each.peak for each in exponentials):
            fold, old = folds[peak], running[peak]
            score = e.cond(
                self.test(fold.mask),
                from_tile(fold.term, fold.mask),
                e.identity_of("max", peak.type),
            )
            if not isinstance(_unwidened(score), Read):
                score = self.store("score", score, (column,))
            known.insert(0, (fold.mask, canonical(fold.term), score))
            new = self.store("peak", e.apply("max", old, Reduce("max", (column,), score)))
            for each in (each for each in exponentials if each.peak is peak):
                reference = self.store("reference", _finite(new))
                weight = self.store("weight" + PANEL, each.of(score, reference), (column,))
                weights[each] = weight, self.store("rescale", each.of(_finite(old), reference))
            self.assign(old, new)
        for result, fold in folds.items():
            total, test = running[result], self.test(fold.mask)
            if found := self.sums.get(result):
                weight, rescale = weights[found.exponential]
                term = substitute(
                    from_tile(found.inside, fold.mask), {found.exponential.name: weight}
                )
                if term is weight and fold.mask.keys() == folds[found.exponential.peak].mask.keys():
                    test = e.TRUE  # The weights outside the mask are 0.
                kept = e.apply("mul", total, e.cast(rescale, total.type))
                self.assign(
                    total, e.apply("add", kept, Reduce("add", (column,), term, test)), fold.extra
                )
            elif all(result is not each.peak for each in exponentials):
                part = Reduce(fold.op, (column,), from_tile(fold.term, fold.mask), test)
                self.assign(total, e.apply(fold.op, total, part), fold.extra)

    def test(self, mask: Mask) -> Expr:
        return holds(test for test in mask.values() if test not in self.enforced)

    # After the last column

    def finish(self, running: Mapping[Read, Read]) -> None:
        state, final = self.state, dict[Buffer, Expr]()
        stored: dict[Expr, Expr] = {}

        def for_each_row(label: str, value: Expr, axes: tuple[Index, ...] = ()) -> Expr:
            if value not in stored:
                stored[value] = value if isinstance(value, Read) else self.store(label, value, axes)
            return stored[value]

        def finished(node: Node) -> Node | None:
            if (
                isinstance(node, Cond)
                and isinstance(node.otherwise, Reduce)
                and node.type is Type.BOOL
            ):
                is_row = node.names.isdisjoint(
                    a for fold in state.folds.values() for a in fold.extra
                )
                return (
                    for_each_row(
                        "is_live", e.cond(rewrite(node.test, finished), node.then, node.otherwise)
                    )
                    if is_row and not state.is_late(node.otherwise) and node.then is e.TRUE
                    else None
                )
            if isinstance(node, Read) and node.buffer in final:
                return self.checked(final[node.buffer], node.bounds, node.where)
            return node if node.is_name else None

        for result, fold in state.folds.items():
            value = self.merged(fold.op, running[result])
            if found := self.sums.get(result):
                peak, type = running[found.exponential.peak], result.type
                correction = substitute(found.correction, {found.exponential.name: peak})
                factor = for_each_row("correction", rewrite(correction, finished), self.part)
                scaled = self.merged("add", e.apply("mul", running[result], e.cast(factor, type)))
                sums = {corrected(type): scaled, uncorrected(type): value}
                value = substitute(rewrite(found.outside, finished), sums)
            final[result.buffer] = value if fold.extra else for_each_row(result.buffer.label, value)
        for statement in state.epilogue:
            value = self.checked(rewrite(statement.value, finished), state.bounds, statement.where)
            extra = tuple(axis for axis in statement.axes if axis not in state.rows)
            self.emit(statement.but(value=value), extra)

    def merged(self, op: str, value: Expr) -> Expr:
        return Reduce(op, self.part, value) if self.part else value

    def checked(self, value: Expr, bounds: Iterable[Any], where: Where | None) -> Expr:
        """With the faults of subscripts of a matrix, which is no longer there to raise them."""
        if not (bounds := tuple(bounds)):
            return value
        is_valid = Read(Buffer(self.fresh("in_range"), Type.BOOL, ()), (), None, where, bounds)
        self.out.append(Declare(is_valid.buffer, e.TRUE, self.where))
        return e.cond(is_valid, value, e.const(0, value.type))

    # Statements on a tile

    @cached_property
    def are_rows_last(self) -> bool:
        """With the lanes along the rows, no key is packed and no sum is across lanes."""
        lanes = self.hardware.vector.bytes // 4
        if self.shared:
            return trips(self.tiled[-1:]) >= lanes
        return not any(self.column in read.subscripts[-1].names for read in self.streamed)

    def declare(self, like: Expr, axes: tuple[Index, ...], fill: Expr, label: str = "") -> Read:
        """A buffer over `axes` and the tile's rows. Its subscripts are variables of the tile."""
        parts = [axis for axis in axes if axis in self.part]
        others = [axis for axis in axes if axis not in self.part]
        # With the lanes along the rows, the edge of a band would need masks.
        is_banded = not names_in(self.skipping[1]).isdisjoint(self.tiled)
        is_last = self.are_rows_last and not (
            is_banded and isinstance(like, Read) and like in self.sums
        )
        order = (*parts, *others, *self.tiled) if is_last else (*parts, *self.tiled, *others)
        own = tuple(self.own.get(axis, axis) for axis in order)
        name = self.fresh(label or vars(like)["buffer"].label)
        buffer = Buffer(name, like.type, tuple(e.maximum(self.placed(a.stop), 0) for a in own))
        self.out.append(Declare(buffer, fill, self.where))
        return Read(buffer, own)

    def store(self, label: str, value: Expr, axes: tuple[Index, ...] = ()) -> Read:
        element = self.declare(value, axes, e.const(0, value.type), label)
        self.assign(element, value, axes)
        return element

    def scalar(self, label: str, value: Expr) -> Expr:
        if not value.names:
            return value
        self.out.append(
            Declare(buffer := Buffer(self.fresh(label), value.type, ()), value, self.where)
        )
        return Read(buffer, ())

    def assign(self, target: Read, value: Expr, axes: tuple[Index, ...] = ()) -> None:
        self.emit(Assign((), target, None, value, e.TRUE, self.where), axes)

    def emit(self, statement: Assign, axes: tuple[Index, ...]) -> None:
        """For each row of the tile and each point of `axes`, with variables of its own."""

        def in_tile(node: Node) -> Node | None:
            if isinstance(node, Reduce) and node.axes == (self.column,) and self.column in self.own:
                return Reduce(node.op, (self.own[self.column],), node.value, node.condition)
            return node if node.is_name else None

        own = [self.own.get(axis, axis) for axis in (*self.tiled, *axes)]
        statement = self.placed(rewrite(statement.but(axes=tuple(own)), in_tile))
        renaming: dict[Index, Index] = {}
        for axis in statement.axes:
            renaming[axis] = Index(
                self.fresh(axis.label), substitute(self.lengths.get(axis, axis.stop), renaming)
            )
        self.out.append(substitute(statement, renaming))

    def placed(self, tree: Any) -> Any:
        return substitute(rewrite(tree, self.staged.get) if self.staged else tree, self.places)


def _inner_axes(fold: Fold) -> Iterator[Index]:
    yield from fold.extra
    yield from (axis for total in find(fold.term, Reduce) for axis in total.axes)


def _unwidened(value: Expr) -> Expr:
    return value.args[0] if isinstance(value, Apply) and value.op == "cast" else value


def _finite(value: Expr) -> Expr:
    """A reference for the weights. With an infinite one, a score equal to it would give NaN."""
    largest = e.const(float(np.finfo(value.type.dtype).max), value.type)
    return e.apply("min", e.apply("max", value, e.apply("neg", largest)), largest)
