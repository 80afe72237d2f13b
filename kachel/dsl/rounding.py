"""Disturb a program by as much as honest compiled code may differ from the reference.

Compiled code regroups sums, fuses multiplies and approximates maths functions, each within a bound
that the language promises. How far that moves a result depends on the data: a sum that cancels can
lose every digit. So each such operation is given an error up to its bound, and running the
disturbed program shows what comes of them.
"""

from __future__ import annotations

import random
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from kachel.dsl.evaluator.reductions import conditions_of, few_factors
from kachel.ir import expr as e
from kachel.ir.expr import Apply, Expr, Index
from kachel.ir.nodes import Node, find, substitute, transform
from kachel.ir.program import Assign, Body, For, If, Parallel, Read, Reduce
from kachel.ir.scalars import APPROXIMATE
from kachel.ir.types import Type

MARGIN = 2
"""A result may be so many times as far from the reference as the disturbed runs are."""
_FUNCTION_ULPS = 4
_SUM_ULPS = 1e-4 * 2**23
"""A sum is within 1e-4 of the sum of its terms' magnitudes in f32, and as many ulps in f64."""
_TERM_ROUNDINGS = 8
"""Those in a term's product, which the reference computes in f64."""
_STEPS = frozenset(["floor", "ceil", "trunc", "round", "copysign", "floordiv", "mod"])
_DIRECTIONS = {0: 1, 1: 1, 2: -1, 3: -1}
"""With the first seeds all errors go one way, as they do when the data are all alike."""
_MAX_ITERATIONS = 4096
_LIMITS = {
    Type.BF16: (2.0**-7, 2.0**-126),
    Type.F8E4M3: (2.0**-3, 2.0**-6),
    Type.F8E5M2: (2.0**-2, 2.0**-14),
}
"""The `float_limits` that NumPy does not know."""


def float_limits(type: Type) -> tuple[float, float]:
    """The spacing of a float type at 1, and its least normal value."""
    if type in _LIMITS:
        return _LIMITS[type]
    limits: Any = np.finfo(type.dtype)
    return float(limits.eps), float(limits.smallest_normal)


def disturb(body: Body, seed: int) -> Body:
    """The same statements, with errors that depend on the seed and on the values themselves."""
    generator = random.Random(seed)
    blurred: set[Node] = set()

    def blur(value: Expr, error: Expr, places: Iterable[Expr] = ()) -> Expr:
        """`value` plus or minus up to `error`, an f64, by a hash of it and of `places`."""
        precise = _f64(value)
        bits = e.apply("xor", e.apply("bitcast", precise, type=Type.I64), _draw(generator))
        for place in places:
            bits = e.apply("xor", _scramble(bits, generator), e.cast(place, Type.I64))
        share = _DIRECTIONS.get(seed) or _times(2.0**-63, _f64(_scramble(bits, generator)))
        moved = e.apply("add", precise, _times(share, error))
        is_finite = e.apply("lt", error, _f64(np.inf))
        result = e.cond(is_finite, e.cast(moved, value.type), value)
        blurred.add(result)
        return result

    def rule(node: Node) -> Node | None:
        match node:
            case Apply(op, _, type) if op in APPROXIMATE:
                return blur(node, _ulps(_FUNCTION_ULPS, node, type))
            case Apply("cast", (value,), type) if _is_narrowing(value.type, type):
                return e.cast(blur(value, _ulps(0.5, value, type)), type)
            case Reduce("add") if node.type.is_float:
                return blur(node, _sum_error(node), _outer_variables(node))
            case Reduce("mul") if node.type.is_float:
                return blur(node, _ulps(_count(node), node, node.type))
            case Assign(_, target, "add" | "mul", value) if value.type.is_float:
                return node.but(value=blur(value, _ulps(2, value, target.type)))
            case Parallel() if node.accumulated:
                return _drift(node)
            case For(index) if node.running and (e.known(index.stop) or 0) >= 2**31:
                return _with_an_end(node) if not blurred.isdisjoint(find(node, Expr)) else None
        return None

    return transform(body, rule)


def has_jumps(body: Body) -> bool:
    """Whether a small error can move a value a whole step, as in a test or a narrow float."""

    def jumps(node: Node) -> bool:
        match node:
            case Apply(op, (first, *_), type) if first.type.is_float:
                return op in _STEPS or not type.is_float or _is_narrowing(first.type, type)
            case Assign(_, target, _, value):
                return _is_narrowing(value.type, target.type)
        return isinstance(node, Reduce) and node.op.startswith("arg")

    return any(map(jumps, find(body, Node)))


def _is_narrowing(before: Type, after: Type) -> bool:
    return before.is_float and after.is_float and after.bytes < before.bytes


def _sum_error(total: Reduce) -> Expr:
    """The promised bound, or half an ulp for each rounding if that is less, over `MARGIN`."""
    magnitudes = [e.apply("abs", factor) for factor in few_factors(total.value)]
    term = reduce(lambda left, right: e.apply("mul", left, right), magnitudes)
    counts = reduce(lambda left, right: e.cond(left, right, e.FALSE), conditions_of(total))
    mass = _f64(total.but(value=term, condition=counts))
    spacing, least = float_limits(total.type)
    roundings = e.apply("add", _count(total), _f64(_TERM_ROUNDINGS))
    ulps = e.apply("min", _times(0.5, roundings), _f64(_SUM_ULPS))
    return _times(spacing / MARGIN, ulps, e.apply("add", mass, _f64(least)))


def _outer_variables(total: Node) -> list[Index]:
    """Those that it depends on. Equal sums of different terms need not round alike."""
    inner = {loop.index for loop in find(total, For)}
    inner.update(axis for node in find(total, Assign) for axis in node.axes)
    inner.update(axis for node in find(total, Reduce) for axis in node.axes)
    inner.update(index for loop in find(total, Parallel) for index in loop.indices)
    return [index for index in find(total, Index) if index not in inner]


def _drift(loop: Parallel) -> Node:
    """Accumulation across iterations has the bound of a sum, and the reference does it in f64.

    So with f64 itself the reference rounds at each iteration too, which has to be allowed for.
    """
    shared = {buffer for buffer, _ in loop.accumulated if buffer.type.is_float}
    count = _f64(e.product(e.maximum(index.count, 1) for index in loop.indices))

    def moved(value: Expr, op: str, type: Type) -> Expr:
        ulps = _f64(_SUM_ULPS / MARGIN if op == "add" else 1)
        if op == "add" and type is Type.F64:
            ulps = e.apply("add", ulps, _times(0.5 / MARGIN, count))
        error = e.cast(_ulps(ulps, value, value.type), value.type)
        return e.apply("add", value, error)

    def rule(node: Node) -> Node | None:
        match node:
            case Assign(_, target, "add" | "mul" as op, value) if target.buffer in shared:
                return node.but(value=moved(value, op, target.type))
        return None

    # What a target holds beforehand is a term too, unless outer loops pick a part of it.
    outer, before = _outer_variables(loop), []
    for buffer in (buffer for buffer, op in loop.accumulated if op == "add" and buffer in shared):
        updates = [each for each in find(loop, Assign) if each.target.buffer is buffer]
        if all(each.target.names.isdisjoint(outer) for each in updates):
            axes = tuple(Index(f"d{n}.{buffer.name}", size) for n, size in enumerate(buffer.shape))
            starts = buffer.starts or (e.ZERO,) * len(axes)
            element = Read(buffer, tuple(map(Expr.__add__, starts, axes)))
            value = moved(e.cast(element, buffer.type.wide), "add", buffer.type)
            value = e.cast(value, buffer.type)
            before.append(Assign(axes, element, None, value, e.TRUE, updates[0].where))
    return If(e.TRUE, (*before, transform(loop, rule)))


def _with_an_end(loop: For) -> Node:
    """A `while` that waits for its values to settle might never see disturbed ones do so."""
    return substitute(loop, {loop.index: loop.index.but(stop=e.index(_MAX_ITERATIONS))})


def _count(reduction: Reduce) -> Expr:
    return _f64(reduction.but(op="add", value=e.ONE))


def _ulps(count: Expr | float, value: Expr, type: Type) -> Expr:
    return _times(float_limits(type)[0], count, e.apply("abs", _f64(value)))


def _draw(generator: random.Random) -> Expr:
    return e.const(generator.getrandbits(64) | 1, Type.I64)


def _scramble(bits: Expr, generator: random.Random) -> Expr:
    mixed = e.apply("xor", bits, e.apply("shr", bits, e.const(29, Type.I64)))
    return e.apply("mul", mixed, _draw(generator))


def _f64(value: Expr | float) -> Expr:
    return e.cast(value, Type.F64) if isinstance(value, Expr) else e.const(value, Type.F64)


def _times(*factors: Expr | float) -> Expr:
    return reduce(lambda left, right: e.apply("mul", left, right), map(_f64, factors))
