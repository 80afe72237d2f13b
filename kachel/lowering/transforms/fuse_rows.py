"""Tile and fuse neighbouring statements along their rows, so that intermediates stay in cache."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from kachel.hardware import Hardware
from kachel.ir.expr import ZERO, Index, span_of
from kachel.ir.kernel import (
    Alloc,
    Group,
    Kernel,
    Load,
    Store,
    TileSize,
    accesses,
    accumulates_in_place,
    groups,
    loaded,
    map_bodies,
    written,
)
from kachel.ir.nodes import Node, find, names_in
from kachel.ir.program import Body, Buffer, Parallel, Role, Statement
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.analysis.iteration_counts import WIDE_RANGE, loop_indices, size_of, trips
from kachel.lowering.analysis.liveness import use_counts
from kachel.lowering.transforms.subranges import new_tile, tile_body

Column = tuple[Index, ...]
"""The axes that become one fused loop: one from each group of a run."""
Pays = Callable[[list[Group], list[Column], Hardware], bool]
"""Whether fusing these groups along these rows is profitable."""

_MIN_ROWS_PER_CORE = 8
_MIN_LONG_ROWS_PER_CORE = 2
"""The minimum if the buffers that are passed on would otherwise leave the cache."""
_MIN_ROWS_PER_CORE_TO_REUSE = 256
"""The minimum if there is a large operand, such as weights, that each tile must fetch again."""
_MAX_GROUPS = 16


def fuse_rows(kernel: Kernel, hardware: Hardware, pays: Pays | None = None) -> Kernel:
    """The new tile sizes are solved like the program's own. `pays` replaces the test for caches.

    Before:  top[i] = max(x[i, j] for j in N);  y[i, j] = exp(x[i, j] - top[i])
    After:   parallel is in tiles(M): (top: f32[is];  top[i] = max(...);  y[i, j] = exp(...))
    """
    constant, tiles = constant_buffers(kernel), list(kernel.tiles)

    def block(body: Body) -> Iterator[Statement]:
        users, run = use_counts(body), _Run()
        for item in groups(body):
            if isinstance(item, Alloc) and item.buffer.shape and not loaded(item.buffer.shape):
                run.allocs.append(item)
            elif not isinstance(item, tuple) or written(item) <= constant:
                yield from run.close(users, tiles)
                if isinstance(item, tuple):
                    yield from item
                else:
                    yield item if isinstance(item, Parallel) else map_bodies(item, block)
            elif not run.extend(item, pays or _pays, hardware):
                # The latest declarations are for the new run.
                later = [a for a in run.allocs if a.buffer not in names_in(run.groups)]
                run.allocs = [alloc for alloc in run.allocs if alloc not in later]
                yield from run.close(users, tiles)
                run = _Run(later, [item], [(axis,) for axis in item[0].parallel])
        yield from run.close(users, tiles)

    return replace(kernel, body=tuple(block(kernel.body)), tiles=tuple(tiles))


@dataclass
class _Run:
    """Consecutive groups that are to share a loop, and the declarations among them."""

    allocs: list[Alloc] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)

    def extend(self, group: Group, pays: Pays, hardware: Hardware) -> bool:
        """Add a group, if enough rows of the whole run stay independent."""
        members = [*self.groups, group]
        if len(members) > _MAX_GROUPS or not all(map(accumulates_in_place, (*group, *members[0]))):
            return False
        longer = [(*column, axis) for column in self.columns for axis in group[0].parallel]
        columns = list({c[-1]: c for c in longer if _are_rows(c, members)}.values())
        are_distinct = len({column[0] for column in columns}) == len(columns)
        if not (columns and are_distinct and pays(members, columns, hardware)):
            return False
        self.groups, self.columns = members, columns
        return True

    def close(self, users: Counter[Node], tiles: list[TileSize]) -> Body:
        """The statements of the run, which is then empty. Its tile sizes are added to `tiles`."""
        allocs, members, columns = self.allocs, self.groups, self.columns
        self.allocs, self.groups, self.columns = [], [], []
        if len(members) < 2:
            return (*allocs, *(member for group in members for member in group))
        loops = {column: new_tile(column[0], tiles) for column in columns}
        rows, boxes = {column: Subrange(loop, loop.length) for column, loop in loops.items()}, {}
        used = names_in(members)
        for buffer in (a.buffer for a in allocs if a.buffer in used and not a.buffer.level):
            cut = {_dimension(buffer, column, members): rows[column] for column in columns}
            if None not in cut and users[buffer] == sum(buffer in names_in(g) for g in members):
                sides = enumerate(buffer.shape)
                boxes[buffer] = tuple(cut.get(at, Subrange(ZERO, extent)) for at, extent in sides)
        parts = [(group, {c[at]: rows[c] for c in columns}) for at, group in enumerate(members)]
        loop = Parallel(tuple(loops.values()), tile_body(parts, boxes), line=members[0][0].line)
        return (*(alloc for alloc in allocs if alloc.buffer not in boxes), loop)


def _pays(members: list[Group], columns: list[Column], hardware: Hardware) -> bool:
    rows = trips(column[-1] for column in columns)
    fixed = [
        min(size_of(element.buffer), _moves(element, each) * element.type.bytes)
        for at, each in enumerate(members)
        for element in accesses(each)
        if element.names.isdisjoint(column[at] for column in columns)
    ]
    results = written(member for group in members[:-1] for member in group)
    row_bytes = sum(size_of(buffer) for buffer in results if buffer.role is Role.LOCAL) // rows
    cache = budget(home_level(hardware))
    # Fetching an operand again costs little next to the rows that a tile passes on.
    is_reused = max(fixed, default=0) > max(cache, _MIN_ROWS_PER_CORE * row_bytes)
    least = hardware.chooser.threshold("min_rows_per_core", _MIN_ROWS_PER_CORE)
    if not is_reused and rows * row_bytes > hardware.cores * cache:
        least = min(least, _MIN_LONG_ROWS_PER_CORE)
    # A range of sizes may have too few rows for the cores, which can still share the weights.
    fewest = math.prod(span_of(column[-1].stop)[0] for column in columns)
    if max(fixed, default=0) > cache and 0 < fewest < least and rows > WIDE_RANGE * fewest:
        return False
    return rows >= hardware.cores * (_MIN_ROWS_PER_CORE_TO_REUSE if is_reused else least)


def _moves(element: Load, group: Group) -> int:
    """How many elements a group may reach through one access."""
    loops = loop_indices(find(group, Statement))
    return trips({axis for axis in loops if axis in element.names})


def _are_rows(column: Column, members: list[Group]) -> bool:
    """Whether the last group shares a buffer with the others, and no dependence crosses rows."""
    *earlier, last = members
    changed = written(member for group in members for member in group)
    shared = {e.buffer for e in accesses(last)} & {e.buffer for e in accesses(earlier)}
    tied = {buffer for buffer in shared if _is_tied(buffer, column, members)}
    return column[0].stop is column[-1].stop and bool(tied) and shared & changed <= tied


def _is_tied(buffer: Buffer, column: Column, members: list[Group]) -> bool:
    """Whether each row keeps to its own slice of a buffer, but for reading slices of no row."""
    uses = _uses(buffer, column, members)
    changed = {s.target for group in members for s in find(group, Store) if s.buffer is buffer}
    counters = set(loop_indices(find(members, Statement)))

    def is_tied_along(dimension: int) -> bool:
        own = {e.indices[dimension] - row for e, row in uses if row in e.indices[dimension].names}
        if len(own) != 1 or find(first := own.pop(), Load) or first.names & counters:
            return False
        others = [e for e, row in uses if row not in e.indices[dimension].names]
        spans = (span_of(e.indices[dimension] - first) for e in others)
        ends = (span_of(e.indices[dimension] - first - column[0].stop) for e in others)
        are_outside = (
            high < 0 or low >= 0 for (_, high), (low, _) in zip(spans, ends, strict=True)
        )
        return changed.isdisjoint(others) and all(are_outside)

    return any(map(is_tied_along, range(len(buffer.shape))))


def _dimension(buffer: Buffer, column: Column, members: list[Group]) -> int | None:
    """The axis of a buffer that every access subscripts with its own group's row."""
    uses, dimensions = _uses(buffer, column, members), range(len(buffer.shape))
    return next((n for n in dimensions if all(e.indices[n] is axis for e, axis in uses)), None)


def _uses(buffer: Buffer, column: Column, members: list[Group]) -> list[tuple[Load, Index]]:
    return [
        (element, axis)
        for group, axis in zip(members, column, strict=True)
        for element in accesses([member for member in group if buffer in member.names])
        if element.buffer is buffer
    ]
