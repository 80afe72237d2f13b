"""What the text printed so far has given names to."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count

from kachel.dsl import make, syntax
from kachel.dsl.checker import builtins
from kachel.dsl.parser import SOFT_KEYWORDS
from kachel.dsl.printer.phrases import Phrase
from kachel.dsl.syntax import Syntax
from kachel.dsl.unparser import is_name
from kachel.ir.dependences import defined_in
from kachel.ir.nodes import Node


class Scope:
    def __init__(self) -> None:
        self.known = ChainMap[Node, Phrase]()
        """The spelling of each buffer, parameter, variable and named subexpression."""
        self.words = ChainMap[str, None]()
        self.body: list[Syntax] = []
        """The statements of the innermost block. A `def` goes there, before its statement."""
        self.pending: list[str] = []
        """The variables bound since that block began, which such a `def` must be given."""
        self.functions: set[str] = set()
        self.tile_sizes: set[Node] = set()
        """They have no name: a value uses one only through the length of its tile."""

    def fresh(self, label: str) -> str:
        """A word like `label` that hides no other. It is free again when its block ends."""
        stem = re.sub(r"\W|^(?=\d)|^$", "_", label)
        taken = self.words, self.functions, builtins.SCOPE.values, SOFT_KEYWORDS
        words = chain([stem], (f"{stem}{number}" for number in count(1)))
        word = next(x for x in words if is_name(x) and not any(x in each for each in taken))
        self.words[word] = None
        return word

    def is_visible(self, node: Node) -> bool:
        """Whether all that a value takes from outside itself has a name here."""
        unknown = {name for name in node.names if name not in self.known} - self.tile_sizes
        return not unknown or unknown <= defined_in(node)

    @contextmanager
    def clauses(self) -> Iterator[None]:
        """The names bound in here are forgotten afterwards."""
        before = self.known, self.words, self.pending
        self.known, self.words = self.known.new_child(), self.words.new_child()
        self.pending = list(self.pending)
        try:
            yield
        finally:
            self.known, self.words, self.pending = before

    @contextmanager
    def block(self) -> Iterator[list[Syntax]]:
        outer, self.body = self.body, []
        try:
            with self.clauses():
                self.pending = []
                yield self.body
        finally:
            self.body = outer

    def define(self, label: str, body: list[Syntax]) -> Syntax:
        """Add a `def` before the current statement, and give a call of it."""
        word, used = self.fresh(label), make.words_in(*body)
        self.functions.add(word)
        arguments = [each for each in self.pending if each in used]
        parameters = tuple(map(make.parameter, arguments))
        self.body.append(syntax.Function(make.NOWHERE, make.name(word), parameters, None, (*body,)))
        return make.call(word, *map(make.name, arguments))
