"""Separable filters: reduce a window along one axis at a time, as neighbours share the parts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np

from kachel.hardware import Hardware
from kachel.ir.expr import (
    ZERO,
    Apply,
    Expr,
    Index,
    Sum,
    apply,
    cast,
    cond,
    const,
    factors_of,
    identity_of,
    index,
    known,
    maximum,
    span_of,
)
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    loaded,
    map_bodies,
    pointwise,
    update_of,
)
from kachel.ir.nodes import find, names_in, substitute
from kachel.ir.program import Body, Buffer, If, Role, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.effort import effort, is_tiled, stage_cost
from kachel.lowering.analysis.footprints import Subrange, covered
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.transforms.dead_fills import drop_dead_fills

_MAX_WEIGHTS = 1024
_STAGES_SAVED = 3
"""The gain must be this many times the cost of a stage, as a whole window shares more loads."""


class _Sum(NamedTuple):
    """`if test: target = op(target, product of factors)`."""

    target: Load
    op: str
    factors: tuple[Expr, ...]
    test: Expr | None = None

    def body(self) -> Body:
        match self.op, self.factors:
            case "add", (left, right) if left.type.is_float:
                value = apply("fma", left, right, self.target)
            case _:
                term = reduce(partial(apply, "mul"), self.factors)
                value = Apply(self.op, (self.target, term), term.type)
        store = Store(self.target.buffer, self.target.indices, value)
        return (If(self.test, (store,)) if self.test else store,)


def separate_windows(kernel: Kernel, hardware: Hardware) -> Kernel:
    """This only regroups a reduction. Weights are factored too, but only integers', which is exact.

    Before:  y[i, j] += x[i + r, j + s] for r in R, s in S
    After:   t[i, p] += x[i + r, p] for r in R;  y[i, j] += t[i, j + s] for s in S
    """

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if not isinstance(statement, Generic):
                yield statement if is_tiled(statement) else map_bodies(statement, block)
            elif parts := _separated(statement, hardware):
                yield from block(parts)
            else:
                yield statement

    body = tuple(block(kernel.body))
    return kernel if body == kernel.body else drop_dead_fills(kernel.with_body(body))


def _separated(generic: Generic, hardware: Hardware) -> Body:
    whole = _as_sum(generic)
    windows = _windows(whole, generic) if whole else []
    for axis, tap, step, direction in windows:
        assert whole
        others = tuple(each for each in generic.serial if each is not tap)
        name = f"{whole.target.buffer.name}.{tap.name}"
        if not (factored := _factored(whole, generic, tap, name)):
            continue
        inner, weights = factored
        steps = {axis: step, tap: direction}
        first, length, _ = covered(steps, {each: Subrange.whole(each) for each in steps})
        place, at = Index(f"{axis.name}.{tap.name}", length), axis * step + tap * direction - first
        term = inner.factors, inner.test
        factors, test = substitute(term, {axis: ZERO, tap: (place + first) * direction})
        if substitute((factors, test), {place: at}) != term:
            continue
        used = names_in(term)
        axes = tuple(place if a is axis else a for a in generic.parallel if a in used)
        each = sum(map(effort, factors)) + (len(factors) == 2 and whole.target.type.is_float)
        after = trips(axes + others) * each + trips((*generic.parallel, tap))
        if trips(generic.axes) * each <= after + trips(axes) * _STAGES_SAVED * stage_cost(hardware):
            continue
        buffer = Buffer(name, whole.target.type, tuple(maximum(a.stop, 0) for a in axes))
        start = identity_of(whole.op, buffer.type)
        start = const(-0.0, buffer.type) if whole.op == "add" else start
        kinds = (Kind.PARALLEL,) * len(axes) + (Kind.REDUCTION,) * len(others)
        part = _Sum(Load(buffer, axes), whole.op, factors, test)
        total = _Sum(
            whole.target, whole.op, (*weights, Load(buffer, substitute(axes, {place: at})))
        )
        return (
            Alloc(buffer),
            pointwise(axes, Store(buffer, axes, start), generic.line),
            Generic(axes + others, kinds, part.body(), generic.line),
            generic.along((*generic.parallel, tap)).but(body=total.body()),
        )
    return ()


def _as_sum(generic: Generic) -> _Sum | None:
    """A reduction over a box of two axes or more, into one element for each point of the others."""
    if len(generic.serial) < 2 or Kind.ORDERED in generic.kinds:
        return None
    match generic.body:
        case (Store() as store,):
            test = None
        case (If(test, (Store() as store,), ()),):
            pass
        case _:
            return None
    update, is_fixed = update_of(store), not find([axis.stop for axis in generic.axes], Load)
    if not (update and is_fixed and store.target.names.isdisjoint(generic.serial)):
        return None
    op, factors = update
    is_plain = len(factors) == 1 or (isinstance(store.value, Apply) and store.value.op == "fma")
    is_pure = store.buffer not in loaded((factors, test)) and not find(store.indices, Check)
    return _Sum(store.target, op, factors, test) if is_plain and is_pure else None


def _windows(whole: _Sum, generic: Generic) -> list[tuple[Index, Index, int, int]]:
    """Each `step * axis + direction * tap` in the terms, if the windows of neighbours overlap.

    That along the rows of the target comes first. So the first pass loads whole vectors.
    """
    found = {
        (axis, tap, step, direction): None
        for each in find((whole.factors, whole.test), Sum)
        for axis, step in each.terms
        for tap, direction in each.terms
        if isinstance(axis, Index) and axis in generic.parallel and isinstance(tap, Index)
        if tap in generic.serial and abs(direction) == 1 and 0 < step < span_of(tap.stop)[0]
    }
    return sorted(found, key=lambda window: -generic.parallel.index(window[0]))


def _factored(
    whole: _Sum, generic: Generic, tap: Index, name: str
) -> tuple[_Sum, tuple[Expr, ...]] | None:
    """The sum without its weights along `tap`, and those weights. None if they do not factor."""
    type = whole.target.type
    if type.is_float or whole.op != "add":
        return whole, ()
    weight, term = _weighted(whole.factors[0], generic.parallel)
    factors = [*(f for f in factors_of(weight) if f is not const(1, type)), term]
    weights = [f for f in factors if tap in f.names and f.names.isdisjoint(generic.parallel)]
    rest, test = tuple(f for f in factors if f not in weights), whole.test
    if not rest or find(weights, Check):
        return None
    if test and test.names.isdisjoint(generic.parallel) and not find((rest, test), Check):
        weights, test = [*weights, cond(test, const(1, type), const(0, type))], None
    others = [axis for axis in generic.serial if axis is not tap]
    outer = [weight for weight in weights if weight.names.isdisjoint(others)]
    if mixed := [weight for weight in weights if weight not in outer]:
        if not (tables := _rank_one(reduce(partial(apply, "mul"), mixed), others, tap, name)):
            return None
        rest, outer = (tables[0], *rest), [*outer, tables[1]]
    return whole._replace(factors=rest, test=test), tuple(outer)


@lru_cache(maxsize=256)
def _weighted(value: Expr, axes: tuple[Index, ...]) -> tuple[Expr, Expr]:
    """An integer as a weight that no axis changes times the rest, even if it was multiplied out."""
    match value:
        case Apply("mul", (left, right)):
            for factor, other in (left, right), (right, left):
                if factor.names.isdisjoint(axes):
                    weight, term = _weighted(other, axes)
                    return apply("mul", factor, weight), term
        case Apply("add" | "sub" as op, (left, right)):
            (first, term), (second, same) = _weighted(left, axes), _weighted(right, axes)
            if term is same:
                return apply(op, first, second), term
    return const(1, value.type), value


def _rank_one(weight: Expr, others: list[Index], tap: Index, name: str) -> tuple[Expr, Expr] | None:
    """Constant weights as an entry of a table over `others` times one of a table over `tap`."""
    axes = *others, tap
    counts = [known(axis.stop) or 0 for axis in axes]
    if not 0 < math.prod(counts) <= _MAX_WEIGHTS:
        return None
    points = itertools.product(*(map(index, range(count)) for count in counts))
    values = [known(substitute(weight, dict(zip(axes, at, strict=True)))) for at in points]
    if None in values or not any(values):
        return None
    matrix = np.array(values, object).reshape(-1, counts[-1])
    row, column = np.argwhere(matrix)[0]
    across = matrix[row] // math.gcd(*matrix[row])
    down = matrix[:, column] // across[column]
    if not np.array_equal(np.outer(down, across), matrix):
        return None

    def entry(label: str, numbers: Iterable[int], axes: Sequence[Index]) -> Expr:
        shape, entries = tuple(a.stop for a in axes), tuple(const(n, Type.I64) for n in numbers)
        table = Buffer(f"{label}.{name}", Type.I64, shape, Role.TABLE, values=entries)
        return cast(Load(table, tuple(axes)), weight.type)

    return entry("down", down, others), entry("across", across, [tap])
