"""Annotated declarations: `t: f32[M, N] @ level * copies = value`."""

from __future__ import annotations

from itertools import product

from kachel.dsl import limits, syntax
from kachel.dsl.checker import calls, complexes, ranges, tensors, variables, views, writes
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Entity, Items, Number, Range, Tensor
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.program import Assign, Declare, Role


def declare(context: Context, node: syntax.Declare) -> None:
    name, where = node.name, node.name.where
    earlier = context.scope.local(name.word)
    role = earlier.buffer.role if isinstance(earlier, Tensor) and not context.calls else None
    if role in (Role.INPUT, Role.INOUT, Role.OUTPUT):
        raise CompileError.at(where, f"'{name.word}' is already an {role}")
    head, extents = syntax.split_annotation(node.annotation)
    kind = context.kind(head)
    value = calls.spliced(context, node.value) if node.value else None
    if value and node.value and not isinstance(value, Tensor):
        value = variables.typed(value, kind, f"'{name.word}'", node.value.where)
    context.scope.undeclared.discard(name.word)
    is_placed = bool(node.level or node.copies)
    if value and node.value and not (extents or is_placed):
        variables.bind(context, name, value.as_number(node.value.where), is_typed=True)
        return
    axes = [_axis(context, name.word, *pair) for pair in context.spread(extents, context.position)]
    if len(axes) > limits.RANK:
        raise CompileError.at(where, f"a tensor has at most {limits.RANK} axes")
    if isinstance(value, Items):
        context.count_terms(value.size, where)
        shape = tensors.shape_of(value, where)
        if shape != tuple(e.known(axis.count) for axis in axes):
            message = f"these values have the shape {list(shape)}, which '{name.word}' has not"
            raise CompileError.at(where, message)
        is_plain = not is_placed and all(axis.start is e.ZERO for axis in axes)
        if is_plain and value.is_constant and not any(x.names for x in _numbers(value, where)):
            context.scope.values[name.word] = value
            return
    tensor = variables.new_buffer(context, name.word, kind, axes)
    level = node.level.word if node.level else None
    tensor = Tensor(
        tensor.buffer.but(level=level, copies=_copies(context, node.copies)), kind.strength
    )
    _fill(context, tensor, value and variables.snapshot(context, name.word, value, where), where)
    context.scope.values[name.word] = tensor


def _axis(context: Context, label: str, node: syntax.Syntax, extent: Entity) -> Range:
    whole = ranges.as_range(extent, node.where)
    if whole.step is not e.ONE:
        raise CompileError.at(node.where, "a buffer cannot be declared over a range with a step")
    return variables.snapshot(context, label, whole, node.where)


def _numbers(table: Entity, where: Where) -> list[Number]:
    """The elements, row by row."""
    if isinstance(table, Items):
        return [number for item in table.items for number in _numbers(item, where)]
    return [table.as_number(where)]


def _copies(context: Context, node: syntax.Syntax | None) -> int:
    if node is None:
        return 1
    copies = e.known(context.index(node)) or 0
    if not 1 <= copies <= limits.COPIES:
        message = f"the number of copies must be a constant from 1 to {limits.COPIES}"
        raise CompileError.at(node.where, message)
    return copies


def _fill(context: Context, tensor: Tensor, value: Entity | None, where: Where) -> None:
    if isinstance(value, Number):
        pairs = zip(views.planes(tensor.buffer), complexes.parts(value), strict=True)
        context.body += [Declare(plane, part.stored, where) for plane, part in pairs]
        return
    context.body += variables.declarations(tensor, where)
    if isinstance(value, Tensor):
        writes.copy(context, tensor, value, where)
    elif value:
        points = product(*map(range, tensors.shape_of(value, where)))
        for offsets, number in zip(points, _numbers(value, where), strict=True):
            element = tensor.at_offsets(*map(e.index, offsets))
            for target, stored in variables.stores(context, element, number, where):
                context.body.append(Assign((), target, None, stored, e.TRUE, where))
