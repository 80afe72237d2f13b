"""Operators that work element by element. Each result is rounded to its type, as in PyTorch."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from kachel.ir.types import Type
from kachel.torch.backend.rules.table import require, rule
from kachel.torch.backend.sizes import spelt
from kachel.torch.backend.values import (
    TYPES,
    At,
    Kind,
    Spec,
    Value,
    broadcast,
    converted,
    rounded,
    view,
    wide,
)
from kachel.torch.backend.writer import Writer
from kachel.torch.shapes import DTYPES

_SAME_NAME = """abs acos asin atan cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 rsqrt sin
    sinh sqrt tan tanh"""
_ARITHMETIC = {
    **{name: f"{name}({{0}})" for name in _SAME_NAME.split()},
    "atan2": "atan2({0}, {1})",
    "hypot": "hypot({0}, {1})",
    "copysign.Tensor": "copysign({0}, {1})",
    "neg": "(-{0})",
    "reciprocal": "(1 / {0})",
    "relu": "max({0}, 0)",
    "sign": "(int({0} > 0) - int({0} < 0))",
    "mul.Tensor mul.Scalar": "({0} * {1})",
    "div.Tensor div.Scalar true_divide.Tensor": "({0} / {1})",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "bitwise_not": "(~{0})",
    "bitwise_and.Tensor bitwise_and.Scalar": "({0} & {1})",
    "bitwise_or.Tensor bitwise_or.Scalar": "({0} | {1})",
    "bitwise_xor.Tensor bitwise_xor.Scalar": "({0} ^ {1})",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {
    "logical_not": "(not {0})",
    "logical_and": "({0} and {1})",
    "logical_or": "({0} or {1})",
    "logical_xor": "({0} != {1})",
}
_QUOTIENTS = {
    "floor": "({0} // {1})",
    "trunc": "({0} // {1} + ({0} % {1} != 0 and ({0} < 0) != ({1} < 0)))",
}
_POWERS = {1: "{0}", 2: "({0} * {0})", 3: "({0} * {0} * {0})", -1: "(1 / {0})"}
_ROOTS = {0.5: "sqrt({0})", -0.5: "rsqrt({0})"}


def pointwise(out: Spec, template: str, *operands: Any, types: list[Type] | None = None) -> Value:
    """Operands, tensors or numbers, are converted to `types`, or else to that of the result."""
    pairs = list(zip(operands, types or [out.type] * len(operands), strict=True))
    uses = [template.count(f"{{{number}}}") for number in range(len(pairs))]
    numbers = [None if isinstance(x, Value) else literal(x, type) for x, type in pairs]

    def formula(writer: Writer, at: At) -> str:
        def operand(x: Value, type: Type) -> str:
            is_exact = type is Type.F32 and wide(x.type) is type
            text = writer.read(x, broadcast(x, at))
            return text if is_exact else converted(text, x.type, type)

        texts = [number or operand(*pair) for number, pair in zip(numbers, pairs, strict=True)]
        return template.format(*texts)

    read = [
        x for x, n in zip(operands, uses, strict=True) if isinstance(x, Value) for _ in range(n)
    ]
    return Value(*out, Kind.POINTWISE, read, formula=formula)


def arithmetic(template: str, out: Spec, *operands: Any) -> Value:
    """A tensor with no axes, like a number, is not rounded to a half type first."""
    types = [out.type if getattr(x, "rank", 1) else wide(out.type) for x in operands]
    return pointwise(out, rounded(template, out.type), *operands, types=types)


def literal(number: Any, type: Type) -> str:
    """A float stays weak, so it is not rounded to a half type before it is used."""
    require(not isinstance(number, complex), "a complex number")
    if isinstance(number, int | float) and type.is_float:
        return spelt(float(number))
    return converted(spelt(number), None, type)


def constant(out: Spec, number: Any) -> Value:
    return pointwise(out, converted(literal(number, out.type), None, out.type))


def cast(x: Value, type: Type) -> Value:
    if x.type is type:
        return view(x, x.shape, lambda at: at)
    return pointwise(Spec(x.shape, type), "{0}", x)


def _promoted(*operands: Any) -> Type:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * min(x.rank, 1), dtype=DTYPES[x.type], device="meta")
        return x if isinstance(x, int | float | complex) else 1 if x.is_integer else 1.0

    dtype = torch.result_type(*map(stand_in, operands))
    require(dtype in TYPES, f"the type {dtype}")
    return TYPES[dtype]


def _compare(sign: str, out: Spec, left: Value, right: Any) -> Value:
    type = _promoted(left, right)
    second = "{1}" if isinstance(right, Value) or not type.is_float else f"{type}({{1}})"
    both = "int({0})", "int({1})"
    first, second = both if type is Type.BOOL else ("{0}", second)
    return pointwise(out, f"({first} {sign} {second})", left, right, types=[type, type])


def _round(name: str, out: Spec, x: Value) -> Value:
    return pointwise(out, f"{name}({{0}})" if out.type.is_float else "{0}", x)


for _names, _template in _ARITHMETIC.items():
    rule(_names)(partial(arithmetic, _template))
for _name, _sign in _COMPARISONS.items():
    rule(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _sign))
for _name, _template in _LOGIC.items():
    rule(_name)(lambda out, *operands, template=_template: pointwise(out, template, *operands))
for _name in ("floor", "ceil", "trunc", "round"):
    rule(_name)(partial(_round, _name))
for _name in ("isnan", "isinf"):
    rule(_name)(lambda out, x, f=_name: pointwise(out, f"{f}({{0}})", x, types=[_float(x.type)]))


def _float(type: Type) -> Type:
    return type if type.is_float else Type.F32


def _add(sign: str, out: Spec, left: Any, right: Any, alpha: Any) -> Value:
    if alpha == 1:
        return arithmetic(f"({{0}} {sign} {{1}})", out, left, right)
    return arithmetic(f"({{0}} {sign} {{2}} * {{1}})", out, left, right, alpha)


rule("add.Tensor add.Scalar")(partial(_add, "+"))
rule("sub.Tensor sub.Scalar")(partial(_add, "-"))


@rule("addcmul")
def _multiply_and_add(out: Spec, x: Value, left: Value, right: Value, factor: Any) -> Value:
    first = "{1}" if factor == 1 else "{3} * {1}"
    template = f"fma({first}, {{2}}, {{0}})" if out.type.is_float else f"({{0}} + {first} * {{2}})"
    return arithmetic(template, out, x, left, right, factor)


@rule("sigmoid")
def _sigmoid(out: Spec, x: Value) -> Value:
    return _called(out, "logistic", x)


@rule("silu")
def _silu(out: Spec, x: Value) -> Value:
    return _called(out, "silu", x)


@rule("gelu")
def _gelu(out: Spec, x: Value, approximation: str) -> Value:
    return _called(out, "gelu" if approximation == "none" else "tanh_gelu", x)


@rule("gelu_backward")
def _gelu_gradient(out: Spec, grad: Value, x: Value, approximation: str) -> Value:
    return _called(out, "gelu_grad" if approximation == "none" else "tanh_gelu_grad", grad, x)


def _called(out: Spec, name: str, *operands: Value) -> Value:
    """By a function of `aten.tile`."""
    arguments = ", ".join(f"{{{number}}}" for number in range(len(operands)))
    value = arithmetic(f"{name}({arguments})", out, *operands)
    formula = value.formula
    assert formula
    value.formula = lambda writer, at: writer.uses(name) and formula(writer, at)
    return value


@rule("div.Tensor_mode div.Scalar_mode")
def _divide(out: Spec, left: Value, right: Any, mode: str | None) -> Value:
    if mode is None:
        return arithmetic("({0} / {1})", out, left, right)
    return _whole_division(_QUOTIENTS[mode], out, left, right)


def _whole_division(template: str, out: Spec, left: Value, right: Any) -> Value:
    require(out.type.is_integer, "a rounded division of floats")
    return arithmetic(template, out, left, right)


rule("remainder.Scalar remainder.Tensor")(partial(_whole_division, "({0} % {1})"))
rule("fmod.Scalar fmod.Tensor")(
    partial(_whole_division, f"({{0}} - {{1}} * {_QUOTIENTS['trunc']})")
)


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _power(out: Spec, base: Any, exponent: Any) -> Value:
    if isinstance(exponent, int | float) and (template := (_POWERS | _ROOTS).get(exponent)):
        return arithmetic(template, out, base)
    require(out.type.is_float, "a power of integers")
    return arithmetic(f"pow({wide(out.type)}({{0}}), {{1}})", out, base, exponent)


@rule("clamp clamp.Tensor hardtanh")
def _clamp(out: Spec, x: Value, low: Any, high: Any) -> Value:
    require(out.type is not Type.BOOL, "a clamp of bools")
    template = "{0}" if low is None else "max({0}, {1})"
    template = template if high is None else f"min({template}, {{2}})"
    return arithmetic(template, out, x, *(0 if limit is None else limit for limit in (low, high)))


@rule("where.self")
def _where(out: Spec, test: Value, one: Value, other: Value) -> Value:
    types = [Type.BOOL, out.type, out.type]
    return pointwise(out, "({1} if {0} else {2})", test, one, other, types=types)


@rule("_to_copy clone lift_fresh_copy prims::convert_element_type")
def _copy(out: Spec, x: Value, *_: Any) -> Value:
    return cast(x, out.type)


@rule("copy")
def _copy_into(out: Spec, _: Value, source: Any, *__: Any) -> Value:
    return pointwise(out, "{0}", source) if isinstance(source, Value) else constant(out, source)


@rule("full full_like")
def _full(out: Spec, _: Any, number: Any, *__: Any) -> Value:
    return constant(out, number)


@rule("scalar_tensor")
def _scalar(out: Spec, number: Any, *_: Any) -> Value:
    return constant(out, number)


@rule("empty.memory_format empty_strided empty_permuted")
def _empty(out: Spec, *_: Any) -> Value:
    return constant(out, 0)


@rule("arange.start_step")
def _arange(out: Spec, start: Any, _: Any, step: Any, *__: Any) -> Value:
    is_whole = not (isinstance(start, float) or isinstance(step, float))
    require(is_whole or out.type.is_float, "a range of integers with float bounds")
    first, stride = spelt(start), spelt(step)

    def formula(_: Writer, at: At) -> str:
        position = str(at[0]) if (start, step) == (0, 1) else f"{first} + {stride} * ({at[0]})"
        return f"{out.type}({position})"

    return Value(*out, Kind.POINTWISE, formula=formula)
