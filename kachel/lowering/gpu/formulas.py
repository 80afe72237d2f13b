"""Sizes that the host computes for each call, as JSON that `runtime/gpu/loader.py` evaluates."""

from __future__ import annotations

from typing import Any

from kachel.ir.expr import Apply, Cond, Const, Expr, Index, Param, Sum
from kachel.ir.nodes import find, names_in
from kachel.ir.types import Type

_OPERATIONS = frozenset(
    ["mul", "floordiv", "mod", "min", "max", "lt", "le", "eq", "ne", "and", "or", "xor"]
    + [f"arith.{name}" for name in ("divsi", "remsi", "shrsi")]  # A signed division, read back.
)


def is_formula(value: Expr, given: tuple[Index, ...] = ()) -> bool:
    """`given` are the variables of loops that the host runs."""
    return all(
        part.type in (Type.INDEX, Type.BOOL)
        and (
            isinstance(part, Const | Param | Sum | Cond)
            or part in given
            or (isinstance(part, Apply) and part.op in _OPERATIONS)
        )
        for part in find(value, Expr)
    )


def formula(value: Expr) -> Any:
    """A number, a name, or a list of an operation and its operands."""
    match value:
        case Const():
            return int(value.value)
        case Param() | Index():
            return value.name
        case Sum(terms, offset):
            return ["sum", offset, *(["mul", formula(term), factor] for term, factor in terms)]
        case Cond(test, then, otherwise):
            return ["select", *map(formula, (test, then, otherwise))]
        case Apply(op, args):
            return [op.removeprefix("arith."), *map(formula, args)]
    raise AssertionError(value)


def is_known_to_host(*values: Expr) -> bool:
    """Whether each is a formula of parameters, and of loops whose ranges are such formulas."""
    loops = tuple(name for name in names_in(values) if isinstance(name, Index))
    return all(is_formula(part, loops) for part in (*values, *(loop.stop for loop in loops)))
