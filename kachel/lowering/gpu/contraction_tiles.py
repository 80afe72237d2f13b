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
    redirect,
    reduction_indices,
    update_of,
)
from kachel.ir.nodes import Node, rewrite, substitute
from kachel.ir.program import Body, Buffer, For, If
from kachel.lowering.codegen.tails import when
from kachel.lowering.gpu.axes import points_of, values_at
from kachel.lowering.gpu.contraction_sides import Side
from kachel.lowering.gpu.contractions import Axes, Contraction, Shape
from kachel.lowering.gpu.layouts import in_bounds
from kachel.lowering.transforms.simplify import runs_once


@dataclass(frozen=True)
class Tiles:
    """`private` buffers only pass values between the members of the group."""

    contraction: Contraction
    shape: Shape
    private: frozenset[Buffer]
    gpu: Gpu
    name: Callable[[str], str]
    share: tuple[Index, Expr] | None = None
    """If a block has only some of the terms: the number of its share, and the length of one."""

    def split(self) -> tuple[Buffer, Tiles, Group]:
        """A buffer of partial sums, the tiles that fill it, and the group that merges them."""
        whole, store = self.contraction, self.contraction.store
        (op, _), type, main = update_of(store) or ("", ()), store.buffer.type, whole.main
        shape, terms = self.shape, points_of(whole.terms)
        sides = map(ceil_div, map(points_of, whole.sides), shape.sides)
        count = maximum(points_of(whole.batch) * product(sides), 1)
        splits = minimum(maximum(index(shape.tiles * shape.splits) // count, 1), shape.splits)
        length = maximum(ceil_div(terms, splits * shape.depth), 1) * shape.depth
        share = Index(self.name("share"), minimum(ceil_div(terms, length), shape.splits))
        axes = (*whole.batch, *whole.sides[0], *whole.sides[1])
        extents = tuple(maximum(axis.stop, 0) for axis in (share, *axes))
        parts = Buffer(self.name(f"{store.buffer.label}_parts"), type, extents)
        total = Load(Buffer(self.name("total"), type, extents[1:]), axes)

        def each_result(target: Load, value: Expr, *serial: Index) -> Generic:
            kinds = (Kind.PARALLEL,) * len(main.parallel) + (Kind.ORDERED,) * len(serial)
            body = (Store(target.buffer, target.indices, value),)
            return Generic((*main.parallel, *serial), kinds, body, main.line)

        part = Load(parts, (share, *axes))
        adding = redirect(main, {store.buffer: lambda _: total})
        group = each_result(total, identity_of(op, type)), adding, each_result(part, total)
        merge = each_result(store.target, Apply(op, (store.target, part), type), share)
        own = replace(whole, group=group, main=adding, batch=(share, *whole.batch))
        tiles = replace(
            self, contraction=own, private=frozenset([total.buffer]), share=(share, length)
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
        if self.share:
            share, length = self.share
            first = share * length
            terms = minimum(length, terms - first)
        part = Index(name("terms"), terms, index(shape.depth))
        # Shared memory serves a warp twice as fast if its lanes read in pairs, on both sides.
        thread, across = Index(name("thread"), index(self.gpu.block)), shape.threads[1]
        lanes = thread // (2 * across) * 2 + thread % 2, thread // 2 % across
        sides = rows, columns = [Side(whole, shape, n, lanes[n], self.gpu, name) for n in (0, 1)]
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

        def guarded(members: Group) -> Body:
            moves = {old: lambda _, new=new: new for old, new in own.items()}
            bodies = [
                redirect(loops(m.serial, m.body, reduction_indices(m)), moves) for m in members
            ]
            bodies = [
                b if _is_fill(b) else in_bounds(inside, axes[1:], substitute(b, values))
                for b in bodies
            ]
            return join(map(each_result, bodies, [member.line for member in members]))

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
            before += (Generic((), (), (Store(sums.buffer, axes, target),), line),)
            after = (Generic((), (), (Store(target.buffer, target.indices, sums),), line), *after)
        is_even = (known(points_of(whole.terms)) or 1) % shape.depth == 0
        is_full = TRUE if is_even else apply("eq", part.length, part.step)
        whole_part = update(part.step)
        adding = whole_part if is_full is TRUE else (If(is_full, whole_part, update(part.length)),)
        # With no test around it, the last fetch is wasted, but `ptxas` can spread each among sums.
        ahead = () if runs_once(part) else fetch(part + part.step)
        steps = (*(side.put() for side in sides), *ahead, *adding)
        loop = For(part, steps, is_reduction=Kind.ORDERED not in whole.main.kinds)
        buffers = [element.buffer for element in (*own.values(), sums)]
        buffers += [buffer for side in sides for buffer in (side.packed, side.fetched.buffer)]
        start = when(apply("lt", ZERO, terms), fetch(ZERO))
        body = (*map(Alloc, dict.fromkeys(buffers)), *start, *guarded(before), loop)
        tiles = (side.tile for side in sides if side.start is side.tile)
        return (*whole.batch, *tiles), (*body, *guarded(after))


def _is_fill(body: Body) -> bool:
    """Whether it only sets registers to constants, which is harmless beyond the ends too."""
    return all(
        isinstance(s, Store) and s.buffer.level == REGISTERS and isinstance(s.value, Const)
        for s in body
    )
