"""The texts that a module was read from. With them it can be read again, anywhere."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from kachel.dsl import limits
from kachel.errors import CompileError


class Text(NamedTuple):
    characters: str
    real_path: str = ""
    """What tells that two imports are one file."""


class Gradient(NamedTuple):
    """A request for the backward op of the op that has this name."""

    op: str
    inputs: tuple[str, ...]
    saved: tuple[str, ...] = ()
    """The outputs that the backward op takes too."""
    outputs: tuple[str, ...] = ()
    """Those whose gradients it takes. With none, it takes that of every float output."""


class Origin(NamedTuple):
    name: str
    text: Text
    folder: Path = Path()
    """Where its imports are."""
    imports: tuple[tuple[Path, Text], ...] = ()
    """Those already read, indirect ones too. Any others are read when they are met."""
    gradients: tuple[Gradient, ...] = ()
    """For a derived op, the steps that lead to it from one of the module's."""

    @classmethod
    def of_source(cls, source: str) -> Origin:
        """Like a file, it is read no further than it takes to tell that it is too long."""
        return cls("<source>", Text(source[: limits.SOURCE_CHARACTERS + 1]))

    @classmethod
    def of_file(cls, path: str | os.PathLike[str]) -> Origin:
        return cls(str(Path(path)), read_text(Path(path)), Path(path).parent)

    def is_current(self) -> bool:
        """Whether the imports would be read the same now."""
        try:
            return all(read_text(path) == text for path, text in self.imports)
        except (OSError, CompileError):
            return False


def read_text(path: Path) -> Text:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            return Text(stream.read(limits.SOURCE_CHARACTERS + 1), str(path.resolve()))
    except UnicodeDecodeError as error:
        raise CompileError(f"{path} is not UTF-8 text: {error.reason}") from None
