"""A sequential loop that is cut into blocks, and what the rewrites of its body have in common."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from kachel.ir.affine import affine
from kachel.ir.dependences import Access
from kachel.ir.expr import ZERO, Apply, Expr, Index, all_of, apply, maximum, negate, within
from kachel.ir.kernel import Alloc, Generic, Kind, Load, Store, accesses, pointwise, redirect
from kachel.ir.nodes import Node, names_in, substitute
from kachel.ir.presburger import can_hold
from kachel.ir.program import Body, Buffer, For, Statement

T = TypeVar("T")


@dataclass(frozen=True)
class Steps:
    """The loop's variable `step` becomes `first + offset`, where `first` starts a block."""

    step: Index
    first: Index
    offset: Index

    def at(self, tree: T, offset: Expr) -> T:
        return substitute(tree, {self.step: self.first + offset})

    def slope(self, value: Expr) -> int | None:
        """By how much a value changes from one step to the next."""
        return affine(value, [self.step]).step(self.step)

    def loops(self, before: Body, body: Body, after: Body = ()) -> Body:
        """With some statements before and after the steps of each block."""
        return (For(self.first, (*before, For(self.offset, self.at(body, self.offset)), *after)),)


def may_meet(one: Access, other: Access, *tests: Expr) -> bool:
    """Whether two accesses can touch one element where some tests hold.

    A variable that both use has the same value in both. Nothing that is read is taken to be known.
    """
    if one.buffer is not other.buffer:
        return False
    equal = (apply("eq", *pair) for pair in zip(one.subscripts, other.subscripts, strict=True))
    known = [*equal, *one.facts, *other.facts, *tests]
    reads = [name for name in names_in(known) if isinstance(name, Index) and _reads(name)]
    return bool(reads) or can_hold(*(test for test in known if not _reads(test)))


def _reads(value: Expr) -> bool:
    return any(isinstance(name, Buffer) for name in value.names)


def is_in_bounds(tree: object) -> bool:
    """Whether all elements are in range, for all values of their variables."""
    pairs = (p for e in accesses(tree) for p in zip(e.indices, e.buffer.shape, strict=True))
    return not can_hold(negate(all_of(within(at, ZERO, extent) for at, extent in pairs)))


def distributed(axis: Index, body: Body, suffix: str) -> Body | None:
    """Loop distribution: each statement for all of a parallel axis, its scalars as arrays."""
    scalars = [statement.buffer for statement in body if isinstance(statement, Alloc)]
    if any(scalar.shape for scalar in scalars):
        return None
    shape = (maximum(axis.stop, 0),)
    arrays = {old: Buffer(f"{old.name}.{suffix}", old.type, shape) for old in scalars}
    moves = {old: lambda _, new=new: Load(new, (axis,)) for old, new in arrays.items()}
    result: list[Statement] = [*map(Alloc, arrays.values())]
    for statement in redirect(tuple(s for s in body if not isinstance(s, Alloc)), moves):
        if isinstance(statement, Store):
            result.append(pointwise([axis], statement))
        elif isinstance(statement, Generic) and not any(map(_reads, statement.axes)):
            axes, kinds = (axis, *statement.axes), (Kind.PARALLEL, *statement.kinds)
            result.append(statement.but(axes=axes, kinds=kinds))
        else:
            return None
    return tuple(result)


def changing_operands(
    value: Expr, target: Load, axes: tuple[Index, ...], varying: set[Node]
) -> Iterator[Expr]:
    """The largest parts of a value that must be saved, as the loop changes what they read."""
    if value is target or value.names.isdisjoint(varying):
        return
    if isinstance(value, Apply) and value.names.issuperset(axes):
        for operand in value.args:
            yield from changing_operands(operand, target, axes, varying)
    else:
        yield value
