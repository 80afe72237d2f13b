"""A plan as the tiling data of a kernel that is written by hand, in C."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kachel.plan import words
from kachel.plan.records import PlanRecord, unique

Field = tuple[str, int, str]
"""A name, a value and a remark."""


def header(plan: PlanRecord) -> str:
    """A struct with one constant of it. It compiles as C99 and as C++."""
    fields: dict[str, tuple[int, str]] = {}
    for name, value, remark in _fields(plan):
        fields[unique(_identifier(name), fields)] = value, remark
    op = _identifier(plan.op)
    guard, struct = f"KACHEL_{op.upper()}_TILING_H", f"{op}_tiling_data"
    width = max(map(len, fields)) + 1
    lines = [
        comment(f"Tiling data for {plan.op} on {plan.hardware}, planned by Kachel."),
        comment("It holds for these shapes only:"),
        *(comment(f"  {name}: {t.type}{t.shape}") for name, t in plan.tensors.items()),
        *(f"#ifndef {guard}", f"#define {guard}", "", "#include <stdint.h>", ""),
        f"typedef struct {struct} {{",
        *(
            f"    uint64_t {name + ';':<{width}} {remark and comment(remark)}".rstrip()
            for name, (_, remark) in fields.items()
        ),
        *(f"}} {struct};", ""),
        f"static const {struct} {op}_tiling = {{",
        *(f"    {value}u, /* {name} */" for name, (value, _) in fields.items()),
        *("};", "", "#endif", ""),
    ]
    return "\n".join(lines)


def _fields(plan: PlanRecord) -> Iterator[Field]:
    for number, loop in enumerate(plan.loops):
        prefix = f"loop{number + 1}_" * bool(number)
        where = f", on line {loop.line}" * bool(loop.line)
        yield (
            f"{prefix}used_cores",
            loop.cores.used,
            f"of {loop.available} {loop.unit} cores{where}",
        )
        yield f"{prefix}main_share", loop.cores.main, "iterations on the busiest core"
        yield f"{prefix}tail_share", loop.cores.tail, "iterations on the last core"
        for name, axis in loop.axes.items():
            yield f"{prefix}extent_{name}", axis.extent, ""
            yield f"{prefix}share_{name}", axis.share, ""
            yield f"{prefix}cores_{name}", axis.count, ""
    for name, size in plan.tiles.items():
        yield f"tile_{name}", size, f"limited by {plan.limits[name]}"
    for place in plan.layout:
        name = f"{place.level.lower()}_{place.buffer}"
        yield f"{name}_offset", place.offset, ""
        each = place.bytes // place.copies
        yield f"{name}_bytes", each, f"of each copy: {words.shape(place.shape)} x {place.type}"
        yield f"{name}_copies", place.copies, ""
    yield "workspace_bytes", plan.workspace_bytes, ""


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"u{ord(match[0]):04x}", name)


def comment(*lines: str) -> str:
    """A C comment that nothing in its lines can end."""
    # Compilers also warn of an opening inside a comment, of trigraphs and of direction controls.
    special = r"(?<=\*)/|/(?=\*)|(?<=\?)\?|[\\\x00-\x1f\u202a-\u202e\u2066-\u2069]"
    safe = (re.sub(special, "_", line) for line in lines)
    return "/* " + "\n".join(f"   {line}".rstrip() for line in safe)[3:] + " */"
