"""Complex arithmetic, as arithmetic on the real and the imaginary parts."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from kachel.dsl.checker import arithmetic, maths
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Complex, DType, Number, Scalar, weak
from kachel.errors import CompileError, Where
from kachel.ir import expr as e

FUNCTIONS = ("abs", "exp", "log", "sqrt", "isnan", "isinf", "isfinite")


def pair(real: Scalar, imag: Scalar, where: Where) -> Complex:
    kind = arithmetic.real(arithmetic.promote(real.kind, imag.kind, where))
    return Complex(
        *[Scalar(arithmetic.convert(x.expr, kind.type), kind.strength) for x in (real, imag)]
    )


def of(value: Number, where: Where) -> Complex:
    return value if isinstance(value, Complex) else pair(value, weak(0), where)


def parts(value: Number) -> list[Scalar]:
    return [value.real, value.imag] if isinstance(value, Complex) else [value]


def promote(left: DType, right: DType, where: Where) -> DType:
    kind = arithmetic.promote(left.part, right.part, where)
    return kind.complex if left.type.is_complex or right.type.is_complex else kind


def choose(test: e.Expr, then: Number, otherwise: Number, where: Where) -> Number:
    if isinstance(then, Scalar) and isinstance(otherwise, Scalar):
        return arithmetic.choose(test, then, otherwise, where)
    pairs = zip(parts(of(then, where)), parts(of(otherwise, where)), strict=True)
    return Complex(*[arithmetic.choose(test, one, other, where) for one, other in pairs])


def unary(sign: str, value: Number, where: Where) -> Number:
    if isinstance(value, Complex) and sign in "+-":
        return Complex(*[arithmetic.unary(sign, part, where) for part in parts(value)])
    return arithmetic.unary(sign, value.as_scalar(where), where)


def conjugate(value: Number, where: Where) -> Number:
    if isinstance(value, Scalar):
        return value
    return Complex(value.real, arithmetic.unary("-", value.imag, where))


def compare(sign: str, left: Number, right: Number, where: Where) -> e.Expr:
    if sign not in ("==", "!=") or not (isinstance(left, Complex) or isinstance(right, Complex)):
        return arithmetic.compare(sign, left.as_scalar(where), right.as_scalar(where), where)
    pairs = zip(parts(of(left, where)), parts(of(right, where)), strict=True)
    is_equal = e.all_of(arithmetic.compare("==", one, other, where) for one, other in pairs)
    return is_equal if sign == "==" else e.negate(is_equal)


def operator(context: Context, sign: str, left: Number, right: Number, where: Where) -> Number:
    """One of `arithmetic.OPERATORS`. A real operand is not given an imaginary part of zero."""
    if isinstance(left, Scalar) and isinstance(right, Scalar):
        return arithmetic.operator(sign, left, right, context.fresh, where)
    on = _Reals(context, where)
    match sign, left, right:
        case "+" | "-", Complex(), Complex():
            return pair(on(left.real, sign, right.real), on(left.imag, sign, right.imag), where)
        case "+" | "-", Complex(), Scalar():
            return pair(on(left.real, sign, right), left.imag, where)
        case "+" | "-", Scalar(), Complex():
            return pair(
                on(left, sign, right.real), arithmetic.unary(sign, right.imag, where), where
            )
        case "*", Complex(), Complex():
            real = on(on(left.real, "*", right.real), "-", on(left.imag, "*", right.imag))
            imag = on(on(left.real, "*", right.imag), "+", on(left.imag, "*", right.real))
            return Complex(real, imag)
        case "*" | "/", Complex(), Scalar():
            return Complex(on(left.real, sign, right), on(left.imag, sign, right))
        case "*", Scalar(), Complex():
            return operator(context, sign, right, left, where)
        case "/", _, Complex():
            return _divide(on, of(left, where), right)
        case "**", _, _:
            return _power(on, left, right)
    raise CompileError.at(where, f"complex numbers have no '{sign}'", "take .real or .imag first")


class _Reals:
    """Operators and functions of real numbers, at one place in the source."""

    def __init__(self, context: Context, where: Where) -> None:
        self.context, self.where = context, where

    def __call__(self, left: Scalar, sign: str, right: Scalar) -> Scalar:
        if sign in arithmetic.OPERATORS:
            return arithmetic.operator(sign, left, right, self.context.fresh, self.where)
        return Scalar(arithmetic.compare(sign, left, right, self.where))

    def call(self, word: str, *operands: Scalar) -> Scalar:
        return maths.call(self.context, word, list(operands), self.where).as_scalar(self.where)

    def choose(self, test: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
        return arithmetic.choose(test.expr, then, otherwise, self.where)


def _divide(on: _Reals, top: Complex, bottom: Complex) -> Complex:
    """Smith's algorithm, which scales by the larger part so that nothing overflows on the way."""
    is_real = on(on.call("abs", bottom.real), ">=", on.call("abs", bottom.imag))

    def ordered(one: Scalar, other: Scalar) -> tuple[Scalar, Scalar]:
        return on.choose(is_real, one, other), on.choose(is_real, other, one)

    (large, small), (first, second) = ordered(*parts(bottom)), ordered(*parts(top))
    ratio = on.choose(on(large, "==", weak(0)), weak(0), on(small, "/", large))
    scale = on(large, "+", on(small, "*", ratio))
    real = on(on(first, "+", on(second, "*", ratio)), "/", scale)
    imag = on(on(second, "-", on(first, "*", ratio)), "/", scale)
    return Complex(real, on.choose(is_real, imag, arithmetic.unary("-", imag, on.where)))


def _power(on: _Reals, base: Number, exponent: Number) -> Number:
    def apply(sign: str) -> Callable[[Number, Number], Number]:
        return lambda left, right: operator(on.context, sign, left, right, on.where)

    times = exponent.expr if isinstance(exponent, Scalar) else None
    if isinstance(times, e.Const) and float(times.value).is_integer() and abs(times.value) < 2**16:
        count, squares = abs(int(times.value)), [base]
        while 1 << len(squares) <= count:
            squares.append(apply("*")(squares[-1], squares[-1]))
        factors = [square for bit, square in enumerate(squares) if count >> bit & 1]
        result = reduce(apply("*"), factors) if factors else of(weak(1), on.where)
        return apply("/")(weak(1), result) if times.value < 0 else result
    logarithm = call(on.context, "log", of(base, on.where), on.where)
    result = call(on.context, "exp", of(apply("*")(exponent, logarithm), on.where), on.where)
    at_zero = on.choose(Scalar(compare("==", exponent, weak(0), on.where)), weak(1.0), weak(0.0))
    return choose(compare("==", base, weak(0), on.where), at_zero, result, on.where)


def call(context: Context, word: str, value: Complex, where: Where) -> Number:
    """One of `FUNCTIONS`."""
    on, real, imag = _Reals(context, where), value.real, value.imag
    match word:
        case "abs":
            return on.call("hypot", real, imag)
        case "log":
            return Complex(
                on.call("log", on.call("hypot", real, imag)), on.call("atan2", imag, real)
            )
        case "sqrt":
            return _square_root(on, real, imag)
        case "exp":
            size = on.call("exp", real)
            # An imaginary part of zero stays zero, even where the size is infinite.
            factor = on.choose(on.call("isfinite", size), size, weak(1))
            factor = on.choose(on(imag, "==", weak(0)), factor, size)
            turned = on(factor, "*", on.call("sin", imag))
            return Complex(on(size, "*", on.call("cos", imag)), turned)
    both = "and" if word == "isfinite" else "or"
    return Scalar(e.apply(both, on.call(word, real).expr, on.call(word, imag).expr))


def _square_root(on: _Reals, real: Scalar, imag: Scalar) -> Complex:
    """The larger part has no cancellation, and the smaller follows from it."""
    is_right = on(real, ">=", weak(0))  # Not `abs`, whose slope at 0 a gradient would take as 0.
    reach = on.choose(is_right, real, arithmetic.unary("-", real, on.where))
    halves = (on(x, "*", weak(0.5)) for x in (on.call("hypot", real, imag), reach))
    large = on.call("sqrt", on(next(halves), "+", next(halves)))
    small = on.choose(on(large, "==", weak(0)), imag, on(imag, "/", on(large, "*", weak(2))))
    return Complex(
        on.choose(is_right, large, on.call("abs", small)),
        on.choose(is_right, small, on.call("copysign", large, imag)),
    )
