"""The names that every source starts with, and what calling them means."""

from __future__ import annotations

import math
from functools import reduce

from kachel.dsl import limits, syntax
from kachel.dsl.checker import arithmetic, complexes, maths, ranges, tensors, views
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import (
    BOOL,
    DATA,
    FLOAT,
    INT,
    NONE,
    Builtin,
    Complex,
    DType,
    Entity,
    Items,
    Number,
    Range,
    Scalar,
    Scope,
    Sizes,
    Strength,
    Tensor,
    between,
    weak,
)
from kachel.errors import CompileError, Where, counted, suggestion
from kachel.ir import expr as e
from kachel.ir.program import Print, Reduce, with_i32_identity
from kachel.ir.types import Type

_REDUCTIONS = {
    "sum": "add", "prod": "mul", "max": "max", "min": "min", "any": "or", "all": "and",
    "argmax": "argmax", "argmin": "argmin",
}  # fmt: skip
_SIGNS = {"sum": "+", "prod": "*"}
_ARGUMENT_COUNTS = {
    **maths.ARGUMENT_COUNTS,
    **dict.fromkeys([*_REDUCTIONS, "len", "wide", "span", "tiles", "reversed"], (1, 1)),
    **dict.fromkeys(["max", "min"], (1, limits.EXPRESSION_DEPTH)),
    "bitcast": (2, 2),
    "complex": (1, 2),
    "conj": (1, 1),
    "reshape": (1, 1 + limits.RANK),
    "print": (0, limits.EXPRESSION_DEPTH),
    "range": (1, 3),
}

SCOPE = Scope()
SCOPE.values = {
    **{type.value: DType(type) for type in Type if type is not Type.INDEX},
    **{word: Builtin(word) for word in _ARGUMENT_COUNTS},
    **{word: weak(getattr(math, word)) for word in ("inf", "nan", "pi")},
    "True": Scalar(e.TRUE),
    "False": Scalar(e.FALSE),
    "None": NONE,
    "int": INT,
    "float": FLOAT,
}


def call(context: Context, word: str, node: syntax.Call) -> Entity:
    where = node.where
    if word == "print":
        raise CompileError.at(where, "print has no value: make it a statement of its own")
    if word in maths.ARGUMENT_COUNTS or word in ("complex", "conj"):
        return _of_numbers(context, word, node)
    options = ("align", "size") if word == "tiles" else ()
    arguments, keywords = _arguments(word, node, _ARGUMENT_COUNTS[word], options)
    first = arguments[0]
    if word in _REDUCTIONS:
        if isinstance(first, syntax.Generator):
            return _reduction(context, _REDUCTIONS[word], first)
        return _fold(context, word, arguments, where)
    match word:
        case "range":
            ends = [context.index(argument) for argument in arguments]
            start, stop, step = (e.ZERO, ends[0], e.ONE) if len(ends) == 1 else (*ends, e.ONE)[:3]
            return between(start, stop, step, where)
        case "span" if isinstance(first, syntax.Generator):
            return ranges.span(context, first)
        case "span":
            raise CompileError.at(where, "span takes a generator, as in span(i + r for r in R)")
        case "tiles":
            whole = ranges.as_range(context.position(first), first.where)
            given = {name: context.index(value) for name, value in keywords.items()}
            return ranges.tiling(context, whole, given, where)
        case "reversed":
            whole = ranges.as_range(context.position(first), first.where)
            return Range(whole.at(whole.count - 1), whole.count, -whole.step, whole.is_clamped)
        case "len":
            whole = ranges.domain(context.position(first), first.where)
            return weak(whole.length)
        case "wide":
            return context.kind(first).wide
        case "reshape":
            return views.reshape(context, node)
    return _bitcast(context, arguments, where)


def _of_numbers(context: Context, word: str, node: syntax.Call) -> Entity:
    where = node.where
    nodes, _ = _arguments(word, node, (0, len(node.arguments)))
    # These count bits, so their operands keep their widths inside a subscript.
    with context.setting(indexing=context.indexing and word not in ("popcount", "clz", "random")):
        pairs = context.spread(nodes, context.evaluate)
    _check_count(word, len(pairs), _ARGUMENT_COUNTS[word], where)
    first, *others = numbers = [value.as_number(source.where) for source, value in pairs]
    match word:
        case "conj":
            return complexes.conjugate(first, where)
        case "complex" if not others:
            return complexes.of(first, where)
        case "complex":
            return complexes.pair(first.as_scalar(where), others[0].as_scalar(where), where)
        case "pow":
            return complexes.operator(context, "**", first, others[0], where)
    if isinstance(first, Complex) and word in complexes.FUNCTIONS:
        return complexes.call(context, word, first, where)
    return maths.call(context, word, [number.as_scalar(where) for number in numbers], where)


def print_statement(context: Context, node: syntax.Call) -> Print:
    parts: list[str | e.Expr] = []
    for argument in _arguments("print", node, _ARGUMENT_COUNTS["print"])[0]:
        if isinstance(argument, syntax.Text):
            parts.append("".join(argument.parts))
            continue
        values = [value for _, value in context.spread([argument], context.evaluate)]
        for value in (
            x for each in values for x in (each.items if isinstance(each, Items) else [each])
        ):
            if isinstance(value, Tensor):
                note = "print its elements in a loop, as in 'for v in x: print(v)'"
                raise CompileError.at(argument.where, "print takes text and scalars", note)
            if isinstance(value, Complex):
                parts += [value.real.expr, "+", value.imag.expr, "j"]
            else:
                parts.append(value.as_scalar(argument.where).expr)
    return Print(tuple(parts), node.where)


def _arguments(
    word: str, node: syntax.Call, counts: tuple[int, int], options: tuple[str, ...] = ()
) -> tuple[list[syntax.Syntax], dict[str, syntax.Syntax]]:
    positional: list[syntax.Syntax] = []
    keywords: dict[str, syntax.Syntax] = {}
    for argument in node.arguments:
        if not isinstance(argument, syntax.Keyword):
            positional.append(argument)
        elif (name := argument.name.word) in options and name not in keywords:
            keywords[name] = argument.value
        else:
            problem = "a second" if name in keywords else "no"
            message = f"{word} takes {problem} argument '{name}'{suggestion(name, options)}"
            raise CompileError.at(argument.where, message)
    _check_count(word, len(positional), counts, node.where)
    return positional, keywords


def _check_count(word: str, count: int, counts: tuple[int, int], where: Where) -> None:
    least, most = counts
    if not least <= count <= most:
        expected = f"{least} to " * (least < most) + counted(most, "argument")
        raise CompileError.at(where, f"{word} takes {expected}, not {count}")


def cast(context: Context, kind: DType, node: syntax.Call) -> Number:
    (argument,), _ = _arguments(str(kind), node, (1, 1))
    if kind.type.is_complex:
        number = context.number(argument)
        parts = complexes.parts(number) if isinstance(number, Complex) else [number, weak(0)]
        return Complex(*[Scalar(arithmetic.convert(x.expr, kind.type.part)) for x in parts])
    if isinstance(argument, syntax.Text) and argument.parts[0].lstrip("+-") in ("inf", "nan"):
        value = weak(float(argument.parts[0][-4:]))
    else:
        with context.setting(indexing=False):
            value = context.scalar(argument)
    if kind == BOOL:
        return Scalar(arithmetic.truth(value))
    strength = Strength.POSITION if kind == INT else kind.strength
    return Scalar(arithmetic.convert(value.expr, kind.type), strength)


def _bitcast(context: Context, arguments: list[syntax.Syntax], where: Where) -> Scalar:
    with context.setting(indexing=False):
        value, kind = (context.evaluate(argument) for argument in arguments)
    if isinstance(value, DType):
        value, kind = kind, value
    if not isinstance(kind, DType) or kind.is_weak:
        raise CompileError.at(where, "bitcast takes a value and a type, as in bitcast(x, i32)")
    return arithmetic.bitcast(value.as_scalar(where), kind.type, where)


def _fold(context: Context, word: str, arguments: list[syntax.Syntax], where: Where) -> Number:
    """`max(a, b, c)`, or a reduction of a tuple."""
    values = [value for _, value in context.spread(arguments, context.evaluate)]
    if len(values) == 1 and not isinstance(arguments[0], syntax.Starred):
        if not isinstance(values[0], Items) or word.startswith("arg"):
            expected = f"a generator, as in {word}(x[k] for k in K)"
            raise values[0].mismatch(expected, arguments[0].where)
        if values[0].is_complex and word in _SIGNS:
            terms = [item.as_number(where) for item in values[0].items]
            return reduce(
                lambda a, b: complexes.operator(context, _SIGNS[word], a, b, where), terms
            )
        if isinstance(values[0], Sizes) and not values[0].items and word in _SIGNS:
            return weak(int(word == "prod"))
        values = [*tensors.flatten(values[0], where)[1]]
    if not 0 < len(values) <= limits.EXPRESSION_DEPTH:
        message = f"{word} of a tuple takes 1 to {limits.EXPRESSION_DEPTH} items"
        raise CompileError.at(where, message)
    op = _REDUCTIONS[word]
    numbers = [value.as_scalar(where) for value in values]
    if op in ("and", "or"):
        numbers = [Scalar(arithmetic.truth(number)) for number in numbers]
    kind = arithmetic.common(numbers, where)
    kind = arithmetic.exact(kind) if op in ("add", "mul") else kind
    numbers = [Scalar(arithmetic.convert(x.expr, kind.type), kind.strength) for x in numbers]
    return reduce(lambda left, right: arithmetic.binary(op, left, right, where), numbers)


def _reduction(context: Context, op: str, node: syntax.Generator) -> Number:
    with ranges.generator(context, node) as space:
        number = context.number(node.value)
    axes = tuple(space.axes)
    if isinstance(number, Complex) and op == "add":
        return number.map(lambda part: _sum_by_terms(part, axes, space.condition))
    if isinstance(number, Complex) and op == "mul":
        raise CompileError.at(node.where, "prod takes real numbers: multiply in a 'for' loop")
    value = number.as_scalar(node.value.where)
    if op.startswith("arg"):
        return _arg_reduction(op, space, value, node.where)
    if op in ("and", "or") or (value.kind == BOOL and op in arithmetic.ON_BOOLS):
        truth = arithmetic.truth(value)
        return Scalar(Reduce(arithmetic.ON_BOOLS[op], axes, truth, space.condition))
    kind = arithmetic.exact(value.kind) if op in ("add", "mul") else value.kind
    result = Reduce(op, axes, e.cast(value.expr, kind.type), space.condition)
    if op in ("min", "max") and kind == DATA:
        return Scalar(_extreme(result, value.origin), kind.strength)
    return Scalar(result, kind.strength)


def _sum_by_terms(part: e.Expr, axes: tuple[e.Index, ...], condition: e.Expr) -> e.Expr:
    """A part of a complex sum. That of products is two real contractions."""
    match part:
        case e.Apply("add" | "sub" as op, (e.Apply("mul") as one, e.Apply("mul") as other)):
            return e.apply(op, *[Reduce("add", axes, term, condition) for term in (one, other)])
    return Reduce("add", axes, part, condition)


def _extreme(node: Reduce, origin: Type) -> e.Expr:
    """An empty `min` or `max` gives the limit of the data's type, so storing it does not wrap."""
    if origin.is_narrow_integer:
        limit = e.cast(e.identity_of(node.op, origin), Type.I32)
        best = e.apply(node.op, node.but(value=e.cast(node.value, Type.I32)), limit)
        return e.cast(best, node.type)
    return with_i32_identity(node)


def _arg_reduction(op: str, space: ranges.IterationSpace, value: Scalar, where: Where) -> Scalar:
    if len(space.axes) > 1:
        raise CompileError.at(where, f"{op} runs over one variable, not {len(space.axes)}")
    whole = space.ranges[0]
    key = e.cast(value.expr, Type.I32) if value.kind == BOOL else value.expr
    best = Reduce(op, tuple(space.axes), key, space.condition)
    if whole.step is not e.ONE:
        is_found = e.apply("le", e.ZERO, best)
        return Scalar(e.cond(is_found, whole.at(best), e.index(-1)), Strength.POSITION)
    return Scalar(best.but(start=None if whole.start is e.ZERO else whole.start), Strength.POSITION)
