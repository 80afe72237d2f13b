"""The attributes of an op, and the defaults of its arguments."""

from __future__ import annotations

from kachel.dsl import limits, syntax
from kachel.dsl.checker import arithmetic, complexes, tensors
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import BOOL, FLOAT, INT, NONE, Complex, DType, Entity, Items, Scalar
from kachel.dsl.definition import Default
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.program import Attribute
from kachel.ir.scalars import Number

_KINDS = {"int": INT, "float": FLOAT, "bool": BOOL}


def attribute(context: Context, node: syntax.Parameter, is_keyword: bool) -> Attribute | None:
    """Define a parameter if it is an attribute. Otherwise it is an input."""
    form = None if node.marker else _form(context, node, is_keyword)
    if form is None:
        return None
    (kind, length), word = form, node.name.word
    # The op has reserved the attribute's own name. Its elements need theirs too.
    names = [word] if length is None else [context.fresh(f"{word}.{at}") for at in range(length)]
    params = tuple(e.Param(name, kind.type, None) for name in names)
    default = None
    if node.default:
        value, where = context.evaluate(node.default), node.default.where
        is_list = length is not None and isinstance(value, Items)
        given = tensors.unpack(value, len(params), where) if is_list else [value] * len(params)
        default = tuple(_constant(item, kind, word, where) for item in given)
    values: list[Entity] = [Scalar(param, kind.strength) for param in params]
    context.scope.values[word] = values[0] if length is None else Items(values)
    context.params.update(params)
    return Attribute(word, params, length is not None, default)


def _form(
    context: Context, node: syntax.Parameter, is_keyword: bool
) -> tuple[DType, int | None] | None:
    """An attribute's type and length. With no annotation, they are those of its default."""
    if node.annotation is None:
        if node.default is None or is_optional(context, node):
            return None
        shape, numbers = tensors.flatten(context.evaluate(node.default), node.where)
        kind = arithmetic.common(numbers, node.where) if numbers else None
        if len(shape) > 1 or kind is None or kind not in _KINDS.values():
            return None
        return kind, shape[0] if shape else None
    head, extents = syntax.split_annotation(node.annotation)
    kind = _KINDS.get(head.word) if isinstance(head, syntax.Name) else None
    if kind is None or not extents:
        return (kind, None) if kind else None
    names = [name.word for name in syntax.free_names(extents[0])]
    if (
        len(extents) > 1
        or isinstance(extents[0], syntax.Starred)
        or not all(context.scope.find(word) for word in names)
    ):
        return None
    length = e.known(context.index(extents[0]))
    if length is None or (kind == BOOL and not is_keyword):
        return None
    if not 1 <= length <= limits.ATTRIBUTE_ELEMENTS:
        message = f"an attribute has 1 to {limits.ATTRIBUTE_ELEMENTS} elements"
        raise CompileError.at(node.annotation.where, message)
    return kind, length


def _constant(value: Entity, kind: DType, word: str, where: Where) -> Number:
    number = arithmetic.assignable(value.as_scalar(where), kind, f"'{word}'", where)
    if not isinstance(number, e.Const):
        raise CompileError.at(where, f"the default of '{word}' must be a constant")
    return number.value


def is_optional(context: Context, node: syntax.Parameter) -> bool:
    return isinstance(node.default, syntax.Name) and context.scope.find(node.default.word) is NONE


def input_default(context: Context, node: syntax.Parameter) -> Default:
    assert node.default
    word, where = node.name.word, node.default.where
    if is_optional(context, node):
        return None
    if node.marker:
        raise CompileError.at(where, f"'{word}' is inout, so its only possible default is None")
    value = context.evaluate(node.name)
    if not isinstance(value, Scalar | Complex):
        raise CompileError.at(
            where,
            f"'{word}' is a tensor, so it cannot have a default",
            "'= None' makes it optional",
        )
    default = context.evaluate(node.default)
    if isinstance(value, Complex):
        number = complexes.of(default.as_number(where), where)
        return complex(*[_constant(part, FLOAT, word, where) for part in complexes.parts(number)])
    return _constant(default, FLOAT if value.kind.type.is_float else value.kind, word, where)
