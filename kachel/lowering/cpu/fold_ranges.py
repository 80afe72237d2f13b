"""Simplify arithmetic on data by its value ranges: casts from floats, checks and divisions."""

from __future__ import annotations

from collections.abc import Callable

from kachel.dialect.operations import as_cast, native
from kachel.ir import intervals
from kachel.ir.expr import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Expr,
    Param,
    apply,
    cast,
    cond,
    const,
    known,
)
from kachel.ir.kernel import Kernel, Load, Store, loaded, update_of
from kachel.ir.nodes import Node, find, transform
from kachel.ir.program import Body, Buffer
from kachel.ir.types import Type
from kachel.lowering.analysis.reordering import SLOT
from kachel.lowering.analysis.value_ranges import ValueRanges

_EXACT_IN_F32 = -(2**23), 2**23
"""The `f32` quotient of two such integers never rounds to the next whole number."""
_PACKED = {type.limits for type in (Type.U8, Type.I8, Type.U16, Type.I16)}
"""An integer is clamped to these for free, by the instruction that narrows it."""


def fold_ranges(kernel: Kernel) -> Kernel:
    """A cast from a float saturates, which takes seven instructions unless the float is bounded.

    Before:  z = min(max(saturate(v), 0), 9);  y = table[z if check(0 <= z < 10) else 0]
    After:   y = table[fptosi(min(v if v > 0 else 0.0, 9.0))]
    """
    if not any(map(_is_integer_data, find(kernel.body, Expr))):
        return kernel
    body = _transformed(kernel.body, as_cast)
    ranges = ValueRanges(body)
    updated = {store.buffer for store in find(body, Store) if update_of(store)}
    body = _transformed(body, lambda node: _folded(node, ranges, updated))
    return kernel.with_body(_transformed(body, lambda node: _cheap_cast(node, ranges)))


def _transformed(body: Body, rule: Callable[[Node], Node | None]) -> Body:
    """Functions of parameters alone stay as they are, since the arguments' shapes hold them."""
    return transform(
        body, lambda n: None if all(isinstance(p, Param) for p in n.names) else rule(n)
    )


def _is_integer_data(value: Expr) -> bool:
    is_cast = isinstance(value, Apply) and value.op == "arith.fptosi"
    return is_cast or (isinstance(value, Load) and value.type.is_integer)


def _folded(node: Node, ranges: ValueRanges, updated: set[Buffer]) -> Expr | None:
    if not isinstance(node, Apply) or not all(arg.type.is_integer for arg in node.args):
        return None
    spans = list(map(ranges, node.args))
    match node:
        case Apply("add" | "min" | "max", (Load(buffer), _)) if buffer in updated:
            pass  # It may be the step of a reduction, which must stay one.
        case Apply("min" | "max") if [x.name.endswith(SLOT) for x in loaded(node)] == [True]:
            pass  # It leaves all loops, and proves that a masked read is in range.
        case Apply("lt" | "le" as op):
            (least, most), (low, high), gap = *spans, op == "lt"
            return TRUE if most + gap <= low else FALSE if least + gap > high else None
        case Apply("eq" | "ne" as op) if spans[0][1] < spans[1][0] or spans[1][1] < spans[0][0]:
            return const(op == "ne", Type.BOOL)
        case Apply("min" | "max" as op, (left, right)):
            for low, high in (0, 1), (1, 0):
                if spans[low][1] <= spans[high][0]:
                    return node.args[low if op == "min" else high]
            return _clamped_as_float(op, left, right) or _clamped_as_float(op, right, left)
        case Apply("add" | "sub", (value, Const(0))):
            return value
        case Apply("cast", (Apply("add" | "sub" as op, (value, Const() as step)),), Type.INDEX):
            # Neighbouring elements then differ by a constant, however the subscript is computed.
            exact = intervals.apply(op, ranges(value), ranges(step))
            if exact and intervals.contains(value.type.limits, exact):
                return apply(op, cast(value, Type.INDEX), cast(step, Type.INDEX))
        case Apply("floordiv" | "mod" | "arith.divsi" | "arith.remsi" as op, (top, bottom), type):
            if type is Type.INDEX or spans[0][0] < 0 or spans[1][0] <= 0:
                return None
            are_small = all(intervals.contains(_EXACT_IN_F32, span) for span in spans)
            if "div" in op and are_small and known(bottom) is None:
                return cast(apply("div", cast(top, Type.F32), cast(bottom, Type.F32)), type)
            return apply("udiv" if "div" in op else "umod", top, bottom)
    return None


def _clamped_as_float(op: str, value: Expr, bound: Expr) -> Expr | None:
    """Clamp a float before its cast rather than after, if that leaves the 0 of a NaN as it is."""
    limit = known(bound)
    if limit is None or (limit < 0 if op == "min" else limit > 0):
        return None
    match value:
        case Apply("cast", (inner,), type) if intervals.contains(_EXACT_IN_F32, (limit, limit)):
            if inner.type in (Type.F32, Type.F64):
                return cast(apply(op, inner, const(limit, inner.type)), type)
            if inner.type is Type.I32 and type.bytes > inner.type.bytes:
                clamped = _clamped_as_float(op, inner, bound)
                return clamped and cast(clamped, type)
    return None


def _cheap_cast(node: Node, ranges: ValueRanges) -> Expr | None:
    """The machine's conversion, after only those clamps that the float's range calls for."""
    if not (isinstance(node, Apply) and node.op == "cast" and node.type.is_integer):
        return None
    if (value := node.args[0]).type not in (Type.F32, Type.F64):
        return None
    (low, high, _), (least, most) = ranges.floats(value), node.type.limits
    saturates = node.type is Type.I32 and high >= 2**31
    if node.type.is_narrow_integer or node.type is Type.I32:
        low, high = (min(max(end, least), most + saturates) for end in (low, high))
    if not least <= low <= high <= most + saturates or low > most:
        return None
    while isinstance(value, Apply) and value.op in ("min", "max"):
        others = [arg for arg in value.args if not isinstance(arg, Const) or arg.value != arg.value]
        if len(others) != 1:
            break
        (value,) = others
    given, result = ranges.floats(value), value
    # LLVM would make a comparison and a mask of a maximum with zero.
    floor, ceiling = const(low or -0.5, value.type), const(high, value.type)
    is_bounded = given.low > -(2**31) and high < given.high < 2**31
    if is_bounded and (low, high) in _PACKED and not (given.may_be_nan and low):
        result = cond(apply("lt", floor, value), value, floor) if given.may_be_nan else value
        whole = native("arith.fptosi", result, type=Type.I32)
        whole = apply("max", whole, const(low, Type.I32))
        return cast(apply("min", whole, const(high, Type.I32)), node.type)
    drops_nan = given.may_be_nan and abs(low) < 1
    if given.low < low or drops_nan:
        result = cond(apply("lt", floor, result), result, floor)
    if given.high > high and not saturates:
        result = cond(apply("lt", result, ceiling), result, ceiling)
    if given.may_be_nan and not drops_nan:
        result = cond(apply("eq", value, value), result, const(0, value.type))
    type = Type.I32 if saturates or -(2**31) <= low <= high < 2**31 else Type.I64
    whole = native("arith.fptosi", result, type=type)
    if saturates:
        return cond(apply("le", ceiling, result), const(most, type), whole)
    return cast(whole, node.type)
