"""Runs the checker: binds the two dispatchers, and iterates type inference to a fixed point."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

from kachel.dsl import limits
from kachel.dsl.checker import expressions, statements
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import DType
from kachel.errors import CompileError, Where
from kachel.ir.nodes import deep_recursion

T = TypeVar("T")

_MAX_PASSES = 20


class _Checker(Context):
    evaluate = expressions.evaluate
    check = statements.check


def run_checker(check: Callable[[Context], T], where: Where) -> T:
    """Call `check` with a new context each time, until no scalar's inferred type widens."""
    inferred: dict[Hashable, DType] = {}
    with deep_recursion():
        for _ in range(_MAX_PASSES):
            context = _Checker(inferred)
            try:
                result = check(context)
            except CompileError:
                if not context.is_stale or context.inlined_nodes > limits.INLINED_NODES:
                    raise
            if not context.is_stale:
                return result
    raise CompileError.at(where, "the types of the scalars do not settle: declare them")
