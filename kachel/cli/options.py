"""The options that several commands share, and reading their NAME=VALUE texts."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from kachel.ir.types import ML_DTYPES, Type

Pairs = list[str] | None
Size = int | tuple[int, ...]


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
Sizes = Annotated[
    Pairs, _pairs("--size", "NAME=N", "A size, as in M=512, or those of a *B: B=4,5.")
]
Settings = Annotated[
    Pairs,
    _pairs(
        "--set",
        "NAME=VALUE",
        "An attribute or a scalar, as in stride=2. bias=none leaves out an input.",
    ),
]
Types = Annotated[Pairs, _pairs("--type", "NAME=TYPE", "A type variable, such as T=f16.")]
Inputs = Annotated[Pairs, _pairs("--input", "NAME=FILE", "Read an input from a .npy file.")]
Outputs = Annotated[
    Pairs, _pairs("--output", "NAME=FILE", "Write an output or an inout to a .npy file.")
]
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


def read_size(name: str, text: str) -> Size:
    """A number, or for the axes of a `*B`, a list such as `4,5` or `none`."""
    if text.lower() == "none":
        return ()
    parts = text.split(",")
    if not all(part.isdecimal() and len(part) < 19 for part in parts):
        raise ValueError(f"--size {name} takes a whole number of up to 18 digits, not {text!r}")
    return tuple(map(int, parts)) if len(parts) > 1 else int(text)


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


def as_saved(array: Any) -> Any:
    """With opaque bytes for the types that `.npy` has no name for."""
    array = np.asarray(array)
    return array.view(f"V{array.itemsize}") if array.dtype.name in ML_DTYPES.values() else array


def as_declared(array: Any, type: Type) -> Any:
    """The inverse of `as_saved`. Any other array stays as it is."""
    is_opaque = type in ML_DTYPES and array.dtype == f"V{type.bytes}"
    return array.view(type.dtype) if is_opaque else array
