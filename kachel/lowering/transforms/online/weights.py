"""Recognises a sum that is weighted by exponentials relative to a row's maximum.

`exp(s - top)` is `exp(s - m) * exp(m - top)` for any `m`. So the terms can be summed relative to
the maximum so far, and whatever needs the whole row can be applied to their sum at the end.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from kachel.ir import expr as e
from kachel.ir.expr import Apply, Expr, Param
from kachel.ir.nodes import replaced, substitute
from kachel.ir.program import Read, Reduce
from kachel.ir.types import Type
from kachel.lowering.transforms.online.masks import (
    Mask,
    assuming,
    holds,
    only_if,
    positive_multiple,
)
from kachel.lowering.transforms.online.rows import (
    EXPONENTIALS,
    Fold,
    Rows,
    UnsuitedError,
    canonical,
)


@dataclass(frozen=True)
class Exponential:
    """`function(rate * (score - m))`, where `peak` is the maximum of the scores."""

    peak: Read
    function: str
    rate: float

    @property
    def name(self) -> Param:
        """It stands for the weight of a term."""
        return Param(f"weight.{self.peak.buffer.name}.{self.function}.{self.rate}", self.peak.type)

    def of(self, score: Expr, reference: Expr) -> Expr:
        gap = e.apply("sub", score, reference)
        scaled = gap if self.rate == 1 else e.apply("mul", gap, e.const(self.rate, gap.type))
        return e.apply(self.function, scaled)


@dataclass(frozen=True)
class Weighted:
    exponential: Exponential
    inside: Expr
    """The term, with `exponential.name` as its weight and without the late factors."""
    correction: Expr
    """The exponential as it was written, with `exponential.name` in the place of the score."""
    outside: Expr
    """The result, from the placeholders `corrected` and `uncorrected` for the sum of the terms."""
    mask: Mask
    """Outside it, the weight is 0."""


def corrected(type: Type) -> Param:
    return Param("corrected.", type)


def uncorrected(type: Type) -> Param:
    return Param("uncorrected.", type)


def weighted(fold: Fold, state: Rows) -> Weighted:
    """Raises `UnsuitedError` unless the term is linear in one such exponential."""
    type, column = fold.term.type, state.column

    def guarded(found: Weighted, mask: Mask) -> Expr:
        """A row with no term gets no late factor, which would be NaN."""
        peak = found.exponential.peak
        test = holds(mask.values())
        if not test.names.isdisjoint(fold.extra) or state.is_late(test):
            raise UnsuitedError
        has_terms = (
            Reduce("or", (column,), e.TRUE, test) if mask else e.apply("lt", e.ZERO, column.stop)
        )
        is_live = e.cond(
            e.apply("lt", e.apply("abs", peak), e.const(math.inf, peak.type)), e.TRUE, has_terms
        )
        return e.cond(is_live, found.outside, uncorrected(type))

    def factored(term: Expr, mask: Mask) -> Weighted:
        if choice := only_if(term, 0):
            found = factored(assuming(choice[1], mask | choice[0]), mask | choice[0])
            test = holds(choice[0].values())
            inside = e.cond(test, found.inside, e.const(0, term.type))
            return replace(found, inside=inside, outside=guarded(found, mask | choice[0]))
        match term:
            case Apply(op) if op in EXPONENTIALS:
                return _exponential(term, mask, state, type)
            case Apply("neg" | "cast" as op, (operand,)) if _keeps_scale(term):
                found = factored(operand, mask)
                if term.type is Type.F16 and not isinstance(found.inside, Param):
                    raise UnsuitedError  # Without a late divisor, it might overflow.
                return replace(found, inside=term.remake(op, (found.inside,), term.type))
            case Apply("mul" | "div" as op, (left, right)):
                is_swapped = op == "mul" and column in right.names and state.is_late(right)
                own, other = (right, left) if is_swapped else (left, right)
                found = factored(own, mask)
                if not state.is_late(other):
                    operands = (other, found.inside) if is_swapped else (found.inside, other)
                    return replace(found, inside=e.apply(op, *operands))
                if column not in other.names:
                    return replace(found, outside=e.apply(op, found.outside, e.cast(other, type)))
        raise UnsuitedError

    if fold.op != "add":
        raise UnsuitedError
    found = factored(fold.term, fold.mask)
    return replace(found, outside=guarded(found, fold.mask))


def _keeps_scale(term: Apply) -> bool:
    types = term.type, term.args[0].type
    return all(type.is_float and type.bytes > 1 for type in types)


def _exponential(power: Apply, mask: Mask, state: Rows, type: Type) -> Weighted:
    score, rate, offsets = power.args[0], 1.0, []
    while state.is_late(score):
        match score:
            case Apply("add" | "sub", (rest, offset)) if state.column not in offset.names:
                offsets.append(offset)
            case Apply("add", (offset, rest)) if state.column not in offset.names:
                offsets.append(offset)
            case _ if multiple := positive_multiple(score):
                rest, rate = multiple[0], rate * multiple[1]
            case _:
                raise UnsuitedError
        score = rest
    for peak, fold in state.folds.items():
        if fold.op != "max" or fold.extra or not fold.mask.keys() <= mask.keys():
            continue
        # Relative to a score that is not summed, all those that are could underflow.
        is_safe = offsets == [peak] or fold.mask.keys() == mask.keys()
        if is_safe and canonical(assuming(fold.term, mask)) is canonical(score):
            exponential = Exponential(peak, power.op, rate)
            correction = replaced(power, score, exponential.name)
            return Weighted(exponential, exponential.name, correction, corrected(type), mask)
    raise UnsuitedError


def kept_factors(found: Weighted) -> Expr:
    """What a weight of 0 multiplies."""
    name = found.exponential.name
    return substitute(found.inside, {name: e.const(1, name.type)})
