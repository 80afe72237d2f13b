"""The code of a contraction: tiles of its factors in shared memory, and its sums in registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from kachel.hardware import Gpu
from kachel.ir.expr import (
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Index,
    all_of,
    apply,
    ceil_div,
    identity_of,
    index,
    known,
    maximum,
    minimum,
    product,
)
from kachel.ir.kernel import (
    REGISTERS,
    Alloc,
    Generic,
    Group,
    Kind,
    Load,
    Schedule,
    Store,
    join,
    loops,
    put,
    redirect,
    reduction_indices,
    update_of,
)
from kachel.ir.nodes import Node, rewrite, substitute
from kachel.ir.program import Body, Buffer, For, If
from kachel.lowering.analysis.contractions import Axes
from kachel.lowering.codegen.tails import when
from kachel.lowering.gpu.axes import at_each_point, points_of, values_at
from kachel.lowering.gpu.contraction_sides import FactorTile
from kachel.lowering.gpu.contractions import BlockContraction, Shape
from kachel.lowering.gpu.layouts import in_bounds
from kachel.lowering.transforms.simplify import runs_once


@dataclass(frozen=True)
class BlockTile:
    """`private` buffers only pass values between the members of the group."""

    contraction: BlockContraction
    shape: Shape
    private: frozenset[Buffer]
    gpu: Gpu
    name: Callable[[str], str]
    k_slice: tuple[Index, Expr] | None = None
    """Under split-K: the number of a block's slice of the terms, and the length of a slice."""

    def split(self) -> tuple[Buffer, BlockTile, Group]:
        """Split-K: a buffer of partial sums, the tile that fills it, and the merging group."""
        whole, store = self.contraction, self.contraction.store
        (op, _), type, main = update_of(store) or ("", ()), store.buffer.type, whole.main
        shape, terms = self.shape, points_of(whole.terms)
        sides = map(ceil_div, map(points_of, whole.sides), shape.sides)
        count = maximum(points_of(whole.batch) * product(sides), 1)
        splits = minimum(maximum(index(shape.tiles * shape.splits) // count, 1), shape.splits)
        length = maximum(ceil_div(terms, splits * shape.depth), 1) * shape.depth
        k_slice = Index(self.name("share"), minimum(ceil_div(terms, length), shape.splits))
        axes = (*whole.batch, *whole.sides[0], *whole.sides[1])
        extents = tuple(maximum(axis.stop, 0) for axis in (k_slice, *axes))
        parts = Buffer(self.name(f"{store.buffer.label}_parts"), type, extents)
        total = Load(Buffer(self.name("total"), type, extents[1:]), axes)

        def each_result(target: Load, value: Expr, *serial: Index) -> Generic:
            kinds = (Kind.PARALLEL,) * len(main.parallel) + (Kind.ORDERED,) * len(serial)
            return Generic((*main.parallel, *serial), kinds, (put(target, value),), main.line)

        part = Load(parts, (k_slice, *axes))
        adding = redirect(main, {store.buffer: lambda _: total})
        group = each_result(total, identity_of(op, type)), adding, each_result(part, total)
        merge = each_result(store.target, Apply(op, (store.target, part), type), k_slice)
        own = replace(whole, group=group, main=adding, batch=(k_slice, *whole.batch))
        tiles = BlockTile(
            own, shape, frozenset([total.buffer]), self.gpu, self.name, (k_slice, length)
        )
        return parts, tiles, join(merge if member is main else member for member in whole.group)

    def work(self) -> tuple[Axes, Body]:
        """The loops over tiles, and the work of a block on one.

        for each part of the terms:
            put both factors in shared memory, and start to fetch their next parts
            for each thread, each term, and each of its results: sums += left * right
        """
        whole, shape, name = self.contraction, self.shape, self.name
        first, terms = index(0), points_of(whole.terms)
        if self.k_slice:
            k_slice, length = self.k_slice
            first = k_slice * length
            terms = minimum(length, terms - first)
        part = Index(name("terms"), terms, index(shape.depth))
        # Shared memory serves a warp twice as fast if its lanes read in pairs, on both sides.
        thread, across = Index(name("thread"), index(self.gpu.block)), shape.threads[1]
        lanes = thread // (2 * across) * 2 + thread % 2, thread // 2 % across
        sides = rows, columns = [
            FactorTile(whole, shape, n, lanes[n], self.gpu, name) for n in (0, 1)
        ]
        axes = (thread, *(side.step for side in sides))

        def in_registers(buffer: Buffer) -> Load:
            extents = tuple(axis.stop for axis in axes)
            return Load(Buffer(name(buffer.label), buffer.type, extents, level=REGISTERS), axes)

        own = {old: in_registers(old) for old in sorted(self.private, key=lambda b: b.name)}
        target = whole.store.target
        sums = own.get(target.buffer) or in_registers(target.buffer)
        values = values_at(rows.result, rows.axes) | values_at(columns.result, columns.axes)
        inside = all_of(apply("lt", side.result, side.tile.stop) for side in sides)

        def each_result(body: Body, line: int, *serial: Index) -> Generic:
            kinds = (Kind.PARALLEL,) * len(axes) + (Kind.ORDERED,) * len(serial)
            schedule = Schedule((1, *shape.steps, *[1] * len(serial)))
            return Generic((*axes, *serial), kinds, body, line, schedule)

        def guarded(member: Generic) -> Generic:
            body = loops(member.serial, member.body, reduction_indices(member))
            body = redirect(body, {old: lambda _, new=new: new for old, new in own.items()})
            if not _is_fill(body):
                body = in_bounds(inside, axes[1:], substitute(body, values))
            return each_result(body, member.line)

        def update(length: Expr) -> Body:
            term = Index(name("term"), length)
            staged: dict[Node, Node] = {side.factor.value: side.read(term) for side in sides}
            value = rewrite(whole.store.value, (staged | {target: sums}).get)
            return (each_result((Store(sums.buffer, axes, value),), whole.main.line, term),)

        def fetch(start: Expr) -> Body:
            return tuple(side.fetch(first + start) for side in sides)

        at, line = whole.group.index(whole.main), whole.main.line
        before, after = whole.group[:at], whole.group[at + 1 :]
        if target.buffer not in own:
            before += (at_each_point((), put(sums, target), line=line),)
            after = (at_each_point((), put(target, sums), line=line), *after)
        is_even = (known(points_of(whole.terms)) or 1) % shape.depth == 0
        is_full = TRUE if is_even else apply("eq", part.length, part.step)
        whole_part = update(part.step)
        adding = whole_part if is_full is TRUE else (If(is_full, whole_part, update(part.length)),)
        # The last prefetch is wasted, but with no branch `ptxas` can interleave loads and sums.
        ahead = () if runs_once(part) else fetch(part + part.step)
        steps = (*(side.commit() for side in sides), *ahead, *adding)
        loop = For(part, steps, is_reduction=Kind.ORDERED not in whole.main.kinds)
        buffers = [element.buffer for element in (*own.values(), sums)]
        buffers += [buffer for side in sides for buffer in (side.packed, side.fetched.buffer)]
        start = when(apply("lt", ZERO, terms), fetch(ZERO))
        body = (*map(Alloc, dict.fromkeys(buffers)), *start, *join(map(guarded, before)), loop)
        tiles = (side.tile for side in sides if side.start is side.tile)
        return (*whole.batch, *tiles), (*body, *join(map(guarded, after)))


def _is_fill(body: Body) -> bool:
    """Whether it only sets registers to constants, which is harmless beyond the ends too."""
    return all(
        isinstance(s, Store) and s.buffer.level == REGISTERS and isinstance(s.value, Const)
        for s in body
    )
