"""Reads and validates descriptions. The ranges keep LLVM alive and the planner's search short."""

from __future__ import annotations

import difflib
import re
import reprlib
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from kachel.hardware.architectures import ARCHITECTURES
from kachel.hardware.description import FORMAT, Hardware, HardwareError, Isa, Level, VectorUnit

MAX_FILE_BYTES = 1 << 14
MAX_CORES = 1024
MAX_LEVELS = 8
MIN_CAPACITY = 256

_T = TypeVar("_T")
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


def read_file(path: Path) -> Hardware:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise HardwareError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise HardwareError(f"{path}: a description is limited to {MAX_FILE_BYTES:,} bytes")
    try:
        table = tomllib.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        raise HardwareError(f"{path}: not TOML in UTF-8: {error}") from None
    except RecursionError:
        raise HardwareError(f"{path}: nested too deeply") from None
    return read_table(table, str(path))


def read_table(values: dict[str, Any], source: str) -> Hardware:
    top = _Table(values, source)
    if (version := top.get("format", int)) != FORMAT:  # First, as other formats have other keys.
        top.fail("format", f"is {_show(version)}, and this version of Kachel reads {FORMAT}")
    top.allow("format name ghz isa cores levels memory")
    core = top.table("cores", "vector").table(
        "vector", "count bytes registers fma_units fma_latency loads"
    )
    return Hardware(
        name=top.word("name", r"\w[\w .+-]{0,63}", "1 to 64 letters, digits, spaces or _.+-"),
        cores=core.integer("count", 1, MAX_CORES),
        ghz=top.number("ghz", 0.01, 100),
        isa=_isa(top.table("isa", "arch cpu features")),
        vector=VectorUnit(
            bytes=core.power_of_two("bytes", 8, 256),
            registers=core.integer("registers", 8, 64),
            fma_units=core.integer("fma_units", 1, 8),
            fma_latency=core.integer("fma_latency", 1, 16),
            loads=core.integer("loads", 1, 8),
        ),
        levels=_levels(top),
        memory_rate=top.table("memory", "rate").rate(),
    )


def _isa(table: _Table) -> Isa:
    arch = table.choice("arch", ARCHITECTURES)
    known = ARCHITECTURES[arch]
    listed = table.array("features")
    features = known.closure(listed.choice(key, known.features) for key in listed.values)
    return Isa(arch, table.choice("cpu", known.cpus, "generic"), features)


def _levels(top: _Table) -> tuple[Level, ...]:
    listed = top.array("levels")
    if not 1 <= len(listed.values) <= MAX_LEVELS:
        top.fail("levels", f"must have 1 to {MAX_LEVELS} entries, not {len(listed.values)}")
    levels: dict[str, Level] = {}
    for key in listed.values:
        table = listed.table(key, "name capacity reserved alignment rate shared")
        name = table.word("name", r"[A-Za-z]\w{0,15}", "a name of 1 to 16 characters, like L1")
        if name in levels:
            table.fail("name", f"repeats {name!r}")
        capacity = table.integer("capacity", MIN_CAPACITY, 1 << 40)
        reserved = table.integer("reserved", 0, capacity - MIN_CAPACITY, 0)
        alignment = table.power_of_two("alignment", 1, min(4096, capacity - reserved), 64)
        shared = table.get("shared", bool, default=False)
        levels[name] = Level(name, capacity, reserved, alignment, table.rate(), shared)
    return tuple(levels.values())


def _show(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 64:  # Python refuses to print the longest.
        return f"an integer of {value.bit_length()} bits"
    return _KINDS[type(value)] if type(value) in (list, dict) else reprlib.repr(value)


@dataclass(frozen=True)
class _Table:
    """Part of a file. Each method reads one key, or fails naming it."""

    values: dict[str, Any]
    source: str
    prefix: str = ""

    def fail(self, key: str, problem: str) -> NoReturn:
        raise HardwareError(f"{self.source}: {self.prefix}{key} {problem}")

    def allow(self, keys: str) -> _Table:
        for key in self.values:
            if key not in keys.split():
                self.fail(key, f"is not a known key; {suggestion(key, keys.split())}")
        return self

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value: Any = self.values.get(key, default)
        if value is None:
            self.fail(key, "is missing")
        if type(value) is not kind and (type(value), kind) != (int, float):
            self.fail(key, f"must be {_KINDS[kind]}, not {_show(value)}")
        result: _T = value
        return result

    def table(self, key: str, keys: str) -> _Table:
        return _Table(self.get(key, dict), self.source, f"{self.prefix}{key}.").allow(keys)

    def array(self, key: str) -> _Table:
        items = {f"[{position}]": item for position, item in enumerate(self.get(key, list))}
        return _Table(items, self.source, self.prefix + key)

    def integer(self, key: str, low: int, high: int, default: int | None = None) -> int:
        value = self.get(key, int, default)
        self._within(key, value, low, high)
        return value

    def number(self, key: str, low: float, high: float) -> float:
        value = self.get(key, float)
        self._within(key, value, low, high)
        return value

    def rate(self) -> float:
        return self.number("rate", 0.01, 65536)

    def power_of_two(self, key: str, low: int, high: int, default: int | None = None) -> int:
        value = self.integer(key, low, high, default)
        if value.bit_count() != 1:
            self.fail(key, f"must be a power of two, not {value}")
        return value

    def word(self, key: str, pattern: str, meaning: str) -> str:
        value = self.get(key, str)
        if not re.fullmatch(pattern, value, re.ASCII):
            self.fail(key, f"must be {meaning}, not {_show(value)}")
        return value

    def choice(self, key: str, known: Collection[str], default: str | None = None) -> str:
        value = self.get(key, str, default)
        if value not in known:
            self.fail(key, f"cannot be {_show(value)}; {suggestion(value, known)}")
        return value

    def _within(self, key: str, value: float, low: float, high: float) -> None:
        if not low <= value <= high:
            self.fail(key, f"must be from {low:,} to {high:,}, not {_show(value)}")
