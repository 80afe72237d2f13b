"""Ops made by Python code, for tools that derive one op from another or from a graph.

Both ways give the checker a syntax tree, so a built op passes the same tests as a written one.
The tree's text is never parsed here. It is what errors point into, and what a pickle stores.
"""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from kachel.dsl import make, syntax
from kachel.dsl.deep_stack import on_deep_stack
from kachel.dsl.origin import Origin, Text
from kachel.dsl.printer import tree_of
from kachel.dsl.syntax import Syntax
from kachel.dsl.unparser import located
from kachel.ir.program import Program
from kachel.runtime.definitions import definition_of
from kachel.runtime.op import Op, Target

__all__ = ["Builder", "Term", "choose", "from_program", "names", "over"]

_HERE = make.NOWHERE
_SIGNS = frozenset(f"{sign}=" for sign in ("", "max", "min", "**", "//", "<<", ">>", *"+-*/%&|^"))


def _operator(sign: str) -> Callable[[Term, Any], Term]:
    return lambda left, right: Term(make.binary(sign, left.node, _node(right)))


def _operators(sign: str) -> tuple[Callable[[Term, Any], Term], Callable[[Term, Any], Term]]:
    return _operator(sign), lambda right, left: Term(make.binary(sign, _node(left), right.node))


class Term:
    """An expression of the language. Python's operators, subscripts and calls make larger ones."""

    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to this.
    __add__, __radd__ = _operators("+")
    __sub__, __rsub__ = _operators("-")
    __mul__, __rmul__ = _operators("*")
    __truediv__, __rtruediv__ = _operators("/")
    __floordiv__, __rfloordiv__ = _operators("//")
    __mod__, __rmod__ = _operators("%")
    __pow__, __rpow__ = _operators("**")
    __and__, __rand__ = _operators("&")
    __or__, __ror__ = _operators("|")
    __xor__, __rxor__ = _operators("^")
    __lshift__, __rlshift__ = _operators("<<")
    __rshift__, __rrshift__ = _operators(">>")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_operator, ("==", "!="))  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __init__(self, node: Syntax) -> None:
        self.node = node

    def __neg__(self) -> Term:
        return Term(make.unary("-", self.node))

    def __invert__(self) -> Term:
        return Term(make.unary("~", self.node))

    def __getitem__(self, items: Any) -> Term:
        subscripts = items if isinstance(items, tuple) else (items,)
        return Term(make.subscript(self.node, *map(_node, subscripts)))

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Term:
        named = {word: _node(value) for word, value in keywords.items()}
        return Term(make.call(self.node, *map(_node, arguments), **named))

    def __iter__(self) -> Iterator[Term]:
        """For `x[*b, j]` and `f32[*B, N]`."""
        yield Term(syntax.Starred(_HERE, self.node))

    def __bool__(self) -> bool:
        raise TypeError("a Term has no value yet: use &, | and ~, choose(...) or Builder.when(...)")

    def member(self, word: str) -> Term:
        """`x.word`, such as `x.shape` or `z.real`."""
        return Term(make.member(self.node, word))

    def or_else(self, default: Any) -> Term:
        """`x[i] ?? default`."""
        return Term(make.binary("??", self.node, _node(default)))


def _node(value: Any) -> Syntax:
    match value.item() if isinstance(value, np.generic) else value:
        case Term(node=node):
            return node
        case int() | float() | complex() as number:
            return make.number(number)
        case str():
            return make.text(value)
        case tuple() | list():
            return make.sequence(map(_node, value))
        case slice(start=start, stop=stop, step=step):
            return syntax.Slice(_HERE, *map(_optional, (start, stop, step)))
        case None:
            return make.name("None")
    raise TypeError(f"expected a Term, a number or a list of them, not {reprlib.repr(value)}")


def _optional(value: Any) -> Syntax | None:
    return None if value is None else _node(value)


def _clauses(ranges: dict[Term, Any] | None, test: Any) -> syntax.Clauses:
    clauses: list[syntax.Clause | syntax.Filter] = []
    for variable, whole in (ranges or {}).items():
        match _node(variable):
            case syntax.Starred(value=syntax.Name() as name):
                clauses.append(syntax.Pack(_HERE, name, _node(whole)))
            case _:
                clauses.append(syntax.Clause(_HERE, _name(variable), _node(whole)))
    if test is not None:
        if not clauses:
            raise TypeError("a filter needs a variable and its range before it")
        clauses.append(syntax.Filter(_HERE, _node(test)))
    return tuple(clauses)


def _loop_clauses(ranges: dict[Term, Any], test: Any) -> syntax.Clauses:
    if not ranges:
        raise TypeError("this needs a variable and its range, as in {k: K}")
    return _clauses(ranges, test)


def _name(value: Any) -> syntax.Name:
    if not isinstance(node := _node(value), syntax.Name):
        raise TypeError("expected one of the Terms that names(...) gives")
    return node


def names(words: str) -> list[Term]:
    """A term for each word: a size, a variable, a type or a built-in function."""
    return [Term(make.name(word)) for word in words.split()]


def choose(test: Any, then: Any, otherwise: Any) -> Term:
    """`then if test else otherwise`."""
    return Term(make.conditional(_node(test), _node(then), _node(otherwise)))


def over(value: Any, ranges: dict[Term, Any], where: Any = None) -> Term:
    """The argument of a reduction: `sum(over(x[k], {k: K}))` is `sum(x[k] for k in K)`."""
    return Term(syntax.Generator(_HERE, _node(value), _loop_clauses(ranges, where)))


class Builder:
    """Collects an op's arguments and statements. `finish` checks them."""

    def __init__(self, name: str) -> None:
        self._name = make.name(name)
        self._imports: list[Syntax] = []
        self._inputs: list[syntax.Parameter] = []
        self._attributes: list[syntax.Parameter] = []
        self._outputs: list[syntax.Parameter] = []
        self._blocks: list[list[Syntax]] = [[]]

    def input(self, name: str, type: Term, default: Any = ..., *, inout: bool = False) -> Term:
        """A default of None makes it optional."""
        node = make.parameter(name, _node(type), None if default is ... else _node(default))
        node.marker = make.name("inout") if inout else None
        self._inputs.append(node)
        return Term(node.name)

    def attribute(self, name: str, type: Term, default: Any = None) -> Term:
        self._attributes.append(make.parameter(name, _node(type), _optional(default)))
        return Term(make.name(name))

    def output(self, name: str, type: Term, start: Any = None) -> Term:
        self._outputs.append(make.parameter(name, _node(type), _optional(start)))
        return Term(make.name(name))

    def use(self, module: str, name: str) -> Term:
        """`from module import name`."""
        path, alias = tuple(map(make.name, module.split("."))), (make.name(name), None)
        self._imports.append(syntax.From(_HERE, path, (alias,)))
        return Term(make.name(name))

    def types(self, variable: Term, *choices: Term) -> None:
        """`T in (f16, f32)`."""
        self.run(Term(make.binary("in", _name(variable), _node(choices))))

    def dynamic(self, size: Term, within: Any = None) -> None:
        self._add(syntax.Dynamic(_HERE, ((_name(size), _optional(within)),)))

    def require(self, test: Any, message: str) -> None:
        self._add(syntax.Require(_HERE, _node(test), make.text(message), None))

    def declare(self, name: str, type: Term, start: Any = None) -> Term:
        self._add(syntax.Declare(_HERE, make.name(name), _node(type), None, None, _optional(start)))
        return Term(make.name(name))

    def assign(
        self,
        target: Any,
        sign: str,
        value: Any,
        ranges: dict[Term, Any] | None = None,
        where: Any = None,
    ) -> None:
        """`target sign value for ranges if where`. The sign is `=`, `+=`, `max=` and so on."""
        if not (isinstance(sign, str) and sign in _SIGNS):
            raise ValueError(f"sign must be =, or an update such as += or max=, not {sign!r}")
        self._add(make.assignment(_node(target), sign, _node(value), _clauses(ranges, where)))

    def run(self, call: Term) -> None:
        """A call as a statement."""
        self._add(syntax.Evaluate(_HERE, _node(call)))

    def loop(self, ranges: dict[Term, Any], where: Any = None) -> AbstractContextManager[None]:
        clauses = _loop_clauses(ranges, where)
        return self._block(lambda body: syntax.For(_HERE, clauses, body))

    def parallel(self, ranges: dict[Term, Any], where: Any = None) -> AbstractContextManager[None]:
        clauses = _loop_clauses(ranges, where)
        return self._block(lambda body: syntax.Parallel(_HERE, clauses, body))

    def when(self, test: Any) -> AbstractContextManager[None]:
        return self._block(lambda body: syntax.If(_HERE, _node(test), body, None))

    def finish(self, hardware: Target = "host", *, warn: bool = True) -> Op:
        if len(self._blocks) > 1:
            raise ValueError("finish the op after its last `with` block has ended")
        star = [syntax.Star(_HERE)] * bool(self._attributes)
        parameters: syntax.Parameters = (*self._inputs, *star, *self._attributes)
        node = syntax.Op(_HERE, self._name, parameters, (*self._outputs,), (*self._blocks[0],))
        return _op_of((*self._imports, node), hardware, warn)

    def _add(self, statement: Syntax) -> None:
        self._blocks[-1].append(statement)

    @contextmanager
    def _block(self, statement: Callable[[syntax.Block], Syntax]) -> Iterator[None]:
        self._blocks.append([])
        try:
            yield
        finally:
            body = self._blocks.pop()
        self._add(statement(tuple(body)))


def from_program(
    program: Program,
    signature: inspect.Signature | None = None,
    hardware: Target = "host",
    *,
    warn: bool = True,
) -> Op:
    """The op for IR that was made or changed by hand. Nothing in it is trusted: it is checked anew.

    Without a `signature`, the inputs come first, and the attributes are passed by keyword.
    """
    if not isinstance(program, Program):
        raise TypeError(f"expected a Program, not {type(program).__name__}")
    return _op_of((on_deep_stack(tree_of)(program, signature),), hardware, warn)


def _op_of(nodes: syntax.Block, hardware: Target, warn: bool) -> Op:
    text, nodes = on_deep_stack(located)(nodes, _HERE.source.name)
    origin = Origin(_HERE.source.name, Text(text))
    return Op(definition_of(origin, None, nodes), hardware, warn=warn)
