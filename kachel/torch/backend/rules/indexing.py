"""Gathers and scatters. The language tests each index, and raises `IndexError` for a bad one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kachel.ir.types import Type
from kachel.torch.backend.rules.pointwise import constant
from kachel.torch.backend.rules.table import require, rule
from kachel.torch.backend.sizes import Index, Size, spelt
from kachel.torch.backend.values import At, Kind, Spec, Value, broadcast, replaced
from kachel.torch.backend.writer import Writer, element

Locate = Callable[[Writer, At], At]
"""From the subscripts of what is gathered or scattered, to those in the indexed tensor."""


def _data(writer: Writer, indices: Value, at: At, wrap: Size | None = None) -> Index:
    """With `wrap`, a negative index counts from there."""
    text = writer.read(indices, at)
    return Index.opaque(text if wrap is None else f"{text} + {spelt(wrap)} * ({text} < 0)", *at)


def _gathered(out: Spec, x: Value, indices: Sequence[Value], locate: Locate) -> Value:
    def formula(writer: Writer, at: At) -> str:
        source = locate(writer, at)
        writer.follows(x, source)
        return element(writer.tensor(x), source)

    return Value(*out, Kind.POINTWISE, indices, [x], formula=formula)


def _scattered(
    x: Value,
    source: Value,
    shape: Sequence[Size],
    indices: Sequence[Value],
    locate: Locate,
    sign: str,
) -> Value:
    """`x`, updated with an element of `source` at each point of `shape`."""
    require(x.rank and source.type is x.type, "a scalar target, or mixed types")
    sign = "|=" if (x.type, sign) == (Type.BOOL, "+=") else sign

    def statements(writer: Writer, y: str) -> None:
        writer.assign(y, x)

        def update(at: At) -> str:
            target = element(y, locate(writer, at))
            return f"{target} {sign} {writer.read(source, broadcast(source, at))}"

        writer.update(shape, update, statements)

    return Value(x.shape, x.type, Kind.LAYER, [x, source, *indices], statements=statements)


@rule("embedding")
def _embedding(out: Spec, table: Value, ids: Value, *_: Any) -> Value:
    return _gathered(out, table, [ids], lambda w, at: [_data(w, ids, at[:-1]), at[-1]])


@rule("index_select")
def _index_select(out: Spec, x: Value, axis: int, ids: Value) -> Value:
    require(x.rank, "a tensor with no axes")
    axis %= x.rank

    def locate(writer: Writer, at: At) -> At:
        return replaced(at, axis, _data(writer, ids, [at[axis]][: ids.rank]))

    return _gathered(out, x, [ids], locate)


def _along(x: Value, axis: int, ids: Value) -> Locate:
    require(x.rank and x.rank == ids.rank, "a tensor with no axes")
    return lambda writer, at: replaced(at, axis % x.rank, _data(writer, ids, at))


@rule("gather")
def _gather(out: Spec, x: Value, axis: int, ids: Value, _: bool) -> Value:
    return _gathered(out, x, [ids], _along(x, axis, ids))


@rule("scatter.src scatter.value")
def _scatter(out: Spec, x: Value, axis: int, ids: Value, source: Any, sign: str = "=") -> Value:
    if not isinstance(source, Value):
        source = constant(Spec((), out.type), source)
    return _scattered(x, source, ids.shape, [ids], _along(x, axis, ids), sign)


@rule("scatter_add")
def _scatter_add(*arguments: Any) -> Value:
    return _scatter(*arguments, sign="+=")  # type: ignore[misc]


def _advanced(x: Value, listed: Sequence[Value | None]) -> tuple[list[Size], list[Value], Locate]:
    """NumPy's indexing by arrays: the shape of `x[listed]`, the arrays and each element's place."""
    arrays = {axis: ids for axis, ids in enumerate(listed) if ids is not None}
    require(all(ids.type in (Type.I32, Type.I64) for ids in arrays.values()), "an index of bools")
    rank, others = (
        max(ids.rank for ids in arrays.values()),
        [n for n in range(x.rank) if n not in arrays],
    )
    common = [
        next((ids.shape[-n] for ids in arrays.values() if ids.rank >= n and ids.shape[-n] != 1), 1)
        for n in range(rank, 0, -1)
    ]
    first = min(arrays) if max(arrays) - min(arrays) < len(arrays) else 0
    kept = [x.shape[axis] for axis in others]

    def locate(writer: Writer, at: At) -> At:
        inner, outer = at[first : first + rank], iter([*at[:first], *at[first + rank :]])
        return [
            _data(writer, arrays[axis], broadcast(arrays[axis], inner), x.shape[axis])
            if axis in arrays
            else next(outer)
            for axis in range(x.rank)
        ]

    return [*kept[:first], *common, *kept[first:]], 2 * list(arrays.values()), locate


@rule("index.Tensor")
def _index(out: Spec, x: Value, listed: list[Value | None]) -> Value:
    return _gathered(out, x, *_advanced(x, listed)[1:])


@rule("index_put")
def _index_put(_: Spec, x: Value, listed: list[Value | None], source: Value, adds: bool) -> Value:
    shape, indices, locate = _advanced(x, listed)
    require(source.rank <= len(shape), "values with more axes than their places")
    return _scattered(x, source, shape, indices, locate, "+=" if adds else "=")
