"""Run neighbouring statements a few rows at a time, so that what they pass on stays in cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from kachel.hardware import Hardware
from kachel.ir.expr import Expr, Index
from kachel.ir.kernel import (
    Alloc,
    Group,
    Kernel,
    Load,
    TileSize,
    accesses,
    accumulates_in_place,
    groups,
    map_bodies,
    redirect,
    written,
)
from kachel.ir.nodes import Node, find, names_in
from kachel.ir.program import Body, Buffer, Parallel, Statement
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.analysis.footprints import Range
from kachel.lowering.analysis.iteration_counts import size_of, trips
from kachel.lowering.transforms.subranges import new_tile, restricted

Column = tuple[Index, ...]
"""For each group of a run, its axis that goes along the same rows."""
Pays = Callable[[list[Group], list[Column], Hardware], bool]
"""Whether fusing these groups along these rows is profitable."""

_ROWS_A_CORE = 8
_ROWS_A_CORE_TO_REUSE = 256
"""Each tile fetches again what no row changes, such as weights, so tiles must then be tall."""
MAX_GROUPS = 16


def fuse_rows(kernel: Kernel, hardware: Hardware, pays: Pays | None = None) -> Kernel:
    """The new tile sizes are solved like the program's own. `pays` replaces the test for caches.

    Before:  top[i] = max(x[i, j] for j in N);  y[i, j] = exp(x[i, j] - top[i])
    After:   parallel is in tiles(M): (top: f32[is];  top[i] = max(...);  y[i, j] = exp(...))
    """
    constant, tiles = constant_buffers(kernel), list(kernel.tiles)

    def block(body: Body) -> Iterator[Statement]:
        items = list(groups(body))
        users = Counter(
            name for item in items if not isinstance(item, Alloc) for name in names_in(item)
        )
        run = _Run()
        for item in items:
            if isinstance(item, Alloc) and item.buffer.shape and not find(item.buffer.shape, Load):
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
                run.allocs, run.groups, run.columns = (
                    later,
                    [item],
                    [(a,) for a in item[0].parallel],
                )
        yield from run.close(users, tiles)

    body = tuple(block(kernel.body))
    return replace(kernel, body=body, tiles=tuple(tiles))


@dataclass
class _Run:
    allocs: list[Alloc] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)

    def extend(self, group: Group, pays: Pays, hardware: Hardware) -> bool:
        """Take a group in, if enough rows of the whole run stay independent."""
        members = [*self.groups, group]
        if len(members) > MAX_GROUPS or not all(map(accumulates_in_place, (*group, *members[0]))):
            return False
        longer = [(*column, axis) for column in self.columns for axis in group[0].parallel]
        columns = list({c[-1]: c for c in longer if _are_rows(c, members)}.values())
        if not columns or len({column[0] for column in columns}) < len(columns):
            return False
        if not pays(members, columns, hardware):
            return False
        self.groups, self.columns = members, columns
        return True

    def close(self, users: Counter[Node], tiles: list[TileSize]) -> Body:
        """The statements of the run, which is then empty. Its tile sizes are added to `tiles`."""
        allocs, members, columns = self.allocs, self.groups, self.columns
        self.allocs, self.groups, self.columns = [], [], []
        if len(members) < 2:
            return (*allocs, *(member for group in members for member in group))
        loops = [new_tile(column[0], tiles) for column in columns]
        moves, inner = {}, []
        for buffer in (alloc.buffer for alloc in allocs if not alloc.buffer.level):
            cut = {
                _dimension(buffer, c, members): loop for c, loop in zip(columns, loops, strict=True)
            }
            if None not in cut and users[buffer] == sum(buffer in names_in(g) for g in members):
                shape = (cut[at].length if at in cut else n for at, n in enumerate(buffer.shape))
                inner.append(Alloc(buffer.but(shape=tuple(shape))))
                moves[buffer] = partial(_in_tile, inner[-1].buffer, cut)
        body = [
            restricted(
                member, {c[at]: Range(t, t.length) for c, t in zip(columns, loops, strict=True)}
            )
            for at, group in enumerate(members)
            for member in redirect(group, moves)
        ]
        outer = (alloc for alloc in allocs if alloc.buffer not in moves)
        return (*outer, Parallel(tuple(loops), (*inner, *body), line=members[0][0].line))


def _pays(members: list[Group], columns: list[Column], hardware: Hardware) -> bool:
    rows = trips(column[-1] for column in columns)
    fixed = [
        element.buffer
        for at, each in enumerate(members)
        for element in accesses(each)
        if element.names.isdisjoint(column[at] for column in columns)
    ]
    is_reused = any(size_of(buffer) > budget(home_level(hardware)) for buffer in fixed)
    return rows >= hardware.cores * (_ROWS_A_CORE_TO_REUSE if is_reused else _ROWS_A_CORE)


def _in_tile(buffer: Buffer, cut: dict[int | None, Index], indices: tuple[Expr, ...]) -> Load:
    return Load(buffer, tuple(at - cut[n] if n in cut else at for n, at in enumerate(indices)))


def _are_rows(column: Column, members: list[Group]) -> bool:
    """Whether the last group meets the others, and only within a row of what any writes."""
    *earlier, last = members
    changed = written(member for group in members for member in group)
    shared = {e.buffer for e in accesses(last)} & {e.buffer for e in accesses(earlier)}
    tied = {buffer for buffer in shared if _dimension(buffer, column, members) is not None}
    return column[0].stop is column[-1].stop and bool(tied) and shared & changed <= tied


def _dimension(buffer: Buffer, column: Column, members: list[Group]) -> int | None:
    """The axis of a buffer that every access subscripts with its own group's row."""
    uses = [
        (element, axis)
        for group, axis in zip(members, column, strict=True)
        for element in accesses(group)
        if element.buffer is buffer
    ]
    dimensions = range(len(buffer.shape))
    return next((n for n in dimensions if all(e.indices[n] is axis for e, axis in uses)), None)
