"""Whether statements may change places, judged by the buffers that they use."""

from __future__ import annotations

from kachel.ir.expr import Expr
from kachel.ir.kernel import Alloc, Load, Store, accesses, loaded, written
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Body, Print

SLOTS, SLOT = ".slots", ".slot"
"""The ends of the names of a buffer that holds swapped ones, and of the scalar that finds each."""


def commute(one: Body, other: Body) -> bool:
    """Whether neither declares or writes what the other uses. Faults may then come in any order."""
    if find((one, other), Print):
        return False
    return not (_affects(one, other) or _affects(other, one))


def may_alias(one: Load, other: Load) -> bool:
    """Whether they are elements of one buffer, and not of two of its slots."""
    if one.buffer is not other.buffer or not one.buffer.name.endswith(SLOTS):
        return one.buffer is other.buffer
    first, second = (loaded(element.indices[0]) for element in (one, other))
    return not (first and second and first.isdisjoint(second))


def changes(body: Body, tree: Body | Expr) -> bool:
    """Whether a block may write an element that some code uses."""
    shared = written(body) & names_in(tree)
    if not all(buffer.name.endswith(SLOTS) for buffer in shared):
        return True
    targets = (store.target for store in (find(body, Store) if shared else ()))
    return any(may_alias(target, element) for target in targets for element in accesses(tree))


def _affects(one: Body, other: Body) -> bool:
    declared = {each.buffer for each in one if isinstance(each, Alloc)}
    return not declared.isdisjoint(names_in(other)) or changes(one, other)
