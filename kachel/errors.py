"""Places in a source, and the errors that point at them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_SHOWN = 150  # The characters of a long line that are shown before a place, and after it.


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
    """The end of a message about a misspelt word."""
    import difflib

    words = sorted(set(known) - {word})
    close = [other for other in words if other.lower() == word.lower()]
    close += difflib.get_close_matches(word[:100], words, n=1)
    return f"; did you mean '{close[0]}'?" if close else ""


def counted(number: int, one: str, several: str = "") -> str:
    return f"{number} {one if number == 1 else several or one + 's'}"
