"""Transposes a read: the update that it leaves in the backward sweep becomes a gather.

Before:  grad_x[2 * p + r] += grad_y[p] * w[r] for p in P, r in R
After:   grad_x[i] += sum((grad_y[(i - r) // 2] ?? 0) * w[r] for r in R if (i - r) % 2 == 0)

Where a subscript is data, the update stays a scatter, which applies in input order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kachel.dsl.gradient import terms
from kachel.dsl.gradient.boxes import longest
from kachel.dsl.gradient.terms import Guard, Names, element, tests_of
from kachel.ir import expr as e
from kachel.ir.algebra import split_linear
from kachel.ir.bounds import extremes
from kachel.ir.dependences import Facts
from kachel.ir.expr import Apply, Expr, Index
from kachel.ir.nodes import Node, find, names_in, replaced, substitute
from kachel.ir.presburger import can_hold
from kachel.ir.program import Assign, Bound, Buffer, NonZero, Read, Reduce


def transposed(update: Assign, names: Names, facts: Facts) -> Assign:
    """An equal `+=`, up to the grouping of its sums."""
    axes, parts = names.with_new_axes(update.axes, (update.target, update.value, update.condition))
    space = _Space(list(axes), parts[0], parts[1], tests_of(parts[2]), names, facts)
    if space.make_box():
        for axis in range(len(update.target.subscripts)):
            space.split_quotients(axis)
            space.solve(axis)
    return space.statement().but(where=update.where)


@dataclass
class _Space:
    axes: list[Index]
    target: Read
    value: Expr
    guard: Guard
    names: Names
    facts: Facts
    ranges: Guard = ()
    """That the variables which are gone would have been in range. These come before `guard`."""
    fixed: set[Index] = field(default_factory=set)
    """The variables of the subscripts that are settled."""
    ragged: set[Index] = field(default_factory=set)

    def _change(self, old: Node, new: Node) -> None:
        parts: Any = self.target, self.value, self.guard, self.ranges
        self.target, self.value, self.guard, self.ranges = replaced(parts, old, new)

    def make_box(self) -> bool:
        """Free each range of the variables before it, if the update needs that and allows it."""
        ragged = [axis for axis in self.axes if not axis.stop.names.isdisjoint(self.axes)]
        if ragged and not (
            all(longest(axis, self.axes) for axis in ragged)
            and terms.collides(self._outer(), self.target)
        ):
            return False
        whole: dict[Index, Index] = {}
        for axis in ragged:
            whole[axis] = Index(self.names(axis.label), longest(axis, self.axes) or axis.stop)
            self.ranges += (e.apply("lt", whole[axis], substitute(axis.stop, whole)),)
        self.target, self.value, self.guard = substitute(
            (self.target, self.value, self.guard), whole
        )
        self.axes, self.ragged = [whole.get(axis, axis) for axis in self.axes], {*whole.values()}
        return True

    def split_quotients(self, place: int) -> None:
        """Write `i` as `d * q + r`, where a subscript has `i // d` or `i % d`."""
        for part in find(self.target.subscripts[place], Apply):
            axis, divisor = part.args[0], part.args[-1]
            if part.op not in ("floordiv", "mod") or axis not in self._free():
                continue
            assert isinstance(axis, Index)
            plain = divisor.value if isinstance(divisor, NonZero) else divisor
            is_fixed = plain.names.isdisjoint(self.axes)
            if not (is_fixed and self._never(e.apply("le", plain, e.ZERO))):
                continue
            whole = Index(self.names(axis.label), e.ceil_div(axis.stop, divisor))
            rest = Index(self.names("part"), plain)
            self._change(axis // divisor, whole)
            self._change(axis % divisor, rest)
            self._change(axis, whole * plain + rest)
            self.ranges += (e.apply("lt", whole * plain + rest, axis.stop),)
            self.axes[self.axes.index(axis) : self.axes.index(axis) + 1] = whole, rest

    def _free(self) -> list[Index]:
        return [axis for axis in self.axes if axis not in self.fixed]

    def _never(self, test: Expr) -> bool:
        return test is e.FALSE or not can_hold(test, *self.facts)

    def solve(self, place: int) -> None:
        """Make one subscript a variable, in the place of one of those that it is made of."""
        buffer, at = self.target.buffer, self.target.subscripts[place]
        start, extent = terms.starts_of(buffer)[place], buffer.shape[place]
        moving = [axis for axis in self._free() if axis in at.names]
        if not moving:
            return
        axis = min(moving, key=lambda x: (x not in self.ragged, not _spans(x, extent)))
        scale, rest = split_linear(at, axis)
        span = (start, extent) if _spans(axis, extent) else None
        if len(moving) > 1:
            line = element(Buffer(buffer.name, buffer.type, (extent,), starts=(start,)), [at])
            span = (span or self._hull(at, start, extent)) if terms.collides(moving, line) else None
        is_linear = scale and scale.names.isdisjoint(self.axes) and axis not in rest.names
        is_data = any(not x.names.isdisjoint(self.axes) for x in find(at, Read))
        is_unit = scale and e.known(scale) in (1, -1)
        if not (span and scale and is_linear) or is_data or not (is_unit or len(moving) > 1):
            self.fixed.update(moving)
            return
        if not is_unit and not self._never(e.apply("eq", scale, e.ZERO)):
            self.fixed.update(moving)
            return
        if at is start + axis and e.same_count(axis.stop, extent):
            self.fixed.add(axis)
            return
        new = Index(self.names(axis.label), span[1]) if is_unit else self.names.axis(span[1])
        distance = span[0] + new - rest
        solution = distance * scale if is_unit else distance // scale
        self._change(at, span[0] + new)
        self._change(axis, solution)
        divides = () if is_unit else (e.apply("eq", distance % scale, e.ZERO),)
        self.ranges = *divides, *tests_of(e.within(solution, e.ZERO, axis.stop)), *self.ranges
        self.axes[self.axes.index(axis)] = new
        self.fixed.add(new)

    def _hull(self, at: Expr, start: Expr, extent: Expr) -> tuple[Expr, Expr] | None:
        """The start and the length of what a subscript reaches of its axis."""
        if not (ends := extremes(at, self.axes, trusting=True)):
            return None
        low = e.maximum(ends[0], start)
        return low, e.minimum(ends[1] + 1, start + extent) - low

    def _outer(self) -> list[Index]:
        """The variables of the target, with those that their ranges use."""
        return [axis for axis in self.axes if axis in self.target.names]

    def statement(self) -> Assign:
        outer = self._outer()
        inner = [axis for axis in self.axes if axis not in outer]
        if inner and not terms.cannot_fail(self.target.subscripts):
            # A test or an empty range may keep these subscripts from being evaluated.
            outer, inner = self.axes, []
        elif all(axis.stop.names.isdisjoint(self.axes) for axis in outer):
            at = self.target.subscripts
            outer.sort(key=lambda axis: next(n for n, x in enumerate(at) if axis in x.names))
        is_padded = terms.cannot_fail(self.target.subscripts) and self._pad()
        tests = [test for test in dict.fromkeys((*self.ranges, *self.guard)) if test is not e.TRUE]
        # A test moves out of the sum if nothing that it passes has protected it.
        before: list[Expr] = []
        for test in tests:
            is_safe = terms.cannot_fail(test) or not inner
            if test.names.isdisjoint(inner) and is_safe:
                before.append(test)
        # The tests that the target has left behind may have kept it in range.
        before += tests_of(self.target.is_inside) if inner or is_padded else ()
        value = _sum(inner, self.value, tuple(test for test in tests if test not in before))
        if self.target.is_inside is e.TRUE and not terms.collides(outer, self.target):
            value, before = terms.or_zero(tuple(before), value), []
        return terms.assign(outer, self.target, value, tuple(before), "add")

    def _pad(self) -> bool:
        """Let `?? 0` on one factor do the tests of ranges, as in a padded convolution."""
        above, below = terms.factors_of(self.value)
        for factor in above:
            if not isinstance(read := terms.uncast(factor), Read) or read.default:
                continue
            own = {test for bound in read.all_bounds for test in _tests_of_axis(bound)}
            done = [test for test in self.ranges if test in own and test is not e.TRUE]
            others = [*below, *(x for x in above if x is not factor), *self.guard]
            gathered = names_in(done) & self.fixed
            if done and terms.cannot_fail(others) and names_in(others).isdisjoint(gathered):
                padded = read.but(default=e.const(0, read.type.wide))
                self.value = replaced(self.value, e.cast(read, read.type.wide), padded)
                if padded in find(self.value, Read) and read not in find(self.value, Read):
                    self.ranges = tuple(test for test in self.ranges if test not in done)
                return True
        return False


def _tests_of_axis(bound: Bound) -> Guard:
    """That a subscript is in range, whether or not the length was kept from being negative."""
    stop = bound.start + e.unclamped(bound.stop - bound.start)
    return *tests_of(bound.test), *tests_of(e.within(bound.subscript, bound.start, stop))


def _spans(axis: Index, extent: Expr) -> bool:
    """Whether the range of a variable is likely to be much of an extent."""
    if e.same_count(axis.stop, extent):
        return True
    if (count := e.known(axis.stop)) is not None:
        return 2 * count >= (e.known(extent) or 2 * count + 1)
    is_steady = all(isinstance(name, e.Param) for name in axis.stop.names | extent.names)
    sizes = {name for name in extent.names if isinstance(name, e.Param) and name.limits}
    return is_steady and not sizes.isdisjoint(axis.stop.names)


def _is_tile(name: Node) -> bool:
    return isinstance(name, Index) and name.step is not e.ONE


def _sum(axes: Sequence[Index], term: Expr, guard: Guard) -> Expr:
    """With the factors that are the same for all terms outside it."""
    if not axes:
        return terms.or_zero(guard, term)
    above, below = terms.factors_of(term)

    # Where the sum can be empty or filtered out, a factor may be infinite, or may fail.
    sizes = names_in([axis.stop for axis in axes])
    is_dense = not guard and all(isinstance(name, e.Param) or _is_tile(name) for name in sizes)

    def is_steady(factor: Expr) -> bool:
        is_own = not factor.names.isdisjoint(axes if terms.has_data(factor) else {*axes, *sizes})
        is_free = is_dense and not is_own and terms.cannot_fail(factor)
        return is_free or isinstance(factor, e.Const)

    one = e.const(1, term.type)
    rest = [[x for x in side if not is_steady(x)] for side in (above, below)]
    total: Expr = Reduce(
        "add", tuple(axes), terms.product_of(rest[0], rest[1], one), terms.holds(guard)
    )
    if not any(rest) and not guard and all(axis.stop.names.isdisjoint(axes) for axis in axes):
        total = e.cast(e.product(e.maximum(axis.stop, 0) for axis in axes), term.type)
    steady = [[x for x in side if is_steady(x)] for side in (above, below)]
    return terms.product_of([*steady[0], total], steady[1], one)
