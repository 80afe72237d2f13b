"""Assignments that happen together, and assignments of whole tensors: copies and swaps."""

from __future__ import annotations

from collections.abc import Sequence

from kachel.dsl import syntax
from kachel.dsl.checker import inplace, ranges, tensors, variables, views
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Entity, Items, Number, Range, Scalar, Tensor
from kachel.errors import CompileError, Where, counted
from kachel.ir import expr as e
from kachel.ir.nodes import substitute
from kachel.ir.program import Assign, Body, If, Require, Role, Swap

_LETTERS = "ijklmn"


def together(context: Context, writes: list[Assign]) -> None:
    """The assignments of one tuple: as statements of their own, or else in one loop nest."""
    if not writes:
        return
    buffers = [write.target.buffer for write in writes]
    context.count_terms(len(writes) ** 2, writes[0].where)
    others = [buffers[:at] + buffers[at + 1 :] for at in range(len(writes))]
    if all(write.names.isdisjoint(rest) for write, rest in zip(writes, others, strict=True)):
        context.body += [writes[0], *(_renamed(context, write) for write in writes[1:])]
        return
    first = writes[0]
    with context.block(first.where) as inner:
        held: dict[e.Expr, Scalar] = {}
        for write in writes:
            if write.value not in held:
                label, value = write.target.buffer.label, Scalar(write.value)
                held[write.value] = variables.snapshot(context, label, value, write.where)
        inner += [x.but(axes=(), value=held[x.value].stored, condition=e.TRUE) for x in writes]
    body: Body = tuple(inner) if first.condition is e.TRUE else (If(first.condition, tuple(inner)),)
    context.body += (inplace.Together(first.axes, body),) if first.axes else body


def _renamed(context: Context, write: Assign) -> Assign:
    for at in range(len(write.axes)):
        axis = write.axes[at]
        write = substitute(write, {axis: axis.but(name=context.fresh(axis.label))})
    return write


def pointwise(
    space: ranges.IterationSpace, target: Tensor, value: Entity, where: Where
) -> tuple[Tensor, Entity]:
    """An element of a target, and the one of a value that goes there, over new axes of `space`."""
    if isinstance(value, Tensor):
        require_equal_shapes(space.context, target, value, where)
    offsets = [
        space.add_axis(syntax.Name(where, _LETTERS[n % len(_LETTERS)]), Range(e.ZERO, extent))
        for n, extent in enumerate(target.shape)
    ]
    if isinstance(value, Tensor):
        value = tensors.element(value.at_offsets(*offsets), where)
    return target.at_offsets(*offsets), value


def require_equal_shapes(context: Context, target: Tensor, value: Tensor, where: Where) -> None:
    if len(target.axes) != len(value.axes):
        axes = counted(len(target.axes), "axis", "axes")
        message = f"the target has {axes} to fill, but this value has {len(value.axes)}"
        raise CompileError.at(where, message, "slice one of them, or use reshape(...)")
    tests = (e.apply("eq", *pair) for pair in zip(target.shape, value.shape, strict=True))
    message = f"a copy from '{value.label}' to '{target.label}' needs equal shapes"
    context.require_shape(e.all_of(tests), message, where)


def assigns(
    space: ranges.IterationSpace,
    target: Tensor,
    value: Entity,
    where: Where,
    at: Where | None = None,
) -> list[Assign]:
    """One for each part of a complex number, and for each item of a tuple that fills an axis."""
    if isinstance(value, Items) and target.axes:
        test = e.apply("eq", target.shape[0], e.index(count := len(value.items)))
        message = f"{counted(count, 'value')} cannot fill this axis of '{target.label}'"
        space.context.require_shape(test, message, where)
        rows = ((target.at_offsets(e.index(n)), item) for n, item in enumerate(value.items))
        return [each for row, item in rows for each in assigns(space, row, item, where, at)]
    pairs = variables.stores(space.context, target, value.as_number(where), where, at)
    return [space.assign(element, None, stored, where) for element, stored in pairs]


def copy(context: Context, target: Tensor, value: Entity, where: Where) -> None:
    """Fill a tensor with a number, or with the elements that another had before the copy."""
    if isinstance(value, Number):
        value = variables.snapshot(context, target.label, value, where)
    space = ranges.IterationSpace(context)
    writes = assigns(space, *pointwise(space, target, value, where), where)
    if isinstance(value, Tensor) and shares_memory(target, value) and inplace.overlap(writes):
        copy(context, target, duplicate(context, value.label, value, where), where)
    else:
        together(context, writes)


def shares_memory(one: Tensor, other: Tensor) -> bool:
    """Whether they are parts or views of one buffer."""
    buffers = [{part.buffer for part in views.parts(tensor)} for tensor in (one, other)]
    return not buffers[0].isdisjoint(buffers[1])


def duplicate(context: Context, label: str, tensor: Tensor, where: Where) -> Tensor:
    """A copy in a new buffer, over the same ranges."""
    result = variables.declare(context, label, tensor.kind, tensor.axes, where)
    copy(context, result, tensor, where)
    return result


def swap(
    context: Context, targets: Sequence[Tensor], values: Sequence[Entity], where: Where
) -> bool:
    """Exchange whole buffers of one type, if that is what these targets and values amount to."""
    sources = [value for value in values if isinstance(value, Tensor)]
    is_whole = all(x.is_whole and x.axes for x in (*targets, *sources))
    buffers = {target.buffer for target in targets}
    is_permutation = len(buffers) == len(sources) and buffers == {x.buffer for x in sources}
    if not (is_whole and is_permutation and len({target.kind for target in targets}) == 1):
        return False
    for target, source in zip(targets, sources, strict=True):
        require_equal_shapes(context, target, source, where)
    with context.block(where) as body:
        saved = [duplicate(context, source.label, source, where) for source in sources]
        for target, value in zip(targets, saved, strict=True):
            copy(context, target, value, where)
    if targets[0].kind.type.is_complex and any(x.role is not Role.LOCAL for x in buffers):
        context.body += body  # An argument's parts are interleaved, and a local's are apart.
        return True
    old, new = ([p for x in side for p in views.planes(x.buffer)] for side in (sources, targets))
    copies = tuple(node for node in body if not isinstance(node, Require))
    context.body.append(Swap(tuple(new), tuple(old), copies, where))
    return True
