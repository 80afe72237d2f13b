"""Typed scalar expressions, kept simplified.

Build them with `const`, `apply`, `cast`, `cond` and, on indices, Python's operators. Index
arithmetic is held as a `Sum` of terms, so equal subscripts are the same node however they were
written. An `Index` carries its own range, so what `bounds.py` proves needs no context.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, reduce
from typing import TYPE_CHECKING, Any, ClassVar, overload

from kachel.ir import intervals, scalars
from kachel.ir.intervals import Interval
from kachel.ir.nodes import Node, cached_property, map_children
from kachel.ir.scalars import Number
from kachel.ir.types import Type

MAX_PRODUCT_TERMS = 16
_MAX_UNMEMOISED_DEPTH = 8
"""A formula memoises deeper nodes, whose shared operands could take exponential time."""
_ON_INDICES = {op: scalars.ON_INTEGERS[op] for op in ("mul", "floordiv", "mod", "min", "max")}
_ON_INDICES |= {op: scalars.ON_INTEGERS[op] for op in scalars.COMPARISONS}

Formula = Callable[[Any], Any]
"""A function from the values of an expression's names, as a mapping, to its own value."""

FOLDERS: dict[Type, Callable[[str, Expr, Expr], Expr | None]] = {}
"""The simplifier of binary operations on indices, and that on bools. See `algebra.py`."""


class Expr(Node):
    if TYPE_CHECKING:

        @property
        def type(self) -> Type: ...

    @cached_property
    def interval(self) -> Interval:
        """The least and greatest value of an integer, before it wraps."""
        return interval(self)

    def closure(self, compiled: Callable[[Expr], Formula]) -> Formula:
        """The hook by which `formula` compiles a kind of node that is defined elsewhere."""

        def refuse(_: object) -> None:
            raise TypeError(f"{self} is not a function of parameters")

        return refuse

    def __add__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return linear([(self, 1)], other)
        return linear([(self, 1), (index(other), 1)])

    def __sub__(self, other: Expr | int) -> Expr:
        if isinstance(other, int):
            return linear([(self, 1)], -other)
        return linear([(self, 1), (index(other), -1)])

    def __neg__(self) -> Expr:
        return linear([(self, -1)])

    def __mul__(self, other: Expr | int) -> Expr:
        if isinstance(other, int) and self.type is Type.INDEX:
            return linear([(self, other)])
        return apply("mul", self, index(other))

    def __floordiv__(self, other: Expr | int) -> Expr:
        return apply("floordiv", self, index(other))

    def __mod__(self, other: Expr | int) -> Expr:
        return apply("mod", self, index(other))


class Const(Expr):
    value: Number
    type: Type

    def identity(self) -> tuple[Any, ...]:
        # By their text, 0.0 and -0.0 differ and NaN equals itself.
        return (repr(self.value) if self.type.is_float else self.value), self.type


ZERO, ONE = Const(0, Type.INDEX), Const(1, Type.INDEX)
TRUE, FALSE = Const(True, Type.BOOL), Const(False, Type.BOOL)


class Named(Node):
    """A name is unique in its op: the source's word, then perhaps a dot and more."""

    is_name: ClassVar[bool] = True
    name: str

    @property
    def label(self) -> str:
        return self.name.partition(".")[0]


class Param(Expr, Named):
    """A value fixed for a whole call: a size, an attribute, a stride or the size of a tile."""

    type: Type
    limits: tuple[int, int] | None = None


class Index(Expr, Named):
    """A variable that takes the values of `range(0, stop, step)`. Neither changes meanwhile."""

    stop: Expr
    step: Expr = ONE

    @property
    def type(self) -> Type:
        return Type.INDEX

    @property
    def count(self) -> Expr:
        """The number of values."""
        return ceil_div(self.stop, self.step)

    @cached_property
    def length(self) -> Expr:
        """The length of the tile that starts at this variable."""
        return minimum(self.step, self.stop - self)


class Sum(Expr):
    """`offset` plus a multiple of each term. No term is a `Sum` or a `Const`."""

    terms: tuple[tuple[Expr, int], ...]
    offset: int

    @property
    def type(self) -> Type:
        return Type.INDEX

    def remake(self, *fields: Any) -> Expr:
        return linear(*fields)


class Apply(Expr):
    """An operation that evaluates all its operands, which have one type.

    - numbers: add sub mul floordiv mod neg abs min max, and lt le eq ne, which give a bool
    - integers and bools: and or xor; integers: shl shr (a count out of range shifts all bits out)
    - `i32` and `i64`: popcount clz, and in a kernel those of `scalars.UNSIGNED`
    - floats: div fma, and `scalars.FUNCTIONS`
    - to `type`: cast (as `scalars.convert`), bitcast, and random, from any number of `i64`s

    Only casts take or give types under 32 bits. `floordiv` and `mod` of integers are never
    given a zero: see `program.NonZero`.
    """

    op: str
    args: tuple[Expr, ...]
    type: Type

    def remake(self, *fields: Any) -> Expr:
        op, args, type = fields
        return cast(args[0], type) if op == "cast" else apply(op, *args, type=type)


class Cond(Expr):
    """`then if test else otherwise`. What it skips is not evaluated."""

    test: Expr
    then: Expr
    otherwise: Expr

    @cached_property
    def type(self) -> Type:
        return self.then.type

    def remake(self, *fields: Any) -> Expr:
        return cond(*fields)


def map_operands(value: Expr, change: Callable[[Expr], Expr]) -> Expr:
    result = map_children(value, lambda part: change(part) if isinstance(part, Expr) else part)
    assert isinstance(result, Expr)
    return result


def const(value: Number, type: Type) -> Const:
    return Const(scalars.convert(value, type), type)


def index(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else const(value, Type.INDEX)


def known(value: Expr) -> int | None:
    """The value of an integer constant."""
    return int(value.value) if isinstance(value, Const) else None


def terms_of(value: Expr) -> tuple[tuple[tuple[Expr, int], ...], int]:
    """Any index expression as the terms and the offset of a `Sum`."""
    if isinstance(value, Sum):
        return value.terms, value.offset
    return ((), int(value.value)) if isinstance(value, Const) else (((value, 1),), 0)


def linear(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    """The sum of multiples of index expressions."""
    factors: dict[Expr, int] = {}
    for part, scale in parts:
        terms, constant = terms_of(part)
        offset += scale * constant
        for term, factor in terms:
            factors[term] = factors.get(term, 0) + scale * factor
    kept = [(term, wrapped) for term, factor in factors.items() if (wrapped := _wrap(factor))]
    offset = _wrap(offset)
    if not kept:
        return Const(offset, Type.INDEX)
    if len(kept) == 1 and kept[0][1] == 1 and not offset:
        return kept[0][0]
    return Sum(tuple(sorted(kept, key=lambda item: item[0].digest)), offset)


def _wrap(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def cast(value: Expr, type: Type) -> Expr:
    if value.type is type:
        return value
    if isinstance(value, Const):
        return const(value.value, type)
    if isinstance(value, Apply) and value.op == "cast":
        inner = value.args[0]
        if _holds_all(value.type, inner.type):
            return cast(inner, type)  # The first cast lost nothing.
    return Apply("cast", (value,), type)


def _holds_all(wide: Type, narrow: Type) -> bool:
    if wide.is_float or narrow.is_float:
        return wide.is_float == narrow.is_float and narrow.bytes < wide.bytes
    return intervals.contains(wide.limits, narrow.limits)


def zero_extended(value: Expr, type: Type) -> Expr:
    """The bits of a signed integer, read as unsigned, in a wider type."""
    if span_of(value)[0] >= 0:
        return cast(value, type)
    return apply("and", cast(value, type), const(256**value.type.bytes - 1, type))


def cond(test: Expr, then: Expr, otherwise: Expr) -> Expr:
    if isinstance(test, Const):
        return then if test.value else otherwise
    if then is TRUE and otherwise is FALSE:
        return test
    return then if then is otherwise else Cond(test, then, otherwise)


def apply(op: str, *args: Expr, type: Type | None = None) -> Expr:
    """An operation on operands of one type. Only `bitcast` and `random` need `type`."""
    type = type or (Type.BOOL if op in scalars.COMPARISONS else args[0].type)
    values = [arg.value for arg in args if isinstance(arg, Const)]
    if len(values) == len(args) and (value := scalars.compute(op, values, type)) is not None:
        return Const(value, type)
    if op == "neg" and type is Type.INDEX:
        return -args[0]
    if op in ("udiv", "umod") and (type is Type.INDEX or all(span_of(a)[0] >= 0 for a in args)):
        op = scalars.SIGNED[op]  # They agree on naturals, and more passes know the signed ones.
    has_folder = len(args) == 2 and args[0].type in (Type.INDEX, Type.BOOL)
    return (FOLDERS[args[0].type](op, *args) if has_folder else None) or Apply(op, args, type)


def factors_of(term: Expr) -> list[Expr]:
    """Flatten a product. A very long one stays whole: n squarings would give 2**n factors."""
    factors: list[Expr] = []
    pending = [term]
    while pending and len(factors) <= 4 * MAX_PRODUCT_TERMS:
        part = pending.pop()
        if isinstance(part, Apply) and part.op == "mul":
            pending += part.args[::-1]
        else:
            factors.append(part)
    return [term] if pending else factors


def minimum(left: Expr | int, right: Expr | int) -> Expr:
    return apply("min", index(left), index(right))


def maximum(left: Expr | int, right: Expr | int) -> Expr:
    return apply("max", index(left), index(right))


@overload
def ceil_div(value: Expr, divisor: Expr | int) -> Expr: ...
@overload
def ceil_div(value: int, divisor: int) -> int: ...
def ceil_div(value: Any, divisor: Any) -> Any:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def same_count(one: Expr, other: Expr) -> bool:
    """Whether two ranges of these lengths are equal. A negative length counts as 0."""
    return unclamped(one) is unclamped(other)


def unclamped(length: Expr) -> Expr:
    match length:
        case Apply("max", (inner, Const(0)) | (Const(0), inner)):
            return unclamped(inner)
    return length


def product(values: Iterable[Expr]) -> Expr:
    return reduce(Expr.__mul__, values, index(1))


def digits(number: Expr, bases: Sequence[Expr]) -> list[Expr]:
    """Delinearise into a mixed radix, most significant digit first. That digit is unbounded."""
    found = []
    for base in bases[:0:-1]:
        found.append(number % base)
        number //= base
    return [number, *found[::-1]] if bases else []


def all_of(tests: Iterable[Expr]) -> Expr:
    """True if every test is. All are evaluated."""
    result: Expr = TRUE
    for test in tests:
        result = apply("and", result, test)
    return result


def conjuncts(test: Expr) -> list[Expr]:
    if isinstance(test, Apply) and test.op == "and":
        return [part for operand in test.args for part in conjuncts(operand)]
    return [test]


def negate(test: Expr) -> Expr:
    return apply("xor", test, TRUE)


def within(value: Expr, start: Expr, stop: Expr) -> Expr:
    return all_of([apply("le", start, value), apply("lt", value, stop)])


def identity_of(op: str, type: Type) -> Const:
    """The identity element of a reduction."""
    if op in ("min", "max"):
        low, high = (-float("inf"), float("inf")) if type.is_float else type.limits
        return const(high if op == "min" else low, type)
    return const({"mul": 1, "and": -1, "umin": -1}.get(op, 0), type)


def span_of(value: Expr) -> Interval:
    """The least and greatest value that an integer expression really takes."""
    return intervals.wrapped(value.interval, value.type)


def interval(value: Expr, span: Callable[[Expr], Interval] = span_of) -> Interval:
    """Interval arithmetic: the range of a value before it wraps, from the `span` of its parts."""
    match value:
        case Const():
            return int(value.value), int(value.value)
        case Param() if value.limits:
            return value.limits
        case Index():
            step = known(value.step) or 1
            return 0, max(0, span(value.stop)[1] - 1) // step * step
        case Sum():
            low = high = value.offset
            for term, factor in value.terms:
                ends = span(term)
                low, high = low + factor * ends[factor < 0], high + factor * ends[factor > 0]
            return low, high
        case Cond():
            return intervals.union(span(value.then), span(value.otherwise))
        case Apply("mul", (left, right)) if left is right and not left.type.is_float:
            return 0, max(map(abs, span(left))) ** 2
        case Apply(op) if op in scalars.BIT_COUNTS:
            return 0, 8 * value.type.bytes
        case Apply(op, args, type) if op in scalars.SIGNED:
            naturals = [intervals.as_unsigned(span(arg), type) for arg in args]
            return intervals.apply(scalars.SIGNED[op], *naturals) or type.limits
        case Apply() if not value.args[0].type.is_float and value.type is not Type.BOOL:
            op = scalars.NATIVE_SHIFTS.get(value.op, value.op)
            return intervals.apply(op, *map(span, value.args)) or value.type.limits
    return value.type.limits


def value_of(value: Expr, params: Mapping[Any, Number]) -> Number:
    """Evaluate an expression, given the value of each parameter and index in it."""
    result: Number = formula(value, False)(params)
    return result


@lru_cache(maxsize=4096)
def formula(value: Expr, exact: bool) -> Formula:
    """Closure compilation: an expression as a Python function of the values of its names.

    With `exact`, a sum or product of indices that would wrap raises OverflowError.
    """

    @cache
    def compiled(node: Expr) -> Formula:
        compute = _closure(node, compiled, _overflow if exact else _wrap)
        if node.depth <= _MAX_UNMEMOISED_DEPTH:
            return compute
        return lambda known: (
            known[node] if node in known else known.setdefault(node, compute(known))
        )

    root = compiled(value)
    return root if value.depth <= _MAX_UNMEMOISED_DEPTH else lambda values: root(dict(values))


def _closure(
    node: Expr, compiled: Callable[[Expr], Formula], on_overflow: Callable[[int], int]
) -> Formula:
    low, high = Type.INDEX.limits
    match node:
        case Param() | Index():
            return operator.itemgetter(node)
        case Const(number):
            return lambda _: number
        case Sum(terms, offset):
            parts = [(compiled(term), factor) for term, factor in terms]

            def total(values: Any) -> int:
                result = offset
                for part, factor in parts:
                    result += part(values) * factor
                return result if low <= result <= high else on_overflow(result)

            return total
        case Apply(op, (first, second)) if op in _ON_INDICES and first.type is Type.INDEX:
            compute, left, right = _ON_INDICES[op], compiled(first), compiled(second)
            fit = on_overflow if op == "mul" else _wrap
            return lambda at: x if low <= (x := compute(left(at), right(at))) <= high else fit(x)
        case Apply(op, args, type) if scalars.can_compute(op, args[0].type):
            operands = list(map(compiled, args))
            return lambda values: scalars.compute(op, [each(values) for each in operands], type)
        case Cond():
            test, then, otherwise = map(compiled, node.fields())
            return lambda values: then(values) if test(values) else otherwise(values)
    return node.closure(compiled)


def _overflow(number: int) -> int:
    raise OverflowError(f"{number} does not fit in 64 bits")
