"""Finds the maxima that are subtracted only for accuracy, as in a softmax.

The outputs are the same whatever is added to such a value, so nothing flows back through it.
To prove that, follow a shift `c` through the statements: a value gains `k * c`, is multiplied by
`exp(k * c)`, or stays as it is.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from kachel.dsl.gradient import terms
from kachel.ir import expr as e
from kachel.ir.dependences import changed_in
from kachel.ir.expr import Apply, Cond, Expr
from kachel.ir.kernel import bodies
from kachel.ir.nodes import names_in
from kachel.ir.program import Assign, Body, Buffer, Declare, Read, Reduce


class _Shift(NamedTuple):
    is_factor: bool
    multiple: int
    scale: Expr | None
    """With `multiple`, it makes up `k`."""
    place: tuple[Expr, ...]
    """The subscripts of the maximum that is shifted."""


class _VariesError(Exception):
    """A value depends on the shift in some other way."""


def neutral_maxima(body: Body) -> Iterator[Buffer]:
    """The body has been flattened."""
    own = {node.buffer: node.fill for node in body if isinstance(node, Declare)}
    for at, node in enumerate(body):
        for inner in bodies(node):
            yield from neutral_maxima(inner)
        if isinstance(node, Assign) and node.target.buffer in own and terms.covers_target(node):
            is_maximum = isinstance(node.value, Reduce) and node.value.op in ("max", "min")
            if is_maximum and node.op is None and _cancels(node.target, body, at, own):
                yield node.target.buffer


def _cancels(top: Read, body: Body, start: int, fills: dict[Buffer, Expr]) -> bool:
    moved = {top.buffer: (top.subscripts, _Shift(False, 1, None, top.subscripts))}
    written = changed_in(body[:start])
    try:
        for node in body[start + 1 :]:
            if not node.names.isdisjoint(moved):
                if not isinstance(node, Assign) or node.target.buffer in moved:
                    return False
                tests = node.condition, *node.target.subscripts, *node.axes
                if not names_in(tests).isdisjoint(moved):
                    return False
                if shift := _shift_of(node.value, moved):
                    buffer, at = node.target.buffer, node.target.subscripts
                    is_new = buffer in fills and buffer not in written and node.op is None
                    is_zero = is_new and terms.is_number(fills[buffer], 0) and shift.is_factor
                    is_whole = is_new and terms.covers_target(node)
                    if not ((is_whole or is_zero) and set(shift.place) <= set(at)):
                        return False
                    moved[buffer] = at, shift
            written |= changed_in(node)
    except _VariesError:
        return False
    return top.buffer not in changed_in(body[:start])


def _shift_of(value: Expr, moved: dict[Buffer, tuple[tuple[Expr, ...], _Shift]]) -> _Shift | None:
    @cache
    def of(node: Expr) -> _Shift | None:
        if node.names.isdisjoint(moved):
            return None
        match node:
            case Read(buffer, at, None) if names_in(at).isdisjoint(moved) and buffer in moved:
                own, shift = moved[buffer]
                return shift._replace(place=tuple(at[own.index(x)] for x in shift.place))
            case Reduce("add", axes, term, test) if names_in([test, axes]).isdisjoint(moved):
                inner = of(term)
                if not inner or (inner.is_factor and names_in(inner.place).isdisjoint(axes)):
                    return inner
            case Cond(test, then, otherwise) if not of(test):
                return _either(then, of(then), otherwise, of(otherwise))
            case Apply():
                return _applied(node, [of(operand) for operand in node.args])
        raise _VariesError

    return of(value)


def _either(one: Expr, first: _Shift | None, other: Expr, second: _Shift | None) -> _Shift | None:
    """No shift changes an infinity, and no factor a zero."""
    for constant, shift in (one, second), (other, first):
        number = constant.value if isinstance(constant, e.Const) else 1
        if shift and (number == 0 if shift.is_factor else math.isinf(number)):
            return shift
    if first != second:
        raise _VariesError
    return first


def _applied(node: Apply, shifts: list[_Shift | None]) -> _Shift | None:
    if not (found := [shift for shift in shifts if shift]):
        return None
    shift, are_factors = found[0], all(each.is_factor for each in found)
    are_alike = all(each._replace(multiple=0) == shift._replace(multiple=0) for each in found)
    match node.op, are_factors:
        case ("cast", _) | ("neg", True) if node.type.is_float:
            return shift
        case "neg", False:
            return shift._replace(multiple=-shift.multiple)
        case ("exp", False) | ("log", True):
            return shift._replace(is_factor=not are_factors)
        case "add" | "sub", True if shifts[0] == shifts[1]:
            return shift
        case ("add" | "sub", False) | ("mul" | "div", True) if are_alike:
            left, right = (each.multiple if each else 0 for each in shifts)
            multiple = left + right if node.op in ("add", "mul") else left - right
            return shift._replace(multiple=multiple) if multiple else None
        case "mul" | "div", False if shifts[0] and not shifts[1] and not shift.scale:
            by = node.args[1]
            if not any(isinstance(name, e.Index | Buffer) for name in by.names):
                return shift._replace(scale=Apply(node.op, (e.const(1, by.type), by), by.type))
    raise _VariesError
