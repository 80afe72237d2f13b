"""Cleans up after the sweeps: dead code elimination, merged updates and forward substitution.

Before:  g: f32[N];  g[i] += grad_y[i];  y[i] = x[i] ** 2;  grad_x[i] += g[i] * x[i]
After:   grad_x[i] = grad_y[i] * x[i]
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cache, partial

from kachel.dsl.gradient import terms
from kachel.dsl.gradient.checkpoints import is_written_once
from kachel.dsl.gradient.terms import Names, buffers_in, covers_target, whole_axes
from kachel.ir import expr as e
from kachel.ir.dependences import changed_in
from kachel.ir.expr import Expr
from kachel.ir.kernel import always_evaluated, indices_of, map_bodies, walk
from kachel.ir.nodes import Node, contains, find, names_in, replaced, substitute, transform
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Parallel,
    Read,
    Reduce,
    Role,
    Statement,
)

Live = frozenset[Buffer]

_MAX_MERGED_DEPTH = 40
_MAX_INLINED_STEPS = 10
"""A longer formula reads better as two statements. The compiler fuses them either way."""


def tidied(body: Body, outputs: Collection[Buffer], names: Names) -> Body:
    while True:
        before, body = body, _simplified(_Liveness().block(body, frozenset(outputs))[0], names)
        if body == before:
            return _declared_late(_without_lone_updates(body))


class _Liveness:
    """Removes the writes that nothing reads. Each method also gives what is live before."""

    def __init__(self) -> None:
        self.loop = cache(self._loop)

    def block(self, body: Body, live: Live) -> tuple[Body, Live]:
        kept: list[Statement] = []
        named: set[Node] = set()
        for node in reversed(body):
            if isinstance(node, Declare) and node.buffer not in named | live:
                continue
            result, live = self._statement(node, live)
            kept += [result] if result else []
            named |= result.names if result else set()
        return tuple(reversed(kept)), live

    def _statement(self, node: Statement, live: Live) -> tuple[Statement | None, Live]:
        match node:
            case Declare(buffer, fill):
                if buffer not in live:
                    node = terms.zeros(buffer) if terms.has_data(fill) else node
                return node, (live | buffers_in(node)) - {buffer}
            case Assign(axes, target, op, value, condition):
                is_idle = terms.is_number(value, 0) if op == "add" else not op and value is target
                if target.buffer not in live or is_idle:
                    return None, live
                live -= {target.buffer} if op is None and covers_target(node) else set()
                parts = axes, target.subscripts, value, condition
                return node, live | buffers_in(parts) | (buffers_in(target) - {target.buffer})
            case If(test, then, otherwise):
                (then, first), (otherwise, second) = (
                    self.block(x, live) for x in (then, otherwise)
                )
                if not (then or otherwise):
                    return None, live
                return If(test, then, otherwise), first | second | buffers_in(test)
            case For() | Parallel():
                loop, inside = self.loop(node, live & node.names)
                return loop, live | inside
        return node, live | buffers_in(node)

    def _loop(self, node: For | Parallel, live: Live) -> tuple[Statement | None, Live]:
        if not self.block(node.body, live)[0]:
            return None, live
        running = node.running if isinstance(node, For) else None
        live |= buffers_in([indices_of(node), running])
        while not (found := self.block(node.body, live))[1] <= live:
            live |= found[1]
        return node.but(body=found[0]), live


def _simplified(body: Body, names: Names) -> Body:
    nodes = [map_bodies(node, partial(_simplified, names=names)) for node in body]
    at = 0
    while at < len(nodes):
        at += not _merge_into(nodes, at)
    at = 0
    while at < len(nodes):
        at += not _substitute_from(nodes, at, names)
    return tuple(nodes)


def _merge_into(nodes: list[Statement], at: int) -> bool:
    """Move the last write of the same elements into an update. True if that removed a statement."""
    node = nodes[at]
    if not (isinstance(node, Assign) and node.op == "add" and node.condition is e.TRUE):
        return False
    buffer = node.target.buffer
    place = next((n for n in reversed(range(at)) if buffer in nodes[n].names), None)
    if place is None or node.value.type is not buffer.type or not buffer.type.is_float:
        return False
    match nodes[place]:
        case Declare(fill=e.Const() as fill) if covers_target(node):
            nodes[at] = node.but(op=None, value=terms.plus(fill, node.value))
        case Assign(op=None | "add") as first if first.target.buffer is buffer:
            value = _aligned(first, node)
            is_alone = buffer not in names_in([first.value, node.value, *node.target.subscripts])
            is_steady = first.names.isdisjoint(changed_in(nodes[place + 1 : at]))
            if value and is_alone and is_steady and value.depth < _MAX_MERGED_DEPTH:
                nodes[at] = node.but(op=first.op, value=terms.plus(value, node.value))
                del nodes[place]
                return True
    return False


def _aligned(first: Assign, second: Assign) -> Expr | None:
    """The value of one statement in the variables of another, if they write the same elements."""
    if len(first.axes) != len(second.axes) or first.condition is not e.TRUE:
        return None
    if covers_target(first) and covers_target(second):
        pairs = zip(whole_axes(first.target) or (), whole_axes(second.target) or (), strict=True)
    else:
        pairs = zip(first.axes, second.axes, strict=True)
    moved = dict(pairs)
    is_alike = all(e.same_count(substitute(a.stop, moved), b.stop) for a, b in moved.items())
    is_alike = is_alike and substitute(first.target, moved) is second.target
    is_alike = is_alike and first.value.type is second.value.type
    is_captured = not set(second.axes).isdisjoint(x for r in find(first, Reduce) for x in r.axes)
    if not is_alike or is_captured or (not first.op and terms.collides(first.axes, first.target)):
        return None
    return substitute(first.value, moved)


def _substitute_from(nodes: list[Statement], at: int, names: Names) -> bool:
    """Put a buffer's definition in the place of its reads, if it is a copy or has one use."""
    node = nodes[at]
    if not (isinstance(node, Assign) and (users := _users_of(node, nodes, at))):
        return False
    buffer, value, axes = node.target.buffer, node.value, whole_axes(node.target) or ()
    reads = [read for read in find([nodes[n] for n in users], Read) if read.buffer is buffer]
    alias = None
    if isinstance(value, Read) and not value.default and whole_axes(value) == axes:
        alias = value.buffer if value.buffer.starts == buffer.starts else None
    is_copy = isinstance(terms.uncast(value), Read | e.Const) and len(find(value, Read)) <= 1
    has_one_use = len(users) == len(reads) == 1 and _fits(value, reads[0], nodes[users[0]])
    if not (alias or ((is_copy or has_one_use) and not any(read.default for read in reads))):
        return False

    def rule(part: Node) -> Node | None:
        if not (isinstance(part, Read) and part.buffer is buffer):
            return None
        if alias:
            return part.but(buffer=alias)
        offsets = map(Expr.__sub__, part.subscripts, terms.starts_of(buffer))
        _, copy = names.with_new_axes(
            [x for total in find(value, Reduce) for x in total.axes], value
        )
        return substitute(copy, dict(zip(axes, offsets, strict=True)))

    for n in users:
        nodes[n] = transform(nodes[n], rule)
    del nodes[at]
    return True


def _users_of(node: Assign, nodes: list[Statement], at: int) -> list[int]:
    """The places of a local buffer's readers, if its definition means the same at all of them."""
    buffer = node.target.buffer
    is_own = any(isinstance(x, Declare) and x.buffer is buffer for x in nodes[:at])
    is_defined = node.op is None and covers_target(node) and buffer not in node.value.names
    if not (is_own and is_defined and buffer.role is Role.LOCAL and buffer.type.is_float):
        return []
    users = [n for n in range(at + 1, len(nodes)) if buffer in nodes[n].names]
    uses = tuple(nodes[n] for n in users)
    if not uses or buffer in changed_in(uses) or _is_in_a_range(buffer, uses):
        return []
    is_in_place = isinstance(last := uses[-1], Assign) and _reads_own_element(node, last)
    between = nodes[at + 1 : users[-1] + (not is_in_place)]
    return users if node.names.isdisjoint(changed_in(between)) else []


def _is_in_a_range(buffer: Buffer, body: Body) -> bool:
    return any(buffer in name.names for name in names_in(body) if name is not buffer)


def _reads_own_element(definition: Assign, user: Assign) -> bool:
    """Whether the user's target would be read only at the element that it writes."""
    target = user.target
    outer = (r for r in find(user, Read) if r.buffer is definition.target.buffer)
    inner = (r for r in find(definition, Read) if r.buffer is target.buffer)
    is_pointwise = covers_target(user) and all(r.subscripts == target.subscripts for r in outer)
    is_plain = is_pointwise and all(r.subscripts == definition.target.subscripts for r in inner)
    return is_plain or target.buffer not in definition.names


def _fits(value: Expr, read: Read, user: Statement) -> bool:
    """Whether a value can stand where it is read, and be computed no more often."""
    if not isinstance(user, Assign) or contains(value, Block) or (axes := whole_axes(read)) is None:
        return False
    loops = [total for total in find(user, Reduce) if read in find(total, Read)]
    if {*user.axes, *(axis for total in loops for axis in total.axes)} != set(axes):
        return False
    is_certain = user.condition is e.TRUE and read in always_evaluated(user.value, (Reduce, Block))
    if contains(value, Reduce) and not is_certain:
        return False
    steps = sum(x.type.is_float and x.op != "cast" for x in find([value, user.value], e.Apply))
    is_shared = sum(read in x.children for x in find(user, Node)) > 1 or any(
        x.args.count(read) > 1 for x in find(user, e.Apply)
    )
    return user.value is read or (steps <= _MAX_INLINED_STEPS and not is_shared)


def _without_lone_updates(body: Body) -> Body:
    """A `+=` into zeros that meets no element twice is an `=`, which needs no zeros."""
    writes = find(body, Assign)
    for node in body:
        if isinstance(node, Declare) and terms.is_number(node.fill, 0):
            own = [each for each in writes if each.target.buffer is node.buffer]
            is_lone = len(own) == 1 and own[0].op == "add" and own[0].value.type is node.buffer.type
            if is_lone and _count_of(own[0], body) == 1 and is_written_once(body, node.buffer):
                body = replaced(body, own[0], own[0].but(op=None))
    return body


def _count_of(statement: Statement, body: Body) -> int:
    return sum(node is statement for node, _ in walk(body))


def _declared_late(body: Body) -> Body:
    """Each buffer is declared just before its first use."""
    waiting: list[Declare] = []

    def due(node: Statement) -> Iterator[Statement]:
        for each in [each for each in waiting if each.buffer in node.names]:
            waiting.remove(each)
            yield each
        yield map_bodies(node, _declared_late)

    result: list[Statement] = []
    for node in body:
        if isinstance(node, Declare) and not terms.has_data(node.fill):
            waiting.append(node)
        else:
            result += due(node)
    return (*result, *waiting)
