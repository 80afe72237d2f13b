"""Each scalar operation in MLIR's terms: an op with the same meaning, or a recipe for one.

An `Apply` whose `op` has a dot in it is that MLIR op, with MLIR's meaning. Recipes end in those.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from kachel.ir.expr import (
    Apply,
    Cond,
    Const,
    Expr,
    all_of,
    apply,
    cast,
    cond,
    const,
    known,
    span_of,
)
from kachel.ir.scalars import FUNCTIONS
from kachel.ir.types import Type

_ON_FLOATS = {
    **{op: f"arith.{op}f" for op in ("add", "sub", "mul", "div", "neg")},
    **{op: f"math.{op}" for op in (*FUNCTIONS, "fma")},
    **{op: f"arith.cmpf o{op}," for op in ("lt", "le", "eq")},
    "ne": "arith.cmpf une,",
    "min": "arith.minimumf",
    "max": "arith.maximumf",
    "abs": "math.absf",
    "pow": "math.powf",
    "round": "math.roundeven",
}
_ON_INTEGERS = {
    **{op: f"arith.{op}i" for op in ("add", "sub", "mul", "and", "or", "xor")},
    **{op: f"arith.cmpi {op}," for op in ("eq", "ne")},
    **{op: f"arith.cmpi s{op}," for op in ("lt", "le")},
    **{op: f"arith.{op}si" for op in ("min", "max")},
    **{f"u{op}": f"arith.{op}ui" for op in ("min", "max", "div")},
    "umod": "arith.remui",
    "popcount": "math.ctpop",
    "clz": "math.ctlz",
}
_ON_NATURALS = {"floordiv": "arith.divui", "mod": "arith.remui"}
_CASTS: tuple[str, ...] = ("extsi", "extui", "trunci", "index_cast", "index_castui")
_CASTS += ("sitofp", "uitofp", "extf", "truncf")

MEANINGS = {
    **{name: op for names in (_ON_FLOATS, _ON_INTEGERS) for op, name in names.items()},
    **{f"arith.{name}": "cast" for name in _CASTS},
    "arith.bitcast": "bitcast",
}
CONVERSIONS = frozenset({*(f"arith.{name}" for name in _CASTS), "arith.bitcast", "arith.fptosi"})
"""The ops that are written with both their types."""


def type_name(type: Type) -> str:
    return "i1" if type is Type.BOOL else type.value


def literal(value: Const) -> str:
    """A constant as MLIR parses it."""
    if value.type is Type.BOOL:
        return "true" if value.value else "false"
    if not value.type.is_float:
        return str(value.value)
    if math.isfinite(value.value):
        digits, e, exponent = repr(value.value).partition("e")
        return digits + ("" if "." in digits else ".0") + e + exponent
    code = {Type.F16: ">e", Type.F64: ">d"}.get(value.type, ">f")
    return "0x" + struct.pack(code, value.value)[: value.type.bytes].hex().upper()


def spelling(node: Apply) -> str | Expr:
    """The name of the MLIR op, with its predicate if it has one, or an equal expression."""
    op, type = node.op, node.args[0].type
    if "." in op:
        return op
    if op == "cast":
        return _cast(node.args[0], node.type)
    if op == "bitcast":
        return "arith.bitcast"
    if type.is_float:
        return _ON_FLOATS.get(op) or _divide_floats(op, *node.args)
    if type is Type.BOOL and op in ("lt", "le", "min", "max"):
        return cast(apply(op, *(cast(arg, Type.I32) for arg in node.args)), node.type)
    if op in _ON_NATURALS:
        naturals = all(span_of(arg)[0] >= 0 for arg in node.args)
        return _ON_NATURALS[op] if naturals else _divide_integers(op, *node.args)
    return _ON_INTEGERS.get(op) or _integer_recipe(op, *node.args)


def native(name: str, *args: Expr, type: Type | None = None) -> Expr:
    return Apply(name, args, type or args[0].type)


def _integer_recipe(op: str, value: Expr, count: Expr | None = None) -> Expr:
    zero = const(0, value.type)
    if count is None:
        negated = native("arith.subi", zero, value)
        return negated if op == "neg" else native("arith.maxsi", value, negated)
    most = const(8 * value.type.bytes - 1, value.type)
    in_range = all_of([apply("le", zero, count), apply("le", count, most)])
    if op == "shr":
        return native("arith.shrsi", value, cond(in_range, count, most))
    shifted = native("arith.shli" if op == "shl" else "arith.shrui", value, count)
    return cond(in_range, shifted, zero)


def _divide_integers(op: str, top: Expr, bottom: Expr) -> Expr:
    """Division that floors. The machine's truncates, and traps on the least integer over -1."""
    zero, one, minus_one = (const(value, top.type) for value in (0, 1, -1))
    divisor = known(bottom) or 0
    if divisor > 0 and divisor.bit_count() == 1:
        if op == "mod":
            return apply("and", top, const(divisor - 1, top.type))
        return native("arith.shrsi", top, const(divisor.bit_length() - 1, top.type))
    if span_of(bottom)[0] > 0:  # For a negative `top`, the quotient is `~(~top // bottom)`.
        sign = _sign(top)
        whole = apply("xor", native("arith.divui", apply("xor", top, sign), bottom), sign)
        rest = native("arith.subi", top, native("arith.muli", whole, bottom))
        return rest if op == "mod" else whole
    negates = apply("eq", bottom, minus_one)
    safe = cond(negates, one, bottom)
    rest = native("arith.remsi", top, safe)
    too_high = all_of([apply("ne", rest, zero), apply("lt", apply("xor", rest, safe), zero)])
    if op == "mod":
        return apply("add", rest, cond(too_high, safe, zero))
    floored = apply("sub", native("arith.divsi", top, safe), cond(too_high, one, zero))
    return cond(negates, apply("neg", top), floored)


def _sign(value: Expr) -> Expr:
    return native("arith.shrsi", value, const(8 * value.type.bytes - 1, value.type))


def as_division(op: str, operands: Sequence[Expr]) -> Expr | None:
    """Recover a `//` or a `%` by a positive divisor, from the last operation of its recipe."""
    match op, operands:
        case "xor", (Apply("udiv" | "floordiv", (Apply("xor", (top, sign)), bottom)), last):
            if last is sign is _sign(top) and span_of(bottom)[0] > 0:
                return apply("floordiv", top, bottom)
        case "sub", (top, multiple) if not top.type.is_float:
            near = (inner for part in multiple.children for inner in (part, *part.children))
            for bottom in (x.args[1] for x in near if isinstance(x, Apply) and x.op == "floordiv"):
                is_positive = bottom.type is top.type and span_of(bottom)[0] > 0
                if is_positive and multiple is apply("mul", apply("floordiv", top, bottom), bottom):
                    return apply("mod", top, bottom)
    return None


def _divide_floats(op: str, top: Expr, bottom: Expr) -> Expr:
    """`//` and `%` as NumPy defines them, from the exact remainder."""
    zero, one = const(0, top.type), const(1, top.type)
    rest = native("arith.remf", top, bottom)
    signs_differ = apply("ne", apply("lt", rest, zero), apply("lt", bottom, zero))
    too_high = all_of([apply("ne", rest, zero), signs_differ])
    if op == "mod":
        return apply("copysign", cond(too_high, apply("add", rest, bottom), rest), bottom)
    whole = apply("round", apply("div", apply("sub", top, rest), bottom))
    floored = cond(too_high, apply("sub", whole, one), whole)
    ratio = apply("div", top, bottom)
    return cond(apply("eq", bottom, zero), ratio, apply("copysign", floored, ratio))


def _cast(value: Expr, to: Type) -> str | Expr:
    source = value.type
    unsigned = source is Type.BOOL
    if to is Type.BOOL:
        wide = cast(value, source.wide)
        return apply("ne", wide, const(0, wide.type))
    if source.is_float and not to.is_float:
        return _saturate(cast(value, source.wide), to)
    if source.is_float:
        if source.bytes == to.bytes:
            return Apply("cast", (cast(value, Type.F32),), to)
        return "arith.extf" if source.bytes < to.bytes else "arith.truncf"
    if to.is_float:
        if to.wide is not to:
            return Apply("cast", (cast(value, Type.F64),), to)
        if source is Type.INDEX:
            small = max(map(abs, span_of(value))) < 2**31
            return Apply("cast", (cast(value, Type.I32 if small else Type.I64),), to)
        return "arith.uitofp" if unsigned else "arith.sitofp"
    if Type.INDEX in (source, to):
        return "arith.index_castui" if unsigned else "arith.index_cast"
    if unsigned:
        return "arith.extui"
    return "arith.extsi" if source.bytes < to.bytes else "arith.trunci"


def _saturate(value: Expr, to: Type) -> Expr:
    least, greatest = to.limits
    low, high = const(least, value.type), const(greatest + 1, value.type)
    whole = native("arith.fptosi", value, type=Type.I64 if to is Type.INDEX else to)
    below = cond(apply("eq", value, value), const(least, to), const(0, to))
    inside = cond(apply("le", low, value), cast(whole, to), below)
    return cond(apply("le", high, value), const(greatest, to), inside)


def as_cast(node: object) -> Apply | None:
    """Recover a cast from a float, which the `tile` stage spells out with its saturation."""
    match node:
        case Cond(Apply("le", (Const(), real))) if real.type.is_float and node.type.is_integer:
            whole = Apply("cast", (real,), node.type)
            return whole if node is spelling(whole) else None
    return None
