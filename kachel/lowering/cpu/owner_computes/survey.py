"""A first look at the data: which rows each block of points can hit."""

from __future__ import annotations

from kachel.ir.expr import ZERO, Expr, apply, cond, index, minimum
from kachel.ir.kernel import Alloc, Generic, Load
from kachel.ir.program import Body, If, Parallel
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.transforms.indexed_update import Update, as_index, put, reduction

_BLOCK = 1024
_BLOCK_BYTES = 16 << 10
"""A block has at least this many bytes of updates, so that a sample costs little."""
_MAX_BLOCKS = 1 << 14
"""Beyond this many, blocks grow instead, which bounds the memory of a survey."""
_SAMPLE = 32
_FEW = 8
"""One block in this many may be of some kind without changing the method."""
_CLOSE, _SPREAD, _CROWDED = map(index, range(3))


class Survey:
    """A block's rows are close together, or spread, or spread with neighbours that repeat."""

    def __init__(self, update: Update, cores: int) -> None:
        self.update, self.cores = update, cores
        size = max(_BLOCK, _BLOCK_BYTES // update.row_bytes, typical(update.points) // _MAX_BLOCKS)
        self.block = update.index("block", update.points, size)
        self.low, self.high, self.kind = (
            Load(update.buffer(label, Type.I64, self.block.count), (self.block // size,))
            for label in ("lows", "highs", "kinds")
        )

    def take(self) -> tuple[Expr, Expr, Body]:
        """Whether many blocks are spread, whether many are crowded, and the work of finding out."""
        number = self.update.index("number", self.block.count)
        kind = as_index(self.kind.buffer, number)
        spread, count_spread = self.update.tally("spread", number, apply("le", _SPREAD, kind))
        crowded, count_crowded = self.update.tally("crowded", number, apply("eq", _CROWDED, kind))
        allocs = [Alloc(element.buffer) for element in (self.low, self.high, self.kind)]
        return (
            apply("lt", number.stop, spread * _FEW),
            apply("lt", number.stop, crowded * _FEW),
            (*allocs, Parallel((self.block,), self.look()), *count_spread, *count_crowded),
        )

    def look(self) -> Body:
        """If the first points of a block are spread, the rest are not read."""
        update, block = self.update, self.block
        low, start_low = update.let("low", update.rows)
        high, start_high = update.let("high", index(-1))

        def bound(length: Expr) -> Generic:
            point = update.index("point", length)
            row = update.row(block + point)
            least, most = reduction(low, "min", point, row), reduction(high, "max", point, row)
            return least.but(body=least.body + most.body)

        sample = minimum(block.length, _SAMPLE)
        is_close = apply("le", high - low, update.rows // (4 * self.cores))
        close = bound(block.length), *self.note(_CLOSE, low, high)
        return (*start_low, *start_high, bound(sample), If(is_close, close, self.judge(sample)))

    def judge(self, sample: Expr) -> Body:
        """Of a block that is spread."""
        update = self.update
        point = update.index("point", sample - 1)
        rows = (update.row(self.block + point + step) for step in (0, 1))
        repeats, count_repeats = update.tally("repeats", point, apply("eq", *rows))
        kind = cond(apply("lt", ZERO, repeats), _CROWDED, _SPREAD)
        return *count_repeats, *self.note(kind, index(-1), update.rows - 1)

    def note(self, kind: Expr, low: Expr, high: Expr) -> Body:
        return put(self.kind, kind), put(self.low, low), put(self.high, high)
