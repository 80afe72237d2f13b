"""Loop skewing: a recurrence along both axes of a table runs by anti-diagonals, along the lanes.

A strip of rows advances together, each row `skew` steps behind the one above. It works on copies
that are skewed and transposed, so that a wavefront is contiguous. The corners stay plain loops.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, product

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.dependences import Dependences, accesses_in, defined_in
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    accesses,
    always_evaluated,
    loaded,
    map_bodies,
    pointwise,
    put,
    written,
)
from kachel.ir.nodes import Node, T, find, names_in, rewrite, substitute
from kachel.ir.program import Body, Buffer, For, Statement
from kachel.lowering.analysis.dependences import has_plain_body
from kachel.lowering.analysis.iteration_counts import typical

_MAX_REACH = 4
_VECTORS = 4
"""In a wavefront. They hide the latency of a load that straddles two stores of the last step."""
_STEPS = 128
"""Between one transposition and the next."""
_MIN_CORNERS = 4
"""A row must be this many times as long as the part of it that stays scalar."""

_Ends = tuple[int, e.Expr | int]
Offset = tuple[int, int]
"""In iterations of the outer and of the inner loop."""


def skew_recurrences(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Before:  for i in M, j in N: d[i, j] = f(d[i - 1, j], d[i, j - 1])
    After:   for is in tiles(M), t in N: s[t, i] = f(s[t - 1, i - 1], s[t - 1, i]) for i in is
    """
    numbers = count()

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, For) and (nest := _nest_of(statement, hardware)):
                yield from nest.build(f"w{next(numbers)}")
            else:
                yield statement if isinstance(statement, Generic) else map_bodies(statement, block)

    return kernel.with_body(block(kernel.body))


@dataclass(frozen=True)
class _Table:
    """An array that moves with both loops. Each iteration touches its own `anchor`."""

    anchor: Load
    offsets: dict[Load, Offset]
    """For each access, the iteration whose anchor it is."""
    stored: frozenset[Offset]
    read: frozenset[Offset]


def _table_of(buffer: Buffer, body: Body, i: e.Index, j: e.Index) -> _Table | None:
    stores = [each for each in body if isinstance(each, Store)]
    certain = [s.target for s in stores]
    if buffer not in written(body):
        certain = [x for s in stores for x in always_evaluated(s.value) if isinstance(x, Load)]
    if not (anchor := next((each for each in certain if each.buffer is buffer), None)):
        return None
    forms = [affine(at, [i, j]) for at in anchor.indices]
    moving = {a: (n, step) for n, form in enumerate(forms) for a, step in form.steps.items()}
    is_plain = [len(form.steps) for form in forms if form.steps] == [1, 1] and len(moving) == 2
    is_fixed = names_in([form.base for form in forms]).isdisjoint(defined_in(body) | written(body))
    if not (is_plain and is_fixed) or any(form.irregular for form in forms) or find(anchor, Check):
        return None
    offsets = {}
    for element in (each for each in accesses(body) if each.buffer is buffer):
        gaps = [e.known(a - b) or 0 for a, b in zip(element.indices, anchor.indices, strict=True)]
        down, across = (gaps[n] // step for n, step in (moving[i], moving[j]))
        is_shift = substitute(anchor, {i: i + down, j: j + across}) is element
        if not is_shift or max(abs(down), abs(across)) > _MAX_REACH:
            return None
        offsets[element] = down, across
    stored = (offsets[s.target] for s in find(body, Store) if s.buffer is buffer)
    read = (offsets[each] for each in find(body, Load) if each.buffer is buffer)
    return _Table(anchor, offsets, frozenset(stored), frozenset(read))


def _nest_of(outer: For, hardware: Hardware) -> _Nest | None:
    *first, inner = outer.body or (outer,)
    if not (isinstance(inner, For) and has_plain_body(inner)) or outer.running:
        return None
    i, j, changed = outer.index, inner.index, {b for b in written(outer.body) if b.shape}
    if i.step is not e.ONE or i in j.names or not _may_run_ahead(tuple(first), outer):
        return None
    arrays = dict.fromkeys(each.buffer for each in accesses(inner.body) if each.indices)
    tables = {buffer: table for buffer in arrays if (table := _table_of(buffer, inner.body, i, j))}
    if not tables or not written(inner.body) & changed <= tables.keys():
        return None
    skew = 0
    for table in tables.values():
        for (a, b), (c, d) in product(table.stored, table.offsets.values()):
            down, across = max((a - c, b - d), (c - a, d - b))
            skew = max(skew, e.ceil_div(1 - across, down) if down else 0)
    lanes = hardware.vector.bytes // max(4, *(buffer.type.bytes for buffer in tables))
    rows = hardware.chooser.threshold("wavefront_vectors", _VECTORS) * max(1, lanes)
    least = hardware.chooser.threshold("min_wavefront_corners", _MIN_CORNERS)
    if 4 * typical(i.stop) < least * rows or typical(j.stop) < least * max(skew, 1) * rows:
        return None
    return _Nest(outer, inner, list(tables.values()), skew, rows, lanes)


def _may_run_ahead(first: Body, outer: For) -> bool:
    """Whether the statements that start each row can run before all the inner loops."""
    changed, inner = written(outer.body), outer.body[-1:]
    if not all(isinstance(each, Store) and each.indices for each in first):
        return False
    if find(first, Check) or not loaded(first).isdisjoint(changed):
        return False
    rows = Dependences([outer.index], outer.body)
    pairs = product(accesses_in(inner, written(first)), accesses_in(first, written(first)))
    return not any(a.buffer is b.buffer and rows.precedes(a, b) for a, b in pairs)


@dataclass
class _Nest:
    outer: For
    inner: For
    tables: list[_Table]
    skew: int
    rows: int
    lanes: int

    def reach(self, offsets: list[Offset]) -> tuple[int, int, int, int]:
        """The least and greatest offset in rows, and then in steps of the wavefront."""
        rows, steps = zip(*((a, b + self.skew * a) for a, b in offsets), strict=True)
        return min(rows), max(rows), min(steps), max(steps)

    def plain(self, row: e.Index, top: e.Expr, start: e.Expr, stop: e.Expr) -> For:
        """The loops as written, over some rows from `top` and a range of each."""
        i, j = self.outer.index, self.inner.index
        column = e.Index(j.name, e.minimum(stop, j.stop) - start)
        body = substitute(self.inner.body, {i: top + row, j: start + column})
        return For(row, (For(column, body),))

    def build(self, suffix: str) -> Iterator[Statement]:
        i, j, skew = self.outer.index, self.inner.index, self.skew
        up, down, back, ahead = self.reach([x for t in self.tables for x in t.offsets.values()])
        # The margins keep every element of a copy within the anchors of the nest.
        start = e.index(skew * (self.rows - 1 + down) - back)
        stop = e.maximum(j.stop - ahead + skew * up, start)
        strip = e.Index(f"{i.name}.strip", i.stop + up - down, e.index(self.rows))
        row, top = e.Index(i.name, strip.length), strip - up
        chunk = e.Index(f"{j.name}.chunk", stop - start, e.index(_STEPS))
        wavefronts = self.wavefronts(row, top, start + chunk, chunk.length, suffix)
        corners = (e.ZERO, start - row * skew), (stop - row * skew, j.stop)
        before, after = (self.plain(row, top, *ends) for ends in corners)
        end = e.maximum(strip.stop, 0) - up
        head, tail = e.Index(i.name, e.minimum(-up, i.stop)), e.Index(i.name, i.stop - end)
        yield from [For(i, self.outer.body[:-1])] * (len(self.outer.body) > 1)
        yield from [self.plain(head, e.ZERO, e.ZERO, j.stop)] * (up < 0)
        yield For(strip, (before, For(chunk, wavefronts), after))
        yield from [self.plain(tail, end, e.ZERO, j.stop)] * (down > 0)

    def wavefronts(
        self, row: e.Index, top: e.Expr, first: e.Expr, steps: e.Expr, suffix: str
    ) -> Body:
        """Some steps from the `first`, between the copies in and out."""
        i, j, skew = self.outer.index, self.inner.index, self.skew
        step, moves = e.Index(j.name, steps), dict[Node, Load]()
        before, after = list[Statement](), list[Statement]()

        def at(tree: T, r: e.Expr, t: e.Expr) -> T:
            return substitute(tree, {i: top + r, j: first + t - r * skew})

        for number, table in enumerate(self.tables):
            up, down, back, ahead = self.reach([*table.offsets.values()])
            margin = e.round_up(-up, self.lanes)  # It aligns the anchors.
            shape = _STEPS + ahead - back, margin + self.rows + e.round_up(down, self.lanes)
            name = f"{table.anchor.buffer.label}_skewed.{suffix}.{number}"
            copy = Buffer(name, table.anchor.type, tuple(map(e.index, shape)))
            for element, (a, b) in table.offsets.items():
                moves[element] = Load(copy, (step + b + skew * a - back, row + a + margin))
            boxes: list[tuple[_Ends, _Ends, bool]]
            boxes = [((up, row.stop + down), (back, steps + ahead), True)]
            if table.stored == {(0, 0)} and all(offset < (0, 0) for offset in table.read):
                boxes = [((0, row.stop), (back, 0), True), ((up, 0), (back, steps + ahead), True)]
            if table.stored:
                low, high, early, late = self.reach([*table.stored])
                boxes.append(((low, row.stop + high), (early, steps + late), False))
            before.append(Alloc(copy))
            for side, (rows, span, is_in) in enumerate(boxes):
                axes = [
                    e.Index(f"{axis.label}.{name}.{side}", e.index(end) - start)
                    for axis, (start, end) in ((i, rows), (j, span))
                ]
                r, t = axes[0] + rows[0], axes[1] + span[0]
                inside = Load(copy, (t - back, r + margin))
                target, value = (inside, table.anchor) if is_in else (table.anchor, inside)
                store = at(put(target, value), r, t)
                if all(axis.stop is not e.ZERO for axis in axes):
                    (before if is_in else after).append(pointwise(axes, store))

        def move(node: Node) -> Node | None:
            if isinstance(node, Store) and (new := moves.get(node.target)):
                return Store(new.buffer, new.indices, rewrite(node.value, move))
            return moves.get(node)

        body = at(rewrite(self.inner.body, move), row, step)
        return *before, For(step, (Generic((row,), (Kind.PARALLEL,), body),)), *after
