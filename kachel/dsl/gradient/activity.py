"""Activity analysis: which buffers lie between the chosen inputs and the outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from kachel.dsl.gradient.rules import STEPS
from kachel.dsl.gradient.terms import buffers_in
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.expr import Apply, Cond, Expr
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Assign, Block, Body, Buffer, Declare, If, Read, Reduce


def operands(node: Expr) -> tuple[Expr, ...]:
    """The values of which it is a differentiable function."""
    if not node.type.is_float:
        return ()
    match node:
        case Apply() if node.op not in STEPS:
            return node.args
        case Cond():
            return node.then, node.otherwise
        case Reduce() | Block():
            return (node.value,)
        case Read(default=Expr() as default):
            return (default,)
    return ()


def reached_from(*roots: Expr) -> list[Expr]:
    """The float values that a derivative passes through, each before its operands."""
    done: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in done and node.type.is_float:
            for operand in reversed(operands(node)):
                visit(operand)
            done[node] = None

    for root in roots:
        visit(root)
    return list(reversed(done))


def sources(*values: Expr) -> set[Buffer]:
    """The buffers whose elements these values vary smoothly with."""
    reads = (node for node in reached_from(*values) if isinstance(node, Read))
    return {read.buffer for read in reads if read.buffer.type.is_float}


def _stores(body: Body) -> Iterator[tuple[Buffer, Expr, Where]]:
    yield from ((each.buffer, each.fill, each.where) for each in find(body, Declare))
    yield from ((each.target.buffer, each.value, each.where) for each in find(body, Assign))


def _closure(start: Iterable[Buffer], edges: Mapping[Buffer, set[Buffer]]) -> set[Buffer]:
    found, pending = set(start), list(start)
    while pending:
        new = edges.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def _graph(pairs: Iterable[tuple[Buffer, set[Buffer]]]) -> tuple[Any, Any]:
    """From each buffer with what it is computed from: those edges, and the reverse ones."""
    down, up = defaultdict[Buffer, set[Buffer]](set), defaultdict[Buffer, set[Buffer]](set)
    for target, used in pairs:
        down[target] |= used
        for each in used:
            up[each].add(target)
    return down, up


def active_buffers(
    body: Body,
    inputs: Collection[Buffer],
    outputs: Collection[Buffer],
    constants: Collection[Buffer] = (),
) -> set[Buffer]:
    """Nothing passes through `constants`."""
    stores = ((x, value) for x, value, _ in _stores(body) if x.type.is_float and x not in constants)
    down, up = _graph((x, sources(value)) for x, value in stores)
    return _closure(inputs, up) & _closure(outputs, down)


def masked_buffers(body: Body, active: Collection[Buffer]) -> set[Buffer]:
    """Those with elements that a branch, a filter or a maximum may leave out of the result."""
    chosen: list[Expr] = []
    for target, value, _ in _stores(body):
        for node in reached_from(value) if target in active else ():
            is_filtered = isinstance(node, Reduce) and _is_selective(node)
            is_extreme = isinstance(node, Apply | Reduce) and node.op in ("max", "min")
            if is_filtered or is_extreme or isinstance(node, Cond | Read):
                chosen += operands(node)
    for each in find(body, Assign):
        if _is_selective(each) or each.op in ("max", "min"):
            chosen += each.value, each.target
    found = sources(*chosen)
    for branch in find(body, If):
        arms = *branch.then, *branch.otherwise
        inner = {each.buffer for each in find(arms, Declare)}
        found |= (
            sources(*(x for each in find(arms, Assign) for x in (each.value, each.target))) - inner
        )
    down, _ = _graph((x, sources(value)) for x, value, _ in _stores(body))
    return _closure(found, {x: used for x, used in down.items() if x in active})


def _is_selective(node: Assign | Reduce) -> bool:
    """Whether it has a filter, or a range that depends on data or on another variable."""
    names = names_in([axis.stop for axis in node.axes])
    is_ragged = any(
        isinstance(x, Buffer) or (isinstance(x, e.Index) and x.step is e.ONE) for x in names
    )
    return is_ragged or node.condition is not e.TRUE


def refuse_bitcasts(body: Body, inputs: Collection[Buffer], outputs: Collection[Buffer]) -> None:
    """A float that is put together from the bits of another has a slope that no rule gives."""
    stores = list(_stores(body))
    _, users = _graph((x, buffers_in(value)) for x, value, _ in stores)
    varied = _closure(inputs, users)
    useful = _closure(outputs, _graph((x, sources(value)) for x, value, _ in stores)[0])

    def holds_bits(value: Expr) -> bool:
        casts = (x for x in find(value, Apply) if x.op == "bitcast" and x.args[0].type.is_float)
        return any(not varied.isdisjoint(x.names) for x in casts)

    tainted = _closure({x for x, value, _ in stores if holds_bits(value)}, users)
    for target, value, where in stores:
        for node in reached_from(value) if target in useful else ():
            is_bitcast = isinstance(node, Apply) and node.op == "bitcast"
            if is_bitcast and (holds_bits(node) or not tainted.isdisjoint(node.names)):
                message = "this makes a float from the bits of another, so it has no derivative"
                raise CompileError.at(where, message, "compute it with arithmetic instead")
