"""Blocks and branches, and the ways to leave them early."""

from __future__ import annotations

from collections import Counter

from kachel.dsl import expr as e
from kachel.dsl import syntax
from kachel.dsl.checker import assignments, calls, expressions, loops, polynomials, variables
from kachel.dsl.checker.context import Context, Exit
from kachel.dsl.checker.values import Function
from kachel.dsl.errors import CompileError, Where
from kachel.dsl.nodes import Node, rewrite
from kachel.dsl.program import Assign, Body, Buffer, Declare, For, If, Require, Statement
from kachel.dsl.types import Type


def count_assignments(nodes: syntax.Block) -> Counter[str]:
    return Counter(word for node in nodes for word in syntax.assigned_names(node))


def run(context: Context, nodes: syntax.Block) -> None:
    """Check statements in the current scope. Those after a jump go under a test of its flag."""
    context.scope.reassigned = count_assignments(nodes)
    exit = context.exits[-1]
    for at, node in enumerate(nodes):
        jumps, start = exit.jumps, len(context.body)
        context.scope.reassigned.subtract(syntax.assigned_names(node))
        statement(context, node)
        if exit.jumps > jumps and node is not nodes[-1]:
            if _surely_clears(tuple(context.body[start:]), exit.going):
                return
            with context.block(node.where) as rest:
                run(context, nodes[at + 1 :])
            context.body[start:] = _unless_left(exit, tuple(context.body[start:]), tuple(rest))
            return


def _unless_left(exit: Exit, first: Body, rest: Body) -> Body:
    """`first`, then `rest` if it did not jump. After `if c: return`, that is an `else`."""
    if not rest or _surely_clears(first, exit.going):
        return first
    if not any(exit.going in statement.names for statement in first):
        return first + rest
    *before, last = first
    if isinstance(last, If) and not any(exit.going in statement.names for statement in before):
        if _surely_clears(last.then, exit.going):
            return (*before, last.but(otherwise=_unless_left(exit, last.otherwise, rest)))
        if _surely_clears(last.otherwise, exit.going):
            return (*before, last.but(then=_unless_left(exit, last.then, rest)))
    exit.is_tested = True
    return (*first, If(variables.load(exit.going), rest))


def _surely_clears(body: Body, flag: Buffer) -> bool:
    match body[-1:]:
        case (If(_, then, otherwise),):
            return _surely_clears(then, flag) and _surely_clears(otherwise, flag)
        case (Assign(target=target),):
            return target.buffer is flag
    return False


def new_flag(context: Context, label: str) -> Buffer:
    return Buffer(context.fresh(label), Type.BOOL, ())


def leavable(context: Context, exit: Exit, nodes: syntax.Block, where: Where) -> None:
    """Check a loop's body or a function's, which a jump can leave."""
    start = len(context.body)
    with context.setting(exits=[*context.exits, exit]):
        run(context, nodes)
    exit.is_certain = _surely_clears(tuple(context.body[start:]), exit.going)
    if exit.is_tested:
        context.body.insert(start, Declare(exit.going, e.TRUE, where))
    elif exit.jumps:
        context.body[start:] = _without(tuple(context.body[start:]), exit.going)


def _without(body: Body, flag: Buffer) -> Body:
    def drop(node: Node) -> Node:
        match node:
            case If() if flag in node.names:
                return If(node.test, _without(node.then, flag), _without(node.otherwise, flag))
            case For() if flag in node.names:
                return node.but(body=_without(node.body, flag))
        return node

    kept = [node for node in body if not (isinstance(node, Assign) and node.target.buffer is flag)]
    return rewrite(tuple(kept), drop)


def statement(context: Context, node: syntax.Syntax) -> None:
    match node:
        case syntax.Assign():
            assignments.assign(context, node)
        case syntax.Update():
            assignments.update(context, node)
        case syntax.Declare():
            variables.declare(context, node)
        case syntax.If():
            _branch(context, node)
        case syntax.For() | syntax.Parallel() | syntax.While():
            loops.loop(context, node)
        case syntax.Require():
            _require(context, node)
        case syntax.Jump(word="pass") | syntax.Evaluate(value=syntax.Text()):
            pass
        case syntax.Jump():
            _jump(context, node.word, node.where)
        case syntax.Return():
            calls.give_back(context, node)
            _jump(context, "return", node.where)
        case syntax.Function():
            context.scope.values[node.name.word] = Function(node, context.scope)
        case syntax.Evaluate(value=syntax.Call() as call):
            calls.statement(context, call)
        case syntax.Evaluate():
            expressions.evaluate(context, node.value)
            raise CompileError.at(node.where, "this value is not used")
        case syntax.Dynamic():
            raise CompileError.at(node.where, "'dynamic' belongs at the top level of an op")
        case _:
            raise CompileError.at(node.where, "this belongs at the top level of a file")


def _block(context: Context, nodes: syntax.Block | None, where: Where) -> Body:
    with context.block(where) as body:
        run(context, nodes or ())
    return tuple(body)


def _branch(context: Context, node: syntax.If) -> None:
    test, is_decided = expressions.branch_test(context, node.test)
    then = () if is_decided and test is e.FALSE else _block(context, node.then, node.where)
    otherwise = () if is_decided and test is e.TRUE else _block(context, node.otherwise, node.where)
    context.body += branch(test, then, otherwise)


def branch(test: e.Expr, then: Body, otherwise: Body = ()) -> tuple[Statement, ...]:
    if isinstance(test, e.Const):
        return then if test.value else otherwise
    return (If(test, then, otherwise),)


def _require(context: Context, node: syntax.Require) -> None:
    if node.clauses:
        clauses = tuple(part for part in node.clauses if not isinstance(part, syntax.Text))
        text = node.clauses[-1] if isinstance(node.clauses[-1], syntax.Text) else node.message
        plain = syntax.Require(node.where, node.test, text, None)
        loops.loop(context, syntax.For(node.where, clauses, (plain,)))
        return
    test = expressions.test(context, node.test)
    message = "".join(node.message.parts) if node.message else "this requirement does not hold"
    if test is not e.TRUE:
        context.body.append(Require(test, message, node.test.where))
    if context.body is context.top and context.is_static(test):
        context.facts += polynomials.facts_from(test)


def _jump(context: Context, word: str, where: Where) -> None:
    """Clear the flags of all that a jump leaves. The last is that of the innermost block."""
    left: list[Exit] = []
    for exit in reversed(context.exits):
        if exit.kind in ("def", "op") and word != "return":
            raise CompileError.at(where, f"'{word}' is not inside a loop")
        if exit.kind == "parallel" and word != "continue":
            raise CompileError.at(where, f"'{word}' cannot leave a parallel loop")
        left.insert(0, exit)
        if word != "return" or exit.kind in ("def", "op"):
            break
    for exit in left:
        exit.jumps += 1
        if exit.running and word != "continue":
            exit.is_broken = True
            context.body.append(variables.store(exit.running, e.FALSE, where))
        context.body.append(variables.store(exit.going, e.FALSE, where))
