"""Annotated declarations: `t: f32[M, N] @ level * copies = value`."""

from __future__ import annotations

from itertools import product

from kachel.dsl import limits, syntax
from kachel.dsl.checker import calls, ranges, tensors, variables
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Entity, Items, Range, Scalar, Tensor, Variable
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.program import Assign, Buffer, Declare, Read, Role


def declare(context: Context, node: syntax.Declare) -> None:
    name, where = node.name, node.name.where
    earlier = context.scope.local(name.word)
    role = earlier.buffer.role if isinstance(earlier, Tensor) and not context.calls else None
    if role in (Role.INPUT, Role.OUTPUT):
        raise CompileError.at(where, f"'{name.word}' is already an {role}")
    head, extents = syntax.split_annotation(node.annotation)
    kind = context.kind(head)
    value: Entity = Scalar(e.const(0, kind.type), kind.strength)
    if node.value:
        value = variables.typed(
            calls.spliced(context, node.value), kind, f"'{name.word}'", node.value.where
        )
    is_placed = bool(node.level or node.copies)
    if node.value and not (extents or is_placed):
        variables.bind(context, name, value.as_scalar(node.value.where), is_typed=True)
        return
    axes = [_axis(context, name.word, extent) for extent in extents]
    if isinstance(value, Items):
        context.count_terms(value.size, where)
        shape, numbers = tensors.flatten(value, where)
        if shape != tuple(e.known(axis.count) for axis in axes):
            message = f"these values have the shape {list(shape)}, which '{name.word}' has not"
            raise CompileError.at(where, message)
        is_plain = not is_placed and all(axis.start is e.ZERO for axis in axes)
        if is_plain and all(isinstance(number.expr, e.Const) for number in numbers):
            context.scope.values[name.word] = value
            return
    starts = tuple(axis.start for axis in axes)
    buffer = Buffer(
        context.fresh(name.word),
        kind.type,
        tuple(axis.length for axis in axes),
        starts=starts if any(start is not e.ZERO for start in starts) else (),
        level=node.level.word if node.level else None,
        copies=_copies(context, node.copies),
    )
    _fill(context, buffer, variables.snapshot(context, name.word, value, where), where)
    context.scope.values[name.word] = (Tensor if axes else Variable)(buffer, kind.strength)


def _axis(context: Context, label: str, node: syntax.Syntax) -> Range:
    whole = ranges.as_range(context.position(node), node.where)
    if whole.step is not e.ONE:
        raise CompileError.at(node.where, "a buffer cannot be declared over a range with a step")
    frozen = variables.snapshot(context, label, whole, node.where)
    assert isinstance(frozen, Range)
    return frozen


def _copies(context: Context, node: syntax.Syntax | None) -> int:
    if node is None:
        return 1
    copies = e.known(context.index(node)) or 0
    if not 1 <= copies <= limits.COPIES:
        message = f"the number of copies must be a constant from 1 to {limits.COPIES}"
        raise CompileError.at(node.where, message)
    return copies


def _fill(context: Context, buffer: Buffer, value: Entity, where: Where) -> None:
    if isinstance(value, Scalar):
        context.body.append(Declare(buffer, value.stored, where))
        return
    context.body.append(variables.zeroed(buffer, where))
    shape, numbers = tensors.flatten(value, where)
    axes = Tensor(buffer).axes
    for offsets, number in zip(product(*map(range, shape)), numbers, strict=True):
        subscripts = tuple(axis.start + offset for axis, offset in zip(axes, offsets, strict=True))
        target = Read(buffer, subscripts, None, where)
        context.body.append(Assign((), target, None, number.stored, e.TRUE, where))
