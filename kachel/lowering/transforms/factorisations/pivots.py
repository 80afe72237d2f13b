"""Blocks a loop whose steps each update a whole matrix from a pivot row and a pivot column.

Gauss-Jordan elimination, Floyd-Warshall and a transitive closure have this form. The pivot rows and
columns of a block of steps make a cross. Only that is needed while the block runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, product
from typing import NamedTuple

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.dependences import Access, accesses_in, changed_in, defined_in
from kachel.ir.kernel import Alloc, Check, Generic, Kind, Load, Store, loops, pointwise, put, walk
from kachel.ir.nodes import Node, find, names_in, rewrite, substitute
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement, expand_statements
from kachel.ir.types import Type
from kachel.lowering.analysis.caches import home_level
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.analysis.iteration_counts import size_of
from kachel.lowering.transforms.factorisations.steps import (
    Steps,
    changing_operands,
    distributed,
    is_in_bounds,
    may_meet,
)
from kachel.lowering.transforms.subranges import restricted

MAX_PARTS = 3
"""Index set splitting leaves a loop over the parts before, at and after a pivot."""
_MIN_CACHES_IN_PARTS = 2
"""The parts of a cross are short and slow, so they pay only beyond the cores' own caches."""


def with_pivots_first(body: Body, steps: Steps, suffix: str, hardware: Hardware) -> Body | None:
    """Outside the cross, a block's updates are applied together. Each element gets them in order.

    Before:  for k in N: ...;  A[i, j] min= u[i] + v[j]
    After:   for ks in tiles(N):
                 for k in ks: ...;  us[k], vs[k] = u, v;  A[i, j] min= u[i] + v[j] if i or j in ks
                 A[i, j] min= us[k, i] + vs[k, j] for k in ks, unless i or j in ks
    """
    pieces = tuple(_as_generics(body, suffix))
    planes = [(x, around) for x, around in walk(pieces) if _is_plane(x)]
    if len(planes) != 1:
        return None
    ((generic, around),) = planes
    parts = [loop.index for loop in around if isinstance(loop, For) and _is_parts(loop)]
    if not isinstance(generic, Generic) or len(parts) < len(around):
        return None
    update = _update_in(generic, parts, pieces, steps, suffix)
    if not (update and update.is_legal(pieces)):
        return None
    cached = hardware.cores * home_level(hardware).capacity
    least = hardware.chooser.threshold("min_caches_in_parts", _MIN_CACHES_IN_PARTS) * cached
    if parts and size_of(update.store.buffer) < least:
        return None
    histories = tuple(Alloc(store.buffer) for store in find(update.savings, Store))
    inside = update.replaced_in(pieces, (*update.savings, *update.at_once()))
    return steps.loops(histories, inside, update.delayed())


def _is_plane(statement: Statement) -> bool:
    return isinstance(statement, Generic) and len(statement.parallel) == len(statement.axes) == 2


def _is_parts(statement: Statement) -> bool:
    if not isinstance(statement, For) or statement.running or statement.index.step is not e.ONE:
        return False
    return 0 < (e.known(statement.index.stop) or 0) <= MAX_PARTS


def _as_generics(body: Body, suffix: str) -> Iterator[Statement]:
    """Each `parallel` loop over rows is distributed, and moves inside a loop over parts."""
    for number, statement in enumerate(body):
        own = f"{suffix}.{number}"
        match statement:
            case For(_, inner) if _is_parts(statement):
                yield statement.but(body=tuple(_as_generics(inner, own)))
            case Parallel(_, (For(_, inner) as loop,), ()) if _is_parts(loop):
                yield loop.but(body=tuple(_as_generics((statement.but(body=inner),), own)))
            case Parallel((row,), inner, ()) if row.step is e.ONE:
                test: e.Expr = e.TRUE
                match inner:
                    case (If(guard, then, ()),) if not find(guard, Load):
                        test, inner = guard, then
                pieces = distributed(row, inner, own) or ()
                is_box = not any(row in a.stop.names for x in find(pieces, Generic) for a in x.axes)
                yield from (
                    (_guarded(x, test) for x in pieces) if pieces and is_box else (statement,)
                )
            case _:
                yield statement


def _guarded(piece: Statement, test: e.Expr) -> Statement:
    if isinstance(piece, Generic) and test is not e.TRUE:
        return piece.but(body=(If(test, piece.body),))
    return piece


class _Side(NamedTuple):
    """One axis of an update, in terms of the subscript that it moves."""

    axis: e.Index
    start: e.Expr
    pivot: e.Expr | None

    @property
    def stop(self) -> e.Expr:
        return self.start + self.axis.stop

    def between(self, start: e.Expr, stop: e.Expr) -> Subrange:
        """The values of the axis at which the subscript is in a range."""
        return Subrange(start - self.start, stop - start)

    def crossing(self, steps: Steps) -> Subrange | None:
        """Those at which it is a pivot of the block."""
        if not self.pivot:
            return None
        first = steps.at(self.pivot, e.ZERO)
        last = first + steps.first.length
        return self.between(e.maximum(first, self.start), e.minimum(last, self.stop))

    def outside(self, steps: Steps, name: str) -> tuple[list[e.Index], Subrange]:
        """The others, and a loop over those before and those after the pivots."""
        if not self.pivot:
            return [], Subrange.whole(self.axis)
        first, start, stop = steps.at(self.pivot, e.ZERO), self.start, self.stop
        half = e.Index(f"half.{name}", e.index(2))
        is_before, last = e.apply("eq", half, e.ZERO), first + steps.first.length
        low = e.cond(is_before, start, e.maximum(last, start))
        return [half], self.between(low, e.cond(is_before, e.minimum(first, stop), stop))

    def is_steady(self, step: e.Index, parts: dict[e.Index, e.Expr]) -> bool:
        """Whether each end stays where it is, or within the cross."""
        moving = [end for end in substitute((self.start, self.stop), parts) if step in end.names]
        return all(self.pivot and e.known(end - self.pivot) in (0, 1) for end in moving)


@dataclass(frozen=True)
class _Update:
    """A generic that combines each element of a box with values of its row and of its column."""

    generic: Generic
    parts: list[e.Index]
    """The loops around it."""
    store: Store
    """With its saved operands."""
    sides: dict[int, _Side]
    """For the dimensions of its rows and of its columns."""
    savings: Body
    steps: Steps
    suffix: str

    def replaced_in(self, body: Body, new: Body) -> Body:
        return expand_statements(body, lambda each: new if each is self.generic else None)

    def is_legal(self, body: Body) -> bool:
        """Whether a step needs nothing outside the cross, and updates each element there once."""
        target, step = self.store.target, self.steps.step
        touched = accesses_in(self.replaced_in(body, self.savings), [target.buffer])
        for guard in (each for each in self.generic.body if isinstance(each, If)):
            touched.append(Access(target, True, (e.negate(guard.test),)))  # What it skips.
        values = product(*(map(e.index, range(part.interval[1] + 1)) for part in self.parts))
        writes = []
        for number, each in enumerate(values):
            parts = dict(zip(self.parts, each, strict=True))
            if not all(side.is_steady(step, parts) for side in self.sides.values()):
                return False
            for element, is_write, facts in touched:
                access = Access(substitute(element, parts), is_write, substitute(facts, parts))
                pivots = ((access.subscripts[n], x.pivot) for n, x in self.sides.items() if x.pivot)
                if may_meet(access, access, *(e.apply("ne", *pair) for pair in pivots)):
                    return False
            own = {axis: axis.but(name=f"{axis.name}.{number}") for axis in self.generic.axes}
            writes.append(Access(substitute(substitute(target, own), parts), True, ()))
        return not any(may_meet(*pair) for pair in combinations(writes, 2))

    def at_once(self) -> Iterator[Statement]:
        """A step updates the pivot rows, and the rest of the pivot columns."""
        rows, columns = self.sides.values()
        if crossing := rows.crossing(self.steps):
            yield restricted(self.generic, {rows.axis: crossing})
        if crossing := columns.crossing(self.steps):
            halves, others = rows.outside(self.steps, f"{self.suffix}.now")
            rest = restricted(self.generic, {rows.axis: others, columns.axis: crossing})
            yield from loops(halves, (rest,))

    def delayed(self) -> Body:
        """One product over the whole box of the first step. The cross is put aside meanwhile."""
        steps, line = self.steps, self.generic.line
        term = e.Index(f"{steps.offset.name}.due", steps.first.length)
        axes = tuple(
            e.Index(f"{axis.name}.due", steps.at(axis.stop, e.ZERO)) for axis in self.generic.axes
        )
        moves = {
            side.axis: steps.at(side.start, e.ZERO) + axis - side.start
            for side, axis in zip(self.sides.values(), axes, strict=True)
        }
        store = steps.at(substitute(self.store, moves), term)
        kinds = Kind.PARALLEL, Kind.PARALLEL, Kind.ORDERED
        before, after = list[Statement](), list[Statement]()
        for side, axis in zip(self.sides.values(), axes, strict=True):
            if crossing := side.crossing(steps):
                start, length, _ = steps.at(tuple(crossing), e.ZERO)
                own = e.Index(f"{axis.name}.cross", length)
                at = tuple(own if each is axis else each for each in axes)
                shape = tuple(steps.first.step if x is own else e.maximum(x.stop, 0) for x in at)
                aside = Load(
                    Buffer(f"cross.{self.suffix}.{len(after)}", store.buffer.type, shape), at
                )
                element = substitute(store.target, {axis: start + own})
                before += Alloc(aside.buffer), pointwise(at, put(aside, element), line)
                after.append(pointwise(at, put(element, aside), line))
        return loops(self.parts, (*before, Generic((*axes, term), kinds, (store,), line), *after))


def _update_in(
    generic: Generic, parts: list[e.Index], body: Body, steps: Steps, suffix: str
) -> _Update | None:
    match generic.body:
        case (Store() as store,):
            pass
        case (If(guard, (Store() as store,), ()),) if not find(guard, Load) and is_in_bounds(store):
            pass
        case _:
            return None
    axes, inner, matrix = generic.axes, defined_in(body), store.buffer
    names = names_in([axes, store.indices])
    if matrix in inner or find(store, Check) or any(isinstance(name, Buffer) for name in names):
        return None
    pivots = {
        dimension: at
        for access in accesses_in(body, [matrix])
        for dimension, at in enumerate(access.subscripts)
        if steps.slope(at) == 1 and at.names.isdisjoint(inner) and not find(at, Load)
    }
    moving = [n for n, at in enumerate(store.indices) if at.names & {*inner, steps.step}]
    if len(moving) != len(axes) or pivots.keys().isdisjoint(moving):
        return None
    sides = {
        n: _Side(axis, store.indices[n] - axis, pivots.get(n))
        for n, axis in zip(moving, axes, strict=True)
    }
    if names_in([[side.start, side.stop] for side in sides.values()]) & inner - {*parts}:
        return None

    varying = (changed_in(body) | inner).difference(axes)
    saved: dict[Node, Node] = {store.target: store.target}
    savings: list[Statement] = []
    for operand in dict.fromkeys(changing_operands(store.value, store.target, axes, varying)):
        used = [n for n, side in sides.items() if side.axis in operand.names]
        if len(used) > 1 or operand.type in (Type.INDEX, Type.BOOL):
            return None
        shape = *(part.stop for part in parts), steps.first.step, *(matrix.shape[n] for n in used)
        history = Buffer(f"{matrix.label}_saved.{suffix}.{len(savings)}", operand.type, shape)
        at = *parts, steps.step - steps.first, *(store.indices[n] for n in used)
        saved[operand] = Load(history, at)
        saving = Store(history, at, operand)
        savings.append(pointwise([sides[n].axis for n in used], saving, generic.line))
    runs = e.all_of(e.apply("lt", e.ZERO, axis.stop) for axis in axes)
    later = store.but(value=rewrite(store.value, saved.get))
    return _Update(generic, parts, later, sides, (If(runs, tuple(savings)),), steps, suffix)
