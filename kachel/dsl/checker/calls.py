"""Calls, and the inlining of a `def`. That of an op is in `op_calls.py`.

The body is checked like any block. If that gives only scalar assignments and branches, they are
run symbolically, and the call is a plain expression. Otherwise they go before the statement that
makes the call, or into a `Block` where the call is part of a larger expression.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from kachel.dsl import limits, syntax
from kachel.dsl.checker import builtins, flow, op_calls, parameters, tensors, variables
from kachel.dsl.checker.context import Context, Exit, limit_depth
from kachel.dsl.checker.values import (
    NOTHING,
    Builtin,
    DType,
    Entity,
    Function,
    Items,
    Number,
    Operator,
    Scope,
    Tensor,
)
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.dependences import defined_in
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Assign, Block, Body, Buffer, Declare, If, Print, Read

_MAX_NOTES = 4
_WHERE_TO_CALL = (
    "make the call a statement, or the whole right side of one with no index variables;"
    " a 'for' or 'parallel' loop can go around it"
)
_State = ChainMap[Buffer, e.Expr]


class Splicing(Enum):
    """Whether a call may put statements before the one that makes it."""

    NEVER = auto()
    IF_PURE = auto()
    """Inside an expression: only if it has no effect but its result."""
    IF_NEEDED = auto()
    """As an argument of a call that may: only if it cannot be an expression."""
    ALWAYS = auto()


def call(
    context: Context,
    node: syntax.Call,
    splicing: Splicing = Splicing.NEVER,
    destinations: op_calls.Destinations | None = None,
) -> Entity:
    callee = _callee(context, node.function)
    if isinstance(callee, Builtin):
        return builtins.call(context, callee.name, node)
    if isinstance(callee, DType):
        return builtins.cast(context, callee, node)
    if not isinstance(callee, Function | Operator):
        raise callee.mismatch("a function", node.function.where)
    name = callee.node.name.word

    def argument(parameter: syntax.Parameter, source: syntax.Syntax) -> Entity:
        if parameter.marker and not isinstance(source, syntax.Call):
            return tensors.place(context, source)
        is_call = isinstance(source, syntax.Call) and is_inlined(context, source)
        if splicing is not Splicing.NEVER and is_call and isinstance(source, syntax.Call):
            return call(context, source, Splicing.IF_NEEDED)
        return context.evaluate(source)

    with context.setting(indexing=False):
        given = parameters.match(context, callee.node, node, argument)
        is_invariant = all(context.statement_axes.isdisjoint(x.names) for x in given.values())
        if splicing is Splicing.NEVER and context.may_hoist and is_invariant:
            splicing = Splicing.IF_PURE
        if isinstance(callee, Function):
            return inline(
                context,
                callee,
                parameters.with_defaults(context, callee, given, node),
                node,
                splicing,
            )
        updates = any(parameter.marker for parameter in parameters.split(callee.node.parameters)[0])
        if splicing is Splicing.NEVER or (splicing is Splicing.IF_PURE and updates):
            raise CompileError.at(
                node.where, f"the op '{name}' cannot be called here", _WHERE_TO_CALL
            )
        with _noting_call(context, name, node):
            definition = callee.define(callee.node)
            given = parameters.with_op_defaults(definition, given, node)
            return op_calls.inline(context, definition, given, destinations, node.where)


def spliced(
    context: Context, node: syntax.Syntax, destinations: op_calls.Destinations | None = None
) -> Entity:
    """Evaluate the whole right side of a statement. A call there may add statements."""
    if isinstance(node, syntax.Call) and is_inlined(context, node):
        return call(context, node, Splicing.ALWAYS, destinations)
    if isinstance(node, syntax.Conditional):
        condition, is_decided = context.branch_test(node.test)
        if is_decided:
            return spliced(
                context, node.then if condition is e.TRUE else node.otherwise, destinations
            )
    return context.evaluate(node)


def is_inlined(context: Context, node: syntax.Call) -> bool:
    return isinstance(_callee(context, node.function), Function | Operator)


def is_print(context: Context, node: syntax.Call) -> bool:
    return _callee(context, node.function) is builtins.SCOPE.values["print"]


def _callee(context: Context, node: syntax.Syntax) -> Entity:
    """Name lookup that skips what cannot be called: a scalar `max` does not hide the function."""
    if isinstance(node, syntax.Name):
        for value in context.scope.all(node.word):
            if isinstance(value, Builtin | DType | Function | Operator):
                return value
    return context.evaluate(node)


@contextmanager
def _noting_call(context: Context, name: str, at: syntax.Syntax) -> Iterator[None]:
    """Count a call, and add its place to any error in the callee."""
    context.inlined_calls += 1
    if context.inlined_calls > limits.INLINED_CALLS:
        raise CompileError.at(at.where, f"the op inlines over {limits.INLINED_CALLS:,} calls")
    try:
        yield
    except CompileError as error:
        place = f"{at.where.source.name}:{at.where.line}"
        is_elsewhere = not str(error).startswith(f"{place}:{at.where.column}:")
        if len(context.calls) < _MAX_NOTES and is_elsewhere:
            error.args = (f"{error}\n  in '{name}', called at {place}",)
        raise


def inline(
    context: Context,
    function: Function,
    arguments: list[Entity],
    at: syntax.Syntax,
    splicing: Splicing = Splicing.NEVER,
) -> Entity:
    node, name = function.node, function.node.name.word
    if sum(node is outer for _, outer in context.calls) >= limits.RECURSION_DEPTH:
        message = f"'{name}' calls itself more than {limits.RECURSION_DEPTH} deep"
        note = (
            "a test of constants, or of sizes and int attributes that are not dynamic, must end it"
        )
        raise CompileError.at(at.where, message, note)
    inside = context.setting(
        calls=(*context.calls, (at, node)), function=node.body, is_recursive=function.is_recursive
    )
    with _noting_call(context, name, at), inside:
        body, result = _run(context, function, arguments)
    state: _State = ChainMap()
    if _execute(body, state, at.where):
        return result.map(lambda part: _resolve(part, state, at.where))
    effect = _effect_of(body)
    problem = effect or ("returns a tensor" if _holds_tensor(result) else None)
    may_splice = splicing is Splicing.IF_NEEDED or (splicing is Splicing.IF_PURE and not effect)
    if splicing is Splicing.ALWAYS or (problem and may_splice):
        context.body += body
        return result
    if problem:
        message = f"'{name}' {problem}, so it cannot be called here"
        raise CompileError.at(at.where, message, _WHERE_TO_CALL)
    return result.map(lambda part: Block(body, part))


def _run(context: Context, function: Function, arguments: list[Entity]) -> tuple[Body, Entity]:
    node = function.node
    exit = Exit("def", context.new_flag("going"))
    exit.conditions = context.conditions
    with context.block(node.where, Scope(function.scope, is_function=True)) as body:
        context.scope.reassigned = flow.count_assignments(node.body)
        parameters.bind(context, node, arguments)
        returns = node.returns and parameters.result_kind(context, node.returns)
        flow.check_body(context, exit, node.body, node.where)
    body[:0] = [x for result in exit.results for x in variables.declarations(result, node.where)]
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
    is_certain = context.conditions == exit.conditions
    if exit.result is None and (is_certain or value is NOTHING):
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
    if isinstance(value, Tensor):
        message = "a def can return a tensor only where no run-time test leads to the 'return'"
        raise CompileError.at(where, message, "pass it a buffer to write instead")
    key = context.calls, len(exit.results)
    variable = variables.new_buffer(context, "result", value.as_number(where).kind, key=key)
    exit.results.append(variable)
    return tensors.element(variable, where)


def _paired(form: Entity, value: Entity, where: Where) -> Iterator[Number]:
    if (form is NOTHING) != (value is NOTHING):
        raise CompileError.at(where, "either every 'return' of a def has a value, or none has")
    if isinstance(form, Items):
        for pair in zip(form.items, tensors.unpack(value, len(form.items), where), strict=True):
            yield from _paired(*pair, where)
    elif form is not NOTHING:
        yield value.as_number(where)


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


def _effect_of(body: Body) -> str | None:
    """What a call does besides giving its result."""
    own = defined_in(body)
    for write in find(body, Assign):
        if write.target.buffer not in own:
            return f"writes '{write.target.buffer.label}'"
    return "prints" if find(body, Print) else None


def _holds_tensor(value: Entity) -> bool:
    if isinstance(value, Items):
        return any(map(_holds_tensor, value.items))
    return isinstance(value, Tensor)
