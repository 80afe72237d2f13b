"""Turn scheduled statements into loops over register tiles."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import count
from typing import Any

from kachel.hardware.chooser import Chooser
from kachel.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Index,
    apply,
    identity_of,
    index,
    known,
    maximum,
    minimum,
    span_of,
    terms_of,
)
from kachel.ir.kernel import (
    REGISTERS,
    Across,
    Alloc,
    Check,
    Generic,
    Group,
    Kernel,
    Kind,
    Lanes,
    Load,
    Origin,
    Prefetch,
    Schedule,
    Store,
    accesses,
    groups,
    indices_of,
    map_bodies,
    redirect,
    reduction_indices,
    update_of,
    walk,
)
from kachel.ir.nodes import Node, contains, find, substitute
from kachel.ir.program import Body, Buffer, For, If, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.channels import MAX_CHANNELS, channel_axis, stays_interleaved
from kachel.lowering.analysis.operands import LINE
from kachel.lowering.analysis.profile import describe
from kachel.lowering.codegen.interior import with_interior
from kachel.lowering.codegen.tails import cover, peel_count, when
from kachel.lowering.transforms.long_sums import (
    Accumulator,
    blocked,
    invariant_checks,
    is_float_sum,
)

_MAX_TABLE_STEPS = 16


def unroll(kernel: Kernel, chooser: Chooser) -> Kernel:
    """Unroll-and-jam: each point of a register tile gets a copy of the body, in shared loops.

    Before:  generic m, n, k {steps = [2, 16, 1], vector = n}: y[m, n] += x[m, k] * w[k, n]
    After:   for m step 2, n step 16: a = y[m, n + lane]; b = y[m + 1, n + lane]
                 for k: a += x[m, k] * w[k, n + lane]; b += x[m + 1, k] * w[k, n + lane]
                 y[m, n + lane] = a; y[m + 1, n + lane] = b
    """
    numbers = count()

    def block(body: Body) -> Iterator[Statement]:
        for item in groups(body):
            if isinstance(item, tuple):
                yield Origin(item[0].line)
                yield from _Unroller(item, numbers, chooser).loops()
            elif isinstance(item, For) and (members := _stepped_group(item)):
                unroller = _Unroller(members, numbers, chooser)
                loop = item.but(body=(Origin(members[0].line), *unroller.loops()))
                yield from with_interior(loop, unroller.lane)
            elif not (isinstance(item, Alloc) and item.buffer.level == REGISTERS):
                yield map_bodies(item, block)

    return kernel.with_body(block(kernel.body))


def _stepped_group(loop: For) -> Group | None:
    """The only group of a loop that steps it along its lanes to an edge, a tile at a time."""
    inside = (s for s in loop.body if not (isinstance(s, Alloc) and s.buffer.level == REGISTERS))
    match tuple(groups(tuple(inside))):
        case (tuple() as members,) if (plan := members[0].schedule) and plan.vector is not None:
            moving = {loop.index, members[0].axes[plan.vector]}
            parts = (part for part in find(members, Apply) if part.args[0].type is Type.INDEX)
            has_edge = any(p.op in ("min", "max", "lt", "le") and moving <= p.names for p in parts)
            if has_edge and known(loop.index.step) == plan.steps[plan.vector]:
                return members
    return None


@dataclass(frozen=True)
class _Point:
    """One copy of a body."""

    values: dict[Any, Any]
    """The replacement for each axis and each private scalar."""
    count: Expr | None = None
    """The number of lanes in use, once the vector axis has a value."""
    vector: int = 0
    """Which of the tile's vectors along that axis it is."""


Points = list[_Point]


class _Unroller:
    def __init__(self, members: Group, numbers: Iterator[int], chooser: Chooser) -> None:
        self.numbers, self.chooser = numbers, chooser
        # A pass may have copied a body, and each copy of a scalar has its own number of lanes.
        scalars = [alloc.buffer for alloc in find(members, Alloc) if not alloc.buffer.shape]
        self.members = members = substitute(members, {s: self.scalar_like(s) for s in scalars})
        self.steps: dict[Index, int] = {}
        self.vector: Index | None = None
        self.lanes = 1
        for member in members:
            schedule = member.schedule or Schedule((1,) * len(member.axes))
            self.steps.update(zip(member.axes, schedule.steps, strict=True))
            if schedule.vector is not None:
                self.vector, self.lanes = member.axes[schedule.vector], schedule.lanes
        self.lane = Index(self.fresh("lane"), index(self.lanes))
        self.channel = self.interleaved_channel()

    def interleaved_channel(self) -> Index | None:
        """An unrolled axis whose values take turns in the lanes, as they do in memory."""
        parallel = self.members[0].parallel
        short = [a for a in parallel if MAX_CHANNELS >= self.steps[a] == (known(a.stop) or 0) > 1]
        if not (self.vector and short):
            return None
        work = describe(self.members, frozenset(), {})
        if (channel := channel_axis(work, self.vector)) is None or channel not in short:
            return None
        pays = stays_interleaved(work, self.vector, channel)
        return self.chooser.cheapest((channel, None), lambda way: (way is None) == pays)

    def fresh(self, label: str) -> str:
        return f"{label}.u{next(self.numbers)}"

    def loops(self) -> Iterator[Statement]:
        first = self.members[0]
        shared = first.axes[: max(map(first.axes.index, first.parallel), default=-1) + 1]

        def tile(points: Points) -> Iterator[Statement]:
            private = [buffer for buffer in find(self.members, Buffer) if buffer.level == REGISTERS]
            points = yield from self.declare(private, points)
            for member in self.members:
                yield from [Origin(member.line)] * (member.line != first.line)
                yield from self.member(member, member.axes[len(shared) :], points)

        return self.nest(shared, [_Point({})], tile)

    def scalar_like(self, buffer: Buffer) -> Buffer:
        return Buffer(self.fresh(buffer.label), buffer.type, ())

    def declare(
        self, scalars: Sequence[Buffer], points: Points
    ) -> Generator[Statement, None, Points]:
        """Give each point its own copy of some scalars."""
        result = []
        for point in points:
            own = {scalar: self.scalar_like(scalar) for scalar in scalars}
            yield from map(Alloc, own.values())
            result.append(replace(point, values={**point.values, **own}))
        return result

    def nest(
        self, axes: Sequence[Index], points: Points, inside: Callable[[Points], Iterator[Statement]]
    ) -> Iterator[Statement]:
        if not axes:
            yield from inside(points)
            return
        axis = axes[0]
        if axis is self.channel:
            yield from self.nest(axes[1:], points, inside)
            return
        lanes = self.lanes if axis is self.vector else 1
        head = 0 if self.channel else peel_count(self.members, axis, lanes, self.chooser)

        def piece(start: Expr, length: Expr) -> Body:
            spread = self.spread(axis, start + head, length, points)
            return tuple(self.nest(axes[1:], spread, inside))

        if head:
            yield from piece(index(-head), index(head))
        name = partial(self.fresh, axis.label)
        body = cover(axis.stop - head, self.steps[axis], lanes, piece, name)
        if lanes > 1 and body and isinstance(body[0], For):
            body = (*with_interior(body[0], self.lane), *body[1:])
        yield from body

    def spread(self, axis: Index, start: Expr, length: Expr, points: Points) -> Points:
        """The points of a tile. Where their order is free, it keeps the fewest values alive."""

        def moved(point: _Point, offset: int) -> _Point:
            if axis is not self.vector:
                return replace(point, values={**point.values, axis: start + offset})
            if self.channel:
                place = self.lane + offset
                values = {**point.values, axis: start + place // each, self.channel: place % each}
                return _Point(values, maximum(minimum(self.lanes, length * each - offset), 0))
            values = {**point.values, axis: start + offset + self.lane}
            return _Point(values, minimum(self.lanes, length - offset), offset // self.lanes)

        each = self.steps[self.channel] if self.channel and axis is self.vector else 1
        stride = self.lanes if axis is self.vector else 1
        offsets = range(0, (known(length) or stride) * each, stride)
        is_ordered = any(axis in member.axes_of(Kind.ORDERED) for member in self.members)
        if is_ordered or (axis in self.members[0].parallel and len(offsets) <= len(points)):
            return [moved(point, offset) for point in points for offset in offsets]
        return [moved(point, offset) for offset in offsets for point in points]

    def member(
        self, generic: Generic, serial: Sequence[Index], points: Points
    ) -> Iterator[Statement]:
        """Run the serial axes, with the elements that they update held in registers."""
        kept = {each: self.scalar_like(each.buffer) for each in _promotable(generic.body, serial)}
        body = redirect(generic.body, {e.buffer: lambda _, s=s: Load(s) for e, s in kept.items()})
        loads = tuple(Store(scalar, (), element) for element, scalar in kept.items())
        stores = tuple(Store(e.buffer, e.indices, Load(scalar)) for e, scalar in kept.items())
        points = yield from self.declare(list(kept.values()), points)
        yield from self.jam(loads, points)
        if self.vector and self.vector in serial:
            vectors = self.steps[self.vector] // self.lanes
            yield from self.horizontal(body, serial, list(kept.values()), points, vectors)
        else:
            nest = tuple(self.nest(serial, points, partial(self.jam, body)))
            if reduction_indices(generic):
                nest = self.in_blocks(nest, [p.values[s] for p in points for s in kept.values()])
            yield from nest
        yield from self.jam(stores, points)

    def in_blocks(self, body: Body, scalars: list[Buffer]) -> Body:
        """The loops of a reduction, with the long float sums among its `scalars` blocked."""
        updated = {store.buffer for store in find(body, Store) if is_float_sum(store)}
        sums = [scalar for scalar in scalars if scalar in updated]

        def in_all_lanes(body: Body) -> Body:
            return (Lanes(self.lane, self.lane.stop, body),) if self.vector else body

        def block(body: Body) -> Iterator[Statement]:
            for statement in body:
                if isinstance(statement, For):
                    name = self.fresh("block")
                    own = [
                        Accumulator(Load(s), Load(s.but(name=f"{s.name}.{name}")), in_all_lanes)
                        for s in sums
                        if s in statement.names
                    ]
                    yield from blocked(statement, name, own, inside=block)
                else:
                    yield map_bodies(statement, block)

        return tuple(block(body)) if sums else body

    def horizontal(
        self,
        body: Body,
        serial: Sequence[Index],
        scalars: list[Buffer],
        points: Points,
        vectors: int,
    ) -> Iterator[Statement]:
        """Reduce along the lanes: a partial result for each lane of each vector, combined last."""
        ops = {s.buffer: update[0] for s in find(body, Store) if (update := update_of(s))}
        totals = {point.values[scalar]: ops[scalar] for point in points for scalar in scalars}
        parts = {total: [self.scalar_like(total) for _ in range(vectors)] for total in totals}
        for total, op in totals.items():
            for part in parts[total]:
                yield from (Alloc(part), Store(part, (), identity_of(op, part.type)))

        def step(points: Points) -> Iterator[Statement]:
            for point in points:
                own = {scalar: parts[point.values[scalar]][point.vector] for scalar in scalars}
                # Lanes out of use must keep their partial results.
                guarded = when(apply("lt", self.lane, point.count or ONE), body)
                yield from self.jam(guarded, [_Point({**point.values, **own}, self.lane.stop)])

        every_part = [part for total in totals for part in parts[total]]
        yield from self.in_blocks(tuple(self.nest(serial, points, step)), every_part)
        for total, op in totals.items():
            each: list[Expr] = list(map(Load, parts[total]))
            lanes = reduce(partial(apply, op), each)
            yield Store(total, (), apply(op, Load(total), Across(op, lanes, self.lanes)))

    def jam(self, body: Body, points: Points) -> Iterator[Statement]:
        """A body at all points. They share each loop and branch that is the same for all."""
        if any(isinstance(statement, Alloc) and statement.buffer.shape for statement in body):
            yield from (If(TRUE, substitute(body, point.values)) for point in points)
            return
        for statement in body:
            if isinstance(statement, Alloc):
                points = yield from self.declare([statement.buffer], points)
            else:
                yield from self.jam_one(statement, points)

    def jam_one(self, statement: Statement, points: Points) -> Iterator[Statement]:
        def at(point: _Point) -> Statement:
            return substitute(statement, point.values)

        match statement:
            case For(loop, body) if _indexes_table(statement):
                for value in range(known(loop.stop) or 0):
                    yield from self.jam(substitute(body, {loop: index(value)}), points)
            case For(loop, body, None) if self.common(loop.stop, points):
                yield For(substitute(loop, points[0].values), tuple(self.jam(body, points)))
            case If(test, then, otherwise) if shared := self.common(test, points):
                if isinstance(shared, Const):
                    yield from self.jam(then if shared.value else otherwise, points)
                else:
                    yield If(shared, *(tuple(self.jam(arm, points)) for arm in (then, otherwise)))
            case Prefetch() if len(fewer := _one_for_each_line(statement, points)) < len(points):
                yield from self.jam_one(statement, fewer)
            case If() | For() if len(points) > 1:
                for point in points:
                    yield from self.jam_one(statement, [point])
            case _:
                for point in points:
                    yield from self.in_lanes(at(point), point)

    def in_lanes(self, statement: Statement, point: _Point) -> Body:
        if not point.count:
            return (statement,)
        test = apply("lt", ZERO, point.count) if self.needs_a_lane(statement, point) else TRUE
        return when(test, (Lanes(self.lane, point.count, (statement,)),))

    def needs_a_lane(self, node: Node, point: _Point) -> bool:
        """The last vectors of interleaved channels can be empty, and must then touch nothing."""
        may_be_empty = bool(self.channel and point.count and span_of(point.count)[0] < 1)
        return may_be_empty and contains(node, Load, Check)

    def common(self, value: Expr, points: Points) -> Expr | None:
        """An expression's value, if all lanes of all points agree on it."""
        if any(isinstance(name, Buffer) and name in points[0].values for name in value.names):
            return None
        if len(points) == 1 and self.needs_a_lane(value, points[0]):
            return None
        values = {substitute(value, point.values) for point in points}
        return None if len(values) > 1 or self.lane in (only := values.pop()).names else only


def _indexes_table(loop: For) -> bool:
    """Whether unrolling a short loop folds the entries of a table."""
    tables = (element for element in find(loop.body, Load) if element.buffer.values)
    is_short = 0 < (known(loop.index.stop) or 0) <= _MAX_TABLE_STEPS
    is_plain = loop.index.step is ONE and not loop.running
    depth = max((len(around) for _, around in walk(loop.body)), default=0)
    return is_short and is_plain and depth < 4 and any(loop.index in e.names for e in tables)


def _promotable(body: Body, serial: Sequence[Index]) -> list[Load]:
    """Scalar promotion: the written elements that can stay in registers across the serial loops."""
    if not serial:
        return []
    moving: set[Node] = {*serial, *(alloc.buffer for alloc in find(body, Alloc))}
    moving.update(index for statement, _ in walk(body) for index in indices_of(statement))
    elements = accesses(body)
    checked = {
        store.buffer
        for store, around in walk(body)
        if isinstance(store, Store)
        and store.indices
        and (find(store.indices, Check) or invariant_checks(around, moving))
    }
    return [
        target
        for target in dict.fromkeys(store.target for store in find(body, Store))
        if target.names.isdisjoint(moving)
        and target.buffer not in checked
        and sum(element.buffer is target.buffer for element in elements) == 1
    ]


def _one_for_each_line(prefetch: Prefetch, points: Points) -> Points:
    """Without the points whose address is less than a cache line after that of an earlier one."""
    starts: dict[object, list[int]] = {}
    kept = []
    for point in points:
        terms, offset = terms_of(substitute(prefetch.indices[0], point.values))
        earlier = starts.setdefault(terms, [])
        if not any(0 <= (offset - start) * prefetch.buffer.type.bytes < LINE for start in earlier):
            earlier.append(offset)
            kept.append(point)
    return kept
