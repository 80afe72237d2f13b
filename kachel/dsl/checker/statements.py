"""The dispatcher for statements, with `if` and `require`."""

from __future__ import annotations

from kachel.dsl import syntax
from kachel.dsl.checker import assignments, builtins, calls, declarations, flow, loops
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Function
from kachel.errors import CompileError
from kachel.ir import expr as e


def check(context: Context, node: syntax.Syntax) -> None:
    is_assignment = isinstance(node, syntax.Assign | syntax.Update | syntax.Declare | syntax.Return)
    with context.setting(may_hoist=is_assignment):
        _check(context, node)


def _check(context: Context, node: syntax.Syntax) -> None:
    match node:
        case syntax.Assign():
            assignments.assign(context, node)
        case syntax.Update():
            assignments.update(context, node)
        case syntax.Declare():
            declarations.declare(context, node)
        case syntax.If():
            _branch(context, node)
        case syntax.For() | syntax.Parallel() | syntax.While():
            with context.conditional():
                loops.loop(context, node)
        case syntax.Require():
            _require(context, node)
        case syntax.Jump(word="pass") | syntax.Evaluate(value=syntax.Text()):
            pass
        case syntax.Jump():
            flow.jump(context, node.word, node.where)
        case syntax.Return():
            calls.check_return(context, node)
            flow.jump(context, "return", node.where)
        case syntax.Function():
            context.scope.values[node.name.word] = Function(node, context.scope)
        case syntax.Evaluate(value=syntax.Call() as call) if calls.is_print(context, call):
            context.body.append(builtins.print_statement(context, call))
        case syntax.Evaluate(value=value):
            calls.spliced(context, value)
            if not (isinstance(value, syntax.Call) and calls.is_inlined(context, value)):
                raise CompileError.at(node.where, "this value is not used")
        case syntax.Dynamic():
            raise CompileError.at(node.where, "'dynamic' belongs at the top level of an op")
        case _:
            raise CompileError.at(node.where, "this belongs at the top level of a file")


def _branch(context: Context, node: syntax.If) -> None:
    test, is_decided = context.branch_test(node.test)
    if is_decided:
        arm = node.then if test is e.TRUE else node.otherwise
        context.body += flow.nested_block(context, arm, node.where)
    else:
        with context.conditional():
            arms = [flow.nested_block(context, x, node.where) for x in (node.then, node.otherwise)]
        context.body += flow.branch(test, *arms)


def _require(context: Context, node: syntax.Require) -> None:
    if node.clauses:
        clauses = tuple(part for part in node.clauses if not isinstance(part, syntax.Text))
        text = node.clauses[-1] if isinstance(node.clauses[-1], syntax.Text) else node.message
        plain = syntax.Require(node.where, node.test, text, None)
        loops.loop(context, syntax.For(node.where, clauses, (plain,)))
        return
    test = context.test(node.test)
    message = "".join(node.message.parts) if node.message else "this requirement does not hold"
    context.require(test, message, node.test.where)
