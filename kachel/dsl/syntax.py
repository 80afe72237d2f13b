"""The syntax tree: a source as it was written, before any name or type is known."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, dataclass_transform

from kachel.dsl import limits
from kachel.errors import CompileError, Where, counted


@dataclass_transform(eq_default=False)
@dataclass(eq=False, repr=False)
class Syntax:
    """Subclasses are dataclasses that compare by identity."""

    where: Where

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # Or dataclass spends time composing one.
        dataclass(eq=False, repr=False)(cls)


class Name(Syntax):
    word: str


class Number(Syntax):
    value: int | float | complex


class Text(Syntax):
    parts: tuple[str, ...]


class Sequence(Syntax):
    """A tuple or a list."""

    items: tuple[Syntax, ...]


class Unary(Syntax):
    op: str
    operand: Syntax


class Binary(Syntax):
    left: Syntax
    op: str
    right: Syntax


class Compare(Syntax):
    """`a < b not in c` has the links `("<", b)` and `("not", "in", c)`."""

    first: Syntax
    links: tuple[tuple[Any, ...], ...]


class Conditional(Syntax):
    then: Syntax
    test: Syntax
    otherwise: Syntax


class Guarded(Syntax):
    """`read ?? default`."""

    read: Syntax
    default: Syntax


class Subscript(Syntax):
    base: Syntax
    items: tuple[Syntax, ...]


class Slice(Syntax):
    start: Syntax | None
    stop: Syntax | None
    step: Syntax | None


class Starred(Syntax):
    """`*B` or `*b`: any number of extents, subscripts or arguments."""

    value: Syntax


class Member(Syntax):
    base: Syntax
    name: Name


class Call(Syntax):
    function: Syntax
    arguments: tuple[Syntax, ...]


class Keyword(Syntax):
    name: Name
    value: Syntax


class Clause(Syntax):
    name: Name
    over: Syntax


class Pack(Clause):
    """`*b in B`: a variable for each extent."""


class Filter(Syntax):
    test: Syntax


Clauses = tuple[Clause | Filter, ...]
Block = tuple[Syntax, ...]


class Generator(Syntax):
    value: Syntax
    clauses: Clauses


class Assign(Syntax):
    """`a = b = value`: the chain is the targets, then the value."""

    chain: tuple[Syntax, ...]
    clauses: Clauses | None


class Update(Syntax):
    """`op` is a sign such as `+=`, or the name in `max=`."""

    target: Syntax
    op: str | Name
    value: Syntax
    clauses: Clauses | None


class Declare(Syntax):
    name: Name
    annotation: Syntax
    level: Name | None
    copies: Syntax | None
    value: Syntax | None


class Evaluate(Syntax):
    """A call, a docstring, or `T in (...)`."""

    value: Syntax


class Require(Syntax):
    """The message may also come last among the clauses."""

    test: Syntax
    message: Text | None
    clauses: tuple[Clause | Filter | Text, ...] | None


class Dynamic(Syntax):
    names: tuple[tuple[Name, Syntax | None], ...]
    """Each with its range, if it states one."""


class Jump(Syntax):
    """`break`, `continue` or `pass`."""

    word: str


class Return(Syntax):
    value: Syntax | None


class If(Syntax):
    test: Syntax
    then: Block
    otherwise: Block | None


class While(Syntax):
    test: Syntax
    body: Block


class For(Syntax):
    clauses: Clauses
    body: Block


class Parallel(Syntax):
    clauses: Clauses
    body: Block


class Parameter(Syntax):
    marker: Name | None
    """The word before the name, which must be `inout`."""
    name: Name
    annotation: Syntax | None
    default: Syntax | None


class Star(Syntax):
    """The `*` among parameters."""


Parameters = tuple[Parameter | Star, ...]


class Function(Syntax):
    name: Name
    parameters: Parameters
    returns: Syntax | None
    body: Block


class Op(Syntax):
    name: Name
    parameters: Parameters
    outputs: Parameters | None
    body: Block


class Import(Syntax):
    path: tuple[Name, ...]
    alias: Name | None


class From(Syntax):
    """`aliases` is empty for `import *`."""

    path: tuple[Name, ...]
    aliases: tuple[tuple[Name, Name | None], ...]


def children(tree: object) -> Iterator[Syntax]:
    """The nodes directly inside a node, or inside nested tuples."""
    parts = tree if isinstance(tree, tuple) else vars(tree).values()
    for part in parts:
        if isinstance(part, Syntax):
            yield part
        elif isinstance(part, tuple):
            yield from children(part)


def walk(tree: object) -> list[Syntax]:
    """Every node inside a node, or inside nested tuples."""
    nodes = list(children(tree))
    for node in nodes:
        nodes += children(node)
    return nodes


def free_names(node: Syntax) -> Iterator[Name]:
    """The names that an expression takes as values from outside itself, left to right."""
    match node:
        case Name():
            yield node
        case Generator():
            bound: set[str] = set()
            for part in (*node.clauses, node.value):
                inner = part.over if isinstance(part, Clause) else part
                yield from (name for name in free_names(inner) if name.word not in bound)
                if isinstance(part, Clause):
                    bound.add(part.name.word)
        case Member(base=inner) | Keyword(value=inner):
            yield from free_names(inner)
        case _:
            for child in children(node.arguments if isinstance(node, Call) else node):
                yield from free_names(child)


def leaves(target: Syntax) -> list[Syntax]:
    """The single targets in what may be a tuple of them."""
    if isinstance(target, Sequence):
        return [leaf for item in target.items for leaf in leaves(item)]
    return [target]


def targets(statement: Syntax) -> list[Syntax]:
    """The names and elements that a statement assigns to, in the blocks inside it too."""
    match statement:
        case Assign():
            return [leaf for target in statement.chain[:-1] for leaf in leaves(target)]
        case Update():
            return [statement.target]
        case If() | While() | For() | Parallel():
            return [target for child in children(statement) for target in targets(child)]
    return []


def assigned_names(statement: Syntax) -> list[str]:
    return [target.word for target in targets(statement) if isinstance(target, Name)]


@lru_cache(maxsize=256)
def read_names(block: Block) -> set[str]:
    """The names that a block mentions, other than as what a statement assigns to or into."""
    nodes = walk(block)
    written = [x for node in nodes if isinstance(node, Assign | Update) for x in targets(node)]
    for target in written:
        written += [target.base] if isinstance(target, Subscript) else []
    return {node.word for node in set(nodes).difference(written) if isinstance(node, Name)}


def defined_names(statement: Syntax) -> list[str]:
    """The names that a simple statement gives a first value to."""
    if isinstance(statement, Declare) and statement.value:
        return [statement.name.word]
    return assigned_names(statement) if isinstance(statement, Assign) else []


def split_annotation(node: Syntax) -> tuple[Syntax, tuple[Syntax, ...]]:
    """The type and the extents in `f32[M, N]` or `f32`."""
    if not isinstance(node, Subscript):
        return node, ()
    if len(node.items) > limits.RANK:
        axes = counted(len(node.items), "axis", "axes")
        raise CompileError.at(node.where, f"this has {axes}; the most is {limits.RANK}")
    for extra in [item for item in node.items if isinstance(item, Starred)][1:]:
        note = "for another group of axes, state its rank, or merge it into one with reshape(...)"
        raise CompileError.at(extra.where, "a shape has at most one '*'", note)
    return node.base, node.items
