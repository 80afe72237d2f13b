"""Matching the arguments of a call to the parameters of a `def`, and to their annotations."""

from __future__ import annotations

from kachel.dsl import syntax
from kachel.dsl.checker import tensors, variables
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Builtin, DType, Entity, Function, Items, Scalar, Tensor, weak
from kachel.errors import CompileError, Where, counted, suggestion
from kachel.ir import expr as e


def split(nodes: syntax.Parameters) -> tuple[list[syntax.Parameter], int]:
    """The parameters, and how many of them come before the `*`."""
    stars = [node for node in nodes if isinstance(node, syntax.Star)]
    if len(stars) > 1:
        raise CompileError.at(stars[1].where, "there can be only one '*'")
    found: dict[str, syntax.Parameter] = {}
    for node in (node for node in nodes if isinstance(node, syntax.Parameter)):
        if found.setdefault(node.name.word, node) is not node:
            raise CompileError.at(node.name.where, f"'{node.name.word}' is declared twice")
    return list(found.values()), nodes.index(stars[0]) if stars else len(nodes)


def match(context: Context, function: Function, call: syntax.Call) -> list[Entity]:
    """A value for each parameter."""
    parameters, positional = split(function.node.parameters)
    words, name = [parameter.name.word for parameter in parameters], function.node.name.word
    given: dict[str, Entity] = {}
    for at, argument in enumerate(call.arguments):
        if isinstance(argument, syntax.Keyword):
            word = argument.name.word
        elif at < positional and list(given) == words[:at]:
            word = words[at]
        else:
            message = f"'{name}' takes {counted(positional, 'argument')} by position, and first"
            raise CompileError.at(argument.where, message)
        if word in given:
            raise CompileError.at(argument.where, f"'{word}' is given twice")
        if word not in words:
            message = f"'{name}' has no parameter '{word}'{suggestion(word, words)}"
            raise CompileError.at(argument.where, message)
        source = argument.value if isinstance(argument, syntax.Keyword) else argument
        given[word] = context.evaluate(source)
    for word, parameter in zip(words, parameters, strict=True):
        if word not in given:
            if parameter.default is None:
                raise CompileError.at(call.where, f"'{name}' needs the argument '{word}'")
            with context.setting(scope=function.scope):
                given[word] = context.evaluate(parameter.default)
    return [given[word] for word in words]


def bind(context: Context, node: syntax.Function, arguments: list[Entity]) -> None:
    for parameter, value in zip(split(node.parameters)[0], arguments, strict=True):
        variables.bind(context, parameter.name, *_annotated(context, parameter, value))


def _annotated(context: Context, parameter: syntax.Parameter, value: Entity) -> tuple[Entity, bool]:
    """An argument held to its annotation, and whether that fixes its type.

    New names in the annotation take the argument's type and shape.
    """
    name, annotation = parameter.name, parameter.annotation
    if annotation is None:
        return value, False
    head, extents = syntax.split_annotation(annotation)
    what, where = f"'{name.word}'", annotation.where
    if isinstance(value, Scalar | Tensor):
        _capture(context, head, value.kind)
    kind = context.evaluate(head)
    if isinstance(kind, Builtin) and kind.name == "range":
        return value, False
    if not isinstance(kind, DType):
        raise kind.mismatch("a type", head.where)
    if not extents:
        return variables.typed(value.as_scalar(where), kind, what, where), True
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
    if len(axes) != len(extents):
        message = f"{what} has {counted(len(extents), 'axis', 'axes')}, its argument {len(axes)}"
        raise CompileError.at(where, message)
    for extent, axis in zip(extents, axes, strict=True):
        _capture(context, extent, axis)
    return value, False


def _capture(context: Context, node: syntax.Syntax, value: Entity) -> None:
    if isinstance(node, syntax.Name) and not context.scope.find(node.word):
        context.scope.values[node.word] = value


def result_kind(context: Context, node: syntax.Syntax) -> Entity:
    """A return annotation. Of `f32[N]`, nothing is checked."""
    return Items([]) if isinstance(node, syntax.Subscript) else context.evaluate(node)


def converted(value: Entity, kind: Entity, where: Where) -> Entity:
    """A result in the type, or the tuple of types, that its `def` declares."""
    if isinstance(kind, DType):
        return variables.typed(value.as_scalar(where), kind, "the result", where)
    if isinstance(kind, Items) and kind.items:
        pairs = zip(tensors.unpack(value, len(kind.items), where), kind.items, strict=True)
        return Items([converted(*pair, where) for pair in pairs])
    return value
