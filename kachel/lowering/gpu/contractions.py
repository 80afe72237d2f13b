"""Sums of products whose factors many results share: tiles in shared memory and in registers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from kachel.dialect.kernel import (
    REGISTERS,
    Alloc,
    Check,
    Generic,
    Kind,
    Load,
    Schedule,
    Store,
    join,
    loaded,
    loops,
    pointwise,
    redirect,
)
from kachel.dsl.expr import Const, Expr, Index, Param, all_of, apply, cond, const, index
from kachel.dsl.nodes import Node, find, rewrite, substitute
from kachel.dsl.program import Body, Buffer, For
from kachel.hardware import Gpu
from kachel.lowering.cost.operands import Operand
from kachel.lowering.cost.work import describe
from kachel.lowering.estimate import Sizes, trips
from kachel.lowering.gpu.axes import by_stride, digits, movements, points_of, power_of_two
from kachel.lowering.simplify import runs_once
from kachel.lowering.vector.tails import when

Group = tuple[Generic, ...]
Axes = tuple[Index, ...]

_DEPTH = 16
"""The terms that are copied at a time. Fewer would spend more of the time at barriers."""
_COPY_INSTRUCTIONS = 12
_ISSUES_A_LOAD = 4
"""Shared memory serves one warp while so many could do arithmetic."""
_BLOCKS_AT_ONCE = 4
"""About so many take turns on a multiprocessor, and hide each other's waiting."""


@dataclass(frozen=True)
class Shape:
    """Each pair is along the rows, then along the columns."""

    threads: tuple[int, int]
    steps: tuple[int, int]
    """The results of one thread."""
    depth: int
    tiles: int
    instructions: float
    """Of one thread, for one tile."""
    waits: int
    """How often one tile waits for its factors."""

    @property
    def sides(self) -> tuple[int, int]:
        return self.threads[0] * self.steps[0], self.threads[1] * self.steps[1]


@dataclass(frozen=True)
class Contraction:
    """Each of `sides` has the axes that move just that factor. Lanes go along the second."""

    group: Group
    main: Generic
    factors: tuple[Operand, Operand]
    sides: tuple[Axes, Axes]
    batch: Axes
    terms: Axes

    @property
    def store(self) -> Store:
        return find(self.main.body, Store)[0]

    def shape(self, gpu: Gpu, cores: int, sizes: Sizes) -> Shape | None:
        """The quickest on so many cores. None if too little is shared to pay for the copies."""
        rows, columns, terms = (trips(axes, sizes) for axes in (*self.sides, self.terms))
        if min(rows, columns, 4 * terms) < gpu.warp // 2:
            return None
        width = self.store.buffer.type.wide.bytes
        in_load, most = max(1, gpu.widest_load // width), 4 * gpu.registers // gpu.threads // width
        depth = min(_DEPTH, power_of_two(2 * terms - 1))
        waits = -(-terms // depth)

        def shape(across: int, tall: int, wide: int) -> Shape:
            height, length = gpu.block // across * tall, across * wide
            tiles = trips(self.batch, sizes) * -(-rows // height) * -(-columns // length)
            loads = -(-tall // in_load) + 1
            copies = _COPY_INSTRUCTIONS * math.ceil(depth * (height + length) / gpu.block)
            each = terms * max(tall * wide + loads, _ISSUES_A_LOAD * loads) + waits * copies
            return Shape((gpu.block // across, across), (tall, wide), depth, tiles, each, waits)

        def cost(shape: Shape) -> float:
            waiting = shape.waits * gpu.latency / _BLOCKS_AT_ONCE
            return -(-shape.tiles // cores) * (shape.instructions + waiting)

        powers = [1 << n for n in range(gpu.block.bit_length())]
        widths = [n for n in reversed(powers) if gpu.warp // 8 <= n < gpu.block]
        shapes = (
            shape(across, tall, wide)
            for across, tall, wide in product(widths, powers, powers)
            if wide <= in_load and tall <= 2 * in_load and tall * wide <= max(1, most)
        )
        return min(shapes, key=cost)

    def tiled(
        self, shape: Shape, private: frozenset[Buffer], gpu: Gpu, name: Callable[[str], str]
    ) -> tuple[Axes, Body]:
        """The loops over tiles, and the work of a block on one.

        for each part of the terms:
            copy both factors, with zeros beyond their ends
            for each thread, each term, and each of its results: sums += left * right
        """
        flat = [
            Index(name("tile"), points_of(a), index(n))
            for a, n in zip(self.sides, shape.sides, strict=True)
        ]
        part = Index(name("terms"), points_of(self.terms), index(shape.depth))
        starts = [index(0) if runs_once(tile) else tile for tile in flat]
        threads = [Index(name("thread"), index(count)) for count in shape.threads]
        steps = [Index(name("step"), index(count)) for count in shape.steps]
        places = [t * n + s for t, n, s in zip(threads, shape.steps, steps, strict=True)]
        axes, term = (*threads, *steps), Index(name("term"), part.length)

        copies: Body = ()
        staged: dict[Node, Node] = {}
        for factor, side, start, length, place in zip(
            self.factors, self.sides, starts, shape.sides, places, strict=True
        ):
            copy, statements = self.copy(factor, side, start, length, part, gpu, name)
            staged[factor.value], copies = Load(copy, (term, place)), copies + statements

        def in_registers(buffer: Buffer) -> Load:
            extents = tuple(axis.stop for axis in axes)
            return Load(Buffer(name(buffer.label), buffer.type, extents, level=REGISTERS), axes)

        own = {buffer: in_registers(buffer) for buffer in sorted(private, key=lambda b: b.name)}
        target = self.store.target
        sums = own.get(target.buffer) or in_registers(target.buffer)
        positions = [start + place for start, place in zip(starts, places, strict=True)]
        values = digits(positions[0], self.sides[0]) | digits(positions[1], self.sides[1])
        inside = all_of(
            apply("lt", at, tile.stop) for at, tile in zip(positions, flat, strict=True)
        )

        def each_result(body: Body, line: int, *serial: Index) -> Generic:
            kinds = (Kind.PARALLEL,) * len(axes) + (Kind.ORDERED,) * len(serial)
            schedule = Schedule((1, 1, *shape.steps, *[1] * len(serial)))
            return Generic((*axes, *serial), kinds, body, line, schedule)

        def guarded(members: Group) -> Body:
            moves = {old: lambda _, new=new: new for old, new in own.items()}
            bodies = [redirect(loops(m.serial, m.body), moves) for m in members]
            bodies = [b if _is_fill(b) else when(inside, substitute(b, values)) for b in bodies]
            return join(map(each_result, bodies, [member.line for member in members]))

        at, line = self.group.index(self.main), self.main.line
        before, after = self.group[:at], self.group[at + 1 :]
        if target.buffer not in own:
            before += (Generic((), (), (Store(sums.buffer, axes, target),), line),)
            after = (Generic((), (), (Store(target.buffer, target.indices, sums),), line), *after)
        value = rewrite(self.store.value, (staged | {target: sums}).get)
        update = each_result((Store(sums.buffer, axes, value),), line, term)
        allocs = dict.fromkeys(Alloc(element.buffer) for element in (*own.values(), sums))
        body = (*allocs, *guarded(before), For(part, (*copies, update)), *guarded(after))
        return (*self.batch, *(tile for tile in flat if tile in starts)), body

    def copy(
        self,
        factor: Operand,
        side: Axes,
        start: Expr,
        length: int,
        part: Index,
        gpu: Gpu,
        name: Callable[[str], str],
    ) -> tuple[Buffer, Body]:
        """A row for each term, padded so that a column meets several banks of shared memory."""
        label, type = factor.access.buffer.label, factor.value.type
        pitch = length + max(1, gpu.widest_load // type.bytes)
        buffer = Buffer(name(f"{label}_packed"), type, (part.step, index(pitch)))
        term, place = Index(name("term"), part.step), Index(name("place"), index(length))
        inside = apply("lt", start + place, points_of(side)), apply("lt", part + term, part.stop)
        values = digits(start + place, side) | digits(part + term, self.terms)
        value = cond(all_of(inside), substitute(factor.value, values), const(0, type))
        is_along_terms = factor.access.stride(self.terms[-1]) < factor.access.stride(side[-1])
        axes = (place, term) if is_along_terms else (term, place)
        store = Store(buffer, (term, place), value)
        return buffer, (Alloc(buffer), pointwise(axes, store, self.main.line))


def _is_fill(body: Body) -> bool:
    """Whether it only sets registers to constants, which is harmless beyond the ends too."""
    return all(
        isinstance(s, Store) and s.buffer.level == REGISTERS and isinstance(s.value, Const)
        for s in body
    )


def as_contraction(group: Group, private: frozenset[Buffer], gpu: Gpu) -> Contraction | None:
    """The group's longest sum must use two factors and nothing else that can raise or is read."""
    if len(group[0].parallel) < 2 or not any(member.serial for member in group):
        return None
    part = describe(group, private, {}).main
    main, factors = part.generic, [operand for operand in part.operands if not operand.is_target]
    match main.body:
        case (Store() as store,) if len(factors) == 2 and all(f.coordinates for f in factors):
            known = store.target, *(factor.value for factor in factors)
        case _:
            return None
    blanks: dict[Node, Node] = {x: Param(f"blank{n}", x.type) for n, x in enumerate(known)}
    rest = rewrite(store.value, blanks.get)
    if (
        find([rest, store.indices], Check)
        or loaded(rest)
        or not rest.names.isdisjoint(main.axes)
        or not store.target.names.isdisjoint(main.serial)
    ):
        return None

    def ordered(axes: set[Index], tree: object) -> Axes:
        own = [axis for axis in main.axes if axis in axes]
        moving = [a for a in movements(tree, own) if a.buffer not in private]
        return tuple(by_stride(own, moving, gpu.transaction))

    stores = [Load(s.buffer, s.indices) for s in find(group, Store) if s.buffer not in private]
    left, right = factors
    lanes = ordered(set(left.axes ^ right.axes) - set(main.serial), stores)[-1:]
    if left.axes.issuperset(lanes):
        left, right = right, left
    parallel = set(main.parallel)
    rows = ordered(parallel & (left.axes - right.axes), left.value)
    columns = ordered(parallel & (right.axes - left.axes), stores)
    batch = tuple(axis for axis in main.parallel if axis not in rows + columns)
    terms = main.serial
    if Kind.ORDERED not in main.kinds:
        terms = ordered(set(terms), max(factors, key=lambda factor: trips(factor.axes)).value)
    if not (rows and columns):
        return None
    return Contraction(group, main, (left, right), (rows, columns), batch, terms)
