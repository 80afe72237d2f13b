"""Operators that move elements and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from kachel.torch.backend.rules.pointwise import cast, constant
from kachel.torch.backend.rules.table import require, rule
from kachel.torch.backend.sizes import (
    Index,
    Size,
    canonical,
    divided,
    flattened,
    is_at_most,
    product,
    spelt,
)
from kachel.torch.backend.values import At, Kind, Spec, Value, broadcast, replaced, view
from kachel.torch.backend.writer import Writer

_MAX_ARMS, _MAX_PARTS = 4, 256
"""Of a `cat`."""


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    """Each run of axes with as many elements on both sides is flattened, and then divided."""
    ends = {product(x.shape[:stop]): stop for stop in range(x.rank + 1)}
    stops = {product(shape[:stop]): stop for stop in range(len(shape) + 1)}
    cuts = [(ends[size], stop) for size, stop in stops.items() if size in ends][:-1]
    cuts = [(0, 0), *cuts, (x.rank, len(shape))]

    def subscripts(at: At) -> At:
        result: list[Index] = []
        for (first, start), (end, stop) in pairwise(cuts):
            position, inner = flattened(at[start:stop], shape[start:stop]), []
            for axis in reversed(range(first, end)):
                is_last = product(x.shape[first:axis]) == 1
                position, index = (
                    (Index(), position) if is_last else divided(position, x.shape[axis])
                )
                inner.append(index)
            result += reversed(inner)
        return result

    return view(x, shape, subscripts)


def permuted(x: Value, axes: Sequence[int]) -> Value:
    axes = [axis % x.rank for axis in axes]
    shape = [x.shape[axis] for axis in axes]
    return view(x, shape, lambda at: [at[axes.index(axis)] for axis in range(x.rank)])


def _sliced(x: Value, axis: int, start: Size, extent: Size, step: Size = 1) -> Value:
    shape = replaced(x.shape, axis, extent)
    return view(x, shape, lambda at: replaced(at, axis, at[axis] * step + start))


def _position(index: Size | None, extent: Size) -> Size:
    """Where a slice starts or a selection is, which may be counted from the end."""
    if index is None or is_at_most(0, index):
        return index or 0
    require(is_at_most(index, -1), "an index of unknown sign")
    position = canonical(extent + index)
    return max(position, 0) if isinstance(position, int) else position


@rule("view _unsafe_view squeeze.dims squeeze.dim squeeze unsqueeze alias detach")
def _view(out: Spec, x: Value, *_: Any) -> Value:
    return reshaped(x, out.shape)


@rule("permute")
def _permute(_: Spec, x: Value, axes: list[int]) -> Value:
    return permuted(x, axes)


@rule("expand")
def _expand(out: Spec, x: Value, *_: Any) -> Value:
    return view(x, out.shape, lambda at: broadcast(x, at))


def _start_of_slice(start: Size | None, extent: Size, length: Size, step: Size) -> Size:
    """One that is counted from the end may be clamped, if the extent is dynamic."""
    position = _position(start, extent)
    is_known = is_at_most(0, position) or canonical(position + length * step) == extent
    require(is_known, "a slice that may start before its axis")
    return position


@rule("slice.Tensor")
def _slice(out: Spec, x: Value, axis: int, start: Any, _: Any, step: Size) -> Value:
    axis %= x.rank
    start = _start_of_slice(start, x.shape[axis], out.shape[axis], step)
    return _sliced(x, axis, start, out.shape[axis], step)


@rule("select.int")
def _select(out: Spec, x: Value, axis: int, index: Size) -> Value:
    axis %= x.rank
    fixed = Index((), _position(index, x.shape[axis]))
    return view(x, out.shape, lambda at: [*at[:axis], fixed, *at[axis:]])


@rule("split_with_sizes")
def _split(_: Any, x: Value, sizes: list[Size], axis: int) -> list[Value]:
    axis %= x.rank
    return [_sliced(x, axis, sum(sizes[:n]), size) for n, size in enumerate(sizes)]


@rule("unfold")
def _unfold(out: Spec, x: Value, axis: int, _: int, step: int) -> Value:
    require(x.rank, "a tensor with no axes")
    axis %= x.rank
    return view(x, out.shape, lambda at: replaced(at[:-1], axis, at[axis] * step + at[-1]))


@rule("diagonal")
def _diagonal(out: Spec, x: Value, offset: int, first: int, second: int) -> Value:
    shifts = {first % x.rank: max(-offset, 0), second % x.rank: max(offset, 0)}

    def subscripts(at: At) -> At:
        others = iter(at)
        return [at[-1] + shifts[n] if n in shifts else next(others) for n in range(x.rank)]

    return view(x, out.shape, subscripts)


@rule("flip")
def flipped(_: Any, x: Value, axes: Sequence[int]) -> Value:
    chosen = {axis % max(x.rank, 1) for axis in axes}

    def mirrored(index: Index, extent: Size) -> Index:
        return Index.opaque(f"{spelt(extent - 1)} - ({index})", index)

    def subscripts(at: At) -> At:
        return [mirrored(i, x.shape[n]) if n in chosen else i for n, i in enumerate(at)]

    return view(x, x.shape, subscripts)


@rule("repeat")
def _repeat(out: Spec, x: Value, _: Any) -> Value:
    def subscripts(at: At) -> At:
        axes = zip(at[len(at) - x.rank :], out.shape[len(at) - x.rank :], x.shape, strict=True)
        return [index if whole == part else divided(index, part)[1] for index, whole, part in axes]

    return view(x, out.shape, subscripts)


def _inserted(base: Value, x: Value, starts: dict[int, Size], step: Size = 1) -> Value:
    """`base`, with `x` in place of the elements from these starts on."""

    def formula(writer: Writer, at: At) -> str:
        tests, inner = [], list(at)
        for axis, start in starts.items():
            shifted, stop = at[axis] + -start, canonical(start + x.shape[axis] * step)
            tests += [] if is_at_most(start, 0) else [f"{at[axis]} >= {spelt(start)}"]
            tests += [] if is_at_most(base.shape[axis], stop) else [f"{at[axis]} < {spelt(stop)}"]
            tests += [] if step == 1 else [f"({shifted}) % {spelt(step)} == 0"]
            text = str(shifted) if step == 1 else f"({shifted}) // {spelt(step)}"
            inner[axis] = Index() if x.shape[axis] == 1 else Index.opaque(text, shifted)
        inside = writer.read(x, inner)
        return (
            f"({inside} if {' and '.join(tests)} else {writer.read(base, at)})" if tests else inside
        )

    return Value(base.shape, base.type, Kind.POINTWISE, [base, x], formula=formula)


@rule("constant_pad_nd")
def _pad(out: Spec, x: Value, pads: list[Size], number: Any) -> Value:
    sides = enumerate(zip(pads[::2], pads[1::2], strict=True))
    starts = {x.rank - 1 - n: before for n, (before, after) in sides if (before, after) != (0, 0)}
    return _inserted(constant(out, number), x, starts)


@rule("slice_scatter")
def _slice_scatter(
    out: Spec, base: Value, x: Value, axis: int, start: Any, _: Any, step: Size
) -> Value:
    axis %= base.rank
    start = _start_of_slice(start, base.shape[axis], x.shape[axis], step)
    return _inserted(base, cast(x, out.type), {axis: start}, step)


@rule("cat")
def _cat(out: Spec, parts: list[Value], axis: int) -> Value:
    """A few parts are arms of a conditional, which their reader can take in line."""
    require(len(parts) <= _MAX_PARTS, f"more than {_MAX_PARTS} tensors")
    axis %= len(out.shape)
    parts = [cast(x, out.type) for x in parts]
    ends = [canonical(end) for end in accumulate(x.shape[axis] for x in parts)]
    starts = [0, *ends]

    def formula(writer: Writer, at: At) -> str:
        texts = []
        for x, start, end in zip(parts, starts, ends, strict=False):
            index = Index.opaque(str(at[axis] + -start), at[axis])
            text = writer.read(x, replaced(at, axis, Index() if x.shape[axis] == 1 else index))
            texts += [text, f"if {at[axis]} < {spelt(end)} else"]
        return f"({' '.join(texts[:-1])})"

    def statements(writer: Writer, y: str) -> None:
        for x, start in zip(parts, starts, strict=False):
            writer.assign(y, x, {axis: start})

    if len(parts) <= _MAX_ARMS:
        return Value(*out, Kind.POINTWISE, parts, formula=formula)
    return Value(*out, Kind.REDUCTION, parts, statements=statements)
