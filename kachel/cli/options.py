"""The options that several commands share, and reading their NAME=VALUE texts."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from kachel.ir.types import Type

Pairs = list[str] | None


def _pairs(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{help} May be repeated.", show_default=False)


OpName = Annotated[
    str,
    typer.Argument(
        metavar="OP",
        help="A .tile file, FILE.tile:NAME, or a library operator such as conv2d.",
        show_default=False,
    ),
]
Sizes = Annotated[Pairs, _pairs("--size", "NAME=N", "A size, such as M=512.")]
Settings = Annotated[Pairs, _pairs("--set", "NAME=VALUE", "An attribute, such as stride=2.")]
Types = Annotated[Pairs, _pairs("--type", "NAME=TYPE", "A type variable, such as T=f16.")]
Inputs = Annotated[Pairs, _pairs("--input", "NAME=FILE", "Read an input from a .npy file.")]
Outputs = Annotated[Pairs, _pairs("--output", "NAME=FILE", "Write an output to a .npy file.")]
Ranges = Annotated[
    Pairs, _pairs("--range", "NAME=LOW:HIGH", "The values that a dynamic size can take.")
]
HardwareName = Annotated[
    str, typer.Option(metavar="NAME", help="A built-in description, a TOML file or a CANN .ini.")
]
Threads = Annotated[
    int | None, typer.Option(metavar="N", help="The number of threads. By default, every core.")
]
Check = Annotated[bool, typer.Option(help="Compare the result with NumPy's.")]

_WORDS = {"true": True, "false": False, "none": None}


def split_pairs(flag: str, texts: Pairs) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        name, _, value = text.partition("=")
        if not (name and value):
            raise ValueError(f"{flag} takes NAME=VALUE, not {text!r}")
        if name in pairs:
            raise ValueError(f"{flag} gives {name} twice")
        pairs[name] = value
    return pairs


def require_known(flag: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            choices = f"the names are {', '.join(known)}" if known else "this op takes none"
            raise ValueError(f"{flag} {name}: unknown name; {choices}")


def read_size(name: str, text: str) -> int:
    if not (text.isdecimal() and len(text) < 19):
        raise ValueError(f"--size {name} takes a whole number of up to 18 digits, not {text!r}")
    return int(text)


def read_value(text: str) -> Any:
    """A number, a truth value, None, or a tuple such as `1,2`. Anything else stays text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    with suppress(ValueError):
        return float(text)
    return text


def read_array(name: str, path: str) -> Any:
    with Path(path).open("rb") as file:
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"--input {name}: {path} is not a .npy array: {error}") from None
    # The format has no name for bf16: NumPy writes it as two opaque bytes.
    return array.view(Type.BF16.dtype) if array.dtype == "V2" else array
