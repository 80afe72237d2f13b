"""The rules that every kernel keeps, as code. The pass manager can check them after each pass."""

from __future__ import annotations

from kachel.ir.expr import Apply, Cond, Expr, Index, Param, Sum
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Lanes,
    Load,
    Prefetch,
    Store,
    bodies,
    indices_of,
)
from kachel.ir.nodes import Node, find
from kachel.ir.program import Body, Buffer, If, Read, Reduce, Role, Statement
from kachel.ir.types import Type


def verify(kernel: Kernel) -> None:
    """Raises an `AssertionError` that names the rule broken."""
    for node in find(kernel.body, Node):
        if rule := _broken_by(node):
            raise AssertionError(f"{rule}: {repr(node)[:200]}")
    given = (*kernel.arguments, *kernel.params, *(tile.param for tile in kernel.tiles))
    _check_scopes(kernel.body, {name.name for name in given})


def _broken_by(node: Node) -> str | None:
    match node:
        case Read() | Reduce():
            return "a kernel has no node of a checked op"
        case Load() | Store() | Prefetch() if len(node.indices) != len(node.buffer.shape):
            return "an access has a subscript for each axis"
        case Load() | Store() if any(at.type is not Type.INDEX for at in node.indices):
            return "a subscript is an index"
        case Store(buffer, _, value) if value.type is not buffer.type:
            return "a stored value has its buffer's type"
        case Store(buffer) if buffer.role in (Role.INPUT, Role.TABLE):
            return "inputs and tables are not written"
        case Sum(terms) if any(term.type is not Type.INDEX for term, _ in terms):
            return "the terms of a sum are indices"
        case Apply(op, args) if "." not in op and len({arg.type for arg in args}) > 1:
            return "the operands of an operation have one type"
        case Cond(test) | If(test) if test.type is not Type.BOOL:
            return "a test is a bool"
        case Cond(_, then, otherwise) if then.type is not otherwise.type:
            return "the arms of a conditional have one type"
        case Generic(axes, kinds) if len(kinds) != len(axes) or find(node.body, Generic):
            return "a generic has a kind for each axis, and no generic inside"
    return None


def _check_scopes(body: Body, visible: set[str]) -> None:
    """Every variable, parameter and buffer is used only where it is defined."""
    previous: Statement | None = None
    for statement in body:
        is_joined = isinstance(statement, Generic) and statement.joined
        if is_joined and not isinstance(previous, Generic):
            raise AssertionError("a joined generic follows another generic")
        own = indices_of(statement)
        used: list[Node] = [end for index in own for end in (index.stop, index.step)]
        if isinstance(statement, Alloc):
            used += statement.buffer.shape
            visible.add(statement.buffer.name)
        elif isinstance(statement, Lanes):  # It opens no scope.
            visible.add(statement.lane.name)
            _check_scopes(statement.body, visible)
        else:
            used += [c for c in statement.children if isinstance(c, Expr | Buffer) and c not in own]
        for name in find(used, Node):
            is_table = isinstance(name, Buffer) and name.role is Role.TABLE
            if isinstance(name, Index | Param | Buffer) and not (is_table or name.name in visible):
                raise AssertionError(f"{name.name} is used outside its scope")
        for inner in bodies(statement):
            _check_scopes(inner, visible | {index.name for index in own})
        previous = statement
