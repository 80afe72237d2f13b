"""Vectorise a loop that reads its own target, where it reads far enough behind, or ahead."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce
from itertools import count

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.dependences import defined_in
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    address,
    is_in_range,
    map_bodies,
    walk,
)
from kachel.ir.nodes import find, rewrite, substitute
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.lowering.analysis.dependences import has_plain_body
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.codegen.tails import when

_MIN_LAG, _MAX_BLOCK = 8, 512


def vectorise_lagged_loops(kernel: Kernel, hardware: Hardware) -> Kernel:
    """A block no longer than the dependence distance computes all its values, then stores them.

    Before:  for n in N: y[n] = f(y[n - lag], y[n + 1])
    After:   for ns in tiles(N, size=lag): (t[n] = f(...) for n in ns;  y[n] = t[n] for n in ns)

    A distance that is data is tested at run time.
    """
    least, numbers = hardware.chooser.threshold("min_lag", _MIN_LAG), count()

    def block(body: Body, is_shared: bool) -> Iterator[Statement]:
        for statement in body:
            is_long = isinstance(statement, For) and trips([statement.index]) >= 2 * least
            if isinstance(statement, For) and is_long and has_plain_body(statement):
                yield from _in_blocks(statement, least, is_shared, f"l{next(numbers)}")
            elif isinstance(statement, Generic):
                yield statement
            else:
                is_inside = is_shared or isinstance(statement, Parallel)
                yield map_bodies(statement, partial(block, is_shared=is_inside))

    return kernel.with_body(block(kernel.body, False))


def _in_blocks(loop: For, least: int, is_shared: bool, suffix: str) -> Body:
    """`is_shared`: an element that the loop skips may belong to another thread."""
    (*others, (store, around)), index = walk(loop.body), loop.index
    if not isinstance(store, Store) or any(isinstance(s, Store) and s.indices for s, _ in others):
        return (loop,)
    direction = affine(address(store), [index]).step(index)
    if direction not in (1, -1) or not (longest := _longest_block(loop, store, direction)):
        return (loop,)
    tests = [e.conjuncts(outer.test) if isinstance(outer, If) else [e.TRUE] for outer in around]
    may_skip = not all(isinstance(test, Check) for each in tests for test in each)
    if longest.interval[1] < least or (may_skip and (is_shared or not is_in_range(store.target))):
        return (loop,)

    is_known = isinstance(longest, e.Const)
    scalar = Load(Buffer(f"lag.{suffix}", longest.type, ()))
    size = longest if is_known else e.minimum(e.maximum(scalar, 1), _MAX_BLOCK)
    number = e.Index(f"{index.name}.block", e.ceil_div(index.stop, size))
    own = e.Index(index.name, e.minimum(size, index.stop - number * size))
    position = number * size + (own if direction > 0 else own.stop - 1 - own)
    name = f"{store.buffer.label}_block.{suffix}"
    values = Buffer(name, store.buffer.type, (e.maximum(own.stop, 0),))
    compute = rewrite(loop.body, {store: Store(values, (own,), store.value)}.get)
    compute = (*[Store(values, (own,), store.target)] * may_skip, *compute)
    commit = (store.but(value=Load(values, (own,))),)
    steps = (
        Generic((own,), (Kind.PARALLEL,), substitute(body, {index: position}))
        for body in (compute, commit)
    )
    blocks = (For(number, (Alloc(values), *steps)),)
    if is_known:
        return blocks
    choice = If(e.apply("le", e.index(least), scalar), blocks, (loop,))
    start = Alloc(scalar.buffer), Store(scalar.buffer, (), longest)
    return when(e.apply("lt", e.ZERO, index.stop), (*start, choice))


def _longest_block(loop: For, store: Store, direction: int) -> e.Expr | None:
    """The fewest iterations between a write and a later read of it, as an invariant expression."""
    varying, limits = {*defined_in(loop), store.buffer}, [e.index(_MAX_BLOCK)]
    fixed = address(store) - loop.index * direction
    for read in (each for each in find(loop, Load) if each.buffer is store.buffer):
        distance = (address(store) - address(read)) * direction
        is_safe = not find(distance, Check) and all(map(is_in_range, find(distance, Load)))
        if not (is_safe and distance.names.isdisjoint(varying)):
            return None
        limits.append(e.cond(e.apply("lt", e.ZERO, distance), distance, limits[0]))
    return reduce(e.minimum, limits) if fixed.names.isdisjoint(varying) else None
