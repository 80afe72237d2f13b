"""Folders: the peephole simplifications of `expr.apply`. Each gives None if it does not apply.

They use the prover in `bounds.py`, which is built on `expr.py`, so they register themselves there.
Importing `program.py` loads them.
"""

from __future__ import annotations

from functools import reduce

from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.types import Type


def _fold_bools(op: str, left: e.Expr, right: e.Expr) -> e.Expr | None:
    if op not in ("and", "or"):
        return None
    neutral = e.TRUE if op == "and" else e.FALSE
    for one, other in ((left, right), (right, left)):
        if isinstance(one, e.Const):
            return other if one is neutral else one
    return left if left is right else None


def _fold_indices(op: str, left: e.Expr, right: e.Expr) -> e.Expr | None:
    match op:
        case "add":
            return left + right
        case "sub":
            return left - right
        case "mul":
            return _multiply(left, right)
    if not (bounds.is_exact(left) and bounds.is_exact(right)):
        return None
    match op:
        case "floordiv" | "mod" if isinstance(right, e.Const) and right.value > 0:
            return _divide(op, left, int(right.value))
        case "mod" if -right.interval[0] <= left.interval[0] < 0 and bounds.is_exact(left + right):
            return (left + right) % right  # A remainder of naturals is one instruction.
        case "min" | "max":
            for low, high in ((left, right), (right, left)):
                if bounds.at_most(low, high):
                    return low if op == "min" else high
        case "lt" | "le":
            if bounds.at_most(left, right, gap=op == "lt"):
                return e.TRUE
            if bounds.at_most(right, left, gap=op == "le"):
                return e.FALSE
        case "eq" | "ne":
            if left is right or bounds.at_most(left, right, 1) or bounds.at_most(right, left, 1):
                return e.const((left is right) == (op == "eq"), Type.BOOL)
    return None


e.FOLDERS.update({Type.BOOL: _fold_bools, Type.INDEX: _fold_indices})


def _multiply(left: e.Expr, right: e.Expr) -> e.Expr | None:
    """Multiply out, so that `(i + 1) * S` and `S * i + S` meet."""
    (lefts, left_offset), (rights, right_offset) = e.terms_of(left), e.terms_of(right)
    if lefts and rights and len(lefts) * len(rights) * left.depth > e.MAX_PRODUCT_TERMS**2:
        return None
    parts = [(left, right_offset), *((term, factor * left_offset) for term, factor in rights)]
    for one, one_factor in lefts:
        for other, other_factor in rights:
            factors = sorted(e.factors_of(one) + e.factors_of(other), key=lambda term: term.digest)
            if len(factors) > e.MAX_PRODUCT_TERMS:
                return None
            term = reduce(lambda a, b: e.Apply("mul", (a, b), Type.INDEX), factors)
            parts.append((term, one_factor * other_factor))
    return e.linear(parts)


def _divide(op: str, value: e.Expr, divisor: int) -> e.Expr | None:
    """Take the multiples of `divisor` out: `(4 * i + j) // 4` is `i + j // 4`."""
    terms, offset = e.terms_of(value)
    whole = e.linear([(t, f // divisor) for t, f in terms if f % divisor == 0], offset // divisor)
    rest = value - whole * divisor
    for term, factor in e.terms_of(rest)[0]:
        step = e.known(term.step) or 1 if isinstance(term, e.Index) else 1
        if step > 1 and step * factor % divisor == 0:
            number = e.Apply("floordiv", (term, e.index(step)), Type.INDEX)
            whole, rest = whole + number * (step * factor // divisor), rest - term * factor
    if not bounds.is_exact(rest):
        return None
    low, high = rest.interval
    if low // divisor == high // divisor:
        return whole + low // divisor if op == "floordiv" else rest - low // divisor * divisor
    match op, rest:
        case "floordiv", e.Apply("floordiv", (top, e.Const(int(inner)))) if (
            0 < inner * divisor < 2**62
        ):
            return whole + top // (inner * divisor)
    part = e.Apply(op, (rest, e.index(divisor)), Type.INDEX)
    return whole + part if op == "floordiv" else part


def split_linear(value: e.Expr, atom: e.Expr) -> tuple[e.Expr | None, e.Expr]:
    """`a` and `b` such that the value is `a * atom + b`. `a` is None if it has a higher power."""
    parts = []
    for term, factor in e.terms_of(value)[0]:
        others = [other for other in e.factors_of(term) if other is not atom]
        power = len(e.factors_of(term)) - len(others)
        if power > 1:
            return None, value
        if power:
            parts.append((e.product(others), factor))
    scale = e.linear(parts)
    return scale, value - scale * atom
