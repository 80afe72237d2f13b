"""The pictures of a plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from kachel.plan import words
from kachel.plan.markup import Markup, tag
from kachel.plan.records import LevelUse, LoopPlan, Placement, PlanRecord, TensorPlan

Colours = Callable[[str], str]
"""Gives the style that sets a buffer's colour."""

_ROW = 26
_SIDE = 132
_MAX_LINES = 48


def level_map(level: LevelUse, places: Sequence[Placement], colour: Colours) -> Markup:
    """Addresses run across, and time down: buffers that share space lie under each other."""
    steps = _peak_steps(places)

    def across(start: int, size: int) -> str:
        return f"left:{start / level.capacity:.3%};width:{size / level.capacity:.3%};"

    def block(place: Placement) -> Markup:
        rows = [row for row, step in enumerate(steps) if place.first <= step <= place.last]
        down = f"top:{rows[0] * _ROW}px;height:{len(rows) * _ROW}px;"
        return tag(
            "div.block",
            (tag("span", place.buffer) for _ in range(min(place.copies, 8))),
            style=across(place.offset, place.bytes) + down + colour(place.buffer),
            title=f"{place.buffer}: {place.bytes:,} bytes at {place.offset:,}",
            data_line=place.line or None,
        )

    reserve = across(level.usable, level.reserved)
    return tag(
        "div.map",
        map(block, places),
        tag("div.reserve", style=reserve, title="reserved") if level.reserved else None,
        style=f"height:{max(1, len(steps)) * _ROW}px",
    )


def _peak_steps(places: Sequence[Placement]) -> list[int]:
    """The local peaks of liveness: each is the last start of a live range before some end."""
    starts = [place.first for place in places]
    return sorted({max(step for step in starts if step <= place.last) for place in places})


def drawn_axes(tensor: TensorPlan) -> list[int]:
    """The two axes to draw: tiled ones first, then the longest."""
    pairs = zip(tensor.tile, tensor.shape, strict=True)
    interest = [(1 < tile < extent, tile < extent, extent) for tile, extent in pairs]
    return sorted(sorted(range(len(interest)), key=interest.__getitem__)[-2:])


def tensor_map(tensor: TensorPlan, style: str) -> Markup:
    """Two axes of a tensor, with its first tile filled in and a grid for the others."""
    shape, tile = [*tensor.shape, 1, 1], [*tensor.tile, 1, 1]
    down, along = [-1, -1, *drawn_axes(tensor)][-2:]
    longest = max(2, shape[down], shape[along])
    height, width = (max(14.0, _SIDE * (shape[a] / longest) ** 0.5) for a in (down, along))
    rows, columns = (
        max(1.5, n * tile[a] / max(1, shape[a])) for a, n in ((down, height), (along, width))
    )
    lines = [f"M0 {y:.1f}H{width:.1f}" for y in _repeats(rows, height)]
    lines += [f"M{x:.1f} 0V{height:.1f}" for x in _repeats(columns, width)]
    pieces = [(0.0, rows)]
    if down in tensor.gathered:  # The rows may be anywhere.
        pieces = [(height * at, max(1.5, rows / 6)) for at in (0.06, 0.2, 0.29, 0.55, 0.71, 0.83)]
        lines = []
    return tag(
        "svg.tensor",
        tag("rect.whole", width=width, height=height),
        tag("path", d="".join(lines)),
        (tag("rect.tile", y=y, width=columns, height=size) for y, size in pieces),
        width=width + 2,
        height=height + 2,
        viewBox=f"-1 -1 {width + 2:.1f} {height + 2:.1f}",
        style=style,
    )


def _repeats(step: float, length: float) -> list[float]:
    count = math.ceil(length / step - 1e-6)
    return [step * n for n in range(1, count)] if count <= _MAX_LINES else []


def core_bars(loop: LoopPlan) -> Markup:
    work = list(_work_per_core(loop))
    work += [0] * (loop.available - len(work))
    return tag(
        "div.bars",
        (
            tag(
                "i.idle" if not share else "i.main" if share == loop.cores.main else "i.tail",
                style=f"height:{share / max(1, loop.cores.main):.1%}",
                title=f"core {core}: {share:,} iterations",
            )
            for core, share in enumerate(work)
        ),
    )


def _work_per_core(loop: LoopPlan) -> Iterator[int]:
    if not loop.axes:
        return iter([loop.cores.main] * (loop.cores.used - 1) + [loop.cores.tail])
    sides = (
        [min(axis.share, axis.extent - n * axis.share) for n in range(axis.count)]
        for axis in loop.axes.values()
    )
    return map(math.prod, product(*sides))


def roofline(plan: PlanRecord) -> Markup:
    """Both axes are logarithmic. An op that only moves data has no place on it."""
    predicted = plan.predicted
    if not (plan.flops and predicted.memory_bytes and predicted.seconds):
        return tag("p.soft", "This op does no arithmetic.")
    intensity, speed = plan.flops / predicted.memory_bytes, plan.flops / predicted.seconds
    ridge = predicted.peak_flops / predicted.peak_bytes
    left = math.floor(math.log10(min(intensity, ridge) / 3))
    right = math.ceil(math.log10(max(intensity, ridge) * 3))
    low = math.floor(math.log10(min(speed, predicted.peak_bytes * 10.0**left)))
    high = math.ceil(math.log10(max(speed, predicted.peak_flops) * 1.5))

    def x(value: float) -> float:
        return 46 + 340 * (math.log10(value) - left) / (right - left)

    def y(value: float) -> float:
        return 178 - 168 * (math.log10(value) - low) / (high - low)

    marks = []
    for value in (10.0**power for power in range(left, right + 1)):
        marks += [tag("path.grid", d=f"M{x(value):.1f} 10V178")]
        marks += [tag("text.middle", words.amount(value), x=x(value), y=192)]
    for value in (10.0**power for power in range(low, high + 1)):
        marks += [tag("path.grid", d=f"M46 {y(value):.1f}H386")]
        marks += [tag("text.end", words.amount(value), x=40, y=y(value) + 3)]
    top, start = y(predicted.peak_flops), y(predicted.peak_bytes * 10.0**left)
    return tag(
        "svg.roof",
        marks,
        tag("path.limit", d=f"M46 {start:.1f}L{x(ridge):.1f} {top:.1f}H386"),
        tag("text.end", f"peak {words.amount(predicted.peak_flops)}FLOP/s", x=384, y=top - 5),
        tag("circle", cx=x(intensity), cy=y(speed), r=5),
        tag("text.point.end", f"predicted: {words.amount(speed)}FLOP/s", x=382, y=171),
        tag("text.middle", "FLOP for each byte of the arguments", x=216, y=208),
        viewBox="0 0 400 214",
        role="img",
        aria_label="roofline",
    )
