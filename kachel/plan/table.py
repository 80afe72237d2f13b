"""A plan as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from textwrap import wrap

from kachel.plan import words
from kachel.plan.records import PlanRecord

Row = tuple[str, str]

_TILES_WIDTH = 44


def table(plan: PlanRecord) -> str:
    rows = [*_tiles(plan), *_cores(plan), *_launches(plan)]
    for statement in plan.statements:
        rows += words.statement(statement)
    rows += _scratchpads(plan) if plan.layout else _caches(plan)
    rows.append(("workspace", f"{plan.workspace_bytes:,} bytes"))
    rows.append(("bound", f"{plan.bound_bytes:,} bytes, computed once" * bool(plan.bound_bytes)))
    rows.append(("time", words.predicted(plan)))
    rows += (("note", note) for note in plan.notes)
    lines = (f"  {label:<12} {text}" for label, text in rows if text)
    return "\n".join([f"plan for {plan.op} on {plan.hardware}", *lines])


def _columns(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, alignments, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def _tiles(plan: PlanRecord) -> Iterator[Row]:
    limited: dict[str, dict[str, int]] = {}
    for name, size in plan.tiles.items():
        limited.setdefault(plan.limits[name], {})[name] = size
    rows = []
    for limit, sizes in limited.items():
        first, *others = wrap(words.pairs(sizes), _TILES_WIDTH)
        rows += [(first, f"limited by {limit}"), *((line, "") for line in others)]
    for number, line in enumerate(_columns(rows, "<<") if rows else ()):
        yield "tiles" * (not number), line


def _cores(plan: PlanRecord) -> Iterator[Row]:
    for number, loop in enumerate(plan.loops):
        line = f"line {loop.line}: " * (len(plan.loops) > 1 and loop.line > 0)
        yield "cores" * (not number), line + words.partition(loop)
        yield "", words.grid(loop) and f"  {words.grid(loop)}" * (len(loop.axes) > 1)


def _launches(plan: PlanRecord) -> Iterator[Row]:
    for number, launch in enumerate(plan.launches):
        line = f"line {launch.line}" if launch.line else "added"
        shared = f", {launch.shared_bytes:,} bytes shared" * bool(launch.shared_bytes)
        grid = f"{launch.blocks:,} x {launch.threads} threads"
        yield "launches" * (not number), f"{line}: {grid}{shared}"


def _caches(plan: PlanRecord) -> Iterator[Row]:
    for name, level in plan.levels.items():
        buffers = ", ".join(f"{label} {use.bytes:,}" for label, use in level.buffers.items())
        yield name, buffers and f"{words.usage(level)}: {buffers}"


def _scratchpads(plan: PlanRecord) -> Iterator[Row]:
    cells = [
        (
            place.buffer,
            f"{words.shape(place.shape)} x {place.type}",
            f"{place.copies} copies" * (place.copies > 1),
            f"{place.bytes:,}",
            f"at {place.offset:,}",
        )
        for place in plan.layout
    ]
    lines = list(zip(plan.layout, _columns(cells, "<<<><"), strict=True))
    for name, level in plan.levels.items():
        if level.buffers:
            share = level.used / level.usable
            yield name, f"{words.usage(level)} ({share:.0%}){words.reserve(level)}"
            yield from (("", f"  {line}") for place, line in lines if place.level == name)
