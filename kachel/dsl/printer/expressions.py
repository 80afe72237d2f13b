"""Expressions and ranges as syntax."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce

import numpy as np

from kachel.dsl import make, syntax
from kachel.dsl.checker import arithmetic, ranges
from kachel.dsl.checker.values import DATA, DType, Scalar, Strength, Tensor
from kachel.dsl.printer import sharing, views
from kachel.dsl.printer.phrases import Forms, Oracle, Phrase, Template, type_name
from kachel.dsl.printer.scope import Scope
from kachel.dsl.printer.variables import Span, Variables, is_polynomial, monomials, span_of
from kachel.dsl.syntax import Syntax
from kachel.errors import CompileError
from kachel.ir import expr as e
from kachel.ir import scalars
from kachel.ir.nodes import Node, find
from kachel.ir.program import Block, Body, Buffer, NonZero, Read, Reduce, guarded_extreme
from kachel.ir.types import Type

SIGNS = {op: sign for sign, op in arithmetic.OPERATORS.items()}
_COMPARISONS = {"lt": ("<", ">"), "le": ("<=", ">="), "eq": ("==", "=="), "ne": ("!=", "!=")}
_REDUCTIONS = {"add": "sum", "mul": "prod", "or": "any", "and": "all"}
_ON_BITS = ("bitcast", "clz", "popcount")
"""These see the type that their operand was stored as, and not the one that it is computed in."""
_MAX_CHAIN = 50
"""A longer sum is cut up by parentheses, since each term would be a level of nesting."""


class Expressions(ABC):
    def __init__(self, oracle: Oracle, body: Body) -> None:
        self.oracle, self.scope, self.variables = oracle, Scope(), Variables(body)
        self.tiles: dict[e.Expr, tuple[e.Expr, Syntax]] = {}
        """The first member and the name of each tile, by its length."""

    @abstractmethod
    def statements(self, body: Body) -> None:
        """Add statements to the current block. An expression has them where a `def` loops."""

    def closed(self, node: e.Expr) -> Forms:
        """A whole expression. If parts of it need names, a `def` holds them."""
        if not (parts := self.shared([node], self.scope.is_visible)):
            return self.forms(node)
        with self.scope.block() as body, self.oracle.indexing(False):
            for part in parts:
                self.let(part)
            result = self._unspliced(self.forms(node)[-1])
        return self._called("value", body, result)

    def shared(self, roots: Sequence[Node], can_name: Callable[[e.Expr], bool]) -> list[e.Expr]:
        def parts_of(node: Node) -> list[Node]:
            if node.is_name or node in self.scope.known:
                return []
            if isinstance(node, e.Sum):
                return [term for term, _ in e.terms_of(self.variables.as_written(node))[0]]
            return sharing.operands(node)

        return sharing.shared(roots, parts_of, can_name)

    def let(self, node: e.Expr, label: str = "t") -> None:
        """Give a value a name in the current block."""
        phrase, name = self._unspliced(self.forms(node)[-1]), make.name(self.scope.fresh(label))
        self.scope.body.append(make.assignment(name, "=", phrase.node))
        self.scope.known[node] = Phrase(name, held(phrase.scalar))

    def _unspliced(self, phrase: Phrase) -> Phrase:
        """A call that is a whole right side would run its loops there, even if nothing needs it."""
        match phrase.node:
            case syntax.Call(function=syntax.Name(word=word)) if word in self.scope.functions:
                return self.oracle.cast(phrase, phrase.scalar.origin)
        return phrase

    def _called(self, label: str, body: list[Syntax], result: Phrase) -> Forms:
        call = self.scope.define(label, [*body, syntax.Return(make.NOWHERE, result.node)])
        return [self._here(Phrase(call, result.value))]

    def _here(self, phrase: Phrase) -> Phrase:
        """What a name, an element or a call gives in a subscript, if this is in one."""
        return self.oracle.build(lambda x: x, phrase)

    def index(self, node: e.Expr) -> Syntax:
        """A subscript, a bound or an extent."""
        with self.oracle.indexing():
            return self.forms(node)[-1].node

    def whole_index(self, node: e.Expr) -> Syntax:
        with self.oracle.indexing():
            return self.closed(node)[-1].node

    def test(self, node: e.Expr) -> Syntax:
        return self.closed(node)[-1].node

    def forms(self, node: e.Expr) -> Forms:
        if node in self.scope.known and not isinstance(node, e.Index):
            return self._typed([self._here(self.scope.known[node])], node)
        if self.oracle.is_indexing and _computes_on_data(node):
            with self.oracle.indexing(False):
                inner = self.forms(node)[-1]
            return [self.oracle.cast(inner, node.type)]
        return self._typed(self._spellings(node), node)

    def _typed(self, forms: Forms, node: e.Expr) -> Forms:
        """With a cast at the end, unless the last form has the node's type already."""
        expected = self._here(Phrase(forms[-1].node, Scalar(node))).scalar.expr.type
        if forms[-1].scalar.expr.type is expected:
            return forms
        return [*forms, self.oracle.cast(forms[-1], node.type)]

    def _spellings(self, node: e.Expr) -> Forms:
        match node:
            case e.Const():
                return self._constant(node)
            case _ if is_polynomial(node):
                return [self._polynomial(self.variables.as_written(node))]
            case e.Apply("cast", (operand,)):
                return self._cast(operand, node.type)
            case e.Apply():
                return self._narrow_extreme(node) or [self._apply(node)]
            case e.Cond():
                return self._conditional(node)
            case Read():
                return [self._here(self._read(node))]
            case NonZero():
                return self.forms(node.value)
            case Reduce():
                return self._reduction(node)
            case Block():
                with self.scope.block() as body, self.oracle.indexing(False):
                    self.statements(node.body)
                    result = self.closed(node.value)[-1]
                return self._called("compute", body, result._replace(value=held(result.scalar)))
        what = f"'{node.name}'" if isinstance(node, e.Named) else f"a {type(node).__name__}"
        raise CompileError(f"{what} is not defined where the program uses it")

    def _constant(self, node: e.Const) -> Forms:
        value = node.value
        if node.type.is_float and node.type is not Type.F64:
            short = float(str(np.float32(value)))
            value = short if e.const(short, node.type) is node else value
        phrase = self.oracle.literal(make.number(value))
        if not make.words_in(phrase.node).isdisjoint(self.scope.words):  # An argument hides `inf`.
            phrase = self.oracle.literal(make.call("float", make.text(str(value))))
        forms = (
            [phrase]
            if phrase.scalar.expr is node
            else [phrase, self.oracle.cast(phrase, node.type)]
        )
        if node.type.is_float and abs(value) < 10**6 and e.const(int(value), node.type) is node:
            forms.insert(0, self.oracle.literal(make.number(int(value))))
        return forms

    def _cast(self, operand: e.Expr, type: Type) -> Forms:
        with self.oracle.indexing(False):
            inner = self.forms(operand)
            explicit = self.oracle.shortest(partial(make.call, type_name(type)), inner)
        # In a subscript, the operators of a bare operand would work on 64 bits.
        bare = [self._here(x) for x in inner if not self.oracle.is_indexing or _is_atom(x.node)]
        explicit = self._here(explicit)
        same = [x for x in bare if x.scalar.expr is explicit.scalar.expr and type.wide is type]
        return same[:1] or [*bare, explicit]

    def _apply(self, node: e.Apply) -> Phrase:
        template, operands = _operator(node)
        if node.op not in _ON_BITS:
            return self.oracle.shortest(template, *map(self.forms, operands))
        with self.oracle.indexing(False):
            inner = self.forms(operands[0])[-1]
            if inner.scalar.declared != DType(operands[0].type):
                inner = self.oracle.cast(inner, operands[0].type)
            phrase = self.oracle.build(template, inner)
        return self._here(phrase)

    def _conditional(self, node: e.Cond) -> Forms:
        if extreme := guarded_extreme(node):
            return self._reduction(extreme, Type.I32)
        test = self.forms(node.test)[-1:]
        if node.otherwise is e.FALSE or node.then is e.TRUE:
            sign, other = (
                ("and", node.then) if node.otherwise is e.FALSE else ("or", node.otherwise)
            )
            return [self.oracle.build(partial(make.binary, sign), *test, self.forms(other)[-1])]
        then, otherwise = self.forms(node.then), self.forms(node.otherwise)
        forms = [self.oracle.shortest(make.conditional, test, then, otherwise)]
        if isinstance(node.then, e.Const) or isinstance(node.otherwise, e.Const):
            with suppress(CompileError):
                forms.insert(0, self.oracle.build(make.conditional, *test, then[0], otherwise[0]))
        return forms

    def _polynomial(self, value: e.Expr) -> Phrase:
        """What is added comes before what is subtracted, and a constant comes last."""
        parts = [(self._factors(term), scale) for term, scale in monomials(value)]
        parts.sort(key=lambda x: (not x[0], x[1] < 0, [*map(self._place, x[0])]))
        if len(parts) > 1 and parts[0][1] < 0 < parts[-1][1]:
            parts.insert(0, parts.pop())
        chains = [parts[at : at + _MAX_CHAIN] for at in range(0, len(parts), _MAX_CHAIN)]
        sums = [self._chain(chain) for chain in chains] or [self.forms(e.ZERO)]
        return reduce(partial(self._binary, "+"), sums)[-1]

    def _place(self, factor: e.Expr) -> tuple[float, str]:
        return self.variables.depth(factor), factor.name if isinstance(factor, e.Named) else "~"

    def _factors(self, term: e.Expr) -> list[e.Expr]:
        if term is e.ONE:
            return []
        factors = e.factors_of(term)
        if factors == [term] and isinstance(term, e.Apply) and term.op == "mul":
            factors = list(term.args)
        return sorted([term] if term in self.scope.known else factors, key=self._place)

    def _chain(self, parts: Sequence[tuple[list[e.Expr], int]]) -> Forms:
        total: Forms = []
        for factors, scale in parts:
            number = abs(scale) if total and scale > Type.INDEX.limits[0] else scale
            if any(isinstance(x, e.Index) for x in factors):
                name = next(x for x in factors if isinstance(x, e.Index)).name
                raise CompileError(f"'{name}' is not defined where the program uses it")
            forms = [self.forms(factor) for factor in factors]
            if number == -1 and forms:
                forms[0] = [self.oracle.shortest(partial(make.unary, "-"), forms[0])]
            elif number != 1 or not forms:
                forms.insert(0, self.forms(e.index(number)))
            term = reduce(partial(self._binary, "*"), forms)
            total = self._binary("+" if number == scale else "-", total, term) if total else term
        return total

    def _binary(self, sign: str, left: Forms, right: Forms) -> Forms:
        return [self.oracle.shortest(partial(make.binary, sign), left, right)]

    def element(self, node: Read, is_whole: bool = False) -> Syntax:
        """A read or a target, without its default."""
        if node.buffer not in self.scope.known:
            raise CompileError(f"'{node.buffer.label}' is not defined where the program uses it")
        base = self.scope.known[node.buffer]
        return views.element(base, node, self.whole_index if is_whole else self.index)

    def _read(self, node: Read) -> Phrase:
        element, known = self.element(node), self.scope.known[node.buffer].value
        if isinstance(known, Scalar):
            return Phrase(element, known)
        assert isinstance(known, Tensor)
        strength = known.kind.strength
        if node.default is None:
            return Phrase(element, Scalar(node, strength))
        row = Phrase(element, Tensor(Buffer("row", node.buffer.type, (e.ZERO,)), strength))
        with self.oracle.indexing(False):
            guarded = self.oracle.shortest(_guarded, [row], self.forms(node.default))
        assert isinstance(guarded.node, syntax.Guarded)
        return guarded._replace(node=make.binary("??", element, guarded.node.default))

    def _narrow_extreme(self, node: e.Apply) -> Forms:
        """The `min` or `max` of narrow integers, which gives their type's limit over nothing."""
        match node.args:
            case (Reduce(node.op, _, e.Apply("cast", (element,))) as inner, e.Const() as limit):
                is_limit = limit is e.cast(e.identity_of(node.op, element.type), Type.I32)
                if is_limit and element.type.is_narrow_integer and node.op in ("min", "max"):
                    (phrase,) = self._reduction(inner.but(value=element), element.type)
                    value = e.cast(held(Scalar(node), always=True).expr, DATA.type)
                    return [Phrase(phrase.node, Scalar(value, DATA.strength))]
        return []

    def _reduction(self, node: Reduce, limits: Type | None = None) -> Forms:
        """With `limits`, it is a `min` or `max` that gives that type's limit over nothing."""
        word = _REDUCTIONS.get(node.op, node.op)
        with self.scope.clauses():
            start = (node.start or e.ZERO) if node.op.startswith("arg") else None
            clauses = [self.clause(axis, start) for axis in node.axes]
            tests = self.filter(node.condition)
            forms = self.closed(node.value)
        probe = partial(_over_one, word)
        if node.op in ("min", "max") and forms[-1].scalar.kind == DATA:
            if limits is None or (limits is Type.I32 and forms[-1].scalar.origin.is_narrow_integer):
                forms = [self.oracle.cast(forms[-1], Type.I64)]
        elif limits:
            forms = [self.oracle.cast(forms[-1], Type.I64)]
        chosen = self.oracle.shortest(probe, forms)
        assert isinstance(chosen.node, syntax.Call)
        (generator,) = chosen.node.arguments
        assert isinstance(generator, syntax.Generator)
        call = make.call(word, syntax.Generator(make.NOWHERE, generator.value, (*clauses, *tests)))
        return [Phrase(call, held(chosen.scalar, always=True))]

    def filter(self, condition: e.Expr) -> list[syntax.Filter]:
        return [] if condition is e.TRUE else [syntax.Filter(make.NOWHERE, self.test(condition))]

    def clause(self, index: e.Index, start: e.Expr | None = None) -> syntax.Clause:
        """Bind a variable. Unless its `start` is given, the one that reads best is chosen."""
        span = self.span(index, start)
        over = self.range(span)
        return make.clause(self.bind(index, span), over)

    def span(self, index: e.Index, start: e.Expr | None = None) -> Span:
        if start is None and index.stop in self.tiles:
            start = self.tiles[index.stop][0]
        if start is None:
            return self.variables.best_span(index, self.scope.is_visible)
        return span_of(start, index.stop) or Span(start, start + index.stop)

    def bind(self, index: e.Index, span: Span) -> str:
        word, symbol = self.scope.fresh(index.label), self.variables.bind(index, span)
        phrase = Phrase(make.name(word), Scalar(symbol, Strength.POSITION))
        self.scope.known[symbol] = self.scope.known[index] = phrase
        self.scope.pending.append(word)
        return word

    def range(self, span: Span) -> Syntax:
        start, stop, step = span
        if step == -1:
            return make.call("reversed", self.range(Span(stop + 1, start + 1)))
        first, tile = self.tiles.get(stop - start, (None, None))
        if tile and (first, 1) == (start, step):
            return tile
        if start is e.ZERO and step == 1:
            return self.whole_index(stop)
        ends = (start, stop) if step == 1 else (start, stop, e.index(step))
        return make.call("range", *map(self.whole_index, ends))


def held(value: Scalar, always: bool = False) -> Scalar:
    """What the checker knows of a value once it has a name: only its type, if it reads data."""
    if not (always or ranges.has_data(value.expr)):
        return value
    return value.map(lambda part: Read(Buffer(f"held {part.digest}", part.type, ()), ()))


def _is_atom(node: Syntax) -> bool:
    """Whether it has the same value in a subscript as outside."""
    if isinstance(node, syntax.Call) and isinstance(node.function, syntax.Name):
        return node.function.word in list(Type)
    return isinstance(node, syntax.Name | syntax.Subscript | syntax.Guarded | syntax.Member)


def _computes_on_data(node: e.Expr) -> bool:
    """Whether it works on typed integers, which would be 64-bit in a subscript."""
    if not isinstance(node, e.Apply | e.Cond | Reduce) or getattr(node, "op", "") == "cast":
        return False
    types = {node.type, *(x.type for x in node.children if isinstance(x, e.Expr))}
    return any(type.is_integer and type is not Type.INDEX for type in types)


def _guarded(row: Syntax, default: Syntax) -> Syntax:
    return make.binary("??", make.subscript(row, make.number(0)), default)


def _over_one(word: str, value: Syntax) -> Syntax:
    clauses = (make.clause("k", make.number(2)),)
    return make.call(word, syntax.Generator(make.NOWHERE, value, clauses))


def _operator(node: e.Apply) -> tuple[Template, Sequence[e.Expr]]:
    """The syntax for an operation, and its operands in the order written."""
    match node:
        case e.Apply("bitcast"):
            return lambda x: make.call("bitcast", x, type_name(node.type)), node.args
        case e.Apply("neg"):
            return partial(make.unary, "-"), node.args
        case e.Apply("xor", (test, e.TRUE)):
            return partial(make.unary, "not"), [test]
        case e.Apply("ne", (left, right)) if left is right and left.type.is_float:
            return partial(make.call, "isnan"), [left]
        case e.Apply("mul", (left, right)) if left is right:
            return lambda x: make.binary("**", x, make.number(2)), [left]
        case e.Apply(op, (left, right)) if op in _COMPARISONS:
            is_flipped = _weight(left) < _weight(right)
            sign = _COMPARISONS[op][is_flipped]
            return partial(make.binary, sign), (right, left) if is_flipped else (left, right)
        case e.Apply(op) if op in SIGNS:
            return partial(make.binary, SIGNS[op]), node.args
    return partial(make.call, "unlikely" if node.op == scalars.UNLIKELY else node.op), node.args


def _weight(value: e.Expr) -> list[bool]:
    """A comparison reads best with data before variables, and those before constants."""
    return [bool(find(value, kind)) for kind in (Buffer, e.Index, e.Param)]
