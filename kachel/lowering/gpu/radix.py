"""A stable least-significant-digit radix sort of points by their keys, as launches."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from kachel.dialect.operations import native
from kachel.hardware import Gpu
from kachel.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Index,
    apply,
    cast,
    ceil_div,
    cond,
    const,
    minimum,
    span_of,
)
from kachel.ir.kernel import Alloc, Generic, Kind, Load, Store, put
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.gpu.axes import at_each_point
from kachel.lowering.gpu.cost_record import COSTS
from kachel.lowering.transforms.indexed_update import IndexedUpdate, as_index, reduction

Keys = Callable[[Expr], tuple[Body, Expr]]
"""Given a point: the statements that compute its key, and the key."""

_WORD = 32
"""The points whose flags for one digit share a word."""


class RadixSort:
    """Sorts the points of an update. The keys go up to its number of rows.

    Each pass is three launches: a histogram for each tile, a prefix sum, and a scatter.
    """

    def __init__(self, update: IndexedUpdate, gpu: Gpu) -> None:
        self.update, self.block = update, gpu.block
        self.size = COSTS.sort_points_per_thread * gpu.block
        points, rows = (span_of(each)[1] for each in (update.points, update.rows))
        self.type = Type.I32 if max(points, rows) < 2**31 else Type.I64
        self.passes = ceil_div(rows.bit_length(), gpu.block.bit_length())
        self.bits = ceil_div(rows.bit_length(), self.passes)
        self.base, self.tiles = 1 << self.bits, ceil_div(update.points, self.size)
        self.run = min(self.base, gpu.block, max(1, gpu.transaction // self.type.bytes))
        """The digits whose counts one block sums."""
        self.lanes = gpu.block // self.run
        self.number = 0
        self.counts = self.array("counts", self.tiles, self.base)
        self.places = self.array("places", self.tiles, self.base)
        self.totals = self.array("totals", self.base // self.run)
        self.entries, self.spare = (self.array(n, update.points, 2) for n in ("entries", "spare"))
        """A key and its point, side by side, so that one transaction moves both."""

    def key(self, place: Expr) -> Load:
        return Load(self.entries, (place, ZERO))

    def point(self, place: Expr) -> Load:
        return Load(self.entries, (place, ONE))

    def array(self, label: str, *shape: Expr | int) -> Buffer:
        return self.update.buffer(f"{label}.{self.number}", self.type, *shape)

    def axis(self, label: str, stop: Expr | int, step: int = 1) -> Index:
        return self.update.index(f"{label}.{self.number}", stop, step)

    def statements(self, key_of: Keys) -> Iterator[Statement]:
        """After them, `key` and `point` give the sorted entries."""
        yield from map(Alloc, (self.counts, self.places, self.totals, self.entries, self.spare))
        for number in range(self.passes):
            self.number = number
            yield self.histogram(None if number else key_of)
            yield from (self.prefix_sum(), self.scatter())
            self.entries, self.spare = self.spare, self.entries

    def digit_of(self, key: Expr) -> Expr:
        shifted = apply("shr", key, const(self.number * self.bits, self.type))
        return cast(apply("and", shifted, const(self.base - 1, self.type)), Type.INDEX)

    def histogram(self, key_of: Keys | None) -> Parallel:
        tile = self.axis("counted", self.update.points, self.size)
        own, digit = self.axis("own", tile.length), self.axis("digit", self.base)
        staged = Load(self.array("near", self.size), (own,))
        count, key = Load(self.array("count", self.base), (digit,)), self.key(tile + own)
        fetch: Body = (put(staged, key),)
        if key_of:
            before, value = key_of(point := tile + own)
            fetch = (*before, put(key, value), put(self.point(point), point), put(staged, value))
        body = (
            *map(Alloc, (staged.buffer, count.buffer)),
            at_each_point([own], *fetch, line=self.update.generic.line),
            at_each_point([digit], put(count, ZERO)),
            reduction(Load(count.buffer, (self.digit_of(staged),)), "add", own, ONE),
            at_each_point([digit], Store(self.counts, (tile // self.size, digit), count)),
        )
        return Parallel((tile,), body)

    def prefix_sum(self) -> Parallel:
        """Exclusive prefix sum of the histograms, by digit and then tile, within each digit run."""
        group = self.axis("group", self.base // self.run)
        lane, other = self.axis("lane", self.lanes), self.axis("other", self.lanes)
        own, lower = self.axis("member", self.run), self.axis("lower", self.run)
        length = ceil_div(self.tiles, self.lanes)
        step = self.axis("step", minimum(length, self.tiles - lane * length))
        at = lane * length + step, group * self.run + own
        sums, totals = self.array("sums", self.lanes, self.run), self.array("total", self.run)
        total, start = self.update.let(f"sum.{self.number}", const(0, self.type))
        cursor, declare = self.update.let(f"cursor.{self.number}", const(0, self.type))

        def add(total: Load, axis: Index, term: Expr, below: Index | None = None) -> For:
            term = cond(apply("lt", axis, below), term, const(0, self.type)) if below else term
            return For(axis, (put(total, apply("add", total, term)),))

        each, whole, count = (lane, own), Load(self.totals, (group,)), Load(self.counts, at)
        placing = (
            *declare,
            add(cursor, other, Load(sums, (other, own)), below=lane),
            add(cursor, lower, Load(totals, (lower,)), below=own),
            For(step, (Store(self.places, at, cursor), put(cursor, apply("add", cursor, count)))),
        )
        mine = Load(totals, (own,))
        body = (
            *map(Alloc, (sums, totals)),
            at_each_point(each, *start, add(total, step, count), Store(sums, each, total)),
            at_each_point([own], put(mine, ZERO), add(mine, lane, Load(sums, each))),
            at_each_point(each, *placing),
            put(whole, ZERO),
            add(whole, own, mine),
        )
        return Parallel((group,), body)

    def scatter(self) -> Parallel:
        """Each point sets its bit in its digit's mask, and its rank is the popcount below that."""
        tile = self.axis("moved", self.update.points, self.size)
        each, digit = self.axis("each", tile.length), self.axis("value", self.base)
        group, lower = (self.axis(label, self.base // self.run) for label in ("run", "earlier"))
        turn = self.axis("turn", tile.length, self.block)
        own, word = self.axis("mover", turn.length), self.axis("word", ceil_div(self.block, _WORD))
        keys, points = (self.array(label, self.size) for label in ("key", "point"))
        flags = self.update.buffer(f"flags.{self.number}", Type.I32, word.stop, self.base)
        firsts, cursors = self.array("firsts", group.stop), self.array("cursor", self.base)

        fetch_key = Store(keys, (each,), self.key(tile + each))
        first, none = Load(firsts, (group,)), const(0, self.type)
        earlier = cond(apply("lt", lower, group), Load(self.totals, (lower,)), none)
        adding = (put(first, apply("add", first, earlier)),)

        key, point = Load(keys, (turn + own,)), Load(points, (turn + own,))
        mine, zero, one = self.digit_of(key), const(0, Type.I32), const(1, Type.I32)
        flag, ours = native("arith.shli", one, cast(own % _WORD, Type.I32)), own // _WORD
        neighbours, cursor = Load(flags, (ours, mine)), Load(cursors, (mine,))
        below = apply("and", neighbours, apply("sub", flag, one))
        rank, declare = self.update.let(f"rank.{self.number}", apply("popcount", below))
        more = apply("popcount", cond(apply("lt", word, ours), Load(flags, (word, mine)), zero))
        place = as_index(cursors, mine) + as_index(firsts, mine // self.run)
        place += cast(rank, Type.INDEX)
        moving = (
            *declare,
            For(word, (put(rank, apply("add", rank, more)),)),
            Store(self.spare, (place, ZERO), key),
            Store(self.spare, (place, ONE), point),
        )
        one_turn = (
            reduction(neighbours, "or", own, flag),
            at_each_point([own], *moving),
            reduction(neighbours, "and", own, zero),
            reduction(cursor, "add", own, ONE),
        )
        start = Load(self.places, (tile // self.size, digit))
        body = (
            *map(Alloc, (keys, points, flags, firsts, cursors)),
            at_each_point([each], fetch_key, Store(points, (each,), self.point(tile + each))),
            at_each_point([digit], Store(cursors, (digit,), start)),
            at_each_point([word, digit], Store(flags, (word, digit), zero)),
            at_each_point([group], Store(firsts, (group,), none)),
            Generic((group, lower), (Kind.PARALLEL, Kind.REDUCTION), adding),
            For(turn, one_turn),
        )
        return Parallel((tile,), body)
