"""Constructors for syntax trees that no source was parsed for. `unparser.py` gives them a text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from kachel.dsl import syntax
from kachel.dsl.syntax import Syntax
from kachel.errors import Source, Where

NOWHERE = Where(Source("<built>", ""), 1, 1)


def name(word: str) -> syntax.Name:
    return syntax.Name(NOWHERE, word)


def text(characters: str) -> syntax.Text:
    return syntax.Text(NOWHERE, (characters,))


def number(value: complex) -> Syntax:
    """A literal has no sign, and `inf` and `nan` are names."""
    if isinstance(value, bool):
        return name(str(value))
    if isinstance(value, complex):
        return call("complex", number(value.real), number(value.imag))
    if math.copysign(1, value) < 0:
        return unary("-", number(-value))
    return syntax.Number(NOWHERE, value) if math.isfinite(value) else name(str(value))


def sequence(items: Iterable[Syntax]) -> syntax.Sequence:
    return syntax.Sequence(NOWHERE, tuple(items))


def unary(sign: str, operand: Syntax) -> Syntax:
    return syntax.Unary(NOWHERE, sign, operand)


def binary(sign: str, left: Syntax, right: Syntax) -> Syntax:
    """An arithmetic or logical operator, a comparison, or `??`."""
    if sign in ("<", "<=", ">", ">=", "==", "!=", "in"):
        return syntax.Compare(NOWHERE, left, ((sign, right),))
    if sign == "??":
        return syntax.Guarded(NOWHERE, left, right)
    return syntax.Binary(NOWHERE, left, sign, right)


def conditional(test: Syntax, then: Syntax, otherwise: Syntax) -> Syntax:
    return syntax.Conditional(NOWHERE, then, test, otherwise)


def subscript(base: Syntax, *items: Syntax) -> Syntax:
    """With no items, it is the base."""
    return syntax.Subscript(NOWHERE, base, items) if items else base


def member(base: Syntax, word: str) -> Syntax:
    return syntax.Member(NOWHERE, base, name(word))


def call(function: str | Syntax, /, *arguments: Syntax, **keywords: Syntax) -> Syntax:
    named = [syntax.Keyword(NOWHERE, name(word), value) for word, value in keywords.items()]
    callee = name(function) if isinstance(function, str) else function
    return syntax.Call(NOWHERE, callee, (*arguments, *named))


def clause(word: str, over: Syntax) -> syntax.Clause:
    return syntax.Clause(NOWHERE, name(word), over)


def assignment(target: Syntax, sign: str, value: Syntax, clauses: syntax.Clauses = ()) -> Syntax:
    """`sign` is `=`, or that of an update, such as `+=` or `max=`."""
    if sign == "=":
        return syntax.Assign(NOWHERE, (target, value), clauses or None)
    op = name(sign[:-1]) if sign[:-1].isalpha() else sign
    return syntax.Update(NOWHERE, target, op, value, clauses or None)


def parameter(
    word: str, annotation: Syntax | None = None, default: Syntax | None = None
) -> syntax.Parameter:
    return syntax.Parameter(NOWHERE, None, name(word), annotation, default)


def copied(tree: Any, replacements: Mapping[Syntax, Syntax]) -> Any:
    """A copy in which no node stands in two places, unless it is one of the replacements."""
    if isinstance(tree, Syntax):
        parts = (copied(part, replacements) for part in vars(tree).values())
        return replacements.get(tree) or type(tree)(*parts)
    return tuple(copied(item, replacements) for item in tree) if isinstance(tree, tuple) else tree


def words_in(*nodes: Syntax) -> set[str]:
    return {node.word for node in syntax.walk(nodes) if isinstance(node, syntax.Name)}
