"""Recognises contractions, or generalised matrix products, and the fills that initialise them.

    target[batch, rows, columns] += left[batch, rows, depth] * right[batch, depth, columns]

Each subscript stands for any number of axes. A caller adds what its own instruction requires.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kachel.ir.expr import Apply, Cond, Const, Expr, Index, Param, cast, cond
from kachel.ir.kernel import Check, Generic, Load, Store, loaded, update_of
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Read, Statement

Axes = tuple[Index, ...]


@dataclass(frozen=True)
class Contraction:
    """Its depth is the serial axes of `generic`. Neither `rows` nor `columns` is empty."""

    generic: Generic
    target: Load
    left: Expr
    right: Expr

    @property
    def rows(self) -> Axes:
        return self._only_in(self.left, self.right)

    @property
    def columns(self) -> Axes:
        return self._only_in(self.right, self.left)

    @property
    def batch(self) -> Axes:
        return tuple(a for a in self.generic.parallel if a not in self.rows + self.columns)

    @property
    def narrow_factors(self) -> tuple[Expr, Expr]:
        """The factors before they were widened, if they had one type then."""
        left, right = unwidened(self.left), unwidened(self.right)
        return (left, right) if left.type is right.type else (self.left, self.right)

    def _only_in(self, one: Expr, other: Expr) -> Axes:
        return tuple(a for a in self.generic.parallel if a in one.names and a not in other.names)


def contraction_of(
    generic: Generic, factors: tuple[Expr, Expr] | None = None
) -> Contraction | None:
    """A multiply-add, or else any update that reads only its target and the given `factors`."""
    store = only_store(generic)
    if not (store and generic.serial and store.target.names.isdisjoint(generic.serial)):
        return None
    match update_of(store):
        case _ if factors and _combines(store, *factors, generic.axes):
            left, right = factors
        case ("add", (left, right) | (Apply("mul", (left, right)),)) if not factors:
            pass
        case _:
            return None
    found = Contraction(generic, store.target, left, right)
    is_apart = store.buffer not in left.names | right.names
    return found if is_apart and found.rows and found.columns else None


def _combines(store: Store, left: Expr, right: Expr, axes: Axes) -> bool:
    """Whether the stored value is a pure function of the target and the two factors."""
    inputs = enumerate((store.target, left, right))
    placeholders: dict[Node, Node] = {x: Param(f"input{n}", x.type) for n, x in inputs}
    rest = rewrite(store.value, placeholders.get)
    return rest.names.isdisjoint(axes) and not (find(rest, Check) or loaded(rest))


def reused_factors(
    term: object, parallel: Sequence[Index], depth: Axes, least: int, count: Callable[[Axes], int]
) -> int:
    """The data reuse in any reduction: how many of its reads each serve `least` results or more.

    It is 0 if the reduction has fewer terms than that. `count` gives the points of some axes.
    """
    if count(depth) < least:
        return 0
    reads = [part for part in find(term, Expr) if isinstance(part, Load | Read)]
    factors = [find(read, Index) for read in reads if not read.names.isdisjoint(depth)]
    return sum(count(tuple(a for a in parallel if a not in used)) >= least for used in factors)


def unwidened(value: Expr) -> Expr:
    """A value without the exact cast that widened it, looking through a padded read."""
    match value:
        case Apply("cast", (inner,)) if inner.type.wide is value.type:
            return inner
        case Cond(test, then, Const() as default):
            inner = unwidened(then)
            if cast(small := cast(default, inner.type), default.type) is default:
                return cond(test, inner, small)
    return value


def only_store(generic: Generic) -> Store | None:
    return store if len(generic.body) == 1 and isinstance(store := generic.body[0], Store) else None


def fill_of(statement: Statement) -> Store | None:
    """The store of a generic that does nothing but set distinct elements to a constant."""
    store = isinstance(statement, Generic) and not statement.serial and only_store(statement)
    return store if store and not store.value.names else None
