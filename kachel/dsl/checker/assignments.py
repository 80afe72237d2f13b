"""Assignments and updates, with their index variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kachel.dsl import syntax
from kachel.dsl.checker import arithmetic, builtins, calls, inplace, ranges, tensors, variables
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import (
    BOOL,
    DType,
    Entity,
    Function,
    Inert,
    Items,
    Namespace,
    Range,
    Scalar,
    Scope,
    Strength,
    Tensor,
)
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.nodes import substitute
from kachel.ir.program import Assign, Body, For, If, Role
from kachel.ir.types import Type

_ASSOCIATIVE = ("add", "mul", "min", "max", "and", "or", "xor")


def assign(context: Context, node: syntax.Assign) -> None:
    *targets, source = node.chain
    single = [leaf for target in targets for leaf in syntax.leaves(target)]

    def write(target: syntax.Syntax, value: Entity) -> Assign:
        tensor = _target(context, target)
        stored = variables.converted(context, tensor, value.as_scalar(source.where), source.where)
        return space.assign(tensors.read(tensor, target.where), None, stored, node.where)

    with _space(context, single, node.clauses or ()) as space:
        value = context.evaluate(source) if space.axes else calls.spliced(context, source)
        pairs = [pair for target in targets for pair in _match(target, value, source.where)]
        if space.axes:
            _write_together(context, [write(*pair) for pair in pairs])
            return
    if len(pairs) > 1:
        for at, (target, value) in enumerate(pairs):
            label = tensors.label_of(tensors.split(target)[0])
            pairs[at] = target, variables.snapshot(context, label, value, target.where)
    for target, value in pairs:
        if isinstance(target, syntax.Name) and not context.scope.local(target.word):
            variables.bind(context, target, value)
        else:
            context.body.append(inplace.checked(write(target, value)))


def update(context: Context, node: syntax.Update) -> None:
    sign = node.op[:-1] if isinstance(node.op, str) else node.op.word
    if isinstance(node.op, syntax.Name) and sign not in ("max", "min"):
        message = f"syntax error: '{sign}=' is not an update; did you mean max= or min=?"
        raise CompileError.at(node.op.where, message)
    with _space(context, [node.target], node.clauses or ()) as space:
        source = context.evaluate(node.value) if space.axes else calls.spliced(context, node.value)
        value, where = source.as_scalar(node.value.where), node.value.where
        target = _target(context, node.target)
    op = arithmetic.OPERATORS.get(sign, sign)
    element = tensors.read(target, node.target.where)
    if op in (*_ASSOCIATIVE, "sub"):
        op, operand = _operand(op, target, variables.widen(context, target, value, where), where)
        write = space.assign(element, op, operand, node.where)
    else:
        old = Scalar(element, target.kind.strength)
        new = arithmetic.operator(sign, old, value, context.fresh, node.where)
        write = space.assign(
            element, None, variables.converted(context, target, new, where), node.where
        )
    context.body.append(inplace.checked(write))


def _operand(op: str, target: Tensor, value: Scalar, where: Where) -> tuple[str, e.Expr]:
    """An update's operation, and its operand in the type in which that is computed."""
    kind, what = target.kind.wide, f"'{target.buffer.label}'"
    operand = arithmetic.assignable(value, kind, what, where)
    arithmetic.require_bits(op, kind, where)
    if kind == BOOL:
        if op not in arithmetic.ON_BOOLS:
            raise CompileError.at(where, f"{what} is bool: update it with |=, &= or ^=")
        return arithmetic.ON_BOOLS[op], operand
    if op in ("min", "max") and not arithmetic.fits(value, kind):
        operand = e.cast(value.expr, Type.I64)
    elif kind.type is Type.F32 and value.kind == DType(Type.F64):
        operand = value.expr
    return ("add", e.apply("neg", operand)) if op == "sub" else (op, operand)


def _match(
    target: syntax.Syntax, value: Entity, where: Where
) -> Iterator[tuple[syntax.Syntax, Entity]]:
    if not isinstance(target, syntax.Sequence):
        yield target, value
        return
    for pair in zip(target.items, tensors.unpack(value, len(target.items), where), strict=True):
        yield from _match(*pair, where)


def _target(context: Context, node: syntax.Syntax) -> Tensor:
    base, items = tensors.split(node)
    if not isinstance(base, syntax.Name):
        raise CompileError.at(node.where, "only a name or an element can be assigned to")
    value = context.look_up(base)
    role = value.buffer.role if isinstance(value, Tensor) else None
    problem = None
    if role is Role.INPUT:
        problem = "it is an input"
    elif role is Role.TABLE or (items and isinstance(value, Items)):
        problem = "a table is constant"
    elif not items and context.scope.local(base.word) is not value:
        problem = "it belongs to the code around this one"
    elif not items and isinstance(value, Scalar):
        problem = "it is a size or an index variable"
    elif not isinstance(value, Tensor):
        problem = f"it is {value.noun}"
    if problem:
        raise CompileError.at(node.where, f"cannot assign to '{base.word}': {problem}")
    subscripts = tuple(context.index(item) for item in items)
    target = tensors.with_subscripts(value, subscripts, node.where)
    tensors.read(target, node.where)  # Every axis needs its subscript.
    return target


def _write_together(context: Context, writes: list[Assign]) -> None:
    """The assignments of one tuple: as statements of their own, or else in one loop nest."""
    buffers = [write.target.buffer for write in writes]
    context.count_terms(len(writes) ** 2, writes[0].where)
    for target in [write.target for write in writes]:
        writes = [inplace.checked(write, target) for write in writes]
    others = [buffers[:at] + buffers[at + 1 :] for at in range(len(writes))]
    if all(write.names.isdisjoint(rest) for write, rest in zip(writes, others, strict=True)):
        context.body += [writes[0], *(_renamed(context, write) for write in writes[1:])]
        return
    first = writes[0]
    with context.block(first.where) as inner:
        values = [
            variables.snapshot(context, write.target.buffer.label, Scalar(write.value), write.where)
            for write in writes
        ]
        for write, value in zip(writes, values, strict=True):
            assert isinstance(value, Scalar)
            inner.append(write.but(axes=(), value=value.stored, condition=e.TRUE))
    body: Body = tuple(inner) if first.condition is e.TRUE else (If(first.condition, tuple(inner)),)
    for axis in reversed(first.axes):
        body = (For(axis, body),)
    context.body += body


def _renamed(context: Context, write: Assign) -> Assign:
    for at in range(len(write.axes)):
        axis = write.axes[at]
        write = substitute(write, {axis: axis.but(name=context.fresh(axis.label))})
    return write


@contextmanager
def _space(
    context: Context, targets: Sequence[syntax.Syntax], clauses: syntax.Clauses
) -> Iterator[ranges.IterationSpace]:
    """The axes of a statement, with its index variables in scope.

    The clauses keep their order. A variable with no clause goes before the first one that comes
    after it on the left, is not on the left, or uses it.
    """
    items = [item for target in targets for item in tensors.split(target)[1]]
    left: dict[str, syntax.Name] = {}
    for name in (name for item in items for name in syntax.free_names(item)):
        left.setdefault(name.word, name)
    explicit = {clause.name.word for clause in clauses if isinstance(clause, syntax.Clause)}
    order = list(left)
    waiting = [word for word in order if word not in explicit and _is_free(context, word)]
    with context.setting(scope=Scope(context.scope)):
        space = ranges.IterationSpace(context)
        for clause in (*clauses, None):
            for word in [word for word in waiting if _goes_before(word, clause, order)]:
                waiting.remove(word)
                position = space.add_axis(left[word], _axis_of(context, left[word], targets))
                context.scope.values[word] = Scalar(position, Strength.POSITION)
            if clause:
                space.add(clause)
        yield space


def _is_free(context: Context, word: str) -> bool:
    value = context.scope.find(word)
    if value is None or isinstance(value, Function | Namespace | Inert):
        return True
    return value is builtins.SCOPE.values.get(word) and word not in ("True", "False")


def _goes_before(word: str, clause: syntax.Clause | syntax.Filter | None, left: list[str]) -> bool:
    if clause is None:
        return True
    source = clause.test if isinstance(clause, syntax.Filter) else clause.over
    if any(name.word == word for name in syntax.free_names(source)):
        return True
    return isinstance(clause, syntax.Clause) and clause.name.word not in left[: left.index(word)]


def _axis_of(context: Context, name: syntax.Name, targets: Sequence[syntax.Syntax]) -> Range:
    """The axis where a variable stands alone: in a target, or else in a subscript inside one."""
    nodes = list(targets)
    for node in nodes:
        base, items = tensors.split(node)
        for at, item in enumerate(items):
            if isinstance(item, syntax.Name) and item.word == name.word:
                source = tensors.axes_source(context, base)
                tensors.with_subscripts(source, (e.ZERO,) * len(items), node.where)
                assert isinstance(source, Tensor)
                return source.axes[at]
        nodes += items or syntax.children(node)
    note = f"add a clause such as 'for {name.word} in N', or let it stand alone in a subscript"
    raise CompileError.at(name.where, f"the range of '{name.word}' is not known", note)
