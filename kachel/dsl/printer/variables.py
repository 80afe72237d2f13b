"""Undoing the normalisation of loops: each variable gets the start and the step that read best.

Before:  for i in N - 2: y[i + 1] = x[i + 2] - x[i]
After:   for i in range(1, N - 1): y[i] = x[i + 1] - x[i - 1]
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kachel.dsl import make
from kachel.dsl.checker.values import between
from kachel.dsl.printer.sharing import bound_by
from kachel.ir import expr as e
from kachel.ir.algebra import split_linear
from kachel.ir.nodes import Node
from kachel.ir.program import Assign, Body
from kachel.ir.types import Type

_MAX_CANDIDATES = 8


class Span(NamedTuple):
    """`range(start, stop, step)`."""

    start: e.Expr
    stop: e.Expr
    step: int = 1


class Variable(NamedTuple):
    """`symbol` stands for the source's variable, which is `start + step * index`."""

    symbol: e.Param
    start: e.Expr
    step: int


def is_polynomial(node: Node) -> bool:
    is_product = isinstance(node, e.Apply) and node.op == "mul" and node.type is Type.INDEX
    return is_product or isinstance(node, e.Sum | e.Index)


def span_of(start: e.Expr, count: e.Expr, step: int = 1) -> Span | None:
    """A range from which the checker gets this very count."""
    sign, stops = 1 if step > 0 else -1, []
    for distance in _distances(count, abs(step)):
        match start + distance * sign:
            case e.Apply("max", (high, low)) if low is start:
                stops.append(high)
            case stop:
                stops.append(stop)
    for stop in stops:
        if between(start, stop, e.index(step), make.NOWHERE).count is count:
            return Span(start, stop, step)
    return None


def _distances(count: e.Expr, step: int) -> Iterator[e.Expr]:
    """Guesses at what was divided by `step`, rounding up, to give a count."""
    for term, _ in e.terms_of(count)[0]:
        if isinstance(term, e.Apply) and term.op == "floordiv" and e.known(term.args[1]) == step:
            yield (count - term) * step + term.args[0] - (step - 1)
    yield count * step


class Variables:
    def __init__(self, body: Body) -> None:
        self.bound: dict[e.Index, Variable] = {}
        self._depths: dict[Node, int] = {}
        self._uses: defaultdict[e.Expr, list[e.Expr]] = defaultdict(list)
        """The whole polynomials that each index is in. Those in a target are listed twice."""
        seen: set[Node] = set(body)
        pending: list[Node] = list(body)
        while pending:
            node = pending.pop()
            pending += [child for child in node.children if child not in seen]
            seen.update(node.children)
            if not is_polynomial(node):
                self._note_uses(node)

    def _note_uses(self, node: Node) -> None:
        uses = [x for x in node.children if isinstance(x, e.Expr) and x not in bound_by(node)]
        uses += node.target.subscripts if isinstance(node, Assign) else ()
        for use in filter(is_polynomial, uses):
            for factor in {x for term, _ in e.terms_of(use)[0] for x in e.factors_of(term)}:
                self._uses[factor].append(use)

    def bind(self, index: e.Index, span: Span) -> e.Param:
        symbol = e.Param(f"{index.name} as written", Type.INDEX)
        self.bound[index] = Variable(symbol, self.as_written(span.start), span.step)
        self._depths[symbol] = len(self._depths)
        return symbol

    def depth(self, factor: Node) -> float:
        """A sort key: outer variables come before inner ones, and those before all else."""
        return self._depths.get(factor, float("inf"))

    def as_written(self, value: e.Expr) -> e.Expr:
        """A polynomial in terms of the source's variables. Its other factors stay as they are."""
        terms, offset = e.terms_of(value)
        parts = []
        for term, multiple in terms:
            factors, scale = e.factors_of(term) if is_polynomial(term) else [term], multiple
            for at, factor in enumerate(factors):
                if isinstance(factor, e.Index) and factor in self.bound:
                    symbol, start, step = self.bound[factor]
                    if scale % step:
                        factors[at] = (symbol - start) // step
                    else:
                        factors[at], scale = symbol - start, scale // step
            parts.append((e.product(factors), scale))
        return e.linear(parts, offset)

    def best_span(self, index: e.Index, is_visible: Callable[[Node], bool]) -> Span:
        """The range that leaves the fewest terms in the uses of a variable, and in itself."""
        # The start of an inner variable can take up the terms of a use that it is in.
        uses = [(x, 4 if self._is_innermost(index, x) else 1) for x in self._uses[index]]

        def cost(span: Span) -> int:
            self.bind(index, span)
            ends = self._size(span.start) + self._size(span.stop) + (span.step != 1)
            return 2 * ends + sum(weight * self._size(use) for use, weight in uses)

        candidates = dict.fromkeys(self._candidates(index, is_visible))
        spans = (span_of(x, index.stop, step) for x, step in list(candidates)[:_MAX_CANDIDATES])
        return min([Span(e.ZERO, index.stop), *filter(None, spans)], key=cost)

    def _is_innermost(self, index: e.Index, use: e.Expr) -> bool:
        indices = [term for term, _ in e.terms_of(use)[0] if isinstance(term, e.Index)]
        return all(each is index or each in self.bound for each in indices)

    def _candidates(
        self, index: e.Index, is_visible: Callable[[Node], bool]
    ) -> Iterator[tuple[e.Expr, int]]:
        """The start that the count is clamped to, and those that make a use the variable alone."""
        for distance in _distances(index.stop, 1):
            clamps = (term for term, _ in e.terms_of(distance)[0] if isinstance(term, e.Apply))
            yield from ((term.args[1], 1) for term in clamps if term.op == "max")
        uses = [split_linear(use, index) for use in self._uses[index]]
        scales = [factor for scale, _ in uses for _, factor in monomials(scale or e.ONE)]
        for scale, rest in uses:
            terms, offset = e.terms_of(rest)
            start = e.linear([term for term in terms if is_visible(term[0])], offset)
            step = scale and e.known(scale)
            if step == 1 or (step and index.step is e.ONE and not any(x % step for x in scales)):
                yield start, step

    def _size(self, value: e.Expr) -> int:
        return sum(
            1 + (abs(x) != 1 and term is not e.ONE) for term, x in monomials(self.as_written(value))
        )


def monomials(value: e.Expr) -> list[tuple[e.Expr, int]]:
    terms, offset = e.terms_of(value)
    return [*terms, *[(e.ONE, offset)] * bool(offset)]
