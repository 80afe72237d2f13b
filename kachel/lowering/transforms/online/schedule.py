"""Whether an online reduction pays, how its rows are tiled, and which columns it can skip."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.expr import Expr, Index
from kachel.ir.nodes import contains, find, names_in
from kachel.ir.program import Block, NonZero, Read, Reduce
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.transforms.online import masks
from kachel.lowering.transforms.online.rows import Rows
from kachel.lowering.transforms.online.weights import kept_factors, weighted

_MIN_SHARING_ROWS = 8
"""With fewer rows for each key, the scores are a small part of the traffic."""
_TILE_ROWS = 64
_MIN_COLUMNS = 192
"""From this length tiles are worth skipping, and from three times it, rows are worth cutting."""
_LONG_ROW = 8192
_TASKS_PER_CORE = 4
_MAX_PART, _MAX_TILES = 1 << 17, 512
"""One accumulator takes at most this many columns in this many tiles, which bounds its error."""


class Skipping(NamedTuple):
    """A term that a filter leaves out does not exist. One with a score of `-inf` can be NaN."""

    tests: list[Expr]
    """Those that every term needs."""
    filters: list[Expr]
    """Those of them that are filters."""
    finite: list[Expr]
    """What must be finite for the others to be used."""


@dataclass
class Schedule:
    state: Rows
    hardware: Hardware

    def __post_init__(self) -> None:
        state, folds = self.state, self.state.folds
        self.sums = {
            at: weighted(fold, state) for at, fold in folds.items() if state.is_late(fold.term)
        }
        self.parts = [(fold.term, *fold.mask.values()) for fold in folds.values()]
        self.extra = [axis for fold in folds.values() for axis in fold.extra]
        inner = (axis for total in find(self.parts, Reduce) for axis in total.axes)
        self.depth = list(dict.fromkeys([*self.extra, *inner]))
        self.streamed = [read for read in find(self.parts, Read) if state.column in read.names]
        self.keys = [read for read in self.streamed if not read.names.isdisjoint(self.depth)]
        """The operands with a vector for each column. Rows that share them are tiled."""
        self.tiled = sorted(
            (r for r in state.rows if r not in names_in(self.keys)), key=lambda r: trips([r])
        )
        if self.keys and trips(self.tiled[-1:]) >= _TILE_ROWS // 2:
            self.tiled = self.tiled[-1:]
        self.least = self.hardware.chooser.threshold("min_online_columns", _MIN_COLUMNS)
        self.longest = state.column.stop.interval[1]

    def pays(self) -> bool:
        """Otherwise whole rows stay in the cache, and fusing by rows does as well."""
        column, (tests, filters, _) = self.state.column, self.skipping
        if not self.sums or min(axis.stop.interval[1] for axis in (*self.state.rows, column)) < 1:
            return False
        if 4 * trips([column]) * _MIN_COLUMNS > budget(home_level(self.hardware)) * self.least:
            return True
        is_shared = trips(self.tiled) >= _MIN_SHARING_ROWS and self.longest >= 3 * self.least
        can_skip = tests and self.longest >= self.least
        # Under a filter that reads data, the products would not be tiled at all.
        is_loose = not find(column.stop, Read) and (can_skip or find(filters, Read))
        return bool(self.keys and (is_shared or is_loose))

    @cached_property
    def skipping(self) -> Skipping:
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
        others = masks.common(needed) if self.longest >= self.least else ()
        tests = list(dict.fromkeys([*filters, *others]))
        return Skipping(tests, filters, finite if len(tests) > len(filters) else [])

    @cached_property
    def are_rows_last(self) -> bool:
        """With the lanes along the rows, no key is packed and no sum is across lanes."""
        if self.keys:
            return trips(self.tiled[-1:]) >= self.hardware.vector.bytes // 4
        return not any(self.state.column in read.subscripts[-1].names for read in self.streamed)

    def sums_along_rows(self, extra: tuple[Index, ...]) -> bool:
        """Not if its values fill the lanes, or if the edge of a band would need masks."""
        is_long = trips(extra[-1:]) >= 2 * self.hardware.vector.bytes // 4
        is_banded = not names_in(self.skipping.filters).isdisjoint(self.tiled)
        return self.are_rows_last and not (is_long or is_banded)

    @cached_property
    def row_reads(self) -> list[Read]:
        reads = (read for read in find(self.parts, Read) if self.tiled[-1] in read.names)
        return [read for read in reads if not self.state.is_late(read)]

    @cached_property
    def padded_rows(self) -> int | None:
        """The rows of a tile, if the last one is computed whole, so that no vector is partial.

        More rows fetch the keys less often, but compute more of what a triangle hides.
        """
        state, variables = self.state, (*self.state.rows, self.state.column, *self.depth)
        if not (self.keys and self.are_rows_last) or contains(self.parts, Block, NonZero):
            return None
        is_box = names_in([axis.stop for axis in self.depth]).isdisjoint(variables)
        if not (is_box and all(map(masks.is_total, self.row_reads))):
            return None
        row, unit = self.tiled[-1], 2 * self.hardware.vector.bytes // 4
        most, count = _TILE_ROWS * (1 if row in names_in(self.skipping.tests) else 2), trips([row])
        if not self.has_few_rows:
            most = min(most, trips(state.rows) // (_TASKS_PER_CORE * self.hardware.cores))
        if row.stop.names:  # The padding of a short length is a large part of it.
            most = min(most, count // 4)
        tiles = e.ceil_div(count, max(1, most // unit) * unit)
        return e.round_up(e.ceil_div(count, tiles), unit)

    @cached_property
    def has_few_rows(self) -> bool:
        """Whether the cores must share the columns."""
        is_long = trips([self.state.column]) >= _LONG_ROW  # Then its keys come from memory.
        most = 2 * (_TILE_ROWS if is_long else _MIN_SHARING_ROWS)
        per_task = min(trips(self.tiled), most) if self.keys else 1
        return trips(self.state.rows) < self.hardware.cores * per_task

    def new_part(self) -> tuple[Index, ...]:
        """A variable over the parts of the columns that have accumulators of their own, if any."""
        count = e.index(_TASKS_PER_CORE * self.hardware.cores if self.has_few_rows else 1)
        if self.longest > _MAX_PART:
            count = e.maximum(e.ceil_div(self.state.column.stop, _MAX_PART), count)
        return () if count is e.ONE else (Index(self.state.fresh("part"), count),)

    @property
    def least_columns(self) -> int:
        """Of a tile."""
        return e.ceil_div(min(self.longest, _MAX_PART), _MAX_TILES)
