"""Recognises reductions over a triangle or a band, which are then tiled like dense ones.

There are two kinds. A `Band` leaves out some terms of each result. With a demand, only some of
the results are used, though all may be computed.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from kachel.hardware.chooser import Chooser
from kachel.ir.expr import FALSE, TRUE, ZERO, Apply, Const, Expr, Index, negate, within
from kachel.ir.kernel import (
    Check,
    Generic,
    Group,
    Kind,
    Load,
    Store,
    accesses,
    accumulates_in_place,
    loaded,
    written,
)
from kachel.ir.nodes import Node, find, transform
from kachel.ir.program import Body, Buffer, For, If, Statement
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.analysis.regions import Region, region_of

_TERMS_WORTH_A_BAND = 8


@dataclass(frozen=True)
class Band:
    """A statement `if test: update`, whose test holds in a region of its axes."""

    axis: Index
    """A serial axis, along which each slack of the region has a step of 1, 0 or -1."""
    guard: If
    region: Region


def band_of(generic: Generic, chooser: Chooser) -> Band | None:
    """Its reads must be in bounds outside the band too, as packing copies whole tiles."""
    match generic.body:
        case (If(test, (Store() as update,), ()) as guard,) if accumulates_in_place(generic):
            elements = accesses(update)
        case _:
            return None
    if find(guard, Check) or not all(map(_is_in_bounds, elements)):
        return None
    if all(element.names.issuperset(generic.parallel) for element in elements):
        return None  # With nothing to reuse, branches skip what is outside just as well.
    if not (region := region_of(test, generic.axes)):
        return None
    min_terms = chooser.threshold("terms_worth_a_band", _TERMS_WORTH_A_BAND)
    for axis in sorted(generic.serial, key=lambda axis: axis not in test.names):
        is_bounded = all(slack.step(axis) in (1, 0, -1) for slack in region.slacks)
        keeps_order = axis is generic.serial[0] or Kind.ORDERED not in generic.kinds
        if is_bounded and keeps_order and typical(axis.stop) >= min_terms:
            return Band(axis, guard, region)
    return None


def _is_in_bounds(element: Load) -> bool:
    pairs = zip(element.indices, element.buffer.shape, strict=True)
    return all(within(subscript, ZERO, extent) is TRUE for subscript, extent in pairs)


def demand_for(member: Generic, group: Group, private: frozenset[Buffer]) -> Region:
    """A region outside which the rest of a group makes no use of a member's reduction."""
    results, demand = written([member]), Region()
    later = tuple(other.body for other in group[group.index(member) + 1 :])
    if not (member.serial and results <= private):
        return demand
    inner = {*(loop.index for loop in find(later, For)), *(a for m in group for a in m.serial)}
    for test in find(later, Apply):
        if test.op in ("lt", "le") and test.names.isdisjoint(inner):
            for needed, otherwise in (test, FALSE), (negate(test), TRUE):
                region = region_of(needed, member.parallel)
                if region and results.isdisjoint(loaded(_decided(later, test, otherwise))):
                    demand &= region
    return demand


def _decided(bodies: tuple[Body, ...], test: Expr, value: Expr) -> tuple[Body, ...]:
    """What is left of some statements once a test has a known value."""

    def rule(node: Node) -> Node | None:
        if isinstance(node, If) and isinstance(node.test, Const):
            return If(TRUE, node.then if node.test.value else node.otherwise)
        return value if node is test else None

    return transform(bodies, rule)


def guard_region(statement: Statement, axes: Collection[Index]) -> Region | None:
    """The region of some axes in which a statement runs, if it runs nowhere else."""
    if isinstance(statement, If) and not statement.otherwise:
        return region_of(statement.test, axes)
    return None
