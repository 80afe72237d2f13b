"""Single assignment: a buffer that is overwritten whole, after a use, gets a new name.

Before:  for t in L: (h[d] = a[t, d] * h[d];  y[t, d] = h[d])
After:   for t in L: (h1[d] = a[t, d] * h[d];  y[t, d] = h1[d];  h[d] = h1[d])
"""

from __future__ import annotations

from functools import partial

from kachel.dsl.gradient import terms
from kachel.dsl.gradient.terms import Names
from kachel.ir import expr as e
from kachel.ir.dependences import changed_in, defined_in
from kachel.ir.kernel import map_bodies
from kachel.ir.nodes import substitute
from kachel.ir.program import Assign, Body, Buffer, Declare, Statement


def with_versions(body: Body, names: Names) -> Body:
    """Every value that the backward sweep needs then still has its place, with no copy."""
    result: list[Statement] = []
    current: dict[Buffer, Buffer] = {}
    used: set[Buffer] = set()
    fills: dict[Buffer, e.Expr] = {}
    for written in body:
        node = map_bodies(substitute(written, current), partial(with_versions, names=names))
        if isinstance(node, Assign) and not node.op and fills.get(node.target.buffer) is node.value:
            continue  # It stores what is there, as when an op that is called clears its output.
        fills = {buffer: x for buffer, x in fills.items() if buffer not in changed_in(node)}
        if isinstance(node, Declare) and isinstance(node.fill, e.Const):
            fills[node.buffer] = node.fill
        if not isinstance(node, Assign):
            used |= terms.read_by(node) - defined_in(node)
            result.append(node)
            continue
        assert isinstance(written, Assign)
        used |= terms.read_by(node)
        old, value = node.target.buffer, node.value
        if old.type.is_float and old in used and terms.covers_target(node):
            if node.op:
                value = e.cast(e.apply(node.op, e.cast(node.target, value.type), value), old.type)
            new = current[written.target.buffer] = names.like(old)
            result.append(terms.zeros(new))
            node = node.but(target=node.target.but(buffer=new), op=None, value=value)
        result.append(node)
    own = {node.buffer for node in body if isinstance(node, Declare)}
    return *result, *(names.copy(old, new) for old, new in current.items() if old not in own)
