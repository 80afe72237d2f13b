"""Matching the arguments of a call to the parameters of a `def`, and to their annotations."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from kachel.dsl import syntax
from kachel.dsl.checker import tensors, variables
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import (
    NONE,
    Builtin,
    Complex,
    DType,
    Entity,
    Function,
    Items,
    Number,
    Scalar,
    Sizes,
    Tensor,
    weak,
)
from kachel.dsl.definition import Default, Definition
from kachel.errors import CompileError, Where, counted, suggestion
from kachel.ir import expr as e


def split(nodes: syntax.Parameters) -> tuple[list[syntax.Parameter], int]:
    """The parameters, and how many of them come before the `*`."""
    stars = [node for node in nodes if isinstance(node, syntax.Star)]
    if len(stars) > 1:
        raise CompileError.at(stars[1].where, "there can be only one '*'")
    found: dict[str, syntax.Parameter] = {}
    for node in (node for node in nodes if isinstance(node, syntax.Parameter)):
        if node.marker and node.marker.word != "inout":
            message = f"syntax error: expected ',' or ':' after '{node.marker.word}'"
            raise CompileError.at(node.name.where, message, "only 'inout' can come before a name")
        if found.setdefault(node.name.word, node) is not node:
            raise CompileError.at(node.name.where, f"'{node.name.word}' is declared twice")
    return list(found.values()), nodes.index(stars[0]) if stars else len(nodes)


def match(
    context: Context,
    callee: syntax.Function | syntax.Op,
    call: syntax.Call,
    evaluate: Callable[[syntax.Parameter, syntax.Syntax], Entity],
) -> dict[str, Entity]:
    """The value of each parameter that a call gives."""
    parameters, positional = split(callee.parameters)
    known, name = {x.name.word: x for x in parameters}, callee.name.word
    words = list(known)
    given: dict[str, Entity] = {}

    def next_word(argument: syntax.Syntax) -> str:
        if len(given) >= positional or list(given) != words[: len(given)]:
            message = f"'{name}' takes {counted(positional, 'argument')} by position, and first"
            raise CompileError.at(argument.where, message)
        return words[len(given)]

    for argument in call.arguments:
        if isinstance(argument, syntax.Starred):
            for _, value in context.spread([argument], context.evaluate):
                given[next_word(argument)] = value
            continue
        word = argument.name.word if isinstance(argument, syntax.Keyword) else next_word(argument)
        if word in given:
            raise CompileError.at(argument.where, f"'{word}' is given twice")
        if word not in words:
            message = f"'{name}' has no parameter '{word}'{suggestion(word, words)}"
            raise CompileError.at(argument.where, message)
        start = len(context.body)
        value = evaluate(
            known[word], argument.value if isinstance(argument, syntax.Keyword) else argument
        )
        if added := context.body[start:]:  # The earlier arguments are read before these statements.
            del context.body[start:]
            given = {x: variables.snapshot(context, x, old, call.where) for x, old in given.items()}
            context.body += added
        given[word] = value
    return given


def with_defaults(
    context: Context, function: Function, given: Mapping[str, Entity], call: syntax.Call
) -> list[Entity]:
    """A value for each parameter of a `def`."""
    values = []
    for parameter in split(function.node.parameters)[0]:
        if (word := parameter.name.word) in given:
            values.append(given[word])
        elif parameter.default is None:
            raise _missing(function.node.name.word, word, call)
        else:
            with context.setting(scope=function.scope):
                values.append(context.evaluate(parameter.default))
    return values


def with_op_defaults(
    definition: Definition, given: Mapping[str, Entity], call: syntax.Call
) -> dict[str, Entity]:
    values = {word: _constant(default) for word, default in definition.defaults.items()} | dict(
        given
    )
    for word in definition.signature.parameters:
        if word not in values:
            raise _missing(definition.name, word, call)
    return values


def _constant(default: Default) -> Entity:
    if isinstance(default, tuple):
        return Items(list(map(_constant, default)))
    if isinstance(default, complex):
        return Complex(weak(default.real), weak(default.imag))
    if isinstance(default, bool):
        return Scalar(e.TRUE if default else e.FALSE)
    return NONE if default is None else weak(default)


def _missing(name: str, word: str, call: syntax.Call) -> CompileError:
    return CompileError.at(call.where, f"'{name}' needs the argument '{word}'")


def bind(context: Context, node: syntax.Function, arguments: list[Entity]) -> None:
    for parameter, value in zip(split(node.parameters)[0], arguments, strict=True):
        variables.bind(context, parameter.name, *_annotated(context, parameter, value))


def _annotated(context: Context, parameter: syntax.Parameter, value: Entity) -> tuple[Entity, bool]:
    """An argument held to its annotation, and whether that fixes its type.

    New names in the annotation take the argument's type and shape.
    """
    name, annotation = parameter.name, parameter.annotation
    if annotation is None or value is NONE:
        return value, False
    head, extents = syntax.split_annotation(annotation)
    what, where = f"'{name.word}'", annotation.where
    if isinstance(value, Number | Tensor) and tensors.label_of(head) != "range":
        _capture(context, head, value.kind)
    kind = context.evaluate(head)
    if isinstance(kind, Builtin) and kind.name == "range":
        return value, False
    if not isinstance(kind, DType):
        raise kind.mismatch("a type", head.where)
    stars = [at for at, extent in enumerate(extents) if isinstance(extent, syntax.Starred)]
    if isinstance(value, Number) and len(extents) == len(stars) == 1:
        _capture(context, extents[0], Sizes([]))
        extents = ()
    if not extents and not (parameter.marker and isinstance(value, Tensor)):
        return variables.typed_number(value.as_number(where), kind, what, where), True
    if isinstance(value, Items):
        context.count_terms(value.size, where)
        value = variables.typed(value, kind, what, where)
        axes: list[Entity] = [weak(extent) for extent in tensors.flatten(value, where)[0]]
    elif isinstance(value, Tensor):
        if value.kind != kind:
            raise CompileError.at(where, f"{what} is {kind}, but its argument is {value.kind}")
        axes = [weak(x.count) if x.start is e.ZERO else x for x in value.axes]
    else:
        raise value.mismatch(f"a tensor for {what}", where)
    if stars and len(axes) >= len(extents) - 1:
        pack = slice(stars[0], stars[0] + len(axes) - len(extents) + 1)
        axes[pack] = [Sizes(axes[pack])]
    if len(axes) != len(extents):
        message = f"{what} has {counted(len(extents), 'axis', 'axes')}, its argument {len(axes)}"
        raise CompileError.at(where, message)
    for extent, axis in zip(extents, axes, strict=True):
        _capture(context, extent, axis)
    return value, False


def _capture(context: Context, node: syntax.Syntax, value: Entity) -> None:
    node = node.value if isinstance(node, syntax.Starred) else node
    if isinstance(node, syntax.Name) and is_unclaimed(context, node.word, value):
        context.scope.values[node.word] = value


def is_unclaimed(context: Context, word: str, meaning: Entity | None = None) -> bool:
    """Whether a word can name a size or a type: it means nothing, or something else built in."""
    value = context.scope.find(word)
    *_, built_in = context.scope.chain()
    is_other = isinstance(value, Builtin) or (
        isinstance(value, DType) and not isinstance(meaning, DType)
    )
    return value is None or (is_other and value is built_in.values.get(word))


def result_kind(context: Context, node: syntax.Syntax) -> Entity:
    """A return annotation. Of `f32[N]`, nothing is checked."""
    return Items([]) if isinstance(node, syntax.Subscript) else context.evaluate(node)


def converted(value: Entity, kind: Entity, where: Where) -> Entity:
    """A result in the type, or the tuple of types, that its `def` declares."""
    if isinstance(kind, DType):
        return variables.typed_number(value.as_number(where), kind, "the result", where)
    if isinstance(kind, Items) and kind.items:
        pairs = zip(tensors.unpack(value, len(kind.items), where), kind.items, strict=True)
        return Items([converted(*pair, where) for pair in pairs])
    return value
