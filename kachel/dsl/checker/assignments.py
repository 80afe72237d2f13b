"""Assignments and updates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from kachel.dsl import syntax
from kachel.dsl.checker import (
    arithmetic,
    calls,
    complexes,
    op_calls,
    ranges,
    spaces,
    tensors,
    undeclared,
    variables,
    writes,
)
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import BOOL, DType, Entity, Items, Number, Scalar, Scope, Tensor
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.program import Assign, Buffer, Role
from kachel.ir.types import Type

_Pairs = list[tuple[syntax.Syntax, Entity]]
_ASSOCIATIVE = ("add", "mul", "min", "max", "and", "or", "xor")


def assign(context: Context, node: syntax.Assign) -> None:
    *targets, source = node.chain
    single = [leaf for target in targets for leaf in syntax.leaves(target)]
    undeclared.declare(context, node)
    with spaces.of_statement(context, single, node.clauses or ()) as space:
        if space.axes:
            pairs = _pairs(targets, context.evaluate(source), source.where)
            found = [_assigns(space, *pair, source.where, len(pairs) == 1) for pair in pairs]
            writes.together(context, [x.but(where=node.where) for each in found for x in each])
            return
        inner = context.scope
        places = partial(_destinations, context, single) if len(targets) == 1 else None
        pairs = _pairs(targets, calls.spliced(context, source, places), source.where)
    _assign_once(space, inner, node, pairs)


def _assign_once(
    space: ranges.IterationSpace, inner: Scope, node: syntax.Assign, pairs: _Pairs
) -> None:
    """A statement with no index variables. `inner` has the `*b` that stand for none."""
    context, source = space.context, node.chain[-1]
    if len(pairs) > 1:
        if _swap(context, pairs, node.where):
            return
        pairs = [(target, _held(context, target, value, pairs)) for target, value in pairs]
    for target, value in pairs:
        if value is op_calls.IN_PLACE:
            continue
        if isinstance(target, syntax.Name) and _takes_new_meaning(context, target, value):
            _name(context, target, value, source)
            continue
        with context.setting(scope=inner):
            if _is_whole(context, target, value):
                place = _target(context, target)
                if isinstance(value, Items):
                    value = tensors.as_tensor(context, value, source, "to copy")  # noqa: PLW2901
                writes.copy(context, place, value, source.where)
                continue
            found = _assigns(space, target, value, source.where, True)
        writes.together(context, [each.but(where=node.where) for each in found])


def _is_whole(context: Context, target: syntax.Syntax, value: Entity) -> bool:
    """Whether an assignment fills many elements: from a tensor or a table, or through a slice."""
    if isinstance(value, Items) and (value.is_complex or not value.is_constant):
        return False
    if isinstance(value, Tensor | Items):
        return bool(_target(context, target).axes)
    return tensors.has_slice(tensors.split(target)[1])


def _assigns(
    space: ranges.IterationSpace, node: syntax.Syntax, value: Entity, where: Where, is_alone: bool
) -> list[Assign]:
    target = _target(space.context, node)
    if is_alone and not isinstance(value, Items):
        target, value = _spread(space, node, target, value, where)
    return writes.assigns(space, target, value, where, node.where)


def _spread(
    space: ranges.IterationSpace, node: syntax.Syntax, target: Tensor, value: Entity, where: Where
) -> tuple[Tensor, Entity]:
    """Give a target that takes a whole tensor, or is a slice, variables for its other axes."""
    if target.axes and (isinstance(value, Tensor) or tensors.has_slice(tensors.split(node)[1])):
        return writes.pointwise(space, target, value, where)
    return target, value


def _swap(context: Context, pairs: _Pairs, where: Where) -> bool:
    names = [target for target, _ in pairs if isinstance(target, syntax.Name)]
    found = [context.scope.local(name.word) for name in names]
    buffers = [value for value in found if isinstance(value, Tensor) and value.is_writable]
    values = [value for _, value in pairs]
    return len(buffers) == len(pairs) and writes.swap(context, buffers, values, where)


def _held(context: Context, target: syntax.Syntax, value: Entity, pairs: _Pairs) -> Entity:
    """One of several values, kept safe from the assignments of the others."""
    label = tensors.label_of(tensors.split(target)[0])
    value = variables.snapshot(context, label, value, target.where)
    if not isinstance(value, Tensor) or (_is_new(context, target) and not value.is_whole):
        return value
    names = (next(syntax.free_names(other), None) for other, _ in pairs if other is not target)
    others = (context.scope.find(name.word) for name in names if name)
    if any(isinstance(other, Tensor) and writes.shares_memory(other, value) for other in others):
        return writes.duplicate(context, label, value, target.where)
    return value


def _is_new(context: Context, target: syntax.Syntax) -> bool:
    return isinstance(target, syntax.Name) and not context.scope.local(target.word)


def _is_replaceable(context: Context, name: syntax.Syntax) -> bool:
    """Whether a name alone holds its undeclared tensor, so that another can take its place."""
    if not (isinstance(name, syntax.Name) and name.word in context.scope.undeclared):
        return False
    own = context.scope.values[name.word]
    others = [value for word, value in context.scope.values.items() if word != name.word]
    assert isinstance(own, Tensor)
    return not any(writes.shares_memory(other, own) for other in _tensors_in(others))


def _takes_new_meaning(context: Context, name: syntax.Name, value: Entity) -> bool:
    return _is_new(context, name) or (isinstance(value, Tensor) and _is_replaceable(context, name))


def _name(context: Context, name: syntax.Name, value: Entity, source: syntax.Syntax) -> None:
    """Give a name its value. A tensor that already has a name is copied; a view is not."""
    if isinstance(value, Tensor):
        is_whole = value.is_whole
        is_named = is_whole and value.buffer in _named_buffers(context)
        if is_named and not value.is_writable and _is_new(context, name):
            is_named = not context.may_alias_inputs()
        if is_named or not (is_whole or _is_new(context, name)):
            value, is_whole = writes.duplicate(context, name.word, value, source.where), True
        if is_whole and value.is_writable:
            context.scope.undeclared.add(name.word)
    variables.bind(context, name, value)


def _named_buffers(context: Context) -> set[Buffer]:
    values = (value for scope in context.scope.chain() for value in scope.values.values())
    return {tensor.buffer for tensor in _tensors_in(values)}


def _tensors_in(values: Iterable[Entity]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Items) and not value.is_constant:
            yield from _tensors_in(value.items)


def _destinations(context: Context, targets: list[syntax.Syntax]) -> list[Tensor | None]:
    """For each target, the tensor that an op can write its output to, if there is one."""
    outer = context.scope.parent
    assert outer
    with context.setting(scope=outer):
        are_named = [_is_new(context, x) or _is_replaceable(context, x) for x in targets]
    return [
        None if named else _target(context, x) for x, named in zip(targets, are_named, strict=True)
    ]


def update(context: Context, node: syntax.Update) -> None:
    sign = node.op[:-1] if isinstance(node.op, str) else node.op.word
    if isinstance(node.op, syntax.Name) and sign not in ("max", "min"):
        message = f"syntax error: '{sign}=' is not an update; did you mean max= or min=?"
        raise CompileError.at(node.op.where, message)
    with spaces.of_statement(context, [node.target], node.clauses or ()) as space:
        source = context.evaluate(node.value) if space.axes else calls.spliced(context, node.value)
        target, where = _target(context, node.target), node.value.where
        target, source = _spread(space, node.target, target, source, where)
    value, op = source.as_number(where), arithmetic.OPERATORS.get(sign, sign)
    found = []
    if op in (("add", "sub") if target.kind.type.is_complex else (*_ASSOCIATIVE, "sub")):
        if target.key is not None:  # An update is arithmetic, so a narrow type is too narrow.
            value = variables.widen(context, target, _as_computed(value), where)
        for part, number in variables.paired(target, value, where):
            element = tensors.read(part, node.target.where)
            found.append(space.assign(element, *_operand(op, part, number, where), node.where))
    else:
        old = tensors.element(target, node.target.where).as_number(node.target.where)
        new = complexes.operator(context, sign, old, value, node.where)
        for element, stored in variables.stores(context, target, new, where, node.target.where):
            found.append(space.assign(element, None, stored, node.where))
    writes.together(context, found)


def _as_computed(value: Number) -> Number:
    return Scalar(value.expr, value.kind.strength) if isinstance(value, Scalar) else value


def _pairs(targets: Sequence[syntax.Syntax], value: Entity, where: Where) -> _Pairs:
    return [pair for target in targets for pair in tensors.match(target, value, where)]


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
        operand = e.cast(
            value.expr, Type.U64 if Type.U64 in (kind.type, value.kind.type) else Type.I64
        )
    elif kind.type is Type.F32 and value.kind == DType(Type.F64):
        operand = value.expr
    return ("add", e.apply("neg", operand)) if op == "sub" else (op, operand)


def _target(context: Context, node: syntax.Syntax) -> Tensor:
    """The element, or the tensor, that a statement writes."""
    base, items = tensors.split(node)
    if not isinstance(base, syntax.Name | syntax.Subscript | syntax.Member | syntax.Call):
        raise CompileError.at(node.where, "only a name or an element can be assigned to")
    value = tensors.subscripted(context, base)
    is_bare = isinstance(node, syntax.Name)
    if not (isinstance(base, syntax.Name) or isinstance(value, Tensor)):
        raise CompileError.at(node.where, "only a name or an element can be assigned to")
    word = base.word if isinstance(base, syntax.Name) else getattr(value, "label", "")
    role = value.buffer.role if isinstance(value, Tensor) else None
    problem, notes = None, []
    if role is Role.INPUT:
        context.stop_aliasing_inputs()
        problem, notes = "it is an input", ["mark it 'inout' to update it in place, or copy it"]
    elif role is Role.TABLE or (items and isinstance(value, Items)):
        problem = "a table is constant"
    elif is_bare and context.scope.local(word) is not value:
        problem = "it belongs to the code around this one"
    elif is_bare and isinstance(value, Scalar):
        problem = "it is a size or an index variable"
    elif not isinstance(value, Tensor):
        problem = f"it is {value.noun}"
    if problem:
        raise CompileError.at(node.where, f"cannot assign to '{word}': {problem}", *notes)
    target = tensors.place(context, node)
    assert isinstance(target, Tensor)
    return target
