"""One text for the backward op of an op that has type variables, packs or optional inputs.

Each instance is derived by itself. For people to read and tune, this widens the text of one again.

Before:  op f_grad(x: f64[B0, N], ...):  t: f64[B0];  t[b] = sum(x[b, j] for j in N)
After:   op f_grad(x: T[*B, N], ...):  T in (f32, f64);  t: T[*B];  t[*b] = sum(x[*b, j] for j in N)
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kachel.dsl import make, syntax
from kachel.dsl.definition import Definition, Instance
from kachel.dsl.module import parse_module
from kachel.dsl.printer import source_of, tree_of
from kachel.dsl.syntax import Syntax
from kachel.dsl.unparser import unparse
from kachel.errors import CompileError
from kachel.ir import expr as e
from kachel.ir.nodes import Node, find, transform
from kachel.ir.program import Program
from kachel.ir.types import Type

_MAX_OPTIONAL = 3
"""Each optional input doubles the number of bodies."""


def generic_source(
    forward: Definition, backward: Definition, derive: Callable[[Instance], Program]
) -> str:
    """If it cannot be widened, it is the first instance, under a comment that says so."""
    optional = [word for word in backward.input_names if backward.defaults.get(word, 0) is None]
    if not (optional or backward.packs or backward.type_choices):
        return _first_source(backward, derive)
    with suppress(CompileError):
        text = unparse((_Widener(backward, derive).op(optional[:_MAX_OPTIONAL]),))
        widened = parse_module(text).op()
        for instance in _samples(backward, optional):
            widened.equations(instance)
        if len({_fingerprint(forward.equations(x).program) for x in _samples(backward, ())}) == 1:
            return text
    note = '# For the first types and ranks alone. op.ir(..., stage="source") gives others.'
    return f"{note}\n{_first_source(backward, derive)}"


def _first_source(backward: Definition, derive: Callable[[Instance], Program]) -> str:
    """An op that waits for its sizes has no text yet, and is derived with symbols for them."""
    if backward.program().undecided:
        return source_of(derive(backward.first), backward.signature)
    return backward.where.source.text


def _samples(definition: Definition, optional: Sequence[str]) -> list[Instance]:
    choices = definition.type_choices.items()
    return [
        definition.first,
        *(definition.instance({word: type}) for word, types in choices for type in types),
        *(definition.instance(ranks={word: 2}) for word in definition.packs),
        *(definition.instance(absent=[word]) for word in optional),
    ]


def _fingerprint(program: Program) -> frozenset[object]:
    """Its float operations and constants, which differ if it tests its types or counts its axes."""
    steps = {x.op for x in find(program.body, e.Apply) if x.type.is_float} - {"cast"}
    numbers = {f"{x.value:.2g}" for x in find(program.body, e.Const) if x.type.is_float}
    return frozenset(steps | numbers)


class _Widener:
    def __init__(self, backward: Definition, derive: Callable[[Instance], Program]) -> None:
        self.backward, self.derive = backward, derive
        choices = backward.type_choices
        self.floats = [word for word, types in choices.items() if all(x.is_float for x in types)]

    def op(self, optional: Sequence[str]) -> syntax.Op:
        whole = self._tree(())
        choices = self.backward.type_choices
        types = [
            syntax.Evaluate(make.NOWHERE, make.binary("in", make.name(word), _tuple(each)))
            for word, each in choices.items()
        ]
        parameters = [
            x
            for x in (*whole.parameters, *(whole.outputs or ()))
            if isinstance(x, syntax.Parameter)
        ]
        for node in parameters:
            if node.name.word in optional:
                node.default = make.name("None")
            if head := self._type_of(node.name.word):
                assert node.annotation
                node.annotation = make.subscript(head, *syntax.split_annotation(node.annotation)[1])
        if not optional:
            return replace(whole, body=(*types, *whole.body))
        header = _header(
            whole.body, make.words_in(*filter(None, (x.annotation for x in parameters)))
        )
        return replace(whole, body=(*types, *header, *self._bodies(optional, (), header)))

    def _bodies(
        self, optional: Sequence[str], absent: tuple[str, ...], header: syntax.Block
    ) -> syntax.Block:
        """A branch for each choice of the inputs that are None. Each names its own sizes."""
        if not optional:
            taken = [word for node in header for word in syntax.assigned_names(node)]
            body = tuple(x for x in self._tree(absent).body if not isinstance(x, syntax.Dynamic))
            return _renamed(body, {word: make.name(f"{word}_") for word in taken})
        word, *others = optional
        test = syntax.Compare(make.NOWHERE, make.name(word), (("is", make.name("None")),))
        arms = (self._bodies(others, each, header) for each in ((*absent, word), absent))
        return (syntax.If(make.NOWHERE, test, *arms),)

    def _type_of(self, word: str) -> Syntax | None:
        """The variable that an argument's type follows, found by trying each of its choices."""
        backward = self.backward
        for variable, choices in backward.type_choices.items():
            programs = (backward.program({variable: type}) for type in choices)
            found = [x.type for p in programs for x in (*p.inputs, *p.outputs) if x.name == word]
            own = dict(zip(backward.input_names, backward.input_type_variables, strict=True))
            if found == list(choices) and own.get(word) in (None, variable):
                return make.name(variable)
            if found == [type.wide for type in choices] and len(set(found)) > 1:
                return make.call("wide", make.name(variable))
        return None

    def _tree(self, absent: tuple[str, ...]) -> syntax.Op:
        """In `f64`, whose constants have all their digits."""
        backward = self.backward

        def in_type(type: Type) -> syntax.Op:
            instance = backward.instance(dict.fromkeys(self.floats, type), absent=absent)
            program = self.derive(instance)
            body = transform(program.body, self._named_after_pack)
            return tree_of(replace(program, body=body), backward.signature)

        tree, words = in_type(Type.F64), dict[str, Syntax]()
        if len(self.floats) == 1 and "f64" not in make.words_in(*in_type(Type.F32).body):
            variable = make.name(self.floats[0])
            is_wide = all(x.wide is x for x in backward.type_choices[variable.word])
            words["f64"] = variable if is_wide else make.call("wide", variable)
        widened: syntax.Op = self._with_packs(replace(tree, body=_renamed(tree.body, words)))
        return widened

    def _named_after_pack(self, node: Node) -> Node | None:
        if isinstance(node, e.Index) and isinstance(node.stop, e.Param):
            pack = node.stop.name.removesuffix(".0")
            return node.but(name=f"{pack}0_.{node.name}") if pack in self.backward.packs else None
        return None

    def _with_packs(self, tree: Any) -> Any:
        """The printer calls the one size of `*B` `B0`, and here its variables `B0_` and so on."""
        if not isinstance(tree, Syntax):
            return tuple(map(self._with_packs, tree)) if isinstance(tree, tuple) else tree
        if isinstance(tree, syntax.Name):
            return self._pack(tree) or tree
        node = type(tree)(*map(self._with_packs, vars(tree).values()))
        if isinstance(tree, syntax.Clause) and self._pack(tree.name):
            return syntax.Pack(*vars(node).values())
        if isinstance(tree, syntax.Subscript) and isinstance(node, syntax.Subscript):
            pairs = zip(tree.items, node.items, strict=True)
            node.items = tuple(
                syntax.Starred(x.where, x) if self._pack(old) else x for old, x in pairs
            )
        return node

    def _pack(self, node: Syntax) -> syntax.Name | None:
        found = isinstance(node, syntax.Name) and re.fullmatch(r"(\w+?)0(_\d*)?", node.word)
        if not found or found[1] not in self.backward.packs:
            return None
        return make.name(f"{found[1].lower()}s{found[2][1:]}" if found[2] else found[1])


def _renamed(body: syntax.Block, words: dict[str, Syntax]) -> syntax.Block:
    names = (x for x in syntax.walk(body) if isinstance(x, syntax.Name) and x.word in words)
    copy: syntax.Block = make.copied(body, {name: words[name.word] for name in names})
    return copy


def _tuple(types: Sequence[Type]) -> Syntax:
    return make.sequence(make.name(type.value) for type in types)


def _header(body: syntax.Block, words: set[str]) -> syntax.Block:
    """What must stay at the top level: `dynamic`, and the names that the shapes use."""
    kept: list[Syntax] = []
    for node in reversed(body):
        is_name = isinstance(node, syntax.Assign) and not words.isdisjoint(
            syntax.assigned_names(node)
        )
        if is_name or isinstance(node, syntax.Dynamic):
            kept.append(node)
            words = words | make.words_in(node)
    return tuple(reversed(kept))
