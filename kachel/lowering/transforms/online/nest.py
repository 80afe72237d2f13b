"""Builds the loops of an online reduction: tiles of rows, each passing once over its columns."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kachel.errors import Where
from kachel.ir import expr as e
from kachel.ir.expr import Apply, Cond, Expr, Index
from kachel.ir.kernel import TileSize, loops
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Bound, Buffer, For, If, Parallel, Read, Reduce
from kachel.lowering.analysis.contractions import unwidened
from kachel.lowering.analysis.operands import PANEL
from kachel.lowering.transforms.online import masks
from kachel.lowering.transforms.online.masks import Mask
from kachel.lowering.transforms.online.rows import canonical
from kachel.lowering.transforms.online.schedule import Schedule
from kachel.lowering.transforms.online.tile import TileWriter
from kachel.lowering.transforms.online.weights import Exponential, corrected, uncorrected
from kachel.lowering.transforms.subranges import new_tile


@dataclass
class Nest:
    """Builds this, and adds the tile sizes that are to be solved to `tiles`:

    parallel batch, tile of rows:
        for each part of the columns:             on threads instead, if the rows are few
            for each tile of its live columns:
                scores, their maximum so far, their weights;  rescale each sum, and add to it
        merge the parts and apply the late factors;  the epilogue
    """

    schedule: Schedule
    where: Where
    tiles: list[TileSize]

    def __post_init__(self) -> None:
        schedule, state = self.schedule, self.schedule.state
        self.state, self.column, self.part = state, state.column, schedule.new_part()
        self.tile = TileWriter(state.fresh, self.where, schedule.tiled, schedule.are_rows_last)
        self.running: dict[Read, Read] = {}
        """The accumulator of each result."""
        self.stored: list[tuple[Mask, Expr, Expr]] = []
        """A value of the current columns in canonical form, under a mask, and where it is."""
        self.enforced: list[Expr] = []
        """The filters that hold in all those columns."""

    def build(self) -> Body:
        schedule, tile = self.schedule, self.tile
        may_skip, outer = self.are_finite(schedule.skipping.finite), self.enter_rows()
        is_serial = not outer or (self.part and schedule.has_few_rows)
        with tile.block() as task:
            tile.staged, lengths, tile.lengths = self.stage_rows(), tile.lengths, {}
            self.declare_accumulators()
            with tile.block() as part:
                self.pass_over_columns(may_skip)
            body = tuple(part)
            is_shared = self.part and is_serial
            tile.out += [Parallel(self.part, body)] if is_shared else loops(self.part, body)
            tile.staged, tile.lengths = {}, lengths
            self.finish()
        body = tuple(task)
        return *tile.out, *(loops(outer, body) if is_serial else [Parallel(outer, body)])

    def are_finite(self, values: Iterable[Expr]) -> Expr:
        axes = (*self.state.rows, self.column, *self.schedule.extra)
        sizes = (masks.magnitude(value, axes, self.tile.rows, self.column) for value in values)
        wide = (e.cast(size, size.type.wide) for size in sizes)
        tests = (e.apply("lt", size, e.const(math.inf, size.type)) for size in wide)
        return self.tile.scalar("is_finite", e.all_of(tests))

    def enter_rows(self) -> tuple[Index, ...]:
        """The variables of the outer loop."""
        tile, padded, outer = self.tile, self.schedule.padded_rows, []
        for row in self.state.rows:
            loop = row.but(name=tile.fresh(row.label))
            if row not in tile.rows:
                tile.places[row] = loop
            elif padded and row is tile.rows[-1]:
                tile.enter(row, loop := loop.but(step=e.index(padded)), loop.step)
                tile.lengths[tile.own[row]] = loop.length
            else:
                tile.enter(row, loop := new_tile(row, self.tiles), loop.length)
            outer.append(loop)
        return tuple(outer)

    def stage_rows(self) -> dict[Node, Node]:
        """For a padded tile: copy the operands of its rows, such as queries, or clamp their row."""
        tile, staged = self.tile, dict[Node, Node]()
        for read in self.schedule.row_reads if self.schedule.padded_rows else ():
            row = tile.rows[-1]
            if self.column in read.names:
                staged[read] = substitute(read, {row: e.minimum(tile.places[row], row.stop - 1)})
            else:
                axes = tuple(axis for axis in self.schedule.depth if axis in read.names)
                staged[read] = tile.store(read.buffer.label + PANEL, read, axes)
        return staged

    def declare_accumulators(self) -> None:
        for result, fold in self.state.folds.items():
            rows, is_last = self.tile.rows, self.schedule.sums_along_rows(fold.extra)
            axes = (*self.part, *((*fold.extra, *rows) if is_last else (*rows, *fold.extra)))
            start = e.identity_of(fold.op, result.type)
            self.running[result] = self.tile.declare(result.buffer.label, axes, start)

    # The pass over the columns

    def pass_over_columns(self, may_skip: Expr) -> None:
        tile, column, (tests, filters, _) = self.tile, self.column, self.schedule.skipping
        start, stop = self.live_range(may_skip)
        loop = new_tile(column.but(stop=stop - start), self.tiles, self.schedule.least_columns)
        tile.enter(column, start + loop, loop.length)
        bounding = masks.column_range(tests, column, tile.rows)[2]
        self.enforced = [t for t in filters if t in bounding and t.names.isdisjoint(tile.rows)]
        with tile.block() as steps:
            self.update_sums(self.update_maxima())
        body = tuple(steps)
        for test in (test for test in tests if test not in bounding):
            axes = tuple(tile.own[axis] for axis in (*tile.rows, column) if axis in test.names)
            is_live = Reduce("or", axes, tile.placed(test)) if axes else tile.placed(test)
            is_needed = is_live if test in filters else e.apply("or", is_live, e.negate(may_skip))
            body = (If(is_needed, body),)
        del tile.own[column], tile.places[column]
        tile.out.append(For(loop, body))

    def live_range(self, may_skip: Expr) -> tuple[Expr, Expr]:
        """The columns of this part that some row of the tile needs."""
        tile, column = self.tile, self.column
        tests, filters = (tile.placed(tuple(each)) for each in self.schedule.skipping[:2])
        least, most = (masks.column_range(x, column, tile.own.values()) for x in (tests, filters))
        start, stop = e.cond(may_skip, least[0], most[0]), e.cond(may_skip, least[1], most[1])
        for part in self.part:
            length = e.ceil_div(column.stop, e.maximum(part.stop, 1))
            start, stop = e.maximum(start, part * length), e.minimum(stop, (part + 1) * length)
        # A bound that reads data is read once. The clamps prove the subscripts in range.
        start, stop = (tile.scalar("bound", x) if find(x, Read) else x for x in (start, stop))
        start = e.minimum(e.maximum(start, 0), column.stop)
        return start, e.maximum(e.minimum(stop, column.stop), 0)

    def update_maxima(self) -> dict[Exponential, tuple[Expr, Expr]]:
        """For each exponential: the weights of these columns, and the factor for earlier sums."""
        tile, columns = self.tile, (self.column,)
        weights: dict[Exponential, tuple[Expr, Expr]] = {}
        exponentials = dict.fromkeys(found.exponential for found in self.schedule.sums.values())
        for peak in dict.fromkeys(each.peak for each in exponentials):
            fold, old = self.state.folds[peak], self.running[peak]
            term = self.from_tile(fold.term, fold.mask)
            score = e.cond(self.test(fold.mask), term, e.identity_of("max", peak.type))
            if not isinstance(unwidened(score), Read):
                score = tile.store("score", score, columns)
            self.stored.insert(0, (fold.mask, canonical(fold.term), score))
            new = tile.store("peak", e.apply("max", old, Reduce("max", columns, score)))
            reference = tile.store("reference", _finite(new))
            for each in (each for each in exponentials if each.peak is peak):
                weight = tile.store("weight" + PANEL, each.of(score, reference), columns)
                weights[each] = weight, tile.store("rescale", each.of(_finite(old), reference))
            tile.assign(old, new)
        return weights

    def update_sums(self, weights: dict[Exponential, tuple[Expr, Expr]]) -> None:
        folds, peaks = self.state.folds, [each.peak for each in weights]
        for result, fold in (
            (result, fold) for result, fold in folds.items() if result not in peaks
        ):
            kept: Expr = self.running[result]
            found, test = self.schedule.sums.get(result), self.test(fold.mask)
            term = self.from_tile(found.inside if found else fold.term, fold.mask)
            if found:
                weight, rescale = weights[found.exponential]
                term = substitute(term, {found.exponential.name: weight})
                kept = e.apply("mul", kept, e.cast(rescale, kept.type))
                if term is weight and fold.mask.keys() == folds[found.exponential.peak].mask.keys():
                    test = e.TRUE  # The weights outside the mask are 0.
            total = e.apply(fold.op, kept, Reduce(fold.op, (self.column,), term, test))
            self.tile.assign(self.running[result], total, fold.extra)

    def test(self, mask: Mask) -> Expr:
        return masks.holds(test for test in mask.values() if test not in self.enforced)

    def from_tile(self, value: Expr, mask: Mask) -> Expr:
        """With what is stored in its place. Each product is stored, unless it could fail."""

        def rule(node: Node) -> Node | None:
            if not isinstance(node, Apply | Cond | Reduce) or self.column not in node.names:
                return node if node.is_name else None
            for own, key, element in self.stored:
                if own.keys() <= mask.keys() and canonical(node) is key:
                    return element
            if not isinstance(node, Reduce):
                return None
            if not node.names.isdisjoint(self.schedule.extra) or not masks.is_total(
                self.tile.placed(node)
            ):
                return node
            element = self.tile.store("product", node, (self.column,))
            self.stored.append(({}, canonical(node), element))
            return element

        return rewrite(value, rule)

    # After the last column

    def finish(self) -> None:
        state, tile = self.state, self.tile
        final: dict[Buffer, Expr] = {}
        stored: dict[Expr, Expr] = {}

        def for_each_row(label: str, value: Expr, axes: tuple[Index, ...] = ()) -> Expr:
            if value not in stored:
                stored[value] = value if isinstance(value, Read) else tile.store(label, value, axes)
            return stored[value]

        def finished(node: Node) -> Node | None:
            match node:
                case Cond(test, e.TRUE, Reduce("or", (self.column,)) as has_terms):
                    return for_each_row("is_live", Cond(rewrite(test, finished), e.TRUE, has_terms))
                case Read(buffer, _, _, where, bounds) if buffer in final:
                    return self.checked(final[buffer], bounds, where)
            return node if node.is_name else None

        for result, fold in state.folds.items():
            value = self.merged(fold.op, self.running[result])
            if found := self.schedule.sums.get(result):
                peak = {found.exponential.name: self.running[found.exponential.peak]}
                correction = rewrite(substitute(found.correction, peak), finished)
                factor = e.cast(for_each_row("correction", correction, self.part), result.type)
                scaled = self.merged("add", e.apply("mul", self.running[result], factor))
                sums = {corrected(result.type): scaled, uncorrected(result.type): value}
                value = substitute(rewrite(found.outside, finished), sums)
            final[result.buffer] = value if fold.extra else for_each_row(result.buffer.label, value)
        for statement in state.epilogue:
            value = self.checked(rewrite(statement.value, finished), state.bounds, statement.where)
            extra = tuple(axis for axis in statement.axes if axis not in state.rows)
            tile.emit(statement.but(value=value), extra)

    def merged(self, op: str, value: Expr) -> Expr:
        return Reduce(op, self.part, value) if self.part else value

    def checked(self, value: Expr, bounds: Iterable[Bound], where: Where | None) -> Expr:
        """With the faults of the subscripts of a matrix, which is not there to raise them."""
        if not (bounds := tuple(bounds)):
            return value
        is_valid = self.tile.declare("in_range", (), e.TRUE).but(where=where, bounds=bounds)
        return e.cond(is_valid, value, e.const(0, value.type))


def _finite(value: Expr) -> Expr:
    """A reference for the weights. With an infinite one, a score equal to it would give NaN."""
    largest = e.const(float(np.finfo(value.type.dtype).max), value.type)
    above_least = e.apply("max", value, e.apply("neg", largest))
    return e.cond(e.apply("lt", value, largest), above_least, largest)
