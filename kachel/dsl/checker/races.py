"""The race check of `parallel`: each element has one owning iteration, or is a reduction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from kachel.dsl.checker import inplace, polynomials
from kachel.errors import CompileError
from kachel.ir import expr as e
from kachel.ir.algebra import split_linear
from kachel.ir.nodes import Node, find
from kachel.ir.program import Assign, Body, Buffer, Parallel, Read


def parallel(indices: tuple[e.Index, ...], body: Body, facts: Sequence[e.Expr]) -> Parallel:
    """The loop, if it cannot race. No expression in `facts` is negative."""
    inner = inplace.defined_in(body)
    writes: dict[Buffer, list[Assign]] = {}
    for write in find(body, Assign):
        if write.target.buffer not in inner:
            writes.setdefault(write.target.buffer, []).append(write)
    accumulated = []
    for buffer, updates in writes.items():
        accesses = inplace.reads_of(buffer, body)
        if shared := _unowned(indices, accesses, {*inner, *writes}, facts):
            accumulated.append((buffer, _accumulation(shared[0], updates, body)))
    return Parallel(indices, body, tuple(accumulated))


def _unowned(
    indices: tuple[e.Index, ...], accesses: list[Read], varying: set[Node], facts: Sequence[e.Expr]
) -> list[e.Index]:
    """The variables that two iterations could differ in while they touch the same element.

    Once one variable is known to be equal in both, it can help to pin down another: `y[i * M + j]`.
    """
    rows = [map(polynomials.strip_locations, access.subscripts) for access in accesses]
    columns = [set(column) for column in zip(*rows, strict=True)]
    unowned = list(indices)
    while unowned:
        unknown = {*varying, *unowned}
        digits = chain(columns, *[_remainders(column, unknown, facts) for column in columns])
        owners = (i for column in digits for i in unowned if _owns(i, column, unknown, facts))
        if (owner := next(owners, None)) is None:
            break
        unowned.remove(owner)
    return unowned


def _remainders(
    subscripts: set[e.Expr], varying: set[Node], facts: Sequence[e.Expr]
) -> Iterator[set[e.Expr]]:
    """Delinearise: with `0 <= r < a`, subscripts `a * q + r` are equal only if their `r` are."""
    found = {atom for subscript in subscripts for atom in polynomials.atoms(subscript)}
    atoms = [atom for atom in found if not isinstance(atom, e.Param)]
    for scale in {split_linear(subscript, x)[0] for subscript in subscripts for x in atoms}:
        if scale is None or scale is e.ZERO or not varying.isdisjoint(scale.names):
            continue
        rests = {}
        for subscript in subscripts:
            multiples = [(x, 1) for x in atoms if split_linear(subscript, x)[0] is scale]
            rests[subscript] = subscript - scale * e.linear(multiples)
        goals = [(x, goal) for x, rest in rests.items() for goal in (rest, scale - 1 - rest)]
        if all(polynomials.is_nonnegative(goal, [x], facts) for x, goal in goals):
            yield set(rests.values())


def _owns(
    index: e.Index, subscripts: set[e.Expr], varying: set[Node], facts: Sequence[e.Expr]
) -> bool:
    """Whether all are `a * index + base + b` with one `a`, one `base`, and `0 <= b < a * step`."""
    scales = {split_linear(subscript, index)[0] for subscript in subscripts}
    scale = scales.pop()
    if scales or scale is None or scale is e.ZERO or not varying.isdisjoint(scale.names):
        return False
    for sign in (1, -1):
        rests = [(subscript - scale * index) * sign for subscript in subscripts]
        last = scale * sign * index.step - 1
        for base in {base for rest in rests for base in _bases(rest, varying)}:
            goals = [(rest, goal) for rest in rests for goal in (rest - base, last - (rest - base))]
            if all(polynomials.is_nonnegative(goal, [rest, index], facts) for rest, goal in goals):
                return True
    return False


def _bases(rest: e.Expr, varying: set[Node]) -> Iterator[e.Expr]:
    """Guesses at the part of a subscript that is the same in every iteration."""
    terms, offset = e.terms_of(rest)
    fixed = e.linear([term for term in terms if varying.isdisjoint(term[0].names)])
    yield from (e.ZERO, fixed, fixed + offset)


def _accumulation(index: e.Index, updates: list[Assign], body: Body) -> str:
    """The one operation by which a buffer that is not owned is updated."""
    first, buffer = updates[0], updates[0].target.buffer
    subject = f"the iterations of the parallel loop over '{index.label}' race on '{buffer.label}'"
    rule = (
        f"every access needs '{index.label}', a member of its tile, or a * {index.label} + b with"
        " 0 <= b < a, on the same axis"
        if buffer.shape
        else "a scalar declared inside the loop is private to each iteration"
    )
    notes = (rule, "or else only update it, with one of += *= max= min=, and never read it")
    for update in updates:
        if update.op is None or update.op != first.op:
            problem = "it is assigned here" if update.op is None else "it is updated in two ways"
            raise CompileError.at(update.where, f"{subject}: {problem}", *notes)
    for node in find(body, Node):
        if reads := inplace.reads_of(buffer, inplace.operands_of(node)):
            raise CompileError.at(reads[0].where or first.where, f"{subject}: it is read", *notes)
    assert first.op
    return first.op
