"""The inspector: bounds on the rows that each block of points hits."""

from __future__ import annotations

from kachel.ir.expr import ZERO, Expr, apply, cond, index, minimum
from kachel.ir.kernel import Alloc, Generic, Load, put
from kachel.ir.program import Body, If, Parallel
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.transforms.indexed_update import IndexedUpdate, as_index, reduction

_BLOCK = 1024
_BLOCK_BYTES = 16 << 10
"""A block has at least this many bytes of updates, so that a sample costs little."""
_MAX_BLOCKS = 1 << 14
"""Beyond this many, blocks grow instead, which bounds the inspector's memory."""
_SAMPLE = 32
_FEW = 8
"""Up to one block in this many may be of a kind without changing the executor."""
_CLUSTERS_A_CORE = 4
"""A block is clustered if it spans at most a core's rows divided by this."""
_CLUSTERED, _SCATTERED, _REPEATING = map(index, range(3))


class Inspector:
    """A block's rows are clustered, or scattered, or scattered with consecutive repeats."""

    def __init__(self, update: IndexedUpdate, cores: int) -> None:
        self.update, self.cores = update, cores
        size = max(_BLOCK, _BLOCK_BYTES // update.row_bytes, typical(update.points) // _MAX_BLOCKS)
        self.block = update.index("block", update.points, size)
        self.low, self.high, self.kind = (
            Load(update.buffer(label, Type.I64, self.block.count), (self.block // size,))
            for label in ("lows", "highs", "kinds")
        )

    def build(self) -> tuple[Expr, Expr, Body]:
        """Whether many blocks are scattered, whether many repeat, and the code that finds out."""
        update, number = self.update, self.update.index("number", self.block.count)
        kind = as_index(self.kind.buffer, number)
        scattered, count_scattered = update.tally("spread", number, apply("le", _SCATTERED, kind))
        repeats, count_repeats = update.tally("crowded", number, apply("eq", _REPEATING, kind))
        allocs = [Alloc(element.buffer) for element in (self.low, self.high, self.kind)]
        code = *allocs, Parallel((self.block,), self.inspect()), *count_scattered, *count_repeats
        is_scattered = apply("lt", number.stop, scattered * _FEW)
        return is_scattered, apply("lt", number.stop, repeats * _FEW), code

    def inspect(self) -> Body:
        """If the first points of a block are scattered, the rest are not read."""
        update, block = self.update, self.block
        low, start_low = update.let("low", update.rows)
        high, start_high = update.let("high", index(-1))

        def bound(length: Expr) -> Generic:
            point = update.index("point", length)
            row = update.row(block + point)
            least, most = reduction(low, "min", point, row), reduction(high, "max", point, row)
            return least.but(body=least.body + most.body)

        sample = minimum(block.length, _SAMPLE)
        is_narrow = apply("le", high - low, update.rows // (_CLUSTERS_A_CORE * self.cores))
        whole = bound(block.length), *self.record(_CLUSTERED, low, high)
        return *start_low, *start_high, bound(sample), If(is_narrow, whole, self.classify(sample))

    def classify(self, sample: Expr) -> Body:
        """Classify a scattered block by whether consecutive points of its sample repeat a row."""
        update = self.update
        point = update.index("point", sample - 1)
        rows = (update.row(self.block + point + step) for step in (0, 1))
        repeats, count_repeats = update.tally("repeats", point, apply("eq", *rows))
        kind = cond(apply("lt", ZERO, repeats), _REPEATING, _SCATTERED)
        return *count_repeats, *self.record(kind, index(-1), update.rows - 1)

    def record(self, kind: Expr, low: Expr, high: Expr) -> Body:
        return put(self.kind, kind), put(self.low, low), put(self.high, high)
