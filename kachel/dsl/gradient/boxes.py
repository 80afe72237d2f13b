"""Rectangular hulls of iteration spaces whose ranges depend on each other."""

from __future__ import annotations

from collections.abc import Sequence

from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.bounds import extremes
from kachel.ir.expr import Apply, Expr, Index


def longest(axis: Index, others: Sequence[Index]) -> Expr | None:
    """The most values that an axis takes, whatever the others are.

    None if they pick its range through data, or clamp it: the hull of a band is far too large.
    """
    if axis.stop.names.isdisjoint(others):
        return axis.stop
    stop = axis.stop
    for term, factor in e.terms_of(stop)[0]:
        if isinstance(term, Apply) and term.op == "max" and factor == 1:
            # The checker keeps a length from being negative as `max(stop, start) - start`.
            stop = stop - term + term.args[0] if stop - term + term.args[1] is e.ZERO else stop
    moving = [other for other in others if other is not axis]
    if affine(stop, moving).irregular or any(
        longest(x, moving) is None for x in moving if x in stop.names
    ):
        return None
    ends = extremes(stop, moving, trusting=True)
    return ends and ends[1]
