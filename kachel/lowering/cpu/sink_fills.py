"""Fill sinking: each iteration of a `parallel` loop fills the rows that it goes on to update."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from kachel.hardware import Hardware
from kachel.ir.expr import ONE, Index
from kachel.ir.kernel import Kernel, Store, accesses, groups, map_bodies, pointwise
from kachel.ir.nodes import names_in
from kachel.ir.program import Body, Parallel, Statement
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.iteration_counts import size_of, trips
from kachel.lowering.transforms.dead_fills import whole_fill

_MIN_ROW_BYTES = 256


def sink_fills(kernel: Kernel, hardware: Hardware) -> Kernel:
    """The rows are then in the cache of the core that needs them.

    Before:  y[b, k] = 0;  parallel b in B: y[b, ids[b, p]] += x[b, p] for p in P
    After:   parallel b in B: (y[b, k] = 0;  y[b, ids[b, p]] += x[b, p] for p in P)
    """
    least = hardware.chooser.threshold("min_sunk_fill", int(budget(home_level(hardware))))

    def block(body: Body) -> Iterator[Statement]:
        result: list[Statement] = []
        items = [item if isinstance(item, tuple) else (item,) for item in groups(body)]
        for before, item in pairwise([(), *items]):
            loop, fill = item[0], whole_fill(before[0]) if len(before) == 1 else None
            if not isinstance(loop, Parallel):
                result += (map_bodies(each, block) for each in item)
            elif fill and size_of(fill.buffer) >= least and (own := _row_fill(fill, loop, least)):
                result[-1] = loop.but(body=(own, *loop.body))
            else:
                result.append(loop)
        yield from result

    return kernel.with_body(block(kernel.body))


def _row_fill(fill: Store, loop: Parallel, least: int) -> Statement | None:
    """The fill of one iteration's rows, if the iterations divide the first axes among them."""
    buffer, depth = fill.buffer, len(loop.indices)
    leading = {each.indices[:depth] for each in accesses(loop) if each.buffer is buffer}
    in_ranges = any(buffer in name.names for name in names_in(loop) if name is not buffer)
    if len(leading) != 1 or in_ranges or loop.accumulated or depth >= len(buffer.shape):
        return None
    (row,) = leading
    extents = dict(zip(row, buffer.shape, strict=False))
    if not all(index.step is ONE and extents.get(index) is index.stop for index in loop.indices):
        return None
    if size_of(buffer) < min(least, _MIN_ROW_BYTES) * trips(loop.indices):
        return None
    axes = [Index(f"d{n}.{buffer.name}.row", size) for n, size in enumerate(buffer.shape[depth:])]
    return pointwise(axes, fill.but(indices=(*row, *axes)), loop.line)
