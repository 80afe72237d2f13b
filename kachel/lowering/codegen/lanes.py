"""Uniformity analysis: which values differ from lane to lane."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from kachel.ir.expr import Expr, Index, known
from kachel.ir.kernel import Alloc, Lanes, Load, Store, bodies
from kachel.ir.nodes import find
from kachel.ir.program import Body, Buffer, For, If, Role, Statement


def is_register(buffer: Buffer) -> bool:
    return buffer.role is Role.LOCAL and not buffer.shape


def inner_bodies(statement: Statement) -> tuple[Body, ...]:
    return (statement.body,) if isinstance(statement, Lanes) else bodies(statement)


def stored_in(body: Body) -> list[Buffer]:
    return list(dict.fromkeys(store.buffer for store in find(body, Store)))


def varies(value: Expr, lane: Index, widths: Mapping[Buffer, int]) -> bool:
    if lane not in value.names and value.names.isdisjoint(widths):
        return False
    parts = find(value, Expr)
    return lane in parts or any(isinstance(p, Load) and p.buffer in widths for p in parts)


def varying_scalars(body: Body) -> dict[Buffer, int]:
    """The scalars that need a value for each lane, with the number of lanes."""
    stores = list(_scalar_stores(body, None, (), {}))
    widths: dict[Buffer, int] = {}
    while True:
        before = len(widths)
        for store, lane, controls in stores:
            if store.buffer not in widths and any(
                varies(v, lane, widths) for v in (store.value, *controls)
            ):
                widths[store.buffer] = known(lane.stop) or 1
        if len(widths) == before:
            return widths


def _scalar_stores(
    body: Body, lane: Index | None, controls: tuple[Expr, ...], declared: dict[Buffer, int]
) -> Iterator[tuple[Store, Index, tuple[Expr, ...]]]:
    """Each store to a scalar, with the control dependences that its declaration lacks."""
    for statement in body:
        more: tuple[Expr, ...] = ()
        match statement:
            case Alloc(buffer):
                declared[buffer] = len(controls)
            case Store(buffer) if lane and is_register(buffer):
                yield statement, lane, controls[declared.get(buffer, 0) :]
            case If(test) if lane:
                more = (test,)
            case For(index, _, running) if lane:
                more = (index.stop, Load(running)) if running else (index.stop,)
        for inner in inner_bodies(statement):
            own = statement.lane if isinstance(statement, Lanes) else lane
            yield from _scalar_stores(inner, own, controls + more, declared)
