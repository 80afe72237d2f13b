"""Tile each group for blocks, and lay each tile out over a block's threads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from kachel.hardware import Gpu, Hardware
from kachel.ir.expr import ONE, Apply, Index, apply, ceil_div, identity_of, index, maximum
from kachel.ir.kernel import (
    REGISTERS,
    Alloc,
    Generic,
    Group,
    Kernel,
    Kind,
    Load,
    Schedule,
    Store,
    as_loops,
    groups,
    in_sequence,
    loops,
    map_bodies,
    redirect,
    update_of,
)
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.lowering.analysis.dependences import private_buffers
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.codegen.tails import when
from kachel.lowering.gpu.atomics import is_atomic
from kachel.lowering.gpu.axes import (
    by_stride,
    movements,
    points_of,
    power_of_two,
    spread,
    values_at,
)
from kachel.lowering.gpu.contraction_tiles import BlockTile
from kachel.lowering.gpu.contractions import BlockContraction, Shape, as_contraction
from kachel.lowering.gpu.cost_record import COSTS
from kachel.lowering.gpu.layouts import Layout, coarsened, in_bounds, transpose_tiled
from kachel.lowering.gpu.scalar_loops import results_of


@dataclass(frozen=True)
class TiledGroup:
    """What became of one group, for the plan."""

    group: Group
    is_launch: bool
    contraction: tuple[BlockContraction, Shape] | None = None


def tile_for_gpu(kernel: Kernel, gpu: Gpu, hardware: Hardware) -> tuple[Kernel, list[TiledGroup]]:
    """It also gives what it decided for each group.

    Before:  y[i, j] = x[i, j] + 1
    After:   parallel tile in tiles(M * N, size=256): y[...] = x[...] + 1 for each point of it
    """
    tiler = _Tiler(gpu, hardware)
    return kernel.with_body(tiler.block(kernel.body, is_outside=True)), tiler.mapped


@dataclass
class _Tiler:
    gpu: Gpu
    hardware: Hardware
    mapped: list[TiledGroup] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=count)

    def name(self, label: str) -> str:
        return f"{label}.g{next(self.numbers)}"

    def block(self, body: Body, is_outside: bool = False) -> Iterator[Statement]:
        private = private_buffers(body)
        shrunk = {Alloc(buffer) for buffers in private.values() for buffer in buffers}
        for item in groups(body):
            match item:
                case tuple() if item[0].parallel:
                    yield from self.group(item, private[item], is_outside)
                case tuple() if is_atomic(item[0]):
                    yield from item
                case tuple():
                    for member in item:
                        yield from self.reduced(member, self.lanes(member, 1))
                case Parallel() if not is_outside:
                    yield from in_sequence(item, tuple(self.block(item.body)))
                case _ if item not in shrunk:
                    stays_outside = is_outside and not isinstance(item, Parallel)
                    yield map_bodies(item, partial(self.block, is_outside=stays_outside))

    def group(self, group: Group, private: frozenset[Buffer], is_launch: bool) -> Body:
        def around(tiles: tuple[Index, ...], work: Body) -> Body:
            if not is_launch:
                return loops(tiles, work)
            return (Parallel(tiles or (Index(self.name("once"), ONE),), work, (), group[0].line),)

        found = as_contraction(group, private, self.gpu)
        if not (found and (shape := found.shape(self.hardware, is_launch, {}))):
            self.mapped.append(TiledGroup(group, is_launch))
            return around(*self.by_points(group, private, is_launch))
        self.mapped.append(TiledGroup(group, is_launch, (found, shape)))
        tiles = BlockTile(found, shape, private, self.gpu, self.name)
        if shape.splits == 1:
            return around(*tiles.work())
        parts, tiles, merging = tiles.split()
        return Alloc(parts), *around(*tiles.work()), *self.group(merging, private, is_launch)

    def by_points(
        self, group: Group, private: frozenset[Buffer], is_launch: bool
    ) -> tuple[tuple[Index, ...], Body]:
        """The loops over its tiles, and the work of a block on one."""
        gpu = self.gpu
        moving = [a for a in movements(group, group[0].parallel) if a.buffer not in private]
        axes = by_stride(group[0].parallel, moving, gpu.transaction)
        rows = ceil_div(trips(axes), self.hardware.cores if is_launch else 1)
        lanes = [self.lanes(member, rows, axes[-1]) for member in group]
        is_cut, has_loops = max(lanes) > 1, any(m.serial or find(m, For) for m in group)

        is_pointwise = not any(member.serial for member in group)
        layout = transpose_tiled(axes, moving, gpu, self.name) if is_pointwise else Layout(axes)
        if not is_cut and rows >= gpu.block * (COSTS.max_coarsening if is_launch else 2):
            layout = coarsened(layout, group, rows // gpu.block, gpu, self.name)
        size = gpu.block // max(lanes)
        if has_loops and not is_cut:  # Few long threads are better spread over all cores.
            size = min(size, max(gpu.warp // 2, power_of_two(2 * rows - 1)))
        tile = Index(self.name("tile"), points_of(layout.order), index(size))
        tiles = (tile,) if is_launch or is_cut else ()
        point = Index(self.name("point"), tile.length if tiles else tile.stop)
        parallel = (point, *layout.copies)
        level = None if is_cut else REGISTERS
        shape = tuple(maximum(axis.stop, 0) for axis in parallel)
        own = {b: b.but(shape=shape, level=level) for b in sorted(private, key=lambda b: b.name)}
        moves = {old: lambda _, new=new: Load(new, parallel) for old, new in own.items()}
        position = values_at(tile + point if tiles else point, layout.order)
        values = position | {a: substitute(value, position) for a, value in layout.pieces.items()}

        work: list[Statement] = [*map(Alloc, own.values())]
        for at, member in enumerate(redirect(group, moves)):
            body, serial = in_bounds(layout.exists, layout.copies, member.body), member.serial
            body = substitute(body, values)
            kinds = (Kind.PARALLEL,) * len(parallel)
            kinds += tuple(member.kinds[member.axes.index(axis)] for axis in serial)
            steps = (1, *(trips([copy]) for copy in layout.copies), *[1] * len(serial))
            is_joined = at > 0 and lanes[at] == lanes[at - 1] == 1
            schedule = Schedule(steps) if layout.copies else None
            flat = Generic((*parallel, *serial), kinds, body, member.line, schedule, is_joined)
            work += self.reduced(flat, lanes[at])
        return tiles, tuple(work)

    def lanes(self, member: Generic, rows: int, along: Index | None = None) -> int:
        """The threads for each result of a reduction, of which a block has `rows` to compute.

        It is split to use threads that would be idle, or to coalesce the reads along a row.
        """
        gpu, axes = self.gpu, member.axes_of(Kind.REDUCTION)
        if not axes or Kind.ORDERED in member.kinds:
            return 1
        lanes = gpu.block // rows
        moving = movements(member.body, member.axes)

        def transactions(axis: Index) -> float:
            return sum(spread(access, axis, gpu.transaction) for access in moving)

        if along and 2 * min(map(transactions, axes)) < transactions(along):
            lanes = max(lanes, gpu.warp)
        lanes = power_of_two(min(lanes, trips(axes) // COSTS.min_terms_per_lane))
        return lanes if lanes > 2 else 1

    def reduced(self, member: Generic, lanes: int) -> Body:
        """Tree reduction over `lanes` partial results, of a statement with at most one row axis.

        Before:  y[i] += x[i, k]
        After:   parts[i, lane] += x[i, step * lanes + lane];  y[i] += parts[i, lane]
        """
        if lanes == 1:
            return (member,) if member.parallel else tuple(as_loops((member,)))
        rows, line, moving = member.parallel, member.line, movements(member.body, member.serial)
        terms = by_stride(member.serial, moving, self.gpu.transaction)
        lane, length = Index(self.name("lane"), index(lanes)), points_of(terms)
        step = Index(self.name("step"), ceil_div(length, lanes))
        axes, kinds = (*rows, lane), (Kind.PARALLEL,) * (len(rows) + 1)
        shape = (*(maximum(row.stop, 0) for row in rows), index(lanes + 1))  # Padded for the banks.
        parts, fills, merges = {}, [], []
        for store in find(member.body, Store):
            is_sum = store.buffer in results_of(member) and store.target.names.isdisjoint(terms)
            if is_sum and (update := update_of(store)):
                op, type = update[0], store.buffer.type
                part = Buffer(self.name(f"{store.buffer.label}_parts"), type, shape)
                parts[store.buffer] = Load(part, axes)
                fills.append(Store(part, axes, identity_of(op, type)))
                merges.append(store.but(value=Apply(op, (store.target, Load(part, axes)), type)))
        number = step * lanes + lane
        body = redirect(member.body, {old: lambda _, new=new: new for old, new in parts.items()})
        body = when(apply("lt", number, length), substitute(body, values_at(number, terms)))
        merge = Generic(axes, (*kinds[1:], Kind.REDUCTION), tuple(merges), line)
        return (
            *(Alloc(part.buffer) for part in parts.values()),
            Generic(axes, kinds, tuple(fills), line),
            Generic((*axes, step), (*kinds, Kind.REDUCTION), body, line, joined=True),
            *self.reduced(merge, self.lanes(merge, trips(rows))),
        )
