"""The dependence check for a statement that reads its own target."""

from __future__ import annotations

from typing import Any

from kachel.dsl.checker import polynomials
from kachel.errors import CompileError
from kachel.ir import expr as e
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Assign, Block, Buffer, Declare, For, Parallel, Read, Reduce


def defined_in(tree: Any) -> set[Node]:
    """The index variables and buffers that some statements define."""
    made: set[Node] = set()
    for node in find(tree, Node):
        match node:
            case Assign(axes=axes) | Reduce(axes=axes) | Parallel(indices=axes):
                made.update(axes, *[defined_in(axis.stop) for axis in axes])
            case For():
                made.add(node.index)
            case Declare():
                made.add(node.buffer)
    return made


def reads_of(buffer: Buffer, tree: Any) -> list[Read]:
    """The reads of a buffer, with those in the bounds of index variables and targets included."""
    stops = [axis.stop for axis in find(tree, e.Index) if buffer in axis.names]
    found = [read for read in find(tree, Read) if read.buffer is buffer]
    return found + (reads_of(buffer, stops) if stops else [])


def checked(statement: Assign, target: Read | None = None) -> Assign:
    """Refuse a statement whose result would depend on the order in which elements are written."""
    target = target or statement.target
    buffer, label = target.buffer, target.buffer.label
    parts = operands_of(statement)
    if not (reads := reads_of(buffer, parts)):
        return statement
    note = "compute the value in another buffer or scalar first"
    inner = defined_in(statement)
    if any(isinstance(name, e.Index) and buffer in name.stop.names for name in inner):
        message = f"a range of this statement reads '{label}', which the statement writes"
        raise CompileError.at(statement.where, message, note)
    loops = [node for node in find(parts, e.Expr) if isinstance(node, Reduce | Block)]
    element = _element(target)
    own = {
        read: read.but(subscripts=target.subscripts) for read in reads if _element(read) == element
    }
    for read in reads if statement.axes else reads_of(buffer, loops):
        if read not in own and not _differ(read, target, {*inner, buffer}):
            message = f"this statement writes '{label}', so it can read only the element it writes"
            raise CompileError.at(read.where or statement.where, message, note)
    # Later stages know the element by the very nodes of its subscripts.
    changed: dict[Node, Node] = {old: new for old, new in own.items() if old is not new}
    return rewrite(statement, changed.get) if changed else statement


def _element(read: Read) -> list[e.Expr]:
    return [polynomials.strip_locations(subscript) for subscript in read.subscripts]


def _differ(read: Read, target: Read, varying: set[Node]) -> bool:
    """Whether two accesses are apart on some axis, for the whole of a statement."""
    return any(
        (e.known(one - other) or e.apply("ne", one, other) is e.TRUE)
        for one, other in zip(_element(read), _element(target), strict=True)
        if varying.isdisjoint(one.names | other.names)
    )


def operands_of(node: Node) -> tuple[Node, ...]:
    """The expressions that a statement evaluates, without its target."""
    if isinstance(node, Assign):
        return (*node.axes, *node.target.subscripts, node.value, node.condition)
    if isinstance(node, e.Expr | Buffer):
        return ()
    return tuple(child for child in node.children if isinstance(child, e.Expr))
