"""The names at the top level of a file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kachel.dsl import syntax
from kachel.dsl.checker import builtins
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Entity, Function, Namespace, Operator, Scope
from kachel.dsl.definition import Definition
from kachel.errors import CompileError


@dataclass(frozen=True, eq=False)
class File:
    """What each name is: a statement here, an imported file, or a name in an imported file."""

    names: dict[str, Meaning]
    define: Callable[[syntax.Op], Definition]
    """Checks one of its ops, once."""

    def origin(self, word: str) -> Meaning:
        """What a name means to a file that imports it, by whichever route."""
        meaning = self.names[word]
        return (self, word) if isinstance(meaning, syntax.Syntax) else meaning


Meaning = syntax.Syntax | File | tuple[File, str]


def scope_of(context: Context, file: File) -> Scope:
    if file not in context.files:
        context.files[file] = scope = Scope(builtins.SCOPE, is_function=True)
        for word, meaning in file.names.items():
            match meaning:
                case File():
                    scope.values[word] = Namespace(scope_of(context, meaning))
                case tuple((other, original)):
                    scope.pending[word] = partial(scope_of(context, other).own, original)
                case syntax.Function():
                    scope.values[word] = Function(meaning, scope)
                case syntax.Op():
                    scope.values[word] = Operator(meaning, file.define)
                case syntax.Syntax():
                    defer(context, scope, meaning)
    return context.files[file]


def defer(context: Context, scope: Scope, node: syntax.Syntax) -> None:
    """Check a definition lazily, on the first use of one of its names. It may emit no IR."""
    is_running = False

    def define(word: str) -> Entity | None:
        nonlocal is_running
        if is_running:
            raise CompileError.at(node.where, "this definition depends on itself")
        is_running = True
        own = Scope(scope, is_function=True)
        with context.setting(indexing=False, calls=()), context.block(node.where, own) as body:
            context.check(node)
        if body:
            message = "this is needed before the op runs, so it cannot read data or loop"
            raise CompileError.at(node.where, message)
        scope.values.update(own.values)
        return own.values.get(word)

    scope.pending.update({word: partial(define, word) for word in syntax.defined_names(node)})
