"""A source file, with its imports, and the ops in it."""

from __future__ import annotations

import inspect
import keyword
import os
from collections.abc import Mapping
from pathlib import Path

from kachel.dsl import limits, syntax
from kachel.dsl.checker import calls, expressions, files, parameters, signature
from kachel.dsl.checker.context import Context, settle, suggestion
from kachel.dsl.checker.values import Function, Scalar, Strength, Value
from kachel.dsl.errors import CompileError, Where
from kachel.dsl.expr import Expr
from kachel.dsl.parser import parse
from kachel.dsl.program import Program
from kachel.dsl.scalars import Number
from kachel.dsl.sizes import Equations
from kachel.dsl.types import Type


class Definition:
    """An op whose types may still be open. Making one checks it, with the first choice of each."""

    def __init__(self, file: files.File, node: syntax.Op) -> None:
        self._file, self._node = file, node
        self.name, self.where = node.name.word, node.name.where
        self.type_choices = settle(
            lambda context: signature.type_choices(context, file, node), self.where
        )
        self._checked: dict[tuple[Type, ...], Equations] = {}
        self.defaults: dict[str, Number | tuple[Number, ...]] = {}
        program = self.program()
        self.input_names = tuple(buffer.name for buffer in program.inputs)
        self.output_names = tuple(buffer.name for buffer in program.outputs)
        self.input_type_variables = self._input_type_variables()
        """For each input, the type variable that is its type, or None."""
        self.signature = self._signature(program)

    def program(self, types: Mapping[str, Type] | None = None) -> Program:
        """The checked op. A type variable that is left out takes its first choice."""
        return self.equations(types or {}).program

    def equations(self, types: Mapping[str, Type]) -> Equations:
        """The checked op, with the way to find its sizes."""
        key = tuple([types.get(word, choices[0]) for word, choices in self.type_choices.items()])
        if key not in self._checked:
            self._checked.setdefault(
                key, self._check(dict(zip(self.type_choices, key, strict=True)))
            )
        return self._checked[key]

    def _check(self, types: dict[str, Type]) -> Equations:
        for word, type in types.items():
            if type not in self.type_choices[word]:
                raise TypeError(
                    f"{word} must be {' or '.join(self.type_choices[word])}, not {type}"
                )
        program, defaults = settle(
            lambda context: signature.check_op(context, self._file, self._node, types), self.where
        )
        self.defaults.update(defaults)
        return Equations(program)

    def _input_type_variables(self) -> tuple[str | None, ...]:
        heads = {}
        for node in parameters.split(self._node.parameters)[0]:
            head = (
                node.annotation.base
                if isinstance(node.annotation, syntax.Subscript)
                else node.annotation
            )
            if isinstance(head, syntax.Name) and head.word in self.type_choices:
                heads[node.name.word] = head.word
        for word, choices in self.type_choices.items():
            if word not in heads.values() and len(choices) > 1:
                raise CompileError.at(
                    self.where, f"no input has the type {word}, so it is not known"
                )
        return tuple(map(heads.get, self.input_names))

    def _signature(self, program: Program) -> inspect.Signature:
        for attribute in program.attributes:
            if attribute.default is not None:
                default = attribute.default
                self.defaults[attribute.name] = default if attribute.is_list else default[0]
        nodes, positional = parameters.split(self._node.parameters)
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
            found.append(
                inspect.Parameter(word, kind, default=self.defaults.get(word, kinds.empty))
            )
        return inspect.Signature(found)


class Module:
    def __init__(self, name: str, file: files.File) -> None:
        self.name, self._file = name, file
        self._ops = {word: x for word, x in file.names.items() if isinstance(x, syntax.Op)}
        self._definitions: dict[str, Definition] = {}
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
        if name not in self._definitions:
            self._definitions[name] = Definition(self._file, self._ops[name])
        return self._definitions[name]

    def function(self, name: str, *args: Expr) -> Expr:
        """A `def` of this file, inlined on these arguments. If it has no loop, nor has this."""
        node = self._file.names.get(name)
        if not isinstance(node, syntax.Function):
            raise CompileError(f"{self.name} has no def '{name}'")
        arguments: list[Value] = [
            Scalar(arg, Strength.POSITION if arg.type is Type.INDEX else Strength.TYPED)
            for arg in args
        ]

        def inline(context: Context) -> Value:
            function = Function(node, files.scope_of(context, self._file))
            return calls.inline(context, function, arguments, node, splice=False)

        return expressions.as_scalar(settle(inline, node.where), node.where).expr


def parse_module(text: str, name: str = "<source>", folder: Path | None = None) -> Module:
    """A source whose imports are in `folder`, or else in the current directory."""
    return Module(name, _Loader().file(text, name, folder or Path()))


def load_module(path: str | os.PathLike[str]) -> Module:
    return Module(str(path), _Loader().load(Path(path)))


class _Loader:
    """Reads a file and those that it imports, each once."""

    def __init__(self) -> None:
        self.files: dict[Path, files.File | None] = {}

    def load(self, path: Path) -> files.File:
        try:
            with path.open(encoding="utf-8-sig") as stream:
                text = stream.read(limits.SOURCE_CHARACTERS + 1)
        except UnicodeDecodeError as error:
            raise CompileError(f"{path} is not UTF-8 text: {error.reason}") from None
        self.files[path.resolve()] = None
        self.files[path.resolve()] = file = self.file(text, str(path), path.parent)
        return file

    def imported(self, names: tuple[syntax.Name, ...], folder: Path, where: Where) -> files.File:
        path = folder.joinpath(*[name.word for name in names]).with_suffix(".tile")
        if len(self.files) > limits.IMPORTED_FILES:
            raise CompileError.at(where, f"more than {limits.IMPORTED_FILES} files are imported")
        try:
            file = self.files[path.resolve()] if path.resolve() in self.files else self.load(path)
        except OSError as error:
            raise CompileError.at(where, f"cannot import {path}: {error.strerror}") from None
        if file is None:
            raise CompileError.at(where, f"the imports form a cycle through {path}")
        return file

    def file(self, text: str, name: str, folder: Path) -> files.File:
        file = files.File({})
        for node in parse(text, name):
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
                        raise CompileError.at(
                            name.where, message + suggestion(name.word, other.names)
                        )
                words = {(alias or name).word: name.word for name, alias in node.aliases}
                public = {word: word for word in other.names if not word.startswith("_")}
                return {
                    word: other.origin(original) for word, original in (words or public).items()
                }
            case syntax.Evaluate(value=syntax.Text()):
                return {}
        if defined := syntax.defined_names(node):
            return dict.fromkeys(defined, node)
        raise CompileError.at(node.where, "a file holds only ops, defs, imports and constants")
