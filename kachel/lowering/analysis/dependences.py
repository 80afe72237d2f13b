"""Which axes of a statement are parallel, and which buffers are private to its points."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import lru_cache

from kachel.ir.dependences import Access, Dependences
from kachel.ir.expr import ONE, Apply, Expr, Index, span_of, terms_of
from kachel.ir.kernel import Alloc, Group, Load, Store, accesses, groups, written
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Assign, Body, Buffer, For, If, Read, Statement
from kachel.lowering.analysis.liveness import use_counts


@lru_cache(maxsize=256)
def parallel_axes(statement: Assign) -> frozenset[Index]:
    """Those along which no two points write one element. The exact test is the last resort."""
    target, axes = statement.target, statement.axes
    found = determined(target.subscripts, axes)
    is_scatter = any(read.subscripts for read in find(target.subscripts, Read))
    if is_scatter or found == target.names.intersection(axes):
        return frozenset(found)
    write = Access(target, True, ())
    crossed = Dependences(axes, ()).crossed_by(write, write)
    return frozenset(found.union(axis for axis in axes if axis not in crossed))


def determined(subscripts: Iterable[Expr], axes: Collection[Index]) -> set[Index]:
    """An injectivity test: the axes along which two iterations never have equal subscripts."""
    solved: set[Expr] = set()  # The terms whose values follow from the subscripts.
    equations = list(subscripts)
    while True:
        free = [axis for axis in axes if axis not in solved]
        before = len(solved), len(equations)
        for subscript in equations:
            weights = {
                term: abs(factor)
                for term, factor in terms_of(subscript)[0]
                if term not in solved and not term.names.isdisjoint(free)
            }
            if _are_digits(weights):
                solved.update(weights)
        for term in solved:
            if isinstance(term, Apply) and term.op == "mod":
                whole, divisor = term.args
                is_fixed = divisor.names.isdisjoint(free)
                if is_fixed and whole not in equations and whole // divisor in solved:
                    equations.append(whole)
        if before == (len(solved), len(equations)):
            return {axis for axis in axes if axis in solved}


def _are_digits(weights: dict[Expr, int]) -> bool:
    """Whether terms form a mixed-radix number: each weight exceeds the lighter terms' span."""
    reach = 0
    for term, weight in sorted(weights.items(), key=lambda item: item[1]):
        low, high = span_of(term)
        if weight <= reach:
            return False
        reach += weight * (high - low)
    return reach < 2**64


def has_plain_body(loop: For) -> bool:
    """Whether it only branches and stores, and its iterations pass nothing on in scalars."""
    inner = find(loop.body, Statement)
    own = {each.buffer for each in inner if isinstance(each, Alloc)}
    is_flat = all(isinstance(each, Alloc | Store | If) for each in inner)
    are_private = all(bool(b.shape) != (b in own) for b in own | written(loop.body))
    return bool(inner) and is_flat and are_private and not loop.running and loop.index.step is ONE


def private_buffers(body: Body) -> dict[Group, frozenset[Buffer]]:
    """Privatisation: for each group, the buffers of which each iteration uses its own element.

    Nothing else uses such a buffer, so it can shrink to a tile, or to a register.
    """
    users = use_counts(body)
    declared = (s.buffer for s in body if isinstance(s, Alloc) and not s.buffer.level)
    local = {buffer for buffer in declared if users[buffer] == 1}
    return {
        group: frozenset(b for b in local.intersection(names_in(group)) if _is_pointwise(b, group))
        for group in groups(body)
        if isinstance(group, tuple)
    }


def _is_pointwise(buffer: Buffer, group: Group) -> bool:
    members = [member for member in group if buffer in member.names]
    elements = [e for e in accesses([member.body for member in members]) if e.buffer is buffer]
    axes, first = group[0].parallel, members[0]
    if not axes or first.serial or len(elements) != 1 or find(elements[0].indices, Load):
        return False
    stores = (s for s in first.body[:1] if isinstance(s, Store) and s.buffer is buffer)
    is_set_first = any(buffer not in store.value.names for store in stores)
    return is_set_first and len(determined(elements[0].indices, axes)) == len(axes)
