"""The state of one pass over an op: its scopes, its names and the statements made so far."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from kachel.dsl import expr as e
from kachel.dsl import limits, syntax
from kachel.dsl.checker.values import Kind, Value, Variable
from kachel.dsl.errors import CompileError, Where
from kachel.dsl.nodes import deep_recursion, find
from kachel.dsl.program import Buffer, Require, Statement, Tile

T = TypeVar("T")

_MOST_PASSES = 20


class Scope:
    """The names of a block. Those in `pending` are worked out when they are first used."""

    def __init__(self, parent: Scope | None = None, is_function: bool = False) -> None:
        self.parent, self.is_function = parent, is_function
        self.values: dict[str, Value] = {}
        self.pending: dict[str, Callable[[], None]] = {}
        self.reassigned: Counter[str] = Counter()
        """How often the rest of the block assigns to each name."""

    def chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def own(self, word: str) -> Value | None:
        if word not in self.values and word in self.pending:
            self.pending[word]()
        return self.values.get(word)

    def all(self, word: str) -> Iterator[Value]:
        """Every meaning of a word, innermost first."""
        return (value for scope in self.chain() if (value := scope.own(word)))

    def local(self, word: str) -> Value | None:
        """What assigning to a word would change. As in Python, that is nothing past a `def`."""
        for scope in self.chain():
            if word in scope.values or scope.is_function:
                return scope.values.get(word)
        return None

    def words(self) -> list[str]:
        return [word for scope in self.chain() for word in (*scope.values, *scope.pending)]


class Exit:
    """Something that a statement can leave early: a loop's iteration, a `def` or the op."""

    def __init__(self, kind: str, going: Buffer, running: Buffer | None = None) -> None:
        self.kind = kind
        self.going = going
        """False once the rest of the iteration or function is to be skipped."""
        self.running = running
        self.jumps = 0
        self.is_tested = self.is_broken = self.is_certain = False
        self.result: Value | None = None
        self.results: list[Variable] = []
        """Where a `def` keeps its value, unless its only `return` is its last statement."""
        self.last: syntax.Syntax | None = None


class Context:
    def __init__(self, hints: dict[Hashable, Kind]) -> None:
        self.scope = Scope()
        self.body: list[Statement] = []
        self.top: list[Statement] | None = None
        """The op's own block, whose `require`s can be tested before it runs."""
        self.exits: list[Exit] = []
        self.calls: tuple[tuple[syntax.Syntax, syntax.Function], ...] = ()
        self.indexing = False
        """Inside a subscript, a range bound or a shape, where all integers are 64-bit."""
        self.hints = hints
        """The types that earlier passes found for scalars."""
        self.is_stale = False
        self.files: dict[object, Scope] = {}
        self.params: set[e.Param] = set()
        self.tiles: list[Tile] = []
        self.requires: list[Require] = []
        self.facts: list[e.Expr] = []
        """What the op's `require`s show not to be negative."""
        self.settled: set[Buffer] = set()
        """The scalars that are assigned only once."""
        self.ended: set[str] = set()
        self.type_tests = 0
        self.depth = self.block_depth = self.inlined_calls = self.inlined_nodes = 0
        self._uses: Counter[str] = Counter()
        self._names: set[str] = set()

    def fresh(self, label: str) -> str:
        """A name that nothing else in the program has."""
        name = label
        while name in self._names:
            self._uses[label] += 1
            name = f"{label}.{self._uses[label]}"
        self._names.add(name)
        return name

    @contextmanager
    def setting(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)

    @contextmanager
    def block(self, where: Where, scope: Scope | None = None) -> Iterator[list[Statement]]:
        """Collect statements in a new list, and names in a new scope."""
        if self.block_depth >= limits.BLOCK_DEPTH:
            message = f"blocks and calls are nested more than {limits.BLOCK_DEPTH} deep"
            raise CompileError.at(where, message)
        scope = scope or Scope(self.scope)
        with self.setting(scope=scope, body=[], block_depth=self.block_depth + 1):
            yield self.body
        if not scope.is_function:
            self.ended.update(scope.values)

    def is_static(self, value: e.Expr) -> bool:
        """Whether a value can be computed from the sizes and attributes, before the op runs."""
        ops = {node.op for node in find(value, e.Apply)}
        return value.names <= self.params and ops.isdisjoint(("fma", "bitcast"))


def settle(check: Callable[[Context], T], where: Where) -> T:
    """Check again and again, until the type of no scalar changes."""
    hints: dict[Hashable, Kind] = {}
    with deep_recursion():
        for _ in range(_MOST_PASSES):
            context = Context(hints)
            try:
                result = check(context)
            except CompileError:
                if not context.is_stale or context.inlined_nodes > limits.INLINED_NODES:
                    raise
            if not context.is_stale:
                return result
    raise CompileError.at(where, "the types of the scalars do not settle: declare them")
