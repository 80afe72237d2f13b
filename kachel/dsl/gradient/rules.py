"""The derivative of each scalar operation. At ties and kinks, they are PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from kachel.dsl.checker.maths import COMPOSITE
from kachel.dsl.gradient.terms import Guard, has_data, minus, over, plus, times
from kachel.ir import expr as e
from kachel.ir.expr import Apply, Cond, Expr
from kachel.ir.nodes import Node

Share = tuple[Guard, Expr]
"""What an operand's adjoint gains, where the guard holds."""

STEPS = frozenset({"floor", "ceil", "trunc", "round", "floordiv", "random", "bitcast"})
"""These are constant between their jumps, or take no floats."""


def composite(node: Node) -> Node | None:
    """A function that the checker has expanded, as one operation again.

    Its parts have kinks where it has none: `sigmoid` is made of `exp(-abs(x))`.
    """
    guess: tuple[str, Sequence[Expr]]
    match node:
        case Apply("div", (Cond(Apply("lt", (x, _))), _)):
            guess = "sigmoid", [x]
        case Apply("add", (Apply("max", (x, _)), Apply("log1p"))):
            guess = "softplus", [x]
        case Cond(Apply("or", (Apply("eq", (Apply("abs", (x,)), _)), Apply("eq", (side, _))))):
            guess = "hypot", [x, *side.args] if isinstance(side, Apply) else [x, side]
        case _:
            return None
    word, operands = guess
    fits = isinstance(node, Expr) and node.type.is_float and len(operands) <= 2
    fits = fits and all(operand.type is x.type for operand in operands) and x.type.is_float
    return (
        Apply(word, tuple(operands), x.type)
        if fits and COMPOSITE[word](*operands) is node
        else None
    )


def share(node: Apply, place: int, grad: Expr) -> Share | None:
    """The share of the operand at `place`, given the adjoint of the result."""
    if node.op in ("max", "min"):
        return _of_extreme(node, place, grad)
    if node.op == "pow":
        return _of_power(node, place, grad)
    if node.op == "cast":
        return (), e.cast(grad, node.args[0].type.wide)
    if len(node.args) == 1:
        return (), _of_function(node, grad)
    value = _of_arithmetic(node, place, grad)
    return ((), value) if value else None


def _of_extreme(node: Apply, place: int, grad: Expr) -> Share:
    """Two equal values get half each. A tie with a constant, as in ReLU, passes nothing."""
    own, other = node.args[place], node.args[1 - place]

    def beats(one: Expr, rest: Expr, test: str) -> Expr:
        return e.apply(test, *((rest, one) if node.op == "max" else (one, rest)))

    if not has_data(other):  # The result tells as much as the operand, and may be at hand.
        return (e.negate(beats(other, node, "le")),), grad
    half = times(e.const(0.5, grad.type), grad)
    return (e.negate(beats(other, own, "lt")),), e.cond(e.apply("eq", own, other), half, grad)


def _of_power(node: Apply, place: int, grad: Expr) -> Share:
    base, exponent = node.args
    zero, one = e.const(0, node.type), e.const(1, node.type)
    if place == 0:
        lower = e.apply("sub", exponent, one)
        slope = times(exponent, e.apply("pow", base, lower))
        return (e.apply("ne", exponent, zero),), times(grad, slope)
    is_defined = e.apply("or", e.apply("ne", base, zero), e.apply("lt", exponent, zero))
    return (is_defined,), times(grad, node, e.apply("log", base))


def _of_arithmetic(node: Apply, place: int, grad: Expr) -> Expr | None:
    a, b = node.args[:2]
    zero = e.const(0, node.type)
    match node.op, place:
        case ("add", _) | ("sub" | "mod", 0) | ("fma", 2):
            return grad
        case "sub", 1:
            return minus(grad)
        case "mul" | "fma", _:
            return times(grad, node.args[1 - place])
        case "div", _:
            return over(minus(times(grad, node)) if place else grad, b)
        case "mod", 1:
            return minus(times(grad, e.apply("floordiv", a, b)))
        case "hypot", _:
            slope = e.cond(e.apply("eq", node, zero), zero, over(node.args[place], node))
            return times(grad, slope)
        case "atan2", _:
            size = plus(times(a, a), times(b, b))
            slope = over(minus(a) if place else b, size)
            return times(grad, e.cond(e.apply("eq", size, zero), zero, slope))
        case "copysign", 0:
            return times(grad, _sign(a), e.apply("copysign", e.const(1, a.type), b))
    assert node.op == "copysign"
    return None


def _sign(x: Expr) -> Expr:
    zero, one = e.const(0, x.type), e.const(1, x.type)
    return e.cond(e.apply("lt", zero, x), one, e.cond(e.apply("lt", x, zero), minus(one), zero))


def _of_function(y: Apply, grad: Expr) -> Expr:
    (x,) = y.args

    def number(value: float) -> Expr:
        return e.const(value, x.type)

    def below_one(value: Expr) -> Expr:
        return plus(number(1), minus(value))

    def bell() -> Expr:
        return times(number(2 / math.sqrt(math.pi)), e.apply("exp", minus(times(x, x))))

    slopes: dict[str, Callable[[], Expr]] = {
        "abs": lambda: _sign(x),
        "exp": lambda: y,
        "exp2": lambda: times(y, number(math.log(2))),
        "expm1": lambda: e.apply("exp", x),
        "sin": lambda: e.apply("cos", x),
        "cos": lambda: minus(e.apply("sin", x)),
        "tan": lambda: plus(number(1), times(y, y)),
        "sinh": lambda: e.apply("cosh", x),
        "cosh": lambda: e.apply("sinh", x),
        "tanh": lambda: below_one(times(y, y)),
        "erf": bell,
        "erfc": lambda: minus(bell()),
        "sigmoid": lambda: times(y, below_one(y)),
        "softplus": lambda: Apply("sigmoid", (x,), x.type),
    }
    reciprocals: dict[str, Callable[[], Expr]] = {
        "log": lambda: x,
        "log2": lambda: times(x, number(math.log(2))),
        "log10": lambda: times(x, number(math.log(10))),
        "log1p": lambda: plus(number(1), x),
        "sqrt": lambda: times(number(2), y),
        "cbrt": lambda: times(number(3), times(y, y)),
        "asin": lambda: e.apply("sqrt", below_one(times(x, x))),
        "acos": lambda: minus(e.apply("sqrt", below_one(times(x, x)))),
        "atan": lambda: plus(number(1), times(x, x)),
    }
    if y.op == "neg":
        return minus(grad)
    return times(grad, slopes[y.op]()) if y.op in slopes else over(grad, reciprocals[y.op]())
