"""What the planner decided: `records.py` has the data, and the other files are views of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from kachel.plan.header import header
from kachel.plan.records import PlanRecord
from kachel.plan.table import table


class Plan(PlanRecord):
    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_header(self) -> str:
        """The tiling data as a C struct, for a kernel that is written by hand."""
        return header(self)

    def to_html(self, source: str = "", stages: Mapping[str, str] | None = None) -> str:
        """One self-contained page. With the op's source and IR by stage, it links the two."""
        from kachel.plan.page import page

        return page(self, source, stages or {})

    def _repr_html_(self) -> str:
        from kachel.plan.page import fragment

        return str(fragment(self))

    def __str__(self) -> str:
        return table(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
