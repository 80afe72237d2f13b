"""Dependence analysis: whether two iterations can touch one element."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from kachel.ir.expr import Apply, Expr, Index, span_of, terms_of
from kachel.ir.kernel import Alloc, Group, Load, Store, accesses, groups
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Body, Buffer


def determined(subscripts: Iterable[Expr], axes: Collection[Index]) -> set[Index]:
    """The axes whose values can be told from the subscripts, so that no two values collide."""
    told: set[Expr] = set()
    pending = list(subscripts)
    while True:
        free = [axis for axis in axes if axis not in told]
        before = len(told), len(pending)
        for subscript in pending:
            terms = [
                (term, abs(factor))
                for term, factor in terms_of(subscript)[0]
                if term not in told and not term.names.isdisjoint(free)
            ]
            if _are_digits(terms):
                told.update(term for term, _ in terms)
        for term in list(told):
            if isinstance(term, Apply) and term.op == "mod":
                whole, divisor = term.args
                is_fixed = divisor.names.isdisjoint(free)
                if is_fixed and whole not in pending and whole // divisor in told:
                    pending.append(whole)
        if before == (len(told), len(pending)):
            return {axis for axis in axes if axis in told}


def _are_digits(terms: list[tuple[Expr, int]]) -> bool:
    """Whether each term's weight is more than all the lighter terms can add up to."""
    reach = 0
    for term, weight in sorted(terms, key=lambda item: item[1]):
        low, high = span_of(term)
        if weight <= reach:
            return False
        reach += weight * (high - low)
    return reach < 2**64


def private_buffers(body: Body) -> dict[Group, frozenset[Buffer]]:
    """For each group of a block, the buffers of which each point uses one element, its own.

    Such a buffer can shrink to a tile, or to a register.
    """
    items = [item for item in groups(body) if not isinstance(item, Alloc)]
    users = Counter(name for item in items for name in names_in(item))
    declared = {s.buffer for s in body if isinstance(s, Alloc) and not s.buffer.level}
    return {
        group: frozenset(
            buffer
            for buffer in declared.intersection(names_in(group))
            if users[buffer] == 1 and _is_pointwise(buffer, group)
        )
        for group in items
        if isinstance(group, tuple)
    }


def _is_pointwise(buffer: Buffer, group: Group) -> bool:
    members = [member for member in group if buffer in member.names]
    elements = [e for e in accesses([member.body for member in members]) if e.buffer is buffer]
    axes = group[0].parallel
    first = members[0]
    starts_fresh = not first.serial and any(
        isinstance(store, Store) and store.buffer is buffer and buffer not in store.value.names
        for store in first.body[:1]
    )
    return (
        bool(axes)
        and starts_fresh
        and len(elements) == 1
        and not find(elements[0].indices, Load)
        and len(determined(elements[0].indices, axes)) == len(axes)
    )
