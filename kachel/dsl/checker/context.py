"""What every part of the checker shares: scopes, the IR made so far, and the dispatchers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kachel.dsl import limits, syntax
from kachel.dsl.checker import arithmetic
from kachel.dsl.checker.values import BOOL, DType, Entity, Items, Number, Scalar, Scope, Tensor
from kachel.errors import CompileError, Where, suggestion
from kachel.ir import expr as e
from kachel.ir.nodes import Node, find, substitute
from kachel.ir.program import Buffer, Require, Statement, Tile
from kachel.ir.types import Type

_COPIES_INPUTS = "copies inputs"


class Exit:
    """A jump target: a loop's iteration, a `def` or the op. See `flow.py`."""

    def __init__(self, kind: str, going: Buffer, running: Buffer | None = None) -> None:
        self.kind = kind
        self.going = going
        """False once the rest of the iteration or function is to be skipped."""
        self.running = running
        self.jumps = 0
        self.is_tested = self.is_broken = self.is_certain = False
        self.result: Entity | None = None
        self.results: list[Tensor] = []
        """Where a `def` keeps its value, unless it is sure to reach its first `return`."""
        self.conditions = 0
        """`Context.conditions` at its start."""


class UndecidedError(Exception):
    """A recursion ends on the values of these parameters, so the check cannot go on without."""

    def __init__(self, params: frozenset[e.Param]) -> None:
        self.params = params


class Context(ABC):
    """The state of one pass over an op, and the way to check any part of a construct."""

    def __init__(self, inferred: dict[Hashable, DType]) -> None:
        self.scope = Scope()
        self.body: list[Statement] = []
        self.exits: list[Exit] = []
        self.calls: tuple[tuple[syntax.Syntax, syntax.Function], ...] = ()
        self.indexing = False
        """Inside a subscript, a range bound or a shape, where all integers are 64-bit."""
        self.inferred = inferred
        """The types that earlier passes found for scalars. If one widens, this pass `is_stale`."""
        self.is_stale = False
        self.files: dict[object, Scope] = {}
        self.params: set[e.Param] = set()
        self.tiles: list[Tile] = []
        self.requires: list[Require] = []
        self.inlined: set[Statement] = set()
        """The statements that come from other ops."""
        self.snapshots: set[Buffer] = set()
        """The scalars that are assigned only once."""
        self.statement_axes: set[Node] = set()
        """The variables of statements and generators, which no statement of `body` can use."""
        self.constants: dict[e.Param, e.Expr | None] = {}
        """The parameters that are compiled in, with the values of those that were asked for."""
        self.is_recursive = False
        """Inside a `def` that calls itself, where a constant decides a test."""
        self.conditions = 0
        """How many loops and undecided branches are around this point."""
        self.may_hoist = False
        """In a part of an assignment that is always evaluated, so a call can go before it."""
        self.function: syntax.Block = ()
        """The body of the op or the `def` that is being checked."""
        self.ended: set[str] = set()
        self.type_tests = 0
        self.depth = self.block_depth = self.inlined_calls = self.inlined_nodes = 0
        self._has_aliases = False
        self._uses: Counter[str] = Counter()
        self._names: set[str] = set()

    @abstractmethod
    def evaluate(self, node: syntax.Syntax, /) -> Entity:
        """Dispatch on an expression, and give its value. It may hoist statements to `body`."""

    @abstractmethod
    def check(self, node: syntax.Syntax, /) -> None:
        """Dispatch on a statement, and append its IR to `body`."""

    def scalar(self, node: syntax.Syntax) -> Scalar:
        return self.evaluate(node).as_scalar(node.where)

    def number(self, node: syntax.Syntax) -> Number:
        return self.evaluate(node).as_number(node.where)

    def test(self, node: syntax.Syntax) -> e.Expr:
        return arithmetic.truth(self.scalar(node))

    def branch_test(self, node: syntax.Syntax) -> tuple[e.Expr, bool]:
        """A test, and whether it is decided now. If it is, the other branch is not checked."""
        before = self.type_tests
        condition = self.test(node)
        if self.is_recursive:
            condition = self.decided(condition)
        is_decided = self.is_recursive or self.type_tests > before
        return condition, is_decided and isinstance(condition, e.Const)

    def decided(self, value: e.Expr) -> e.Expr:
        """A value as a constant, if it depends only on parameters that are compiled in."""
        if not value.names <= self.constants.keys():
            return value
        used = {param: x for param, x in self.constants.items() if param in value.names}
        if None in used.values():
            raise UndecidedError(frozenset(param for param, x in used.items() if x is None))
        return substitute(value, {param: x for param, x in used.items() if x})

    def spread(
        self, nodes: Iterable[syntax.Syntax], evaluate: Callable[[syntax.Syntax], Entity]
    ) -> list[tuple[syntax.Syntax, Entity]]:
        """Each node with its value. A starred one comes once for each of its items."""
        found: list[tuple[syntax.Syntax, Entity]] = []
        for node in nodes:
            if not isinstance(node, syntax.Starred):
                found.append((node, evaluate(node)))
                continue
            value = evaluate(node.value)
            if not isinstance(value, Items):
                note = "'*' takes the sizes of a '*B', the variables of 'for *b in B', or a tuple"
                raise CompileError.at(node.where, f"cannot unpack {value.noun}", note)
            self.count_terms(len(value.items), node.where)
            found += [(node, item) for item in value.items]
        return found

    def indices(self, nodes: Iterable[syntax.Syntax]) -> tuple[e.Expr, ...]:
        pairs = self.spread(nodes, self.position)
        return tuple(arithmetic.as_index(value, node.where) for node, value in pairs)

    def require(self, test: e.Expr, message: str, where: Where) -> None:
        if test is not e.TRUE:
            self.body.append(Require(test, message, where))

    def require_shape(self, test: e.Expr, message: str, where: Where) -> None:
        """Like `require`, before the current statement. What is sure to fail is refused now."""
        if not self.statement_axes.isdisjoint(test.names):
            note = "this cannot be tested for an index variable: use a 'for' loop"
            raise CompileError.at(where, message, note)
        if test is e.FALSE and not self.conditions:
            raise CompileError.at(where, message)
        self.require(test, message, where)

    def position(self, node: syntax.Syntax) -> Entity:
        """The value of a subscript, a bound or an extent, with all its integers in 64 bits."""
        with self.setting(indexing=True):
            return self.evaluate(node)

    def index(self, node: syntax.Syntax) -> e.Expr:
        return arithmetic.as_index(self.position(node), node.where)

    def kind(self, node: syntax.Syntax) -> DType:
        value = self.evaluate(node)
        if not isinstance(value, DType):
            raise value.mismatch("a type", node.where)
        return value

    def look_up(self, name: syntax.Name) -> Entity:
        if value := self.scope.find(name.word):
            return value
        message = f"unknown name '{name.word}'"
        if name.word in self.ended:
            note = "a name ends with its block: give it a value before the block"
            raise CompileError.at(name.where, message, note)
        note = "an index variable must be in a subscript on the left, or in a 'for' clause"
        message += suggestion(name.word, self.scope.words())
        raise CompileError.at(name.where, message, *[note] * self.indexing)

    def count_terms(self, terms: int, where: Where) -> None:
        """Charge the budget that stops inlining from growing an op exponentially."""
        self.inlined_nodes += terms
        if self.inlined_nodes > (limit := limits.INLINED_NODES):
            message = f"the op has more than {limit:,} terms once its calls are inlined"
            raise CompileError.at(where, message)

    def may_alias_inputs(self) -> bool:
        """Whether `t = x` can name the input itself. It does until some input is found written."""
        self._has_aliases = _COPIES_INPUTS not in self.inferred
        return self._has_aliases

    def stop_aliasing_inputs(self) -> None:
        if self._has_aliases:
            self.inferred[_COPIES_INPUTS], self.is_stale = BOOL, True

    def new_flag(self, label: str) -> Buffer:
        return Buffer(self.fresh(label), Type.BOOL, ())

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

    @contextmanager
    def conditional(self) -> Iterator[None]:
        """Check code that may run any number of times, or not at all."""
        with self.setting(conditions=self.conditions + 1, may_hoist=False):
            yield

    def is_static(self, value: e.Expr) -> bool:
        """Whether a value can be computed from the sizes and attributes, before the op runs."""
        ops = {node.op for node in find(value, e.Apply)}
        return value.names <= self.params and ops.isdisjoint(("fma", "bitcast"))


def limit_depth(depth: int, where: Where, limit: int = limits.EXPRESSION_DEPTH) -> None:
    if depth > limit:
        message = f"this is nested more than {limits.EXPRESSION_DEPTH} deep once it is inlined"
        raise CompileError.at(where, message)
