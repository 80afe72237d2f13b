"""A plan as HTML: a page of its own, or a part of a notebook."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path

from kachel.plan import charts, words
from kachel.plan.markup import Content, Markup, tag
from kachel.plan.origins import origins
from kachel.plan.records import LevelUse, Placement, PlanRecord

_HUES = (212, 28, 152, 272, 348, 186, 48, 316, 96, 238)
_MAX_LOOPS = 3
_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">"
)


def page(plan: PlanRecord, source: str, stages: Mapping[str, str]) -> str:
    """A self-contained HTML document."""
    title = tag("title", f"{plan.op} on {plan.hardware}")
    code = _code(source, stages) if source or stages else None
    body = tag("body", fragment(plan, code), tag("script", _asset("page.js")), style="margin:0")
    return "<!doctype html>\n" + tag("html", tag("head", _HEAD, title), body, lang="en") + "\n"


def _asset(name: str) -> Markup:
    return Markup(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def fragment(plan: PlanRecord, code: Content = None) -> Markup:
    """The plan as one `div`. Its styles affect nothing around it, and it has no script."""
    hues: dict[str, int] = {}

    def colour(name: str) -> str:
        """A tensor has one colour in every level that it passes through."""
        name = name if name in plan.tensors else re.sub(r"_(\d+|packed.*)$", "", name)
        return f"--hue:{hues.setdefault(name, _HUES[len(hues) % len(_HUES)])}"

    tensors = _tensors(plan, colour)
    return tag(
        "div.kachel-plan",
        tag("style", _asset("page.css")),
        tag("header", tag("h1", plan.op, tag("small", f" on {plan.hardware}")), _figures(plan)),
        (tag("p.note", note) for note in plan.notes),
        tag(
            "div.columns",
            tag("div", _card("Memory levels of one core", _levels(plan, colour)), tensors),
            tag(
                "div",
                _card("Tile sizes", _tiles(plan)),
                _card("Statements", _statements(plan)) if plan.statements else None,
                _card("The cores' shares", _cores(plan)),
                _card("Roofline", charts.roofline(plan)),
            ),
        ),
        code,
    )


def _card(title: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), content)


def _figures(plan: PlanRecord) -> Markup:
    loop, limit = plan.loops[0], plan.predicted.limit
    time = words.duration(plan.predicted.seconds).replace("us", "\u00b5s")
    figures = {
        "predicted, not measured" + f"; limited by {limit}" * bool(limit): time,
        f"{loop.unit} cores": f"{loop.cores.used} of {loop.available}",
        "arithmetic": f"{words.amount(plan.flops)}FLOP",
        "workspace": f"{words.amount(plan.workspace_bytes)}B",
    }
    return tag("dl", (tag("div", tag("dt", what), tag("dd", n)) for what, n in figures.items()))


def _tiles(plan: PlanRecord) -> Markup:
    limits = [plan.limits[name] for name in plan.tiles]
    rows = (
        tag("tr", tag("td", tag("code", name)), tag("td.number", f"{size:,}"), tag("td", limit))
        for (name, size), limit in zip(plan.tiles.items(), limits, strict=True)
    )
    head = tag("tr", tag("th", "tile"), tag("th.number", "size"), tag("th", "limited by"))
    return tag("table", head, rows) if plan.tiles else tag("p.soft", "Nothing is tiled.")


def _statements(plan: PlanRecord) -> Markup:
    rows = (
        tag("tr", tag("td.soft", label), tag("td", text), data_line=statement.line or None)
        for statement in plan.statements
        for label, text in words.statement(statement)
        if text
    )
    return tag("table", rows)


def _cores(plan: PlanRecord) -> Iterator[Markup]:
    for loop in plan.loops[:_MAX_LOOPS]:
        where = f"Line {loop.line}: " * bool(loop.line)
        yield charts.core_bars(loop)
        grid = tag("span.soft", words.grid(loop))
        yield tag("p", where, words.partition(loop), grid, data_line=loop.line or None)
    if more := plan.loops[_MAX_LOOPS:]:
        yield tag("p.soft", f"Shorter loops, not drawn: {len(more)}.")


def _levels(plan: PlanRecord, colour: charts.Colours) -> Iterator[Markup]:
    for name, level in plan.levels.items():
        places = [p for p in plan.layout if p.level == name] or list(_stacked(name, level))
        legend = (
            tag(
                "li",
                tag("code", place.buffer),
                f" {words.shape(place.shape)} x {place.type}".replace(" x ", "\u00d7")
                * bool(place.shape),
                f", {place.copies} copies" * (place.copies > 1),
                tag("span.soft", f" {place.bytes:,} B"),
                style=colour(place.buffer),
                data_line=place.line or None,
            )
            for place in places
        )
        yield tag(
            "div.level",
            tag("h3", name, tag("span.soft", words.usage(level), words.reserve(level))),
            charts.level_map(level, places, colour),
            tag("ul", legend),
        )
    if plan.layout:
        yield tag("p.soft", "Addresses run across. Buffers under each other reuse one space.")


def _stacked(name: str, level: LevelUse) -> Iterator[Placement]:
    """A cache has no addresses, so its buffers are drawn side by side."""
    offset = 0
    for buffer, use in level.buffers.items():
        yield Placement(name, buffer, offset, use.bytes, use.copies, [], "", 0, 0, 0)
        offset += use.bytes


def _tensors(plan: PlanRecord, colour: charts.Colours) -> Markup:
    figures = [
        tag(
            "figure",
            charts.tensor_map(tensor, colour(name)),
            tag(
                "figcaption",
                tag("code", name),
                f" {tensor.type}{tensor.shape}",
                tag("span.soft", f"tile {tensor.tile}", ", gathered" * bool(tensor.gathered)),
                tag("span.soft", "axes {} and {}".format(*charts.drawn_axes(tensor)))
                if len(tensor.shape) > 2
                else None,
            ),
        )
        for name, tensor in plan.tensors.items()
    ]
    return _card("A tile over each tensor", tag("div.tensors", figures))


def _code(source: str, stages: Mapping[str, str]) -> Markup:
    found = {stage: origins(text) for stage, text in stages.items()}
    linked = {line for lines in found.values() for line in lines}
    lines = (
        tag("span", tag("b", str(n)), text, "\n", data_line=n if n in linked else None)
        for n, text in enumerate(source.rstrip("\n").split("\n"), 1)
    )
    listings = (
        tag("pre", _runs(text, found[stage]), data_stage=stage, hidden="" if number else None)
        for number, (stage, text) in enumerate(stages.items())
    )
    tabs = (
        tag("button", stage, data_stage=stage, aria_pressed=str(not number).lower())
        for number, stage in enumerate(stages)
    )
    return _card(
        "From the source to each stage",
        tag(
            "div.code",
            tag("div", tag("nav", "Click a marked line on either side."), tag("pre.source", lines)),
            tag("div.stages", tag("nav", tabs), listings),
        ),
    )


def _runs(text: str, lines: list[int]) -> Iterator[Markup]:
    for line, run in groupby(zip(lines, text.split("\n"), strict=True), key=lambda pair: pair[0]):
        yield tag("span", (f"{part}\n" for _, part in run), data_line=line or None)
