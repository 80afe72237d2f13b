"""A first look at the data: which rows each block of points can hit."""

from __future__ import annotations

from kachel.dialect.kernel import Alloc, Generic, Load
from kachel.dsl.expr import TRUE, ZERO, Expr, apply, index, minimum
from kachel.dsl.program import Body, If, Parallel
from kachel.dsl.types import Type
from kachel.hardware import Hardware
from kachel.lowering.cost.machine import budget
from kachel.lowering.owners.update import Update, as_index, put, reduction

BLOCK = 1024

_SAMPLE = 32
_FEW = 8
"""One block in this many may be awkward without changing the method."""


class Survey:
    """A block is awkward if it is spread over the rows, and not worth picking points from.

    Picking out a point costs as much as running it, unless that misses every cache. So it does not
    pay if the target fits one, or if neighbouring points often hit one row.
    """

    def __init__(self, update: Update, hardware: Hardware, *, may_pick: bool) -> None:
        self.update, self.hardware, self.may_pick = update, hardware, may_pick
        self.block = update.index("block", update.points, BLOCK)
        self.low, self.high, self.awkward = (
            Load(update.buffer(label, Type.I64, self.block.count), (self.block // BLOCK,))
            for label in ("lows", "highs", "awkward")
        )

    def take(self) -> tuple[Expr, Body]:
        """Whether many blocks are awkward, and the statements that find out."""
        number = self.update.index("number", self.block.count)
        is_awkward = apply("ne", as_index(self.awkward.buffer, number), ZERO)
        count, tally = self.update.tally("awkward_blocks", number, is_awkward)
        allocs = [Alloc(element.buffer) for element in (self.low, self.high, self.awkward)]
        body = (*allocs, Parallel((self.block,), self.look()), *tally)
        return apply("lt", number.stop, count * _FEW), body

    def look(self) -> Body:
        """If the first points of a block are spread out, the rest are not read."""
        update, block = self.update, self.block
        low, start_low = update.let("low", update.rows)
        high, start_high = update.let("high", index(-1))

        def bound(length: Expr) -> Generic:
            point = update.index("point", length)
            row = update.row(block + point)
            least, most = reduction(low, "min", point, row), reduction(high, "max", point, row)
            return least.but(body=least.body + most.body)

        sample = minimum(block.length, _SAMPLE)
        close = (
            bound(block.length),
            put(self.awkward, ZERO),
            put(self.low, low),
            put(self.high, high),
        )
        is_awkward, judge = self.judge(sample)
        spread = (
            put(self.awkward, is_awkward),
            put(self.low, index(-1)),
            put(self.high, update.rows - 1),
        )
        is_close = apply("le", high - low, update.rows // (4 * self.hardware.cores))
        return (*start_low, *start_high, bound(sample), If(is_close, close, (*judge, *spread)))

    def judge(self, sample: Expr) -> tuple[Expr, Body]:
        """Whether a block that is spread out is awkward."""
        if not self.may_pick:
            return TRUE, ()
        update = self.update
        point = update.index("point", sample - 1)
        rows = (update.row(self.block + point + step) for step in (0, 1))
        repeats, tally = update.tally("repeats", point, apply("eq", *rows))
        near_rows = index(budget(self.hardware.levels[-1]) // update.row_bytes)
        return apply("or", apply("le", update.rows, near_rows), apply("lt", ZERO, repeats)), tally
