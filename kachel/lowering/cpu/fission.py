"""Loop fission: what a sequential loop computes from its inputs alone is done ahead, in vectors."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Kind,
    Load,
    Prefetch,
    Store,
    as_loops,
    groups,
    indices_of,
    loaded,
    map_bodies,
    put,
    written,
)
from kachel.ir.nodes import Node, find, rewrite, substitute
from kachel.ir.program import Body, Buffer, For, If, Statement
from kachel.lowering.analysis.effort import cost_of, operations_in
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.emit.expansion import enlarged

_BLOCK = 256
_MIN_TRIPS = 32
_MIN_SAVED = 12
"""Instructions in each iteration."""
_STAGED_COST = 2


def compute_ahead(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Before:  for n in N: y[key(x[n])] += exp(x[n])
    After:   for ns in tiles(N): (a[n], b[n] = key(x[n]), exp(x[n]);  for n in ns: y[a[n]] += b[n])
    """
    least, numbers = hardware.chooser.threshold("min_saved_ahead", _MIN_SAVED), count()

    def block(body: Body) -> Iterator[Statement]:
        for item in groups(body):
            match item:
                case (Generic(_, kinds) as only,) if set(kinds) == {Kind.ORDERED}:
                    plain = tuple(as_loops((only,)))
                    yield from (only,) if (split := tuple(block(plain))) == plain else split
                case tuple():
                    yield from item
                case For() if loop := _split(item, least, f"a{next(numbers)}"):
                    yield loop
                case _:
                    yield map_bodies(item, block)

    return kernel.with_body(block(kernel.body))


def _split(loop: For, least: int, suffix: str) -> For | None:
    index = loop.index
    is_flat = not any(map(indices_of, find(loop.body, Statement))) and not loop.running
    if not is_flat or loop.is_reduction or index.step is not e.ONE or trips([index]) < _MIN_TRIPS:
        return None
    changed, body = written(loop.body), _forwarded(loop)
    parts = [part for part in _independent(body, changed) if index in part.names]
    values = [value for value in parts if sum(map(cost_of, operations_in([value]))) > _STAGED_COST]
    if sum(map(cost_of, operations_in(values))) - _STAGED_COST * len(values) < least or not values:
        return None
    tile = e.Index(f"{index.name}.block", index.stop, e.index(_BLOCK))
    own = e.Index(index.name, tile.length)
    names = (Buffer(f"ahead.{suffix}.{n}", value.type, ()) for n, value in enumerate(values))
    staged = [Load(enlarged(name, [e.index(_BLOCK)]), (index - tile,)) for name in names]
    moves: dict[Node, Node] = {v: e.cast(s, v.type) for v, s in zip(values, staged, strict=True)}
    steps = tuple(map(put, staged, values)), rewrite(body, moves.get)
    ahead, rest = substitute(steps, {index: tile + own})
    allocs = (Alloc(element.buffer) for element in staged)
    return For(tile, (*allocs, Generic((own,), (Kind.PARALLEL,), ahead), For(own, rest)))


def _forwarded(loop: For) -> Body:
    """Forward substitution of the loop's own scalars, where they follow from its inputs."""
    changed, values = written(loop.body), dict[Node, Node]()
    own = {each.buffer for each in loop.body if isinstance(each, Alloc)}
    own -= written(each for each in loop.body if isinstance(each, If))
    result = []
    for statement in (rewrite(each, values.get) for each in loop.body):
        if isinstance(statement, Store) and statement.buffer in own and not statement.indices:
            values.pop(statement.target, None)
            if statement.value.names.isdisjoint(changed) and not find(statement, Check):
                values[statement.target] = statement.value
        result.append(statement)
    unread = own - loaded(result)
    is_dead = [isinstance(s, Store) and s.buffer in unread and not find(s, Check) for s in result]
    return tuple(statement for statement, dead in zip(result, is_dead, strict=True) if not dead)


def _independent(body: Body, changed: frozenset[Buffer]) -> Iterator[e.Expr]:
    """The largest parts that always run, cannot fail, and read nothing that the loop writes."""
    seen, pending = set[Node](), list[Node](body[::-1])
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, e.Expr) and node.names.isdisjoint(changed) and not find(node, Check):
            yield node
        elif isinstance(node, If | e.Cond) and node.test is not e.TRUE:
            pending.append(node.test)
        elif not (node.is_name or isinstance(node, Check | Prefetch)):
            pending += node.children[::-1]
