"""Share each group among blocks and among their threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, product

from kachel.dialect.kernel import (
    REGISTERS,
    Alloc,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    as_loops,
    groups,
    loops,
    map_bodies,
    redirect,
    update_of,
)
from kachel.dsl.expr import (
    ONE,
    TRUE,
    Apply,
    Expr,
    Index,
    apply,
    ceil_div,
    identity_of,
    index,
    maximum,
)
from kachel.dsl.nodes import find, substitute
from kachel.dsl.program import Body, Buffer, Parallel, Statement
from kachel.hardware import Gpu
from kachel.lowering.cost.operands import Access
from kachel.lowering.estimate import trips
from kachel.lowering.gpu.axes import by_stride, digits, movements, points_of, power_of_two, spread
from kachel.lowering.gpu.contractions import Contraction, Group, Shape, as_contraction
from kachel.lowering.gpu.scalar_loops import results_of
from kachel.lowering.private import private_buffers
from kachel.lowering.vector.tails import when

_STEPS_A_LANE = 8
"""A reduction is cut only into parts of at least so many terms, as each cut costs a barrier."""


@dataclass(frozen=True)
class Mapped:
    """What became of one group, for the plan."""

    group: Group
    is_launch: bool
    contraction: tuple[Contraction, Shape] | None = None


def tile_for_gpu(kernel: Kernel, gpu: Gpu, cores: int, mapped: list[Mapped]) -> Kernel:
    """What it decides is added to `mapped`.

    Before:  y[i, j] = x[i, j] + 1
    After:   parallel tile in tiles(M * N, size=256): y[...] = x[...] + 1 for each point of it
    """
    return kernel.with_body(_Tiler(gpu, cores, mapped).block(kernel.body, is_outside=True))


@dataclass
class _Tiler:
    gpu: Gpu
    cores: int
    mapped: list[Mapped]
    numbers: Iterator[int] = field(default_factory=count)

    def name(self, label: str) -> str:
        return f"{label}.g{next(self.numbers)}"

    def block(self, body: Body, is_outside: bool = False) -> Iterator[Statement]:
        private = private_buffers(body)
        shrunk = {Alloc(buffer) for buffers in private.values() for buffer in buffers}
        for item in groups(body):
            match item:
                case tuple() if item[0].parallel:
                    tiles, work = self.group(item, private[item], is_outside)
                    blocks = tiles or (Index(self.name("once"), ONE),)
                    launch = Parallel(blocks, work, (), item[0].line)
                    yield from (launch,) if is_outside else loops(tiles, work)
                case tuple():
                    for member in item:
                        yield from self.reduced(member, self.lanes(member, 1))
                case Parallel(indices, inner) if not is_outside:
                    yield from loops(indices, tuple(self.block(inner)))
                case _ if item not in shrunk:
                    stays_outside = is_outside and not isinstance(item, Parallel)
                    yield map_bodies(item, partial(self.block, is_outside=stays_outside))

    def group(
        self, group: Group, private: frozenset[Buffer], is_launch: bool
    ) -> tuple[tuple[Index, ...], Body]:
        """The loops over its tiles, and the work of a block on one."""
        found = as_contraction(group, private, self.gpu)
        if found and (shape := found.shape(self.gpu, self.cores if is_launch else 1, {})):
            self.mapped.append(Mapped(group, is_launch, (found, shape)))
            return found.tiled(shape, private, self.gpu, self.name)
        moving = [a for a in movements(group, group[0].parallel) if a.buffer not in private]
        axes = by_stride(group[0].parallel, moving, self.gpu.transaction)
        rows = -(-trips(axes) // (self.cores if is_launch else 1))
        lanes = [self.lanes(member, rows, axes[-1]) for member in group]
        is_cut = max(lanes) > 1
        self.mapped.append(Mapped(group, is_launch))

        is_pointwise = not any(member.serial for member in group)
        order, pieces, exists = self.in_patches(axes, moving) if is_pointwise else (axes, {}, TRUE)
        tile = Index(self.name("tile"), points_of(order), index(self.gpu.block // max(lanes)))
        tiles = (tile,) if is_launch or is_cut else ()
        point = Index(self.name("point"), tile.length if tiles else tile.stop)
        level, length = None if is_cut else REGISTERS, maximum(point.stop, 0)
        own = {
            b: b.but(shape=(length,), level=level) for b in sorted(private, key=lambda b: b.name)
        }
        moves = {old: lambda _, new=new: Load(new, (point,)) for old, new in own.items()}
        position = digits(tile + point if tiles else point, order)
        values = position | {axis: substitute(value, position) for axis, value in pieces.items()}

        work: list[Statement] = [*map(Alloc, own.values())]
        for at, member in enumerate(redirect(group, moves)):
            body, serial = substitute(when(exists, member.body), values), member.serial
            kinds = (Kind.PARALLEL, *(member.kinds[member.axes.index(axis)] for axis in serial))
            is_joined = at > 0 and lanes[at] == lanes[at - 1] == 1
            flat = Generic((point, *serial), kinds, body, member.line)
            work += self.reduced(flat.but(joined=is_joined), lanes[at])
        return tiles, tuple(work)

    def in_patches(
        self, axes: list[Index], moving: Sequence[Access]
    ) -> tuple[list[Index], dict[Index, Expr], Expr]:
        """In a transposition, lanes go along one axis for a transaction and then along the other.

        Returns the axes, what stands for the one that is cut, and the test that a point exists.
        """
        *outer, last = axes
        size = self.gpu.transaction
        for access, other in product(moving, outer):
            run = size // access.buffer.type.bytes
            is_across = access.step(other) == 1 and spread(access, last, size) == 1
            if (
                is_across
                and access.step(last)
                and min(trips([last]), trips([other])) >= 2 * run > 2
            ):
                high = Index(self.name(last.label), last.stop, index(run))
                low = Index(self.name(last.label), index(run))
                order = [*(axis for axis in outer if axis is not other), high, other, low]
                return order, {last: high + low}, apply("lt", high + low, last.stop)
        return axes, {}, TRUE

    def lanes(self, member: Generic, rows: int, along: Index | None = None) -> int:
        """The threads for each result of a reduction, of which a block has `rows` to compute.

        It is cut to use threads that would be idle, or so that a warp reads along a row.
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
        lanes = power_of_two(min(lanes, trips(axes) // _STEPS_A_LANE))
        return lanes if lanes > 2 else 1

    def reduced(self, member: Generic, lanes: int) -> Body:
        """A statement with at most one parallel axis, its reduction cut into so many parts.

        Before:  y[i] += x[i, k]
        After:   parts[i, lane] += x[i, step * lanes + lane];  y[i] += parts[i, lane]
        """
        if lanes == 1:
            return (member,) if member.parallel else tuple(as_loops((member,)))
        rows, line, moving = member.parallel, member.line, movements(member.body, member.serial)
        terms = by_stride(member.serial, moving, self.gpu.transaction)
        lane = Index(self.name("lane"), index(lanes))
        step = Index(self.name("step"), ceil_div(points_of(terms), lanes))
        axes, kinds = (*rows, lane), (Kind.PARALLEL,) * (len(rows) + 1)
        shape = (*(maximum(row.stop, 0) for row in rows), index(lanes + 1))  # Spread over banks.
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
        body = when(apply("lt", number, points_of(terms)), substitute(body, digits(number, terms)))
        merge = Generic(axes, (*kinds[1:], Kind.REDUCTION), tuple(merges), line)
        return (
            *(Alloc(part.buffer) for part in parts.values()),
            Generic(axes, kinds, tuple(fills), line),
            Generic((*axes, step), (*kinds, Kind.ORDERED), body, line, joined=True),
            *self.reduced(merge, self.lanes(merge, trips(rows))),
        )
