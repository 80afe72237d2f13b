"""Masks over the columns of a row: their tests in one form, and what they rule out."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from functools import cache, lru_cache, reduce

from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.bounds import extremes
from kachel.ir.expr import Apply, Cond, Const, Expr, Index
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.presburger import strip_locations
from kachel.ir.program import Reduce
from kachel.ir.types import Type
from kachel.lowering.analysis.regions import slacks_of
from kachel.lowering.emit.hoisting import cannot_fail
from kachel.lowering.emit.reductions import has_loops

Mask = dict[Expr, Expr]
"""A conjunction. Its tests are in the order of their evaluation, each under its canonical form."""

_FAR = 2**58


def is_small(value: Expr) -> bool:
    """Whether a few such indices can be added without wrapping."""
    return max(map(abs, value.interval)) < _FAR


def mask_of(test: Expr, *, is_negated: bool = False) -> Mask:
    """Each comparison of indices becomes `0 <= slack`."""
    match test, is_negated:
        case Apply("xor", (inner, e.TRUE)), _:
            return mask_of(inner, is_negated=not is_negated)
        case (Apply("and", (left, right)) | Cond(left, right, e.FALSE), False) | (
            Apply("or", (left, right)) | Cond(left, e.TRUE, right),
            True,
        ):
            return mask_of(left, is_negated=is_negated) | mask_of(right, is_negated=is_negated)
        case Apply("lt" | "le" as op, sides), _ if sides[0].type in (Type.INDEX, Type.I64):
            indices = list(map(_as_index, sides))
            if any(map(is_small, indices)):  # Then clamping the other side changes nothing.
                near = (e.minimum(e.maximum(side, -2 * _FAR), 2 * _FAR) for side in indices)
                test = e.apply(op, *near)
    test = e.negate(test) if is_negated else test
    slacks = list(slacks_of(test))
    tests = [e.apply("le", e.ZERO, slack) for slack in slacks if slack]
    kept = tests if len(tests) == len(slacks) else [test]
    return {strip_locations(each): each for each in kept if each is not e.TRUE}


@lru_cache(maxsize=256)
def _as_index(value: Expr) -> Expr:
    """The same arithmetic on indices, whose terms can be told apart."""
    match value:
        case Apply("add" | "sub" | "mul" | "neg" | "min" | "max" as op, operands, Type.I64):
            return e.apply(op, *map(_as_index, operands))
    return e.cast(value, Type.INDEX)


def holds(tests: Iterable[Expr]) -> Expr:
    """Each test is evaluated only where those before it hold."""
    return reduce(lambda so_far, test: e.cond(so_far, test, e.FALSE), [e.TRUE, *tests])


def assuming(value: Expr, mask: Mask) -> Expr:
    """Without the choices that a mask decides."""

    def rule(node: Node) -> Node | None:
        if isinstance(node, Cond):
            for arm, is_negated in (node.then, False), (node.otherwise, True):
                if mask_of(node.test, is_negated=is_negated).keys() <= mask.keys():
                    return rewrite(arm, rule)
        return node if node.is_name else None

    return rewrite(value, rule)


def only_if(value: Expr, other: float) -> tuple[Mask, Expr] | None:
    """The mask and the arm of a choice between something and the constant `other`."""
    if isinstance(value, Cond):
        if value.otherwise is e.const(other, value.type):
            return mask_of(value.test), value.then
        if value.then is e.const(other, value.type):
            return mask_of(value.test, is_negated=True), value.otherwise
    return None


def positive_multiple(value: Expr) -> tuple[Expr, float] | None:
    """The operand that a value is a multiple of, and the constant, if that is positive."""
    match value:
        case Apply("mul", (Const(by), rest) | (rest, Const(by))) if 0 < by < math.inf:
            return rest, by
        case Apply("div", (rest, Const(by))) if 0 < by < math.inf:
            return rest, 1 / by
    return None


def score_mask(score: Expr) -> tuple[Mask, list[Expr]]:
    """A mask outside which a score is `-inf`, provided that the values listed are below `inf`."""
    if choice := only_if(score, -math.inf):
        mask, others = score_mask(choice[1])
        return choice[0] | mask, others
    if multiple := positive_multiple(score):
        return score_mask(multiple[0])
    match score:
        case Apply("cast", (inner,)) if inner.type.is_float and score.type is not Type.F8E4M3:
            return score_mask(inner)
        case Apply("add" | "sub" as op, (left, right)):
            mask = score_mask(left)[0] | (score_mask(right)[0] if op == "add" else {})
            if op == "add" or not _has_infinity(right):
                return mask, [score] if mask else []
    return {}, []


def _has_infinity(value: Expr) -> bool:
    return any(math.isinf(number.value) for number in find(value, Const))


def column_range(
    tests: Iterable[Expr], column: Index, rows: Collection[Index]
) -> tuple[Expr, Expr, list[Expr]]:
    """A start and a stop outside which the tests hold in no row, and the tests that gave them."""
    start: Expr = e.ZERO
    stop, used = column.stop, list[Expr]()
    for test in tests:
        match test:
            case Apply("le", (e.ZERO, slack)) if slack.type is Type.INDEX and is_small(slack // 8):
                form = affine(slack, [column])
                if (step := form.step(column)) and (ends := extremes(form.base, rows)):
                    if step > 0:
                        start = e.maximum(start, -(ends[1] // step))
                    else:
                        stop = e.minimum(stop, ends[1] // -step + 1)
                    used.append(test)
    return start, stop, used


def is_total(value: Expr) -> bool:
    """Whether it can be evaluated anywhere without a fault."""
    return cannot_fail(Reduce("add", (), value))


def magnitude(value: Expr, axes: Collection[Index], rows: Collection[Index], column: Index) -> Expr:
    """A bound on `abs(value)` over all `axes`, with a mask's `-inf` counting as 0.

    It is finite only if the value is, and is built from the largest element of each operand, so
    it costs far less than computing the value at every row and column.
    """
    inner = [axis for total in find(value, Reduce) for axis in total.axes]
    variables = [*axes, *inner]
    is_box = all(axis.stop.names.isdisjoint(variables) for axis in variables)

    @cache
    def bound(part: Expr) -> Expr:
        if part is e.const(-math.inf, part.type):
            return e.const(0, part.type)
        is_matrix = column in part.names and not part.names.isdisjoint(rows)
        match part if is_matrix or has_loops(part) or _has_infinity(part) else None:
            case Apply("add" | "sub" | "mul" as op, operands):
                return e.apply("mul" if op == "mul" else "add", *map(bound, operands))
            case Apply("div", (top, divisor)) if divisor.names.isdisjoint(variables):
                return e.apply("div", bound(top), e.apply("abs", divisor))
            case Apply("neg" | "abs" | "tanh" | "cast", (operand,)) if operand.type.is_float:
                return e.cast(bound(operand), part.type)
            case Cond(_, then, otherwise):
                return e.apply("max", bound(then), bound(otherwise))
            case Reduce("add", depth, term):  # Twice, to cover its roundings.
                count = e.product(e.maximum(axis.stop, 0) for axis in depth) * 2
                return e.apply("mul", bound(term), e.cast(count, part.type))
        if has_loops(part) or not (is_box and is_total(part)):
            return e.const(math.inf, part.type)
        own = tuple(dict.fromkeys(axis for axis in variables if axis in part.names))
        size = e.apply("abs", e.cast(part, part.type.wide))
        largest = e.apply("max", Reduce("max", own, size), e.const(0, size.type)) if own else size
        return e.cast(largest, part.type)

    return bound(value)


def common(masks: Iterable[Mask]) -> Iterator[Expr]:
    """The tests that are in every mask, and that can be evaluated anywhere."""
    first, *others = masks
    shared = (test for key, test in first.items() if all(key in other for other in others))
    return (test for test in shared if is_total(test) and not has_loops(test))
