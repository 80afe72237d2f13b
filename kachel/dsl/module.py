"""A source file, with its imports, and the ops in it."""

from __future__ import annotations

import inspect
import keyword
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path

from kachel.dsl import limits, syntax
from kachel.dsl.checker import calls, files, parameters, signature
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.driver import run_checker
from kachel.dsl.checker.values import Entity, Function, Scalar, Strength
from kachel.dsl.definition import Default, Definition, Instance, Types
from kachel.dsl.origin import Origin, Text, read_text
from kachel.dsl.parser import parse
from kachel.dsl.sizes import Equations
from kachel.errors import CompileError, Where, suggestion
from kachel.ir.expr import Expr
from kachel.ir.program import Program
from kachel.ir.types import Type

__all__ = ["Definition", "Module", "load_module", "parse_module"]

_PACKAGE = Path(__file__).parents[1]
_CALLERS: ContextVar[tuple[syntax.Op, ...]] = ContextVar("callers", default=())


@contextmanager
def _checking(op: syntax.Op) -> Iterator[None]:
    """Keep track of the ops that are being checked, each because the one before calls it."""
    callers, name = _CALLERS.get(), op.name
    if op in callers:
        note = "a def can, where a constant ends the recursion"
        raise CompileError.at(
            name.where, f"the op '{name.word}' calls itself, which it cannot", note
        )
    if len(callers) >= limits.RECURSION_DEPTH:
        raise CompileError.at(name.where, f"ops call ops more than {limits.RECURSION_DEPTH} deep")
    token = _CALLERS.set((*callers, op))
    try:
        yield
    finally:
        _CALLERS.reset(token)


def _define(origin: Origin, file: files.File, node: syntax.Op) -> Definition:
    where = node.name.where
    choices = run_checker(lambda context: signature.type_choices(context, file, node), where)

    packs = signature.packs(node)
    words = tuple(dict.fromkeys(word for word, _ in packs.values()))

    def check(instance: Instance) -> tuple[Program, Mapping[str, Default]]:
        types = dict(zip(choices, instance.types, strict=True))
        ranks = dict(zip(words, instance.ranks, strict=True))
        with _checking(node):
            return run_checker(
                lambda context: signature.check_op(context, file, node, types, ranks, instance),
                where,
            )

    first = Instance(tuple(each[0] for each in choices.values()), (1,) * len(words))
    program, input_defaults = check(first)
    checked = {first: Equations(program)}
    variables = _type_variables(node, choices)
    defaults = dict(input_defaults)
    for word, value in input_defaults.items():
        may_be_integer = word in variables and not all(
            x.part.is_float for x in choices[variables[word]]
        )
        if may_be_integer and isinstance(value, float) and value.is_integer():
            defaults[word] = int(value)
    for attribute in program.attributes:
        if (default := attribute.default) is not None:
            defaults[attribute.name] = default if attribute.is_list else default[0]
    inputs = tuple(buffer.name for buffer in program.inputs)
    return Definition(
        origin,
        node.name.word,
        where,
        _signature(node, defaults),
        defaults,
        input_names=inputs,
        updated_names=tuple(buffer.name for buffer in program.updated),
        output_names=tuple(buffer.name for buffer in program.outputs),
        type_choices=choices,
        input_type_variables=tuple(map(variables.get, inputs)),
        packs=words,
        input_packs=tuple(map(packs.get, inputs)),
        check=lambda instance: Equations(check(instance)[0]),
        checked=checked,
    )


def _type_variables(op: syntax.Op, choices: Mapping[str, Types]) -> dict[str, str]:
    """The inputs whose type is a variable, with that variable."""
    heads = {}
    for node in parameters.split(op.parameters)[0]:
        head = node.annotation and syntax.split_annotation(node.annotation)[0]
        if isinstance(head, syntax.Name) and head.word in choices:
            heads[node.name.word] = head.word
    for word, types in choices.items():
        if word not in heads.values() and len(types) > 1:
            message = f"no input has the type {word}, so it is not known"
            raise CompileError.at(op.name.where, message)
    return heads


def _signature(op: syntax.Op, defaults: Mapping[str, object]) -> inspect.Signature:
    nodes, positional = parameters.split(op.parameters)
    found: list[inspect.Parameter] = []
    for at, node in enumerate(nodes):
        word = node.name.word
        if keyword.iskeyword(word) or not word.isidentifier():
            raise CompileError.at(node.name.where, f"Python cannot name an argument '{word}'")
        if 0 < at < positional and nodes[at - 1].default and not node.default:
            message = f"'{word}' follows an argument with a default, so it needs one too"
            raise CompileError.at(node.name.where, message)
        kinds = inspect.Parameter
        kind = kinds.POSITIONAL_OR_KEYWORD if at < positional else kinds.KEYWORD_ONLY
        found.append(inspect.Parameter(word, kind, default=defaults.get(word, kinds.empty)))
    return inspect.Signature(found)


class Module:
    def __init__(self, origin: Origin, nodes: syntax.Block | None = None) -> None:
        """`nodes` is the syntax tree of the text, if it need not be parsed."""
        self.name = origin.name
        file = _Loader(origin).load(origin.text, origin.name, origin.folder, nodes)
        assert file
        self._file = file
        self._ops = {word: x for word, x in file.names.items() if isinstance(x, syntax.Op)}
        self.op_names = tuple(self._ops)

    def op(self, name: str | None = None) -> Definition:
        """The op of this name, checked. A file with one op needs no name."""
        if not self._ops:
            raise CompileError(f"{self.name} has no op")
        listed = ", ".join(self.op_names)
        if name is None and len(self._ops) > 1:
            raise CompileError(f"{self.name} has several ops, so name one: {listed}")
        name = self.op_names[0] if name is None else name
        if name not in self._ops:
            raise CompileError(f"{self.name} has no op '{name}', only {listed}")
        return self._file.define(self._ops[name])

    def function(self, name: str, *args: Expr) -> Expr:
        """A `def` of this file, inlined on these arguments. If it has no loop, nor has this."""
        node = self._file.names.get(name)
        if not isinstance(node, syntax.Function):
            raise CompileError(f"{self.name} has no def '{name}'")
        arguments: list[Entity] = [
            Scalar(arg, Strength.POSITION if arg.type is Type.INDEX else Strength.TYPED)
            for arg in args
        ]

        def inline(context: Context) -> Entity:
            function = Function(node, files.scope_of(context, self._file))
            return calls.inline(context, function, arguments, node)

        return run_checker(inline, node.where).as_scalar(node.where).expr


def parse_module(text: str, name: str = "<source>", folder: Path | None = None) -> Module:
    """A source whose imports are in `folder`, or else in the current directory."""
    return Module(Origin(name, Text(text), folder or Path()))


def load_module(path: str | os.PathLike[str]) -> Module:
    return Module(Origin.of_file(path))


def _library_file(names: tuple[syntax.Name, ...], where: Where) -> Path:
    """`kachel.std` and the like. They are part of the compiler, so no `Origin` holds their text."""
    stem = _PACKAGE.joinpath(*[name.word for name in names])
    for path in stem / "__init__.tile", stem.with_name(f"{stem.name}.tile"):
        if names and path.is_file():
            return path
    raise CompileError.at(where, "Kachel has no such file: it has kachel.std and kachel.ops")


_parsed = lru_cache(maxsize=16)(parse)
"""Many sources may import one file, as those of the PyTorch back end do."""


class _Loader:
    """Reads a file and those that it imports, each once."""

    def __init__(self, origin: Origin) -> None:
        self.origin, self.texts = origin, dict(origin.imports)
        self.files: dict[str, files.File | None] = {}

    def load(
        self, text: Text, name: str, folder: Path, nodes: syntax.Block | None = None
    ) -> files.File | None:
        """None for a file that is still being read."""
        if text.real_path not in self.files:
            self.files[text.real_path] = None
            self.files[text.real_path] = self.file(nodes or parse(text.characters, name), folder)
        return self.files[text.real_path]

    def imported(self, names: tuple[syntax.Name, ...], folder: Path, where: Where) -> files.File:
        path = folder.joinpath(*[name.word for name in names]).with_suffix(".tile")
        if len(self.files) > limits.IMPORTED_FILES:
            raise CompileError.at(where, f"more than {limits.IMPORTED_FILES} files are imported")
        try:
            if names[0].word == "kachel" and not (path in self.texts or path.exists()):
                text = read_text(path := _library_file(names[1:], where))
            else:
                text = self.texts[path] = self.texts.get(path) or read_text(path)
        except OSError as error:
            raise CompileError.at(where, f"cannot import {path}: {error.strerror}") from None
        file = self.load(text, str(path), path.parent, _parsed(text.characters, str(path)))
        if file is None:
            raise CompileError.at(where, f"the imports form a cycle through {path}")
        return file

    def file(self, nodes: syntax.Block, folder: Path) -> files.File:
        @cache
        def define(op: syntax.Op) -> Definition:
            return _define(self.origin._replace(imports=tuple(self.texts.items())), file, op)

        file = files.File({}, define)
        for node in nodes:
            for word, meaning in self.meanings(node, folder).items():
                if file.names.setdefault(word, meaning) != meaning:
                    raise CompileError.at(node.where, f"'{word}' is defined twice")
        return file

    def meanings(self, node: syntax.Syntax, folder: Path) -> Mapping[str, files.Meaning]:
        match node:
            case syntax.Op() | syntax.Function():
                return {node.name.word: node}
            case syntax.Import():
                word = (node.alias or node.path[-1]).word
                return {word: self.imported(node.path, folder, node.where)}
            case syntax.From():
                other = self.imported(node.path, folder, node.where)
                for name, _ in node.aliases:
                    if name.word not in other.names:
                        message = f"{node.path[-1].word} has no '{name.word}'"
                        hint = suggestion(name.word, other.names)
                        raise CompileError.at(name.where, message + hint)
                words = {(alias or name).word: name.word for name, alias in node.aliases}
                public = {word: word for word in other.names if not word.startswith("_")}
                return {word: other.origin(source) for word, source in (words or public).items()}
            case syntax.Evaluate(value=syntax.Text()):
                return {}
        if defined := syntax.defined_names(node):
            return dict.fromkeys(defined, node)
        raise CompileError.at(node.where, "a file holds only ops, defs, imports and constants")
