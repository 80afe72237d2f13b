"""Linearise several axes into one, in the order that coalesces a warp's accesses."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from kachel.ir.affine import affine
from kachel.ir.expr import Expr, Index, digits, maximum, product
from kachel.ir.kernel import Generic, Kind, accesses, address
from kachel.ir.program import Statement
from kachel.lowering.analysis.operands import Access


def points_of(axes: Iterable[Index]) -> Expr:
    return product(maximum(axis.count, 0) for axis in axes)


def values_at(number: Expr, axes: Sequence[Index]) -> dict[Index, Expr]:
    """The value of each axis at the point with this number. The last axis moves fastest."""
    places = digits(number, [maximum(axis.count, 1) for axis in axes])
    return {axis: place * axis.step for axis, place in zip(axes, places, strict=False)}


def at_each_point(axes: Sequence[Index], *body: Statement, line: int = 0) -> Generic:
    return Generic(tuple(axes), (Kind.PARALLEL,) * len(axes), body, line)


def movements(tree: Any, axes: Sequence[Index]) -> list[Access]:
    """The strides along these axes of each access in some code that depends on them."""
    elements = (element for element in accesses(tree) if not element.buffer.values)
    found = (Access.of(element, tuple(axes), {}) for element in elements)
    return [_with_runs(access) for access in found if access.steps]


def _with_runs(access: Access) -> Access:
    """If an axis selects a row through data and also steps along it, assume a stride of 1."""
    linear = affine(address(access.element), list(access.steps)).steps
    runs = {
        axis: 1 for axis, step in access.steps.items() if step is None and linear.get(axis) == 1
    }
    return replace(access, steps=runs | access.steps | runs) if runs else access


def spread(access: Access, axis: Index, transaction: int) -> float:
    """The memory transactions for each lane, from 0 to 1, if a warp's lanes go along an axis."""
    step = access.step(axis)
    return 1 if step is None else min(1, abs(step) * access.buffer.type.bytes / transaction)


def by_stride(axes: Iterable[Index], moving: Sequence[Access], transaction: int) -> list[Index]:
    """Outermost first. The last needs the fewest transactions."""

    def key(axis: Index) -> tuple[float, float]:
        shortest = min((access.stride(axis) for access in moving), default=math.inf)
        return sum(spread(access, axis, transaction) for access in moving), shortest

    return sorted(axes, key=key, reverse=True)


def power_of_two(most: int) -> int:
    """The largest up to `most`, or 1."""
    return 1 << max(1, most).bit_length() - 1
