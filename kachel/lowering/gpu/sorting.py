"""Run an indexed update on the whole GPU, and still in input order: sort its points by row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from kachel.dialect.kernel import (
    Alloc,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    groups,
    loops,
    map_bodies,
    pointwise,
)
from kachel.dsl import bounds
from kachel.dsl.expr import (
    TRUE,
    ZERO,
    Apply,
    Expr,
    Index,
    all_of,
    apply,
    cast,
    ceil_div,
    cond,
    const,
    index,
    linear,
    minimum,
)
from kachel.dsl.nodes import Node, rewrite
from kachel.dsl.program import Body, Buffer, For, If, Parallel, Statement
from kachel.dsl.types import Type
from kachel.hardware import Gpu
from kachel.lowering.estimate import typical
from kachel.lowering.gpu.formulas import is_formula
from kachel.lowering.owners.update import Update, as_index, as_update, put

_PARTS_A_CORE = 2


def sort_updates(kernel: Kernel, gpu: Gpu, cores: int) -> Kernel:
    """The sort is a stable radix sort that counts, so it needs no atomic operation.

    Before:  for p in order: y[ids[p], c] += v[p, c]
    After:   points = sorted by ids;  generic row, c: for p in its points: y[row, c] += v[p, c]
    """
    numbers = count()

    def block(body: Body) -> Iterator[Statement]:
        for item in groups(body):
            if not isinstance(item, tuple):
                yield item if isinstance(item, Parallel) else map_bodies(item, block)
                continue
            update = as_update(item[0].but(joined=False), f"s{next(numbers)}")
            if update and len(item) == 1 and _is_worth_sorting(update, gpu):
                yield from _Sort(update, gpu, cores).statements()
            else:
                yield from item

    return kernel.with_body(block(kernel.body))


def _is_worth_sorting(update: Update, gpu: Gpu) -> bool:
    """Otherwise each column has a thread, which waits for memory at every point."""
    is_sized = is_formula(update.points) and is_formula(update.rows)
    is_long = typical(update.points) * gpu.latency > 8 * gpu.launch
    return is_sized and is_long and typical(update.rows) > 0


def _tally(total: Load, axes: tuple[Index, Index], term: Expr) -> Generic:
    """Add up along the second axis."""
    value = Apply("add", (total, cast(term, total.type)), total.type)
    return Generic(axes, (Kind.PARALLEL, Kind.REDUCTION), (put(total, value),))


class _Sort:
    """A point that hits no row has the key that follows the last row."""

    def __init__(self, update: Update, gpu: Gpu, cores: int) -> None:
        self.update, self.tile = update, gpu.block
        points, rows = (bounds.span_of(each)[1] for each in (update.points, update.rows))
        self.type = Type.I32 if max(points, rows) < 2**31 else Type.I64
        self.passes = -(-rows.bit_length() // gpu.block.bit_length())
        self.bits = -(-rows.bit_length() // self.passes)
        self.base = 1 << self.bits
        self.parts = min(_PARTS_A_CORE * cores, -(-typical(update.points) // self.tile))

    def array(self, label: str, *shape: Expr | int) -> Buffer:
        return self.update.buffer(label, self.type, *shape)

    def statements(self) -> Iterator[Statement]:
        update = self.update
        keys = [self.array(f"keys.{number}", update.points) for number in (0, 1)]
        order = [self.array(f"order.{number}", update.points) for number in (0, 1)]
        yield from map(Alloc, (*keys, *order))
        yield self.find_keys(keys[0], order[0])
        for number in range(self.passes):
            yield from self.by_digit(number, keys, order)
            keys, order = keys[::-1], order[::-1]
        starts = self.array("starts", update.rows + 1)
        yield from (Alloc(starts), self.find_starts(starts, keys[0]), self.run(starts, order[0]))

    def find_keys(self, keys: Buffer, order: Buffer) -> Generic:
        """A point with no row is filtered out or raises, and here it does either."""
        update = self.update
        point = update.index("point", update.points)
        row, find_row = update.let("row", update.row(point))
        is_lost = apply("lt", row, ZERO)
        _, evaluate = update.let("subscripts", linear((at, 1) for at in update.store.indices))
        instead: dict[Node, Node] = {update.store: If(TRUE, evaluate)}
        dry = rewrite(update.generic.body, instead.get)
        body = replace(update, generic=update.generic.but(body=dry)).statements(point)
        statements = (
            *find_row,
            put(Load(keys, (point,)), cond(is_lost, update.rows, row)),
            put(Load(order, (point,)), point),
            If(is_lost, loops(update.generic.parallel, body)),
        )
        return Generic((point,), (Kind.PARALLEL,), statements, update.generic.line)

    def by_digit(self, number: int, keys: list[Buffer], order: list[Buffer]) -> Body:
        """Each block counts the digits of its part of the points; then each moves its part."""
        update, suffix = self.update, f".{number}"

        def axis(label: str, stop: Expr | int, step: int = 1) -> Index:
            return update.index(label + suffix, stop, step)

        part, digit = axis("part", self.parts), axis("digit", self.base)
        share = ceil_div(update.points, self.parts * self.tile) * self.tile
        tile = axis("tile", minimum(share, update.points - part * share), self.tile)
        own, other = axis("own", tile.length), axis("other", tile.length)
        each, lower = axis("each", self.parts), axis("lower", self.base)
        source = part * share + tile + own
        counts = self.array(f"counts{suffix}", self.parts, self.base)

        def start(label: str, along: Index, length: int) -> tuple[Load, Body]:
            element = Load(self.array(label + suffix, length), (along,))
            return element, (Alloc(element.buffer), pointwise([along], put(element, ZERO)))

        def through_tiles(label: str, cursor: Load, moves: bool) -> For:
            digits = self.array(label + suffix, self.tile)
            shifted = apply("shr", as_index(keys[0], source), index(number * self.bits))
            mine, theirs = Load(digits, (own,)), Load(digits, (other,))
            body: Body = (Alloc(digits), pointwise([own], put(mine, shifted % self.base)))
            if moves:
                rank, zero = start("rank", own, self.tile)
                is_before = all_of([apply("lt", other, own), apply("eq", theirs, mine)])
                place = as_index(cursor.buffer, cast(mine, Type.INDEX)) + cast(rank, Type.INDEX)
                copies = tuple(Store(b, (place,), Load(a, (source,))) for a, b in (keys, order))
                body += (*zero, _tally(rank, (own, other), is_before))
                body += (Generic((own,), (Kind.PARALLEL,), copies),)
            is_same = apply("eq", theirs, cast(digit, self.type))
            return For(tile, (*body, _tally(cursor, (digit, other), is_same)))

        count, zero_count = start("count", digit, self.base)
        total, zero_total = start("total", digit, self.base)
        cursor, zero_cursor = start("cursor", digit, self.base)
        theirs, none = Load(counts, (each, digit)), const(0, self.type)
        smaller = cond(apply("lt", lower, digit), Load(total.buffer, (lower,)), none)
        counting = (
            *zero_count,
            through_tiles("counted", count, moves=False),
            pointwise([digit], put(Load(counts, (part, digit)), count)),
        )
        moving = (
            *zero_total,
            *zero_cursor,
            _tally(total, (digit, each), theirs),
            _tally(cursor, (digit, each), cond(apply("lt", each, part), theirs, none)),
            _tally(cursor, (digit, lower), smaller),
            through_tiles("moved", cursor, moves=True),
        )
        return Alloc(counts), Parallel((part,), counting), Parallel((part,), moving)

    def find_starts(self, starts: Buffer, keys: Buffer) -> Generic:
        """A binary search for the number of keys below each row."""
        update = self.update
        row = update.index("first", update.rows + 1)
        steps = bounds.span_of(update.points)[1].bit_length()
        step = update.index("step", steps)
        below, start = update.let("below", ZERO)
        trial = below + apply("shr", index(1 << steps - 1), step)
        is_inside = apply("le", trial, update.points)
        is_below = apply("lt", as_index(keys, minimum(trial, update.points) - 1), row)
        search = For(step, (put(below, cond(all_of([is_inside, is_below]), trial, below)),))
        return Generic((row,), (Kind.PARALLEL,), (*start, search, put(Load(starts, (row,)), below)))

    def run(self, starts: Buffer, order: Buffer) -> Generic:
        update = self.update
        row = update.index("hit", update.rows)
        first = as_index(starts, row)
        step = update.index("entry", as_index(starts, row + 1) - first)
        point, find_point = update.let("at", as_index(order, first + step))
        axes = (row, *update.generic.parallel)
        body = (For(step, (*find_point, *update.statements(point, row))),)
        return Generic(axes, (Kind.PARALLEL,) * len(axes), body, update.generic.line)
