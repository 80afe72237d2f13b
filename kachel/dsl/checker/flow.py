"""Blocks, and the lowering of `break`, `continue` and `return` to flags.

The IR has no jumps. A jump clears a flag, and the statements that it skips are guarded by it.
A flag that is never tested is removed again:

    Before:  if c: continue        After:  if c: pass
             y[i] = 1                      else: y[i] = 1
"""

from __future__ import annotations

from collections import Counter

from kachel.dsl import syntax
from kachel.dsl.checker import variables
from kachel.dsl.checker.context import Context, Exit
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.program import Assign, Body, Buffer, Declare, For, If, Read, Statement


def count_assignments(nodes: syntax.Block) -> Counter[str]:
    return Counter(word for node in nodes for word in syntax.assigned_names(node))


def check_block(context: Context, nodes: syntax.Block) -> None:
    """Check statements in the current scope. Those after a jump go under a test of its flag."""
    context.scope.reassigned = count_assignments(nodes)
    exit = context.exits[-1]
    for at, node in enumerate(nodes):
        if (arm := _open_arm(context, node)) is not None:
            check_block(context, (*arm, *nodes[at + 1 :]))
            return
        jumps, start = exit.jumps, len(context.body)
        context.scope.reassigned.subtract(syntax.assigned_names(node))
        context.check(node)
        if exit.jumps > jumps and node is not nodes[-1]:
            if _always_clears(tuple(context.body[start:]), exit.going):
                return
            with context.conditional():
                rest = nested_block(context, nodes[at + 1 :], node.where)
            context.body[start:] = _guard_rest(exit, tuple(context.body[start:]), rest)
            return


def _open_arm(context: Context, node: syntax.Syntax) -> syntax.Block | None:
    """The arm that `is None` or the end of a recursion picks. Its names outlive the `if`."""
    if not isinstance(node, syntax.If):
        return None
    comparisons = [x for x in syntax.walk((node.test,)) if isinstance(x, syntax.Compare)]
    if not (context.is_recursive or any(x.links[0][0] == "is" for x in comparisons)):
        return None
    test, is_decided = context.branch_test(node.test)
    return (node.then if test is e.TRUE else node.otherwise or ()) if is_decided else None


def nested_block(context: Context, nodes: syntax.Block | None, where: Where) -> Body:
    with context.block(where) as body:
        check_block(context, nodes or ())
    return tuple(body)


def _guard_rest(exit: Exit, first: Body, rest: Body) -> Body:
    """`first`, then `rest` if it did not jump. After `if c: return`, that is an `else`."""
    if not rest or _always_clears(first, exit.going):
        return first
    if not any(exit.going in statement.names for statement in first):
        return first + rest
    *before, last = first
    if isinstance(last, If) and not any(exit.going in statement.names for statement in before):
        if _always_clears(last.then, exit.going):
            return (*before, last.but(otherwise=_guard_rest(exit, last.otherwise, rest)))
        if _always_clears(last.otherwise, exit.going):
            return (*before, last.but(then=_guard_rest(exit, last.then, rest)))
    exit.is_tested = True
    return (*first, If(Read(exit.going, ()), rest))


def _always_clears(body: Body, flag: Buffer) -> bool:
    match body[-1:]:
        case (If(_, then, otherwise),):
            return _always_clears(then, flag) and _always_clears(otherwise, flag)
        case (Assign(target=target),):
            return target.buffer is flag
    return False


def check_body(context: Context, exit: Exit, nodes: syntax.Block, where: Where) -> None:
    """Check a loop's body or a function's, which a jump can leave."""
    start = len(context.body)
    with context.setting(exits=[*context.exits, exit]):
        check_block(context, nodes)
    exit.is_certain = _always_clears(tuple(context.body[start:]), exit.going)
    if exit.is_tested:
        context.body.insert(start, Declare(exit.going, e.TRUE, where))
    elif exit.jumps:
        context.body[start:] = _without(tuple(context.body[start:]), exit.going)


def branch(test: e.Expr, then: Body, otherwise: Body = ()) -> tuple[Statement, ...]:
    if isinstance(test, e.Const):
        return then if test.value else otherwise
    return (If(test, then, otherwise),)


def jump(context: Context, word: str, where: Where) -> None:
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


def _without(body: Body, flag: Buffer) -> Body:
    """A block without its assignments to `flag`."""
    kept: list[Statement] = []
    for node in body:
        match node:
            case If(test, then, otherwise) if flag in node.names:
                kept.append(If(test, _without(then, flag), _without(otherwise, flag)))
            case For() if flag in node.names:
                kept.append(node.but(body=_without(node.body, flag)))
            case _ if not (isinstance(node, Assign) and node.target.buffer is flag):
                kept.append(node)
    return tuple(kept)
