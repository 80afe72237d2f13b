"""Whether a call that has met a fault would meet the same one if it ran again."""

from __future__ import annotations

from kachel.ir.expr import Cond, Index
from kachel.ir.nodes import Node, deep_recursion, find, names_in
from kachel.ir.program import Assign, Declare, For, If, NonZero, Program, Read, Reduce, Require


@deep_recursion()
def depends_on_updates(program: Program) -> bool:
    """Taint analysis: whether the elements of `inout` arrays can decide what raises."""
    body = program.body
    tainted: set[Node] = {buffer.parts for buffer in program.updated}
    flows = [(each.target.buffer, each.value.names) for each in find(body, Assign)]
    flows += [(each.buffer, each.fill.names) for each in find(body, Declare)]
    while more := {target for target, sources in flows if sources & tainted} - tainted:
        tainted |= more
    nodes = find(body, Node)
    deciding = [
        [(read.subscripts, read.bounds, read.buffer.shape) for read in find(body, Read)],
        [name.stop for name in names_in(body) if isinstance(name, Index)],
        [each.test for each in nodes if isinstance(each, Require | If | Cond)],
        [each.condition for each in nodes if isinstance(each, Assign | Reduce)],
        [loop.running for loop in find(body, For)],
        find(body, NonZero),
    ]
    return not tainted.isdisjoint(names_in(deciding))
