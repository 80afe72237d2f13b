"""Accumulate sparse updates of a narrow array in a hash table, not in a wide copy of it all."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from kachel.ir.bounds import is_exact
from kachel.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Index,
    all_of,
    apply,
    cast,
    cond,
    const,
    index,
    maximum,
    minimum,
    product,
)
from kachel.ir.kernel import loops, map_bodies
from kachel.ir.nodes import find
from kachel.ir.program import Assign, Body, Buffer, Declare, For, If, Parallel, Read, Statement
from kachel.lowering.analysis.footprints import hull
from kachel.lowering.cpu.cost.parameters import COSTS
from kachel.lowering.emit.elements import subscript_bounds
from kachel.lowering.emit.reductions import accumulator_type, has_loops
from kachel.lowering.emit.rounding import needs_widening, reads_target

_EMPTY = index(-1)
_GOLDEN_RATIO = index(0x9E3779B97F4A7C15)
"""Times 2**64: the multiplier of Fibonacci hashing."""


def round_sparsely(body: Body, fresh: Callable[[str], str]) -> Body:
    """Each element is still rounded only once. The table is used if few elements are updated.

    Before:  y[ids[p]] += v[p]
    After:   if P is small: for p: (s = slot of ids[p];  totals[s] += v[p];  y[ids[p]] = totals[s])
             else: as before, which `round_once` gives a wide copy
    """

    def block(body: Body, accumulated: frozenset[Buffer]) -> Iterator[Statement]:
        """`accumulated` buffers are rounded at the end of a `parallel` loop around this block."""
        for statement in body:
            update = _as_update(statement) if needs_widening(statement) else None
            is_own = update and update.target.buffer not in accumulated
            if update and is_own and (test := _is_sparse(update)) is not FALSE:
                yield If(test, _through_table(update, fresh), (statement,))
            else:
                own = dict(statement.accumulated) if isinstance(statement, Parallel) else {}
                yield map_bodies(statement, partial(block, accumulated=accumulated.union(own)))

    return tuple(block(body, frozenset()))


def _as_update(statement: Statement) -> Assign | None:
    """A `parallel` loop around one update counts as that update with more axes."""
    match statement:
        case Assign():
            return statement
        case Parallel(indices, (inner,), (_,)) if all(i.step is ONE for i in indices):
            update = _as_update(inner)
            return update and update.but(axes=indices + update.axes)
        case If(test, (Assign(axes=()) as update,), ()):
            return update.but(condition=cond(test, update.condition, FALSE))
    return None


def _is_sparse(update: Assign) -> Expr:
    """A test on sizes. Sums in the value keep the wide copy, with which they can be tiled."""
    if reads_target(update) or has_loops(update.value):
        return FALSE
    lookups = _points(update) * COSTS.hash_lookup_elements
    needed = maximum(lookups, COSTS.min_hashed_elements)
    is_countable = is_exact(lookups) and not find(needed, Read)
    return apply("le", needed, _copied_elements(update)) if is_countable else FALSE


def _copied_elements(update: Assign) -> Expr:
    """The size of a wide copy, which spans the whole of each axis that data pick."""
    pairs = zip(update.target.subscripts, update.target.buffer.shape, strict=True)
    return product(
        extent if find(subscript, Read) else minimum(_spread(subscript, update.axes), extent)
        for subscript, extent in pairs
    )


def _spread(subscript: Expr, axes: tuple[Index, ...]) -> Expr:
    low, high = hull(subscript, axes)
    return high - low + 1 if is_exact(high - low + 1) else ONE


def _points(update: Assign) -> Expr:
    """At most this many updates run."""
    return product(maximum(hull(axis.stop, update.axes)[1], 0) for axis in update.axes)


def _through_table(update: Assign, fresh: Callable[[str], str]) -> Body:
    """Open addressing with linear probing. An element's key is its row-major position."""
    target, where = update.target, update.where
    most = minimum(_points(update), _copied_elements(update) // COSTS.hash_lookup_elements)
    type, size = accumulator_type(update.value.type), maximum(most, 0) * 2 + 1
    keys = Buffer(fresh("keys"), _EMPTY.type, (size,))
    totals = Buffer(fresh(target.buffer.label), type, (size,))

    def variable(label: str, value: Expr) -> tuple[Read, Statement]:
        scalar = Buffer(fresh(label), value.type, ())
        return Read(scalar, ()), Declare(scalar, value, where)

    def put(element: Read, value: Expr, op: str | None = None, test: Expr = TRUE) -> Assign:
        return Assign((), element, op, cast(value, element.type), test, where)

    position: Expr = ZERO
    for subscript, start, stop in subscript_bounds(target):
        position = position * (stop - start) + subscript - start
    old, read_old = variable("old", cast(target, type))  # This checks the subscripts.
    key, find_key = variable("key", position)
    slot, find_slot = variable("slot", apply("shr", key * _GOLDEN_RATIO, index(24)) % size)
    is_taken, start_search = variable("taken", TRUE)
    found, total = Read(keys, (slot,)), Read(totals, (slot,))
    probe = (
        put(is_taken, all_of([apply("ne", found, key), apply("ne", found, _EMPTY)])),
        put(slot, (slot + 1) % size, test=is_taken),
    )
    point = (
        *(read_old, find_key, find_slot, start_search),
        For(Index(fresh("probe"), size), probe, is_taken.buffer),
        If(apply("eq", found, _EMPTY), (put(found, key), put(total, old))),
        put(total, update.value, update.op),
        put(target, total),
    )
    table = Declare(keys, _EMPTY, where), Declare(totals, const(0, type), where)
    return *table, *loops(update.axes, (If(update.condition, point),))
