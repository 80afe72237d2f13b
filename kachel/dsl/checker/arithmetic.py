"""Type promotion, and the IR that each operator builds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from kachel.dsl.checker.hypot import square
from kachel.dsl.checker.values import BOOL, DATA, FLOAT, INT, POSITION, DType, Entity, Scalar, weak
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir import intervals, scalars
from kachel.ir.expr import span_of
from kachel.ir.program import NonZero, Reduce, guarded_extreme
from kachel.ir.types import Type

OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "div", "//": "floordiv", "%": "mod", "**": "pow",
    "&": "and", "|": "or", "^": "xor", "<<": "shl", ">>": "shr",
}  # fmt: skip
ON_BOOLS = {"and": "and", "or": "or", "xor": "xor", "max": "or", "min": "and"}
_ON_BITS = ("and", "or", "xor", "shl", "shr")
_COMPARISONS = {"<": "lt", "<=": "le", ">": "lt", ">=": "le", "==": "eq", "!=": "ne"}
_SIGNED = (Type.I8, Type.I16, Type.I32, Type.I64)
_MAX_FLOAT_FACTORS = 4  # More would lose over 2 ulps.


def promote(left: DType, right: DType, where: Where) -> DType:
    """The type to which both operands are converted."""
    if left == right:
        return left
    low, high = sorted([INT if kind == BOOL else kind for kind in (left, right)], key=_order)
    if not low.is_weak:
        if low.type.is_float != high.type.is_float:
            real = low if low.type.is_float else high
            message = f"cannot mix {left} and {right}: convert the integer with {real}(...)"
            raise CompileError.at(where, message)
        return DType(Type.I64) if (low.type, high.type) == (Type.I32, Type.U32) else high
    if high.type.is_float:
        return high
    if low == FLOAT:
        return FLOAT
    if (high.type.bytes == 8 and not high.is_weak) or low == high:
        return high
    return POSITION if POSITION in (low, high) else DATA


def exact(kind: DType) -> DType:
    """The type of a sum or a product of any number of terms."""
    return DATA if kind.type in (Type.I32, Type.U32) else numeric(kind)


def _order(kind: DType) -> tuple[int, int, bool]:
    return kind.strength, kind.type.bytes, kind.type.is_unsigned


def common(values: Sequence[Scalar], where: Where) -> DType:
    kinds = sorted([value.kind for value in values], key=_order, reverse=True)
    return reduce(lambda left, right: promote(left, right, where), kinds)


def numeric(kind: DType) -> DType:
    """A bool counts as a weak integer."""
    return INT if kind == BOOL else kind


def real(kind: DType) -> DType:
    return kind if kind.type.is_float else FLOAT


def convert(value: e.Expr, type: Type) -> e.Expr:
    """A cast, sunk into the arms of `1 if c else 0` so that the select is not 64 bits wide."""
    if isinstance(value, e.Cond) and not guarded_extreme(value):
        arms = value.then, value.otherwise
        if any(isinstance(arm, e.Const) for arm in arms):
            return e.cond(value.test, *(convert(arm, type) for arm in arms))
    return e.cast(value, type)


def operate(op: str, kind: DType, *operands: Scalar) -> Scalar:
    return Scalar(e.apply(op, *[convert(x.expr, kind.type) for x in operands]), kind.strength)


def assignable(value: Scalar, target: DType, what: str, where: Where) -> e.Expr:
    """A value in the type of a target. Only a cast turns one kind of number into another."""
    source = value.kind
    if target == BOOL:
        is_allowed = source == BOOL or value.expr in (e.ZERO, e.ONE)
    elif target.type.is_float:
        is_allowed = source.type.is_float or numeric(source).is_weak or target.is_weak
    else:
        is_allowed = not source.type.is_float
    if not is_allowed:
        message = f"{what} is {target}, but this is {value.declared}: convert it with {target}(...)"
        raise CompileError.at(where, message)
    return convert(value.expr, target.type)


def literal(value: float, where: Where) -> Scalar:
    """A number in the source. An integer that only a `u64` can hold is one."""
    if not isinstance(value, int) or intervals.contains(Type.I64.limits, (value, value)):
        return weak(value)
    if not intervals.contains(Type.U64.limits, (value, value)):
        raise CompileError.at(where, "this integer does not fit in 64 bits")
    return Scalar(e.const(value, Type.U64))


def truth(value: Scalar) -> e.Expr:
    if value.kind == BOOL:
        return value.expr
    return e.apply("ne", value.expr, e.const(0, value.expr.type))


def unary(sign: str, operand: Scalar, where: Where) -> Scalar:
    if sign == "not" or (sign == "~" and operand.kind == BOOL):
        return Scalar(e.negate(truth(operand)))
    if sign == "~":
        ones = Scalar(e.const(-1, operand.kind.type)) if operand.kind.type.is_unsigned else weak(-1)
        return binary("xor", operand, ones, where)
    kind = numeric(operand.kind)
    if sign == "+":
        return Scalar(convert(operand.expr, kind.type), kind.strength)
    return operate("neg", kind, operand)


def operator(
    sign: str, left: Scalar, right: Scalar, fresh: Callable[[str], str], where: Where
) -> Scalar:
    """One of `OPERATORS`. `fresh` names the loop of an integer power."""
    if sign == "**":
        return _power(left, right, fresh("factor"), where)
    return binary(OPERATORS[sign], left, right, where)


def binary(op: str, left: Scalar, right: Scalar, where: Where) -> Scalar:
    """One of `OPERATORS` other than a power, or min or max."""
    if op in ("shl", "shr") and right.kind.type is Type.U64:  # A count makes nothing unsigned.
        right = Scalar(e.cast(right.expr, DATA.type), DATA.strength)
    kind = promote(left.kind, right.kind, where)
    if kind == BOOL and op in ON_BOOLS:
        return operate(ON_BOOLS[op], kind, left, right)
    kind = real(kind) if op == "div" else numeric(kind)
    require_bits(op, kind, where)
    if op in ("floordiv", "mod") and not kind.type.is_float:
        right = Scalar(divisor(convert(right.expr, kind.type), where), kind.strength)
    return operate(op, kind, left, right)


def divisor(value: e.Expr, where: Where) -> e.Expr:
    return value if e.known(value) else NonZero(value, where)


def require_bits(op: str, kind: DType, where: Where) -> None:
    if op in _ON_BITS and kind.type.is_float:
        raise CompileError.at(where, f"bit operations need integers, not {kind}")


def _power(base: Scalar, exponent: Scalar, counter: str, where: Where) -> Scalar:
    kind = numeric(promote(base.kind, exponent.kind, where))
    value = convert(base.expr, kind.type)
    times = exponent.expr.value if isinstance(exponent.expr, e.Const) else None
    one = e.const(1, kind.type)
    if not kind.type.is_float and times is None:
        if e.known(value) == 2:
            return binary("shl", Scalar(one, kind.strength), exponent, where)
        axis = e.Index(counter, e.cast(exponent.expr, Type.INDEX))
        return Scalar(Reduce("mul", (axis,), value), kind.strength)
    most = _MAX_FLOAT_FACTORS if kind.type.is_float else 2**63
    if times is not None and 0 <= times <= most and times == int(times):
        return Scalar(_repeat(value, int(times)) if times else one, kind.strength)
    if times == -1:
        return operate("div", real(kind), Scalar(one), base)
    if times == 0.5:  # As in NumPy.
        return operate("sqrt", kind, base)
    return operate("pow", real(kind), base, exponent)


def _repeat(value: e.Expr, times: int) -> e.Expr:
    if times == 1:
        return value
    even = square(_repeat(value, times // 2))
    return e.apply("mul", even, value) if times % 2 else even


def compare(sign: str, left: Scalar, right: Scalar, where: Where) -> e.Expr:
    kind = promote(left.kind, right.kind, where)
    if kind == BOOL:
        kind = DType(Type.I32)
    op, operands = _COMPARISONS[sign], (right, left) if sign in (">", ">=") else (left, right)
    test = operate(op, kind, *operands).expr
    for place, value in enumerate(operands if kind.type is Type.U64 else ()):
        # A negative number is below every `u64`, but a constant stands for its 64 bits.
        if value.kind != INT and span_of(value.expr)[0] < 0:
            answer = scalars.ON_INTEGERS[op](*((-1, 0) if place == 0 else (0, -1)))
            is_negative = e.apply("lt", value.expr, e.const(0, value.expr.type))
            return e.cond(is_negative, e.const(answer, Type.BOOL), test)
    return test


def fits(value: Scalar, kind: DType) -> bool:
    """Whether storing a value in a type is sure not to wrap it."""
    if not (kind.type.is_integer and value.kind.type.is_integer):
        return True
    return intervals.contains(kind.type.limits, span_of(value.expr))


def choose(test: e.Expr, then: Scalar, otherwise: Scalar, where: Where) -> Scalar:
    kind = promote(then.kind, otherwise.kind, where)
    branches = [convert(value.expr, kind.type) for value in (then, otherwise)]
    return Scalar(e.cond(test, *branches), kind.strength)


def both(first: e.Expr, second: e.Expr) -> e.Expr:
    """`first and second`, which skips the second if it can."""
    return e.cond(first, second, e.FALSE)


def either(first: e.Expr, second: e.Expr) -> e.Expr:
    return e.cond(first, e.TRUE, second)


def bitcast(value: Scalar, type: Type, where: Where) -> Scalar:
    source = value.stored
    if value.declared.is_weak or (source.type.is_integer and source.type.bytes > type.bytes < 4):
        choices = (Type.F32, Type.F64) if source.type.is_float else _SIGNED
        same_size = [choice for choice in choices if choice.bytes == type.bytes]
        source = convert(source, same_size[0]) if same_size else source
    if source.type.bytes != type.bytes or Type.BOOL in (source.type, type):
        message = f"cannot bitcast {value.declared} to {type}: their sizes differ"
        raise CompileError.at(where, message)
    if source.type.is_integer and type.is_integer:
        return Scalar(e.cast(source, type))
    return Scalar(source if source.type is type else e.apply("bitcast", source, type=type))


def as_index(value: Entity, where: Where) -> e.Expr:
    number = value.as_scalar(where)
    if number.kind.type.is_float:
        message = f"expected an integer, not {number.kind}: convert it with i64(...)"
        raise CompileError.at(where, message, "'/' gives a float, and '//' an integer")
    return convert(number.expr, Type.INDEX)
