"""Places in a source, and the errors that point at them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_SHOWN = 150  # The characters of a long line that are shown before a place, and after it.
_SYNONYMS = {
    "absolute": "abs", "fabs": "abs", "maximum": "max", "minimum": "min", "power": "pow",
    "clip": "clamp", "ln": "log", "rint": "round", "expit": "sigmoid", "conjugate": "conj",
    "bitwise_count": "popcount", "rand": "random", "half": "f16", "double": "f64",
    "complex64": "c64", "complex128": "c128", "float8_e4m3fn": "f8e4m3", "f8e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
}  # fmt: skip
_FUNCTIONS = {"cot", "coth", "csc", "sec", "sech", "cis", "exp10", "erfi", "erfcx", "logb", "ilog2"}
_FUNCTIONS |= {"ctz", "clo", "cls", "rcbrt", "log1m", "logit", "randn", "softmax"}
"""Well-known functions that neither Python nor NumPy has."""


@dataclass(frozen=True)
class Source:
    """Its `repr`, which orders nodes, is the same wherever the file lies."""

    name: str = field(repr=False)
    text: str = field(repr=False)


@dataclass(frozen=True)
class Where:
    """`width` characters of a source, starting at a line and a column that count from 1."""

    source: Source
    line: int
    column: int
    width: int = 1

    def show(self, message: str, *notes: str) -> str:
        """The message with its place, the source line and a caret."""
        lines = self.source.text.split("\n")
        text = lines[min(self.line, len(lines)) - 1]
        skipped = max(0, self.column - 1 - _SHOWN)
        text, start = text[skipped : skipped + 2 * _SHOWN], self.column - 1 - skipped
        before = text[:start].expandtabs()
        carets = "^" * max(1, min(self.width, len(text) - start))
        return "\n".join(
            [
                f"{self.source.name}:{self.line}:{self.column}: {message}",
                f"{self.line:5} | {text.expandtabs()}",
                f"      | {' ' * len(before)}{carets}",
                *(f"  {note}" for note in notes),
            ]
        )


class CompileError(Exception):
    """A fault in the source, or a plan that cannot fit."""

    @classmethod
    def at(cls, where: Where, message: str, *notes: str) -> CompileError:
        return cls(where.show(message, *notes))


class NoTilingFunctionError(ValueError):
    """An op has no tiling function for a description, though it may have a plan."""


class InternalError(RuntimeError):
    """An exception inside the compiler. Its `__cause__` has the traceback."""


@contextmanager
def internal_errors(op: str, step: str) -> Iterator[None]:
    """Anything that a step of the compiler raises, other than a refusal, is a bug in Kachel."""
    try:
        yield
    except (CompileError, InternalError, MemoryError, OSError, ImportError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:500]
        message = f"Kachel failed in the pass '{step}' while compiling {op} ({cause})."
        raise InternalError(f"{message} This is a bug in Kachel, not in your program.") from error


@dataclass(frozen=True)
class Fault:
    """Something that can go wrong while an op runs, in the evaluator and in compiled code alike."""

    kind: type[Exception]
    where: Where
    subject: str = ""

    @classmethod
    def index(cls, where: Where, tensor: str, axis: int) -> Fault:
        return cls(IndexError, where, f"axis {axis} of {tensor}")

    @classmethod
    def division(cls, where: Where) -> Fault:
        return cls(ZeroDivisionError, where, "integer division by zero")

    def error(self, value: int = 0, start: int = 0, stop: int = 0) -> Exception:
        """The exception to raise. A bad index comes with its value and the range of its axis."""
        message = self.subject
        if self.kind is IndexError:
            message = f"index {value} is out of range({start}, {stop}) on {self.subject}"
        return self.kind(self.where.show(message))


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word, with a known one if that could be what was meant.

    It could if it differs in case, is another library's name for the same thing, or is a slip of
    the finger away. But `asinh` is no slip for `sinh`, nor `i128` for `c128`: they are words too.
    """
    words = sorted(set(known) - {word})
    synonym = re.sub(r"^arc", "a", re.sub(r"^(b?f|[iu])(?:loat|i?nt)(?=\d)", r"\1", word))
    close = [other for other in words if other.lower() == word.lower()]
    close += [other for other in words if other in (_SYNONYMS.get(word, synonym), f"{word}s")]
    if not _has_a_meaning(word):
        most = min(2, (len(word) + 1) // 4)
        alike = [other for other in words if abs(len(other) - len(word)) <= most]
        slips = sorted((_slips(word[:50].lower(), other[:50].lower()), other) for other in alike)
        close += [other for count, other in slips if count <= most]
    return f"; did you mean '{close[0]}'?" if close else ""


def _has_a_meaning(word: str) -> bool:
    """Whether it is a well-known name for a type or a function."""
    import numpy as np

    is_type = re.fullmatch(r"(b?f|[iuc])(1|2|4|8|16|24|32|64|80|128|256)|f\de\dm\d\w*", word)
    is_function = hasattr(math, word) or callable(vars(np).get(word)) or word in _FUNCTIONS
    return bool(is_type) or is_function


def _slips(typed: str, meant: str) -> int:
    """The edit distance, where swapping two neighbours is one edit."""
    rows = [list(range(len(meant) + 1))]
    for i, one in enumerate(typed):
        row = [i + 1]
        for j, other in enumerate(meant):
            row.append(min(row[j] + 1, rows[i][j + 1] + 1, rows[i][j] + (one != other)))
            if i and j and (one, other) == (meant[j - 1], typed[i - 1]):
                row[-1] = min(row[-1], rows[i - 1][j - 1] + 1)
        rows.append(row)
    return rows[-1][-1]


def counted(number: int, one: str, several: str = "") -> str:
    return f"{number} {one if number == 1 else several or one + 's'}"
