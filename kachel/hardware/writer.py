"""Saves tuning records to a description's file, keeping its comments and layout."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AbstractTable, Array, Whitespace

from kachel.hardware import Hardware, load
from kachel.hardware.description import toml_of

_BYTE_ORDER_MARK = "\ufeff"


def merged_with_file(hardware: Hardware, path: Path) -> Hardware:
    """Add the records that a file has. One for another machine is refused, not overwritten."""
    if path.suffix.lower() == ".ini" or not path.parent.is_dir():
        raise ValueError(f"{path} must be a TOML file in a folder that exists")
    if not path.exists():
        return hardware
    saved = load(path)
    if replace(saved, tuned=()) != replace(hardware, tuned=()):
        raise ValueError(
            f"{path} describes another machine than {hardware.name}: name another file"
        )
    if not os.access(path, os.W_OK):
        raise ValueError(f"{path} is read-only: name another file")
    return saved.with_records(*hardware.tuned)


def save(hardware: Hardware, path: str | os.PathLike[str]) -> None:
    """Write a description as TOML. In a file that exists, only the changed records are edited."""
    target = Path(path).resolve()
    merged = merged_with_file(hardware, target)
    with tempfile.TemporaryDirectory(prefix=".kachel-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        if target.exists():
            draft.write_bytes(_edited(target, merged).encode())
            shutil.copymode(target, draft)
        else:
            draft.write_text(f"{merged}\n", encoding="utf-8")
        load(draft)  # It may have grown too long to be read again.
        draft.replace(target)


def _edited(path: Path, hardware: Hardware) -> str:
    """The text of the file, with the records of `hardware`."""
    text, saved = path.read_bytes().decode(), load(path).tuned
    body = text.removeprefix(_BYTE_ORDER_MARK).replace("\r\n", "\n")
    document = tomlkit.parse(body)
    tables: Any = document.get("tuned")
    added = []
    for record in hardware.tuned:
        places = [at for at, old in enumerate(saved) if record.replaces(old)]
        if not places:
            added.append(record)
        for at in places if record not in saved else ():
            _update(tables[at], record.to_dict())
            body = document.as_string()
    # New records go at the end of the text, in the layout of a new file.
    for record in added:
        if isinstance(tables, Array):
            tables.append(_inline(record.to_dict()))
            body = document.as_string()
        else:
            body = body.removesuffix("\n") + f"\n\n{toml_of({'tuned': [record.to_dict()]})}\n"
    newline = "\r\n" if "\r\n" in text else "\n"
    return _BYTE_ORDER_MARK * text.startswith(_BYTE_ORDER_MARK) + body.replace("\n", newline)


def _update(table: Any, values: dict[str, Any]) -> None:
    """Give a tomlkit table these values, touching only the keys that differ."""
    for key in [key for key in table if key not in values]:
        comments = list(_comments(table.item(key)))
        del table[key]
        _add_comments(table, comments)
    for key, value in values.items():
        if key not in table:
            if value:  # An empty table or array may be left out.
                table[key] = _inline(value)
        elif isinstance(value, dict):
            _update(table[key], value)
        elif isinstance(value, list):
            _update_array(table, key, value)
        elif table[key] != value:
            table[key] = value


def _update_array(table: Any, key: str, values: list[dict[str, Any]]) -> None:
    array = table[key]
    for old, new in zip(array, values, strict=False):
        _update(old, new)
    for new in values[len(array) :]:
        fields = {name: _inline(value) for name, value in new.items()}
        array.append(_inline(new) if isinstance(array, Array) else fields)
    comments = [line for old in array[len(values) :] for line in _comments(old)]
    while len(array) > len(values):
        del array[-1]
    _add_comments(table, comments)


def _inline(value: Any) -> Any:
    """The value with its tables written on one line."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _inline(item) for key, item in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    return value


def _comments(item: Any) -> Iterator[str]:
    """The comments in and after a tomlkit item."""
    if not isinstance(item, Whitespace) and item.trivia.comment:
        yield item.trivia.comment
    if isinstance(item, AbstractTable):
        for _, inner in item.value.body:
            yield from _comments(inner)


def _add_comments(table: Any, comments: list[str]) -> None:
    for comment in comments:
        table.add(tomlkit.comment(comment.removeprefix("#").strip()))
