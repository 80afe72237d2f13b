"""Pieces of MLIR's syntax."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from kachel.dialect.operations import CONVERSIONS


def string(text: str) -> str:
    """A string literal. Anything but letters, digits, dots and underscores is escaped."""
    return '"' + re.sub(rb"[^\w.]", lambda m: b"\\%02X" % m[0][0], text.encode()).decode() + '"'


def commas(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def indent(lines: Iterable[str]) -> list[str]:
    return ["  " + line.replace("\n", "\n  ") for line in lines]


def region(head: str, lines: Iterable[str], tail: str = "") -> str:
    return "\n".join([f"{head} {{", *indent(lines), f"}}{tail}"])


def operation(name: str, operands: Sequence[str], operand_type: str, result_type: str) -> str:
    """An `arith` or `math` op."""
    to = f" to {result_type}" if name in CONVERSIONS else ""
    return f"{name} {commas(operands)} : {operand_type}{to}"


class Names:
    """SSA names that are unique, and like the source's words."""

    def __init__(self) -> None:
        self.uses: Counter[str] = Counter()

    def new(self, label: str = "") -> str:
        stem = re.sub(r"[^A-Za-z0-9_]", "_", label)
        number = self.uses[stem]
        self.uses[stem] += 1
        if not stem:
            return f"%{number}"
        return f"%{stem}-{number}" if number else f"%{stem}"
