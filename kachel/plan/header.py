"""A plan as the tiling data of a kernel that is written by hand, in C."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kachel.plan import words
from kachel.plan.records import LoopPlan, Placement, PlanRecord, unique


@dataclass(frozen=True)
class Figures:
    """The parts of a plan that the struct holds."""

    loops: list[LoopPlan]
    tiles: dict[str, int]
    layout: list[Placement]
    workspace_bytes: int
    shapes: dict[str, list[int]]
    attributes: Mapping[str, float] = field(default_factory=dict)
    limits: dict[str, str] | None = None
    """None if the struct serves other shapes too, so that no remark may depend on these."""


class Field(NamedTuple):
    value: float
    remark: str = ""
    type: str = "uint64_t"
    subject: object = None
    """Set where the number is a choice and not a consequence, to find it when a struct is read."""


def header(plan: PlanRecord) -> str:
    """A struct with one constant of it. It compiles as C99 and as C++."""
    shapes = {name: tensor.shape for name, tensor in plan.tensors.items()}
    facts = plan.loops, plan.tiles, plan.layout, plan.workspace_bytes, shapes, plan.attributes
    remarks = [
        "It holds for these shapes only:",
        *(f"  {name}: {t.type}{t.shape}" for name, t in plan.tensors.items()),
    ]
    return header_of(plan.op, plan.hardware, remarks, fields(Figures(*facts, plan.limits)))


def header_of(
    op: str, chip: str, remarks: Sequence[str], own: Mapping[str, Field], code: Sequence[str] = ()
) -> str:
    """The struct, a constant with the values of its `own` fields, and then any `code`."""
    name = identifier(op)
    guard, struct = f"KACHEL_{name.upper()}_TILING_H", f"{name}_tiling_data"
    members = {f"    {each.type} {key};": each.remark for key, each in own.items()}
    width = max(map(len, members))
    lines = [
        *map(comment, (f"Tiling data for {op} on {chip}, planned by Kachel.", *remarks)),
        *(f"#ifndef {guard}", f"#define {guard}", "", "#include <stdint.h>", ""),
        f"typedef struct {struct} {{",
        *(f"{text:<{width}} {note and comment(note)}".rstrip() for text, note in members.items()),
        *(f"}} {struct};", ""),
        f"static const {struct} {name}_tiling = {{",
        *(f"    {literal(each.value)}, /* {key} */" for key, each in own.items()),
        *("};", "", *code, "#endif", ""),
    ]
    return "\n".join(lines)


def fields(figures: Figures) -> dict[str, Field]:
    """By their names in C."""
    found: dict[str, Field] = {}
    for name, each in _fields(figures):
        found[unique(identifier(name), found)] = each
    return found


def _fields(figures: Figures) -> Iterator[tuple[str, Field]]:
    for number, loop in enumerate(figures.loops):
        prefix = f"loop{number + 1}_" * bool(number)
        cores = f"of {loop.available} {loop.unit} cores" + f", on line {loop.line}" * bool(
            loop.line
        )
        yield f"{prefix}used_cores", Field(loop.cores.used, cores)
        yield f"{prefix}main_share", Field(loop.cores.main, "iterations on the busiest core")
        yield f"{prefix}tail_share", Field(loop.cores.tail, "iterations on the last core")
        for position, (name, axis) in enumerate(loop.axes.items()):
            yield f"{prefix}extent_{name}", Field(axis.extent)
            yield f"{prefix}share_{name}", Field(axis.share)
            yield f"{prefix}cores_{name}", Field(axis.count, subject=("cores", number, position))
    limits = figures.limits
    for name, size in figures.tiles.items():
        remark = f"limited by {limits[name]}" if limits else ""
        yield f"tile_{name}", Field(size, remark, subject=("tile", name))
    for place in figures.layout:
        name = f"{place.level.lower()}_{place.buffer}"
        shape = "" if limits is None else f"{words.shape(place.shape)} x "
        yield f"{name}_offset", Field(place.offset, subject="offset")
        each = place.bytes // place.copies
        yield f"{name}_bytes", Field(each, f"of each copy: {shape}{place.type}")
        yield f"{name}_copies", Field(place.copies)
    yield "workspace_bytes", Field(figures.workspace_bytes)
    for name, extents in figures.shapes.items():
        yield from ((f"shape_{name}_{axis}", Field(size)) for axis, size in enumerate(extents))
    for name, value in figures.attributes.items():
        yield f"attr_{name}", Field(value, type="double" if isinstance(value, float) else "int64_t")


def literal(value: float) -> str:
    """A number in C, with no header's help."""
    if not isinstance(value, float):
        return (
            "(-9223372036854775807 - 1)" if value == -(2**63) else str(int(min(value, 2**63 - 1)))
        )
    if math.isfinite(value):
        return repr(value)
    return f"({0.0 if math.isnan(value) else math.copysign(1, value)} / 0.0)"


def identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"u{ord(match[0]):04x}", name)


def comment(*lines: str) -> str:
    """A C comment that nothing in its lines can end."""
    # Compilers also warn of an opening inside a comment, of trigraphs and of direction controls.
    special = r"(?<=\*)/|/(?=\*)|(?<=\?)\?|[\\\x00-\x1f\u202a-\u202e\u2066-\u2069]"
    safe = (re.sub(special, "_", line) for line in lines)
    return "/* " + "\n".join(f"   {line}".rstrip() for line in safe)[3:] + " */"
