"""Turn scheduled statements into loops over register tiles."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count

from kachel.dialect.kernel import (
    REGISTERS,
    Alloc,
    Check,
    Generic,
    Kernel,
    Load,
    Prefetch,
    Schedule,
    Store,
    accesses,
    address,
    groups,
    indices_of,
    load,
    map_bodies,
    redirect,
    strides_of,
    update_of,
    walk,
)
from kachel.dsl import bounds
from kachel.dsl.expr import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Index,
    Sum,
    apply,
    cast,
    ceil_div,
    const,
    identity_of,
    index,
    known,
    linear,
    minimum,
)
from kachel.dsl.nodes import Node, find, map_children, rewrite, substitute
from kachel.dsl.program import Body, Buffer, For, If, Statement
from kachel.dsl.types import Type
from kachel.lowering.heap import is_on_heap
from kachel.lowering.vector.lanes import Across, Lanes

_MOST_CASES = 3
_MOST_TABLE_STEPS = 16


def unroll(kernel: Kernel) -> Kernel:
    """Copy each body for the points of its register tile, which share the loops inside it.

    Before:  generic m, n, k {steps = [2, 16, 1], vector = n}: y[m, n] += x[m, k] * w[k, n]
    After:   for m step 2, n step 16: a = y[m, n + lane]; b = y[m + 1, n + lane]
                 for k: a += x[m, k] * w[k, n + lane]; b += x[m + 1, k] * w[k, n + lane]
                 y[m, n + lane] = a; y[m + 1, n + lane] = b

    Every buffer now has one axis, so a subscript is an offset.
    """
    names = count()

    def block(body: Body) -> Iterator[Statement]:
        for item in groups(body):
            if isinstance(item, tuple):
                yield from _Group(item, lambda label: f"{label}.u{next(names)}").loops()
            elif not (isinstance(item, Alloc) and item.buffer.level == REGISTERS):
                yield map_bodies(item, block)

    return kernel.with_body(block(rewrite(kernel.body, _flattened)))


def _flattened(node: Node) -> Node | None:
    if isinstance(node, Buffer) and node.shape:
        if node.level == REGISTERS:
            return node.but(shape=(), strides=())
        node = map_children(node, lambda child: rewrite(child, _flattened))
        assert isinstance(node, Buffer)
        return node.but(shape=(_length(node),), strides=(ONE,))
    if isinstance(node, Prefetch):
        return Prefetch(rewrite(node.buffer, _flattened), (rewrite(address(node), _flattened),))
    if isinstance(node, Load | Store) and node.indices:
        buffer = rewrite(node.buffer, _flattened)
        offset = (rewrite(address(node), _flattened),) if buffer.shape else ()
        return (
            load(buffer, offset)
            if isinstance(node, Load)
            else Store(buffer, offset, rewrite(node.value, _flattened))
        )
    return None


def _length(buffer: Buffer) -> Expr:
    if buffer.role == "local" and is_on_heap(buffer):  # In floats, a huge size does not wrap.
        extents = (cast(extent, Type.F64) for extent in buffer.shape)
        size = reduce(lambda left, right: apply("mul", left, right), extents)
        return cast(apply("min", size, const(2**56, Type.F64)), Type.INDEX)
    pairs = zip(buffer.shape, strides_of(buffer), strict=True)
    return linear((((extent - 1) * stride, 1) for extent, stride in pairs), 1)


@dataclass(frozen=True)
class _Point:
    """One copy of a body."""

    values: dict[Node, Node]
    """What stands for each axis and each private scalar."""
    count: Expr | None = None
    """The number of lanes in use, once the vector axis has a value."""


Rest = Callable[[list[_Point]], Iterator[Statement]]


class _Group:
    def __init__(self, members: tuple[Generic, ...], fresh: Callable[[str], str]) -> None:
        self.members, self.fresh = members, fresh
        self.steps: dict[Index, int] = {}
        self.vector: Index | None = None
        self.lanes = 1
        for member in members:
            schedule = member.schedule or Schedule((1,) * len(member.axes))
            self.steps.update(zip(member.axes, schedule.steps, strict=True))
            if schedule.vector is not None:
                self.vector, self.lanes = member.axes[schedule.vector], schedule.lanes
        self.lane = Index(fresh("lane"), index(self.lanes))

    def loops(self) -> Iterator[Statement]:
        first = self.members[0]
        shared = first.axes[: max(map(first.axes.index, first.parallel), default=-1) + 1]

        def tile(points: list[_Point]) -> Iterator[Statement]:
            private = [b for b in find(self.members, Buffer) if b.level == REGISTERS]
            points = yield from self.declare(private, points)
            for member in self.members:
                yield from self.member(member, member.axes[len(shared) :], points)

        return self.nest(shared, [_Point({})], tile)

    def declare(
        self, scalars: Sequence[Buffer], points: list[_Point]
    ) -> Generator[Statement, None, list[_Point]]:
        """Give each point its own copy of some scalars."""
        result = []
        for point in points:
            own = {scalar: Buffer(self.fresh(scalar.label), scalar.type, ()) for scalar in scalars}
            yield from map(Alloc, own.values())
            result.append(replace(point, values={**point.values, **own}))
        return result

    # Loops

    def nest(self, axes: Sequence[Index], points: list[_Point], rest: Rest) -> Iterator[Statement]:
        """Loops over whole tiles, each followed by code for what is left of its axis."""
        if not axes:
            yield from rest(points)
            return
        axis, step = axes[0], self.steps[axes[0]]

        def piece(start: Expr, length: Expr) -> Body:
            return tuple(self.nest(axes[1:], self.spread(axis, start, length, points), rest))

        def repeat(start: Expr, times: Expr, size: int, length: Callable[[Expr], Expr]) -> Body:
            if bounds.span_of(times)[1] <= 0:
                return ()
            if bounds.span_of(times)[1] == 1:
                return _when(apply("lt", ZERO, times), piece(start, length(start)))
            number = Index(self.fresh(axis.label), times)
            return (For(number, piece(start + number * size, length(start + number * size))),)

        stop = axis.stop
        cases = _possible_values(stop)
        if cases and max(cases) <= step and step > 1:
            yield from _switch(stop, {case: piece(ZERO, index(case)) for case in cases if case > 0})
            return
        yield from repeat(ZERO, stop // step, step, lambda _: index(step))
        if step == 1:
            return
        left = apply("max", stop, ZERO) % step
        if cases:
            lefts = sorted({case % step for case in cases if case > 0} - {0})
            yield from _switch(left, {n: piece(stop - n, index(n)) for n in lefts})
        elif axis is self.vector:
            times, lanes = ceil_div(left, self.lanes), self.lanes
            yield from repeat(stop - left, times, lanes, lambda start: minimum(lanes, stop - start))
        else:
            for size in (1 << shift for shift in reversed(range((step - 1).bit_length()))):
                yield from repeat(stop - left, left // size, size, lambda _, n=size: index(n))  # type: ignore[misc]
                left %= size

    def spread(self, axis: Index, start: Expr, length: Expr, points: list[_Point]) -> list[_Point]:
        """The points of a tile, ordered so that the fewest values need to stay in registers."""
        if axis is not self.vector:
            more = [({axis: start + at}, None) for at in range(known(length) or 0)]
        else:
            offsets = range(0, known(length) or 1, self.lanes)
            more = [
                ({axis: start + at + self.lane}, minimum(self.lanes, length - at)) for at in offsets
            ]  # type: ignore[misc]
        pairs = [(point, extra) for extra in more for point in points]
        if axis in self.members[0].parallel and len(more) <= len(points):
            pairs = [(point, extra) for point in points for extra in more]
        return [_Point({**p.values, **values}, lanes or p.count) for p, (values, lanes) in pairs]

    # Bodies

    def member(
        self, generic: Generic, serial: Sequence[Index], points: list[_Point]
    ) -> Iterator[Statement]:
        """Run the serial axes, with the elements that they update held in registers."""
        kept = {
            e: Buffer(self.fresh(e.buffer.label), e.type, ())
            for e in _stationary(generic.body, serial)
        }
        body = redirect(generic.body, {e.buffer: lambda _, s=s: Load(s) for e, s in kept.items()})
        points = yield from self.declare(list(kept.values()), points)
        yield from self.jam(tuple(Store(scalar, (), e) for e, scalar in kept.items()), points)
        if self.vector in serial:
            yield from self.horizontal(body, serial, list(kept.values()), points)
        else:
            yield from self.nest(serial, points, lambda points: self.jam(body, points))
        yield from self.jam(
            tuple(Store(e.buffer, e.indices, Load(s)) for e, s in kept.items()), points
        )

    def horizontal(
        self, body: Body, serial: Sequence[Index], scalars: list[Buffer], points: list[_Point]
    ) -> Iterator[Statement]:
        """Reduce along the lanes: a partial result for each lane of each vector, combined last."""
        assert self.vector
        ops = {s.buffer: update[0] for s in find(body, Store) if (update := update_of(s))}
        vectors = range(max(1, self.steps[self.vector] // self.lanes))
        partials: dict[Node, list[Buffer]] = {}
        ends = []
        for point in points:
            for scalar in scalars:
                own, op, type = point.values[scalar], ops[scalar], scalar.type
                assert isinstance(own, Buffer)
                partials[own] = [Buffer(self.fresh(scalar.label), type, ()) for _ in vectors]
                for partial in partials[own]:
                    yield Alloc(partial)
                    yield Store(partial, (), identity_of(op, type))
                total = reduce(lambda a, b: Apply(op, (a, b), type), map(Load, partials[own]))
                ends.append(
                    Store(own, (), Apply(op, (Load(own), Across(op, total, self.lanes)), type))
                )

        def step(points: list[_Point]) -> Iterator[Statement]:
            positions = list(dict.fromkeys(point.values[self.vector] for point in points))  # type: ignore[index]
            for point in points:
                number = positions.index(point.values[self.vector])  # type: ignore[index]
                own = {scalar: partials[point.values[scalar]][number] for scalar in scalars}
                # Lanes out of use must keep their partial results.
                guarded = _when(apply("lt", self.lane, point.count or ONE), body)
                yield from self.jam(guarded, [_Point({**point.values, **own}, self.lane.stop)])

        yield from self.nest(serial, points, step)
        yield from ends

    def jam(self, body: Body, points: list[_Point]) -> Iterator[Statement]:
        """A body at all points. They share each loop and branch that is the same for all."""
        if any(isinstance(s, Alloc) and s.buffer.shape for s in body):
            yield from (If(TRUE, substitute(body, point.values)) for point in points)
            return
        for statement in body:
            if isinstance(statement, Alloc):
                points = yield from self.declare([statement.buffer], points)
            elif isinstance(statement, For) and _indexes_table(statement):
                for value in range(known(statement.index.stop) or 0):
                    yield from self.jam(
                        substitute(statement.body, {statement.index: index(value)}), points
                    )
            elif isinstance(statement, If) and (test := self.common(statement.test, points)):
                arms = [
                    tuple(self.jam(arm, points)) for arm in (statement.then, statement.otherwise)
                ]
                yield from arms[not test.value] if isinstance(test, Const) else [If(test, *arms)]
            elif (
                isinstance(statement, For)
                and not statement.running
                and self.common(statement.index.stop, points)
            ):
                own = substitute(statement.index, points[0].values)
                yield For(own, tuple(self.jam(statement.body, points)))
            elif (
                isinstance(statement, Prefetch)
                and len(points) > 2
                and self.is_shared(statement, points)
            ):
                yield from self.jam((statement,), points[:1])
            elif len(points) > 1 and not isinstance(statement, Store):
                for point in points:
                    yield from self.jam((statement,), [point])
            else:
                for point in points:
                    own = substitute(statement, point.values)
                    yield Lanes(self.lane, point.count, (own,)) if point.count else own

    def is_shared(self, prefetch: Prefetch, points: list[_Point]) -> bool:
        return substitute(prefetch, points[0].values) is substitute(prefetch, points[-1].values)

    def common(self, value: Expr, points: list[_Point]) -> Expr | None:
        """An expression's value, if all lanes of all points agree on it."""
        if any(isinstance(name, Buffer) and name in points[0].values for name in value.names):
            return None
        values = {substitute(value, point.values) for point in points}
        return None if len(values) > 1 or self.lane in (only := values.pop()).names else only


def _when(test: Expr, body: Body) -> Body:
    return body if test is TRUE else (If(test, body),)


def _switch(value: Expr, cases: dict[int, Body]) -> Body:
    result: Body = ()
    for case, body in sorted(cases.items()):
        test = apply("eq", value, index(case))
        result = body if test is TRUE else (If(test, body, result),)
    return result


def _possible_values(value: Expr) -> set[int] | None:
    """The few values that an extent can take: a tile of a known axis is whole, or the last."""
    result = None
    match value:
        case Const():
            result = {int(value.value)}
        case Apply("min", (Const(), _)):
            tile = next((i for i in find(value, Index) if i.length is value), None)
            if tile and (stops := _possible_values(tile.stop)) and (step := known(tile.step)):
                result = {min(stop, step) for stop in stops} | {
                    stop % step or step for stop in stops if stop > 0
                }
        case Apply("floordiv" | "mod" | "max" as op, (left, Const() as right), Type.INDEX):
            if lefts := _possible_values(left):
                result = {known(apply(op, index(left), right)) or 0 for left in lefts}
        case Sum(((term, factor),), offset) if terms := _possible_values(term):
            result = {term * factor + offset for term in terms}
    low, high = bounds.span_of(value)
    if not result and high - max(low, 1) < _MOST_CASES and bounds.at_most(ONE, value):
        result = set(range(max(low, 1), high + 1))
    return result if result and len(result) <= _MOST_CASES else None


def _indexes_table(loop: For) -> bool:
    tables = (element for element in find(loop.body, Load) if element.buffer.values)
    is_short = (known(loop.index.stop) or _MOST_TABLE_STEPS + 1) <= _MOST_TABLE_STEPS
    is_plain = loop.index.step is ONE and not loop.running
    depth = max(len(around) for _, around in walk(loop.body)) if loop.body else 0
    return is_short and is_plain and depth < 4 and any(loop.index in e.names for e in tables)


def _stationary(body: Body, serial: Sequence[Index]) -> list[Load]:
    """The elements that are written, and can be read before the loops and written after them."""
    if not serial:
        return []
    inner = {s.buffer for s in find(body, Alloc)} | {
        i for s, _ in walk(body) for i in indices_of(s)
    }
    elements = accesses(body)
    unsure = {
        store.buffer
        for store, around in walk(body)
        if isinstance(store, Store)
        and store.indices
        and find([*store.indices, *(s.test for s in around if isinstance(s, If))], Check)
    }
    return [
        target
        for target in dict.fromkeys(store.target for store in find(body, Store))
        if target.names.isdisjoint({*serial, *inner})
        and target.buffer not in unsure
        and sum(element.buffer is target.buffer for element in elements) == 1
    ]
