"""A stable radix sort of points by their keys, as launches."""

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
    index,
    minimum,
    span_of,
)
from kachel.ir.kernel import Alloc, Generic, Kind, Load, Store, pointwise
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.transforms.indexed_update import Update, as_index, put, reduction

Keys = Callable[[Expr], tuple[Body, Expr]]
"""From a point to some statements, and its key after them."""

_POINTS_A_THREAD = 4
_WORD = 32
"""So many neighbouring points share a word of flags for each digit."""


class Radix:
    """For the points of an update, with keys up to its number of rows.

    Each pass counts the digits in each tile of points, sums the counts, and moves the points.
    """

    def __init__(self, update: Update, gpu: Gpu) -> None:
        self.update, self.block, self.size = update, gpu.block, _POINTS_A_THREAD * gpu.block
        points, rows = (span_of(each)[1] for each in (update.points, update.rows))
        self.type = Type.I32 if max(points, rows) < 2**31 else Type.I64
        self.passes = ceil_div(rows.bit_length(), gpu.block.bit_length())
        self.bits = ceil_div(rows.bit_length(), self.passes)
        self.base, self.tiles = 1 << self.bits, ceil_div(update.points, self.size)
        self.run = min(self.base, gpu.block, max(1, gpu.transaction // self.type.bytes))
        """The digits whose counts one block sums."""
        self.lanes = gpu.block // self.run
        self.number = 0
        self.counts, self.places = (
            self.array(label, self.tiles, self.base) for label in ("counts", "places")
        )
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
            yield from (self.count(None if number else key_of), self.add_up(), self.move())
            self.entries, self.spare = self.spare, self.entries

    def digit_of(self, key: Expr) -> Expr:
        shifted = apply("shr", key, const(self.number * self.bits, self.type))
        return cast(apply("and", shifted, const(self.base - 1, self.type)), Type.INDEX)

    def count(self, key_of: Keys | None) -> Parallel:
        tile = self.axis("counted", self.update.points, self.size)
        own, digit = self.axis("own", tile.length), self.axis("digit", self.base)
        near, count = Load(self.array("near", self.size), (own,)), self.array("count", self.base)
        key = self.key(tile + own)
        fetch: Body = (put(near, key),)
        if key_of:
            before, value = key_of(tile + own)
            fetch = (
                *before,
                put(key, value),
                put(self.point(tile + own), tile + own),
                put(near, value),
            )
        body = (
            *map(Alloc, (near.buffer, count)),
            Generic((own,), (Kind.PARALLEL,), fetch, self.update.generic.line),
            pointwise([digit], put(Load(count, (digit,)), ZERO)),
            reduction(Load(count, (self.digit_of(near),)), "add", own, index(1)),
            pointwise(
                [digit], Store(self.counts, (tile // self.size, digit), Load(count, (digit,)))
            ),
        )
        return Parallel((tile,), body)

    def add_up(self) -> Parallel:
        """Within a run of digits: the points that have a lower one, or an earlier tile."""
        group = self.axis("group", self.base // self.run)
        lane, other = self.axis("lane", self.lanes), self.axis("other", self.lanes)
        own, lower = self.axis("member", self.run), self.axis("lower", self.run)
        share = ceil_div(self.tiles, self.lanes)
        step = self.axis("step", minimum(share, self.tiles - lane * share))
        at = lane * share + step, group * self.run + own
        sums, totals = self.array("sums", self.lanes, self.run), self.array("total", self.run)
        total, start = self.update.let(f"sum.{self.number}", const(0, self.type))
        cursor, declare = self.update.let(f"cursor.{self.number}", const(0, self.type))

        def add(total: Load, axis: Index, term: Expr, below: Index | None = None) -> For:
            term = cond(apply("lt", axis, below), term, const(0, self.type)) if below else term
            return For(axis, (put(total, apply("add", total, term)),))

        each, whole = (lane, own), Load(self.totals, (group,))
        adding = (*start, add(total, step, Load(self.counts, at)), Store(sums, each, total))
        advance = put(cursor, apply("add", cursor, Load(self.counts, at)))
        placing = (
            *declare,
            add(cursor, other, Load(sums, (other, own)), below=lane),
            add(cursor, lower, Load(totals, (lower,)), below=own),
            For(step, (Store(self.places, at, cursor), advance)),
        )
        mine = Load(totals, (own,))
        body = (
            *map(Alloc, (sums, totals)),
            Generic(each, (Kind.PARALLEL,) * 2, adding),
            Generic((own,), (Kind.PARALLEL,), (put(mine, ZERO), add(mine, lane, Load(sums, each)))),
            Generic(each, (Kind.PARALLEL,) * 2, placing),
            put(whole, ZERO),
            add(whole, own, mine),
        )
        return Parallel((group,), body)

    def move(self) -> Parallel:
        """A block's worth at a time. A point's rank among those is the flags before its own."""
        tile = self.axis("moved", self.update.points, self.size)
        each, digit = self.axis("each", tile.length), self.axis("value", self.base)
        group, lower = (self.axis(label, self.base // self.run) for label in ("run", "earlier"))
        turn = self.axis("turn", tile.length, self.block)
        own, word = self.axis("mover", turn.length), self.axis("word", ceil_div(self.block, _WORD))
        keys, points = (self.array(label, self.size) for label in ("key", "point"))
        flags = self.update.buffer(f"flags.{self.number}", Type.I32, word.stop, self.base)
        firsts, cursors = self.array("firsts", group.stop), self.array("cursor", self.base)

        fetch = (
            Store(keys, (each,), self.key(tile + each)),
            Store(points, (each,), self.point(tile + each)),
        )
        first, none = Load(firsts, (group,)), const(0, self.type)
        earlier = cond(apply("lt", lower, group), Load(self.totals, (lower,)), none)
        adding = (put(first, apply("add", first, earlier)),)

        key, point = Load(keys, (turn + own,)), Load(points, (turn + own,))
        mine, zero, one = self.digit_of(key), const(0, Type.I32), const(1, Type.I32)
        flag, ours = native("arith.shli", one, cast(own % _WORD, Type.I32)), own // _WORD
        neighbours, cursor = Load(flags, (ours, mine)), Load(cursors, (mine,))
        below = apply("and", neighbours, apply("sub", flag, one))
        rank, declare = self.update.let(f"rank.{self.number}", native("math.ctpop", below))
        more = native("math.ctpop", cond(apply("lt", word, ours), Load(flags, (word, mine)), zero))
        place = (
            as_index(cursors, mine) + as_index(firsts, mine // self.run) + cast(rank, Type.INDEX)
        )
        moving = (
            *declare,
            For(word, (put(rank, apply("add", rank, more)),)),
            Store(self.spare, (place, ZERO), key),
            Store(self.spare, (place, ONE), point),
        )
        one_turn = (
            reduction(neighbours, "or", own, flag),
            Generic((own,), (Kind.PARALLEL,), moving),
            reduction(neighbours, "and", own, zero),
            reduction(cursor, "add", own, ONE),
        )
        start = Load(self.places, (tile // self.size, digit))
        body = (
            *map(Alloc, (keys, points, flags, firsts, cursors)),
            Generic((each,), (Kind.PARALLEL,), fetch),
            pointwise([digit], Store(cursors, (digit,), start)),
            pointwise([word, digit], Store(flags, (word, digit), zero)),
            pointwise([group], Store(firsts, (group,), none)),
            Generic((group, lower), (Kind.PARALLEL, Kind.REDUCTION), adding),
            For(turn, one_turn),
        )
        return Parallel((tile,), body)
