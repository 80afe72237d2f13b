"""Reading the keys of a description, with errors that name them."""

from __future__ import annotations

import difflib
import re
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from kachel.hardware.description import HardwareError

MAX_FILE_BYTES = 1 << 18

_T = TypeVar("_T")
_N = TypeVar("_N", bound=float)
_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "a table",
}


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"expected one of {', '.join(known)}"


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise HardwareError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise HardwareError(f"{path}: a description is limited to {MAX_FILE_BYTES:,} bytes")
    return data


def show(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 64:  # Python refuses to print the longest.
        return f"an integer of {value.bit_length()} bits"
    return _KINDS[type(value)] if type(value) in (list, dict) else reprlib.repr(value)


@dataclass(frozen=True)
class Table:
    """Part of a file. Each method reads one key, or fails naming it."""

    values: dict[str, Any]
    source: str
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def fail(self, key: str, problem: str) -> NoReturn:
        raise HardwareError(f"{self.source}: {self.prefix}{key} {problem}")

    def allow(self, keys: str) -> Table:
        for key in self.values:
            if key not in keys.split():
                self.fail(key, f"is not a known key; {suggestion(key, keys.split())}")
        return self

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value: Any = self.values.get(key, default)
        if value is None:
            self.fail(key, "is missing")
        if type(value) is not kind and (type(value), kind) != (int, float):
            self.fail(key, f"must be {_KINDS[kind]}, not {show(value)}")
        result: _T = value
        return result

    def table(self, key: str, keys: str) -> Table:
        return Table(self.get(key, dict), self.source, f"{self.prefix}{key}.").allow(keys)

    def mapping(self, key: str) -> Table:
        """A table with any keys, which may be left out."""
        return Table(self.get(key, dict, {}), self.source, f"{self.prefix}{key}.")

    def tables(self, key: str, keys: str) -> list[Table]:
        """An array of tables, which may be left out."""
        listed = self.array(key) if key in self else Table({}, self.source)
        return [listed.table(position, keys) for position in listed.values]

    def array(self, key: str) -> Table:
        items = {f"[{position}]": item for position, item in enumerate(self.get(key, list))}
        return Table(items, self.source, self.prefix + key)

    def integer(self, key: str, low: int, high: int, default: int | None = None) -> int:
        return self._within(key, self.get(key, int, default), low, high)

    def number(self, key: str, low: float, high: float) -> float:
        return self._within(key, self.get(key, float), low, high)

    def rate(self, key: str = "rate") -> float:
        return self.number(key, 0.01, 65536)

    def power_of_two(self, key: str, low: int, high: int, default: int | None = None) -> int:
        value = self.integer(key, low, high, default)
        if value.bit_count() != 1:
            self.fail(key, f"must be a power of two, not {value}")
        return value

    def word(self, key: str, pattern: str, meaning: str) -> str:
        value = self.get(key, str)
        if not re.fullmatch(pattern, value, re.ASCII):
            self.fail(key, f"must be {meaning}, not {show(value)}")
        return value

    def choice(self, key: str, known: Collection[str], default: str | None = None) -> str:
        value = self.get(key, str, default)
        if value not in known:
            self.fail(key, f"cannot be {show(value)}; {suggestion(value, known)}")
        return value

    def choices(self, key: str, known: Collection[str]) -> tuple[str, ...]:
        listed = self.array(key)
        return tuple(listed.choice(position, known) for position in listed.values)

    def _within(self, key: str, value: _N, low: float, high: float) -> _N:
        if not low <= value <= high:
            self.fail(key, f"must be from {low:,} to {high:,}, not {show(value)}")
        return value
