"""Add up long float sums in blocks, so that their rounding error does not grow with their length.

A chain of n additions into one accumulator can be off by n roundings of the sum of the terms'
magnitudes. So after `MAX_CHAIN` terms the accumulator is flushed into a second one, `total`. What
that addition rounds away stays in the accumulator, as in Kahan's summation, so the error does not
grow with the number of blocks either.

This is done to loops whose order and tiles are already chosen, so it changes no plan.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import count, pairwise

from kachel.dsl.limits import SIZE
from kachel.ir.bounds import extremes
from kachel.ir.expr import (
    TRUE,
    ZERO,
    Expr,
    Index,
    all_of,
    apply,
    ceil_div,
    cond,
    conjuncts,
    const,
    index,
    maximum,
    minimum,
    span_of,
)
from kachel.ir.kernel import (
    REGISTERS,
    Alloc,
    Check,
    Generic,
    Group,
    Kernel,
    Load,
    Schedule,
    Store,
    indices_of,
    loops,
    map_bodies,
    put,
    redirect,
    unchecked,
    update_of,
    walk,
    written,
)
from kachel.ir.nodes import Node, find, substitute
from kachel.ir.program import Body, Buffer, For, If, Statement
from kachel.lowering.emit.reductions import MAX_CHAIN

_MAX_TOTALS_IN_REGISTERS = 16
"""More would make the hot loop spill. In memory they cost little, as flushes are rare."""
_SHORT_RANGE = 64


@dataclass(frozen=True)
class Accumulator:
    element: Load
    total: Load
    each: Callable[[Body], Body]
    """Wraps statements in the loops that subscript `element`, so they run for each one."""


def block_long_sums(kernel: Kernel, *, in_generics: bool = True) -> Kernel:
    """Block each `For` that is a reduction. The tiler and the unroller block the loops they make.

    Before:  for k in K: s += x[k]
    After:   total = 0
             for ks in tiles(K, size=1280): (for k in ks: s += x[k];  move s into total)
             s += total
    """
    suffix, numbers = "block" if in_generics else "outer", count()

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, Generic) and not in_generics:
                yield statement
            elif isinstance(statement, For) and statement.is_reduction:
                loop = statement.but(is_reduction=False)  # So that it is blocked only once.
                yield from blocked(loop, f"{suffix}{next(numbers)}", inside=block)
            else:
                yield map_bodies(statement, block)

    return kernel.with_body(block(kernel.body))


def block_outer_sums(kernel: Kernel) -> Kernel:
    """Block only the loops around generics, such as the outer loop of a triangle."""
    return block_long_sums(kernel, in_generics=False)


def blocked(
    loop: For,
    suffix: str,
    sums: list[Accumulator] | None = None,
    chain: int | None = None,
    inside: Callable[[Body], Iterator[Statement]] = iter,
) -> Body:
    """Block a loop whose iterations add `chain` terms to each of `sums`. Both can be inferred.

    `inside` rewrites the body, to block the loops in it. `suffix` is for the new names.
    """
    if chain and chain * _trips(loop.index) <= MAX_CHAIN:
        return (loop,)
    sums = _accumulators(loop, suffix) if sums is None else sums
    chain = chain or max((_chain(loop.body, each.element) for each in sums), default=0)
    loop = loop.but(body=tuple(inside(loop.body)))
    old, size = loop.index, max(1, MAX_CHAIN // max(1, chain))
    if not sums or loop.running or _trips(old) <= size:
        return (loop,)
    span = old.step * size

    def terms(start: Expr, length: Expr) -> For:
        inner = Index(old.name, length, old.step)
        return For(inner, substitute(loop.body, {old: start + inner}))

    def for_all(make: Callable[[Load, Load], Body]) -> Body:
        return tuple(s for each in sums for s in each.each(make(each.element, each.total)))

    def with_totals(blocks: For) -> Body:
        return (
            *(Alloc(each.total.buffer) for each in sums),
            *for_all(lambda _, total: (put(total, const(-0.0, total.type)),)),
            blocks,
            *for_all(lambda element, total: (put(element, apply("add", element, total)),)),
        )

    block = Index(f"{old.name}.{suffix}", old.stop, span) if size > 1 else old
    body = (terms(block, block.length),) if size > 1 else loop.body
    whole = with_totals(For(block, (*body, *for_all(_flush))))
    is_scalar = not (find(loop, Generic) or any(a.buffer.shape for a in find(loop, Alloc)))
    if size > 1 and is_scalar and find(old.stop, Load):
        # A data-dependent range, such as a row of a sparse matrix, is often short. It then gets a
        # loop with no totals, and with so tight a bound that it needs no polls.
        most = old.step * min(size, _SHORT_RANGE)
        return (If(apply("le", old.stop, most), (terms(ZERO, minimum(old.stop, most)),), whole),)
    return whole


def from_zero(generic: Generic, suffix: str) -> tuple[Body, Group] | None:
    """Start a tile's sum from zero in registers, not from the total in memory. It costs no more.

    Before:  s[m] += x[m, k] for k in ks
    After:   part = 0;  part += x[m, k] for k in ks;  s[m] += part
    """
    match find(generic, Store):
        case [store] if is_float_sum(store) and store.indices and generic.parallel:
            target, axes = store.target, generic.parallel
        case _:
            return None
    if not target.names.isdisjoint(generic.serial) or _may_be_out_of_range(generic, store):
        return None
    shape = tuple(maximum(axis.stop, 0) for axis in axes)
    buffer = Buffer(f"{store.buffer.label}_part.{suffix}", target.type, shape, level=REGISTERS)
    part = Load(buffer, axes)
    fill = generic.along(axes).but(body=(put(part, const(-0.0, part.type)),))
    merge = fill.but(body=(put(target, apply("add", target, part)),))
    return (Alloc(buffer),), (fill, redirect(generic, {store.buffer: lambda _: part}), merge)


def _may_be_out_of_range(generic: Generic, store: Store) -> bool:
    around = next(around for statement, around in walk(generic.body) if statement is store)
    checks = find(store.indices, Check) or invariant_checks(around, generic.serial)
    return bool(checks) or any(isinstance(outer, For) for outer in around)


def is_float_sum(store: Store) -> bool:
    update = update_of(store)
    return store.buffer.type.is_float and update is not None and update[0] == "add"


def invariant_checks(around: Body, moving: Collection[Node]) -> list[Check]:
    """The checks that guard a store and use no `moving` name, such as those on its subscripts."""
    tests = [outer.test for outer in around if isinstance(outer, If)]
    return [check for check in find(tests, Check) if check.test.names.isdisjoint(moving)]


def _flush(element: Load, total: Load) -> Body:
    """Dekker's Fast2Sum: `element` keeps the rounding error, or 0 if that is not finite."""
    rest, both = Load(Buffer(f"{total.buffer.name}.rest", total.type, ())), (total, element)
    lost = apply("add", apply("sub", total, apply("add", *both)), element)
    is_finite = apply("lt", apply("abs", rest), const(math.inf, total.type))
    return (
        Alloc(rest.buffer),
        put(rest, lost),
        put(total, apply("add", *both)),
        put(element, cond(is_finite, rest, const(0, total.type))),
    )


def _trips(variable: Index) -> int:
    return max(0, ceil_div(span_of(variable.stop)[1], max(1, span_of(variable.step)[0])))


def _chain(body: Body, element: Load) -> int:
    """The most additions in a row that a block makes to one element of an accumulator."""
    return sum(_chain_of(s, element) for s in body if element.buffer in s.names)


def _chain_of(statement: Statement, element: Load) -> int:
    if isinstance(statement, Store):
        # A write-back from a scratchpad may hold any number of additions.
        count = MAX_CHAIN if isinstance(statement.value, Load) else 1
        return count if statement.buffer is element.buffer else 0
    if isinstance(statement, If):
        return max(_chain(statement.then, element), _chain(statement.otherwise, element))
    trips = {variable: _trips(variable) for variable in indices_of(statement)}
    if isinstance(statement, Generic) and (plan := statement.schedule) and plan.vector is not None:
        axis = statement.axes[plan.vector]  # Each lane has a chain of its own.
        trips[axis] = ceil_div(trips[axis], plan.steps[plan.vector])
    stores = find(statement, Store) if element.indices else []
    targets = [store.target for store in stores if store.buffer is element.buffer] or [element]
    repeats = (n for variable, n in trips.items() if any(variable not in t.names for t in targets))
    body = tuple(child for child in statement.children if isinstance(child, Statement))
    return math.prod(repeats) * _chain(body, element)


def _accumulators(loop: For, suffix: str) -> list[Accumulator]:
    """The elements that every iteration of a reduction adds to."""
    declared = {alloc.buffer for alloc in find(loop, Alloc)}
    moving: set[Node] = {loop.index, *declared, *written(loop.body)}
    paths: dict[Load, list[Body]] = {}
    staged = {store.buffer for store in find(loop, Store) if is_float_sum(store)} & declared
    for store, around in walk(loop.body):
        if not isinstance(store, Store) or store.buffer in declared:
            continue
        # On a chip with scratchpads, the sum is made in a copy, which is then written back.
        is_write_back = isinstance(store.value, Load) and store.value.buffer in staged
        element = unchecked(store.target)
        is_fixed = all(subscript.names.isdisjoint(moving) for subscript in element.indices)
        if (is_write_back or is_float_sum(store)) and is_fixed:
            paths.setdefault(element, []).append((*around, store))
    found = (
        _accumulator(element, own, moving, f"{element.buffer.label}_total.{suffix}.{number}")
        for number, (element, own) in enumerate(paths.items())
    )
    return [each for each in found if each]


def _is_reached(path: Body, moving: set[Node]) -> Expr:
    """The loop-invariant guards of an update. Its element may be in range only if they hold."""
    tests = [unchecked(check.test) for check in invariant_checks(path, moving)]
    for outer, inner in pairwise(path):
        if isinstance(outer, If) and inner in outer.then:
            fixed = (part for part in conjuncts(outer.test) if part.names.isdisjoint(moving))
            tests += [unchecked(part) for part in fixed if not find(part, Load)]
    return all_of(dict.fromkeys(tests))


def _accumulator(
    element: Load, paths: list[Body], moving: set[Node], name: str
) -> Accumulator | None:
    """Each of `paths` is an update of the element, after the statements that enclose it."""
    around = paths[0]
    inner = [variable for outer in around for variable in indices_of(outer)]
    axes = [variable for variable in inner if variable in element.names]
    others = {variable for path in paths for outer in path for variable in indices_of(outer)}
    reached = (_is_reached(path, moving | others.difference(axes)) for path in paths)
    is_in_range = reduce(partial(apply, "or"), reached) if element.indices else TRUE

    def each(body: Body) -> Body:
        body = body if is_in_range is TRUE else (If(is_in_range, body),)
        for outer in reversed(around):
            own = tuple(variable for variable in indices_of(outer) if variable in axes)
            if own and isinstance(outer, Generic) and set(own) <= set(outer.parallel):
                schedule = _schedule(outer, own, element.buffer)
                body = (outer.along(own).but(body=body, schedule=schedule, joined=False),)
            else:
                body = loops(own, body)
        return body

    shape = tuple(_invariant_bound(axis.count, axes) for axis in axes)
    if None in shape:
        return None
    extents, at = tuple(filter(None, shape)), tuple(axis // axis.step for axis in axes)
    level = REGISTERS if axes and element.buffer.level == REGISTERS else None
    tiles = (math.prod(g.schedule.steps) for g in around if isinstance(g, Generic) and g.schedule)
    if level and max(tiles, default=1) > _MAX_TOTALS_IN_REGISTERS:
        # The outermost axis is a GPU's threads, which should use neighbouring elements.
        level, extents, at = None, extents[::-1], at[::-1]
    return Accumulator(element, Load(Buffer(name, element.type, extents, level=level), at), each)


def _invariant_bound(extent: Expr, axes: list[Index]) -> Expr | None:
    """An upper bound that does not depend on `axes`."""
    ends, most = extremes(extent, axes), span_of(extent)[1]
    if ends:
        return maximum(minimum(ends[1], most), 0)
    return index(max(0, most)) if most < SIZE else None


def _schedule(generic: Generic, axes: tuple[Index, ...], buffer: Buffer) -> Schedule | None:
    """For some of a generic's axes: a vector at a time, or the same tile of registers."""
    if not (old := generic.schedule):
        return None
    if buffer.level == REGISTERS:
        return Schedule(tuple(old.steps[generic.axes.index(axis)] for axis in axes))
    if old.vector is None or (vector := generic.axes[old.vector]) not in axes:
        return None
    steps = tuple(old.lanes if axis is vector else 1 for axis in axes)
    return Schedule(steps, axes.index(vector), old.lanes)
