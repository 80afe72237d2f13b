"""An op as a whole: its arguments and outputs, its tables and `require`s, then its body."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from kachel.dsl import make, syntax
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.driver import run_checker
from kachel.dsl.checker.values import Scalar, Strength, Tensor
from kachel.dsl.printer import jumps
from kachel.dsl.printer.phrases import Oracle, Phrase, type_name
from kachel.dsl.printer.statements import Statements
from kachel.dsl.syntax import Syntax
from kachel.dsl.unparser import is_name
from kachel.ir import expr as e
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Assign, Attribute, Buffer, Program, Require, Role
from kachel.ir.types import Type

_HERE = make.NOWHERE
_ATTRIBUTE_TYPES = {Type.INDEX: "int", Type.F64: "float", Type.BOOL: "bool"}


def tree_of(program: Program, signature: inspect.Signature | None = None) -> syntax.Op:
    """`signature` has what a program lacks: the order of its arguments, and its inputs' defaults.

    Without one, the inputs come first, and the attributes are passed by keyword.
    """

    def write(context: Context) -> syntax.Op:
        return _Op(program, Statements(Oracle(context), program)).tree(signature)

    return run_checker(write, program.where)


class _Op:
    def __init__(self, program: Program, printer: Statements) -> None:
        self.program, self.printer, self.scope = program, printer, printer.scope

    def tree(self, signature: inspect.Signature | None) -> syntax.Op:
        program, printer = self.program, self.printer
        self._name_arguments()
        self._dynamic()
        requires, shapes = self._requires(), [x for y in program.outputs for x in y.shape]
        printer.name_constants([*shapes, *program.fills, *requires, *program.body], "size")
        outputs = tuple(map(self._output, program.outputs, program.fills))
        parameters = {x.name: self._input(x) for x in program.inputs}
        parameters |= {x.name: _attribute(x) for x in program.attributes}
        printer.statements(requires)
        for buffer in sorted(names_in(program.body), key=lambda name: name.digest):
            if isinstance(buffer, Buffer) and buffer.role is Role.TABLE:
                self._table(buffer)
        printer.statements(jumps.with_jumps(program.body, "return") or ())
        arguments = tuple(_in_order(parameters, signature or _default_signature(program)))
        return syntax.Op(_HERE, make.name(program.name), arguments, outputs, (*self.scope.body,))

    def _name_arguments(self) -> None:
        program, scope = self.program, self.scope
        tensors = (*program.inputs, *program.outputs)
        scope.words.update(dict.fromkeys(_default_signature(program).parameters))
        scope.words.update(dict.fromkeys(x.name for x in program.outputs))
        for buffer in tensors:
            scope.known[buffer.parts] = Phrase(make.name(buffer.name), Tensor(buffer))
        for attribute in program.attributes:
            for at, param in enumerate(attribute.params):
                items = [make.number(at)] * attribute.is_list
                self._name(param, make.subscript(make.name(attribute.name), *items))
        for size in sorted(program.sizes, key=lambda size: not is_name(size.name)):
            self._name(size, make.name(scope.fresh(size.name.replace(".", ""))))

    def _name(self, param: e.Param, node: Syntax) -> None:
        strength = Strength.TYPED if param.type is Type.BOOL else Strength.WEAK
        self.scope.known[param] = Phrase(node, Scalar(param, strength))

    def _dynamic(self) -> None:
        program, found = self.program, dict[str, Syntax | None]()
        for param in program.dynamic:
            word = next(syntax.free_names(self.scope.known[param].node)).word
            found[word] = None
            if param in program.ranges:
                least, greatest = program.ranges[param]
                found[word] = make.call("range", make.number(least), make.number(greatest + 1))
        if found:
            names = tuple((make.name(word), over) for word, over in found.items())
            self.scope.body.append(syntax.Dynamic(_HERE, names))

    def _requires(self) -> tuple[Require, ...]:
        """Without those that the checker adds for `tiles` and for the ranges of `dynamic`."""
        program = self.program
        places = {tile.where for tile in program.tiles}
        ends = [(x, e.index(low), e.index(high + 1)) for x, (low, high) in program.ranges.items()]
        tests = {e.within(*each) for each in ends}
        return tuple(x for x in program.requires if x.where not in places and x.test not in tests)

    def _annotation(self, buffer: Buffer) -> Syntax:
        return make.subscript(type_name(buffer.type), *map(self.printer.index, buffer.shape))

    def _input(self, buffer: Buffer) -> syntax.Parameter:
        node = make.parameter(buffer.name, self._annotation(buffer))
        node.marker = make.name("inout") if buffer.role is Role.INOUT else None
        return node

    def _output(self, buffer: Buffer, fill: e.Expr) -> syntax.Parameter:
        writes = find(self.program.body, Assign)
        is_plain = fill is e.const(0, fill.type) and any(
            x.target.buffer is buffer.parts for x in writes
        )
        start = (
            None if is_plain else self.printer.oracle.stored(self.printer.forms(fill), fill.type)
        )
        return make.parameter(buffer.name, self._annotation(buffer), start)

    def _table(self, buffer: Buffer) -> None:
        is_weak = buffer.type in (Type.INDEX, Type.F64)
        tensor = Tensor(buffer, Strength.WEAK if is_weak else Strength.TYPED)
        for attribute in self.program.attributes:
            if attribute.is_list and (attribute.params, 1) == (buffer.values, len(buffer.shape)):
                self.scope.known[buffer] = Phrase(make.name(attribute.name), tensor)
                return
        items = [self.printer.forms(value)[-is_weak].node for value in buffer.values]
        rows = _nested(items, [e.known(extent) or 0 for extent in buffer.shape])
        name = make.name(self.scope.fresh(buffer.label))
        if is_weak or buffer.type is Type.BOOL:
            self.scope.body.append(make.assignment(name, "=", rows))
        else:
            declaration = syntax.Declare(_HERE, name, self._annotation(buffer), None, None, rows)
            self.scope.body.append(declaration)
        self.scope.known[buffer] = Phrase(name, tensor)


def _nested(items: Sequence[Syntax], shape: Sequence[int]) -> Syntax:
    if not shape:
        return items[0]
    size = len(items) // max(shape[0], 1)
    return make.sequence(_nested(items[n * size :][:size], shape[1:]) for n in range(shape[0]))


def _attribute(attribute: Attribute) -> syntax.Parameter:
    kind = make.name(_ATTRIBUTE_TYPES[attribute.params[0].type])
    annotation = make.subscript(kind, *[make.number(len(attribute.params))] * attribute.is_list)
    default = attribute.default and (
        attribute.default if attribute.is_list else attribute.default[0]
    )
    return make.parameter(attribute.name, annotation, _default(default))


def _default(value: Any) -> Syntax | None:
    if value is None or value is inspect.Parameter.empty:
        return None
    return (
        make.sequence(map(make.number, value)) if isinstance(value, tuple) else make.number(value)
    )


def _default_signature(program: Program) -> inspect.Signature:
    kind = inspect.Parameter
    inputs = [kind(x.name, kind.POSITIONAL_OR_KEYWORD) for x in program.inputs]
    return inspect.Signature(
        [*inputs, *(kind(x.name, kind.KEYWORD_ONLY) for x in program.attributes)]
    )


def _in_order(
    parameters: dict[str, syntax.Parameter], signature: inspect.Signature
) -> Iterator[syntax.Parameter | syntax.Star]:
    """What follows an absent optional input is passed by keyword, as its place has changed."""
    is_positional, has_default, is_shifted = True, False, False
    for word, given in signature.parameters.items():
        if (node := parameters.get(word)) is None:
            is_shifted = True
            continue
        node.default = node.default or _default(given.default)
        is_keyword = is_shifted or given.kind is given.KEYWORD_ONLY
        if is_positional and (is_keyword or (has_default and not node.default)):
            is_positional = False
            yield syntax.Star(_HERE)
        has_default = bool(node.default)
        yield node
