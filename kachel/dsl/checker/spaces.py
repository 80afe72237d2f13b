"""The index variables of a statement: their ranges, and their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kachel.dsl import syntax
from kachel.dsl.checker import builtins, ranges, tensors
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import (
    Function,
    Inert,
    Namespace,
    Number,
    Operator,
    Range,
    Scope,
    Tensor,
)
from kachel.errors import CompileError
from kachel.ir import expr as e


@contextmanager
def of_statement(
    context: Context,
    targets: Sequence[syntax.Syntax],
    clauses: syntax.Clauses,
    define: Callable[[ranges.IterationSpace, syntax.Name], None] | None = None,
) -> Iterator[ranges.IterationSpace]:
    """The axes of a statement, with its index variables in scope.

    The clauses keep their order. A variable with no clause goes before the first one that comes
    after it on the left, is not on the left, or uses it. `define` gives it its meaning.
    """
    targets = [node.base if isinstance(node, syntax.Member) else node for node in targets]
    items = [item for target in targets for item in tensors.split(target)[1]]
    left: dict[str, syntax.Name] = {}
    for name in (name for item in items for name in syntax.free_names(item)):
        left.setdefault(name.word, name)
    explicit = {clause.name.word for clause in clauses if isinstance(clause, syntax.Clause)}
    order = list(left)
    waiting = [word for word in order if word not in explicit and is_free(context, word)]
    with context.setting(scope=Scope(context.scope)):
        space = ranges.IterationSpace(context)
        for clause in (*clauses, None):
            for word in [word for word in waiting if _goes_before(word, clause, order)]:
                waiting.remove(word)
                if define:
                    define(space, left[word])
                else:
                    space.add_variable(left[word], _range_of(context, left[word], targets))
            if clause:
                space.add(clause)
        yield space


def is_free(context: Context, word: str) -> bool:
    """Whether a word has no meaning that could be subscripted or be a subscript."""
    value = context.scope.find(word)
    if value is None or isinstance(value, Function | Operator | Namespace):
        return True
    is_builtin = value is builtins.SCOPE.values.get(word) and word not in ("True", "False")
    return is_builtin or type(value) is Inert


def _goes_before(word: str, clause: syntax.Clause | syntax.Filter | None, left: list[str]) -> bool:
    if clause is None:
        return True
    source = clause.test if isinstance(clause, syntax.Filter) else clause.over
    if any(name.word == word for name in syntax.free_names(source)):
        return True
    return isinstance(clause, syntax.Clause) and clause.name.word not in left[: left.index(word)]


def _range_of(
    context: Context, name: syntax.Name, targets: Sequence[syntax.Syntax]
) -> Range | list[Range]:
    found = axes_under(context, name, targets)
    if found is None:
        note = f"add a clause such as 'for {name.word} in N', or let it stand alone in a subscript"
        raise CompileError.at(name.where, f"the range of '{name.word}' is not known", note)
    return found


def axes_under(
    context: Context, name: syntax.Name, trees: Sequence[syntax.Syntax]
) -> Range | list[Range] | None:
    """The first axis where a variable stands alone, outermost first. A `*b` has a list of them."""
    nodes = list(trees)
    for node in nodes:
        base, items = tensors.split(node)
        for at, item in enumerate(items):
            inner = item.value if isinstance(item, syntax.Starred) else item
            if not (isinstance(inner, syntax.Name) and inner.word == name.word):
                continue
            source = tensors.axes_source(context, base)
            before, after = _width(context, items[:at]), _width(context, items[at + 1 :])
            if isinstance(source, Number) and not (before or after or inner is item):
                return []
            tensors.with_subscripts(
                source, (e.ZERO,) * (before + (inner is item) + after), node.where
            )
            assert isinstance(source, Tensor)
            axes = source.axes
            return axes[before] if inner is item else axes[before : len(axes) - after]
        nodes += items or syntax.children(node)
    return None


def _width(context: Context, items: Sequence[syntax.Syntax]) -> int:
    """How many axes some subscripts take. A `*b` that has no value yet takes none."""
    width = 0
    for item in items:
        if not isinstance(item, syntax.Starred):
            width += 1
        elif not (isinstance(item.value, syntax.Name) and is_free(context, item.value.word)):
            width += len(context.spread([item], context.position))
    return width
