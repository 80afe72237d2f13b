"""Calls, and the inlining of a `def`.

The body is checked like any block. If that gives only scalar assignments and branches, they are
run symbolically, and the call is a plain expression. Otherwise they go before the statement that
makes the call, or into a `Block` where the call is part of a larger expression.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator

from kachel.dsl import limits, syntax
from kachel.dsl.checker import builtins, flow, inplace, parameters, tensors, variables
from kachel.dsl.checker.context import Context, Exit, limit_depth
from kachel.dsl.checker.values import (
    NOTHING,
    Builtin,
    DType,
    Entity,
    Function,
    Items,
    Scalar,
    Scope,
    Tensor,
)
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Assign, Block, Body, Buffer, Declare, If, Read

_MAX_NOTES = 4
_State = ChainMap[Buffer, e.Expr]


def call(context: Context, node: syntax.Call, can_splice: bool = False) -> Entity:
    callee = _callee(context, node.function)
    if isinstance(callee, Builtin):
        return builtins.call(context, callee.name, node)
    if isinstance(callee, DType):
        return builtins.cast(context, callee, node)
    if not isinstance(callee, Function):
        raise callee.mismatch("a function", node.function.where)
    with context.setting(indexing=False):
        return inline(context, callee, parameters.match(context, callee, node), node, can_splice)


def spliced(context: Context, node: syntax.Syntax) -> Entity:
    """Evaluate the whole right side of a statement. A `def` called there may add statements."""
    if isinstance(node, syntax.Call) and calls_def(context, node):
        return call(context, node, can_splice=True)
    return context.evaluate(node)


def calls_def(context: Context, node: syntax.Call) -> bool:
    return isinstance(_callee(context, node.function), Function)


def _callee(context: Context, node: syntax.Syntax) -> Entity:
    """Name lookup that skips what cannot be called: a scalar `max` does not hide the function."""
    if isinstance(node, syntax.Name):
        for value in context.scope.all(node.word):
            if isinstance(value, Builtin | DType | Function):
                return value
    return context.evaluate(node)


def inline(
    context: Context, function: Function, arguments: list[Entity], at: syntax.Syntax, splice: bool
) -> Entity:
    node, name = function.node, function.node.name.word
    if any(node is outer for _, outer in context.calls):
        raise CompileError.at(at.where, f"'{name}' calls itself, which an inlined def cannot")
    context.inlined_calls += 1
    if context.inlined_calls > limits.INLINED_CALLS:
        raise CompileError.at(at.where, f"the op inlines over {limits.INLINED_CALLS:,} calls")
    try:
        with context.setting(calls=(*context.calls, (at, node))):
            body, result = _run(context, function, arguments)
    except CompileError as error:
        if len(context.calls) < _MAX_NOTES:
            place = f"{at.where.source.name}:{at.where.line}"
            error.args = (f"{error}\n  in '{name}', called at {place}",)
        raise
    state: _State = ChainMap()
    if _execute(body, state, at.where):
        return result.map(lambda part: _resolve(part, state, at.where))
    if splice:
        context.body += body
        return result
    return _as_blocks(body, result, name, at.where)


def _run(context: Context, function: Function, arguments: list[Entity]) -> tuple[Body, Entity]:
    node = function.node
    exit = Exit("def", context.new_flag("going"))
    exit.last = node.body[-1]
    with context.block(node.where, Scope(function.scope, is_function=True)) as body:
        context.scope.reassigned = flow.count_assignments(node.body)
        parameters.bind(context, node, arguments)
        returns = node.returns and parameters.result_kind(context, node.returns)
        flow.check_body(context, exit, node.body, node.where)
    body[:0] = [variables.zeroed(variable.buffer, node.where) for variable in exit.results]
    result = exit.result or NOTHING
    if result is not NOTHING and not (exit.is_certain or _always_returns(node.body)):
        message = f"'{node.name.word}' can reach its end without returning a value"
        raise CompileError.at(node.name.where, message)
    if returns and node.returns:
        result = parameters.converted(result, returns, node.returns.where)
    return tuple(body), result


def _always_returns(nodes: syntax.Block) -> bool:
    for node in nodes:
        match node:
            case syntax.Return():
                return True
            case syntax.If() if _always_returns(node.then):
                if _always_returns(node.otherwise or ()):
                    return True
            case syntax.While(test=syntax.Name(word="True")) if not _breaks(node.body):
                return True
    return False


def _breaks(nodes: syntax.Block) -> bool:
    return any(
        _breaks((*node.then, *(node.otherwise or ())))
        if isinstance(node, syntax.If)
        else isinstance(node, syntax.Jump) and node.word == "break"
        for node in nodes
    )


def check_return(context: Context, node: syntax.Return) -> None:
    """Keep the value of a `return`."""
    exit = next(exit for exit in reversed(context.exits) if exit.kind in ("def", "op"))
    if node.value and exit.kind == "op":
        raise CompileError.at(node.where, "an op returns no value: assign to its outputs")
    value = spliced(context, node.value) if node.value else NOTHING
    if exit.result is None and (node is exit.last or value is NOTHING):
        exit.result = value
        return
    exit.result = exit.result or _results(context, exit, value, node.where)
    numbers = list(_paired(exit.result, value, node.where))
    for variable, number in zip(exit.results, numbers, strict=True):
        variables.assign(context, variable, number, node.where)


def _results(context: Context, exit: Exit, value: Entity, where: Where) -> Entity:
    """Variables for a `def` with several `return`s, in the form of the first one's value."""
    if isinstance(value, Items):
        return Items([_results(context, exit, item, where) for item in value.items])
    kind = value.as_scalar(where).kind
    variable = variables.new_variable(context, "result", kind, (context.calls, len(exit.results)))
    exit.results.append(variable)
    return tensors.element(variable, where)


def _paired(form: Entity, value: Entity, where: Where) -> Iterator[Scalar]:
    if (form is NOTHING) != (value is NOTHING):
        raise CompileError.at(where, "either every 'return' of a def has a value, or none has")
    if isinstance(form, Items):
        for pair in zip(form.items, tensors.unpack(value, len(form.items), where), strict=True):
            yield from _paired(*pair, where)
    elif form is not NOTHING:
        yield value.as_scalar(where)


def _execute(body: Body, state: _State, where: Where) -> bool:
    """Symbolic execution into `state`. False unless the body only sets scalars and branches."""
    for node in body:
        match node:
            case Declare(buffer, fill) if not buffer.shape:
                state[buffer] = _resolve(fill, state, where)
            case Assign((), target, op, value) if target.buffer in state:
                value = e.apply(op, e.cast(target, value.type), value) if op else value
                state[target.buffer] = _resolve(e.cast(value, target.type), state, where)
            case If(test, then, otherwise):
                test = _resolve(test, state, where)
                one, other = state.new_child(), state.new_child()
                if not (_execute(then, one, where) and _execute(otherwise, other, where)):
                    return False
                changed = [name for name in {**one.maps[0], **other.maps[0]} if name in state]
                state.update({name: e.cond(test, one[name], other[name]) for name in changed})
                limit_depth(max([state[name].depth for name in changed], default=0), where)
            case _:
                return False
    return True


def _resolve(value: e.Expr, state: _State, where: Where) -> e.Expr:
    assigned = {name for name in value.names if name in state}

    def replace(node: Node) -> Node | None:
        if assigned.isdisjoint(node.names):
            return node
        return state.get(node.buffer) if isinstance(node, Read) else None

    value = rewrite(value, replace)
    limit_depth(value.depth, where)
    return value


def _as_blocks(body: Body, result: Entity, name: str, where: Where) -> Entity:
    own = inplace.defined_in(body)
    note = "make the call a statement, or the whole right side of one with no index variables"
    for write in find(body, Assign):
        if write.target.buffer not in own:
            message = f"'{name}' writes '{write.target.buffer.label}', so it cannot be called here"
            raise CompileError.at(where, message, note)
    if _holds_tensor(result):
        message = f"'{name}' returns a tensor, so it cannot be called here"
        raise CompileError.at(where, message, note)
    return result.map(lambda part: Block(body, part))


def _holds_tensor(value: Entity) -> bool:
    if isinstance(value, Items):
        return any(map(_holds_tensor, value.items))
    return isinstance(value, Tensor)
