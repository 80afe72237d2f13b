"""`value_of` for the short index expressions that every call computes, several times as quick."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from kachel.dsl import expr as e
from kachel.dsl.program import NonZero
from kachel.dsl.scalars import COMPARISONS
from kachel.dsl.types import Type

Formula = Callable[[Mapping[e.Param, Any]], Any]

_DEEPEST = 8
"""A formula computes a shared part each time that it is used."""
_LEAST, _GREATEST = Type.INDEX.limits
_ON_INDICES = {name: getattr(operator, name) for name in ("mul", "floordiv", "mod", *COMPARISONS)}
_ON_INDICES |= {"min": min, "max": max}


@lru_cache(maxsize=4096)
def formula(value: e.Expr, exact: bool) -> Formula:
    """It leaves whatever is unusual, such as an overflow, to `value_of`."""
    general = partial(e.value_of, value, exact=exact)
    match value:
        case e.Param():
            return operator.itemgetter(value)
        case e.Const(number):
            return lambda _: number
        case _ if value.depth > _DEEPEST:
            return general
        case e.Sum(terms, offset):
            parts = [(formula(term, exact), factor) for term, factor in terms]

            def total(values: Mapping[e.Param, Any]) -> Any:
                result = offset
                for part, factor in parts:
                    result += part(values) * factor
                return result if _LEAST <= result <= _GREATEST else general(values)

            return total
        case e.Apply(op, (first, second)) if op in _ON_INDICES and first.type is Type.INDEX:
            apply, left, right = _ON_INDICES[op], formula(first, exact), formula(second, exact)

            def applied(values: Mapping[e.Param, Any]) -> Any:
                result = apply(left(values), right(values))
                return result if _LEAST <= result <= _GREATEST else general(values)

            return applied
        case e.Cond():
            test, then, otherwise = (formula(x, exact) for x in value.fields())
            return lambda values: then(values) if test(values) else otherwise(values)
        case NonZero(divisor):
            inner = formula(divisor, exact)
            return lambda values: inner(values) or general(values)
    return general
