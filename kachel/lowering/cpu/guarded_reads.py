"""Redundant check elimination: a read that the program's own tests keep in range cannot fail."""

from __future__ import annotations

from functools import cache
from typing import Any

from kachel.ir.expr import Cond, Expr, conjuncts, negate
from kachel.ir.kernel import Check, Kernel, Load, unchecked, written
from kachel.ir.nodes import Node, contains, map_children
from kachel.ir.presburger import can_hold
from kachel.ir.program import If

_MAX_FACTS = 8
"""Only the innermost tests count."""


def drop_guarded_checks(kernel: Kernel) -> Kernel:
    """The check becomes a plain test, as for `??`. So the read is still safe wherever it is moved.

    Before:  y[i] = (x[i - 1] if check(0 <= i - 1) else 0) if i > 0 else 1
    After:   y[i] = (x[i - 1] if 0 <= i - 1 else 0) if i > 0 else 1
    """
    changed = written(kernel.body)

    def assuming(facts: tuple[Expr, ...], test: Expr) -> tuple[Expr, ...]:
        fixed = (each for each in conjuncts(unchecked(test)) if each.names.isdisjoint(changed))
        return (*facts, *fixed)[-_MAX_FACTS:]

    def under(node: Node, facts: tuple[Expr, ...]) -> Any:
        if node.is_name or not contains(node, Check):
            return node
        return visit(node, tuple(fact for fact in facts if not fact.names.isdisjoint(node.names)))

    @cache
    def visit(node: Node, facts: tuple[Expr, ...]) -> Node:
        match node:
            case Cond(test, Load() as element, otherwise) if _are_passed(test, facts):
                return node.remake(unchecked(test), under(element, facts), under(otherwise, facts))
            case Cond(test, then, otherwise):
                one = under(then, assuming(facts, test))
                return node.remake(
                    under(test, facts), one, under(otherwise, assuming(facts, negate(test)))
                )
            case If(test, then, otherwise):
                arms = (
                    tuple(under(each, assuming(facts, holds)) for each in body)
                    for body, holds in ((then, test), (otherwise, negate(test)))
                )
                return node.remake(under(test, facts), *arms)
        return map_children(node, lambda child: under(child, facts))

    return kernel.with_body(under(statement, ()) for statement in kernel.body)


def _are_passed(checks: Expr, facts: tuple[Expr, ...]) -> bool:
    """Whether a test consists of checks, and follows from the facts."""
    parts = conjuncts(checks)
    if not facts or not all(isinstance(x, Check) and not contains(x.test, Check) for x in parts):
        return False
    test = unchecked(checks)
    return set(conjuncts(test)) <= set(facts) or not can_hold(*facts, negate(test))
