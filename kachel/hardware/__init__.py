"""Descriptions of the machines that ops are planned for. Imports no MLIR."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

from kachel.hardware.description import (
    Cube,
    Gpu,
    Hardware,
    HardwareError,
    Holds,
    Isa,
    Level,
    Loader,
    VectorUnit,
)
from kachel.hardware.detect import detect_host
from kachel.hardware.reader import read_table, read_toml
from kachel.hardware.table import suggestion

__all__ = [
    "Cube",
    "Gpu",
    "Hardware",
    "HardwareError",
    "Holds",
    "Isa",
    "Level",
    "Loader",
    "VectorUnit",
    "builtin_names",
    "for_host",
    "host",
    "load",
]

_BUILTIN = Path(__file__).with_name("builtin")


@cache
def host() -> Hardware:
    """This machine, as it was when first asked about."""
    return read_table(detect_host().to_dict(), "host", host)


@cache
def builtin_names() -> tuple[str, ...]:
    return ("host", *sorted(path.stem for path in _BUILTIN.glob("*.toml")))


def load(hardware: str | os.PathLike[str] | Hardware) -> Hardware:
    """The validated description for a built-in name, a TOML file, a CANN `.ini` or a `Hardware`."""
    if isinstance(hardware, Hardware):
        checked = read_table(hardware.to_dict(), f"hardware {hardware.name!r}", host)
        return replace(checked, chooser=hardware.chooser)
    if not isinstance(hardware, str | os.PathLike):
        kind = type(hardware).__name__
        raise TypeError(f"hardware must be a name, a path or a Hardware, not {kind}")
    if hardware == "host":
        return host()
    if hardware in builtin_names():
        return _read(_BUILTIN / f"{hardware}.toml")
    if not os.path.exists(hardware):  # noqa: PTH110 - Path.exists raises on an overlong name.
        name = os.fspath(hardware)
        hint = suggestion(name, builtin_names())
        raise HardwareError(f"{name!r} is neither a file nor a built-in description; {hint}")
    return _read(Path(hardware))


def _read(path: Path) -> Hardware:
    if path.suffix.lower() != ".ini":
        return read_table(read_toml(path), str(path), host)
    from kachel.hardware.cann import read_platform

    return read_table(read_platform(path, read_toml(_BUILTIN / "ascend910b.toml")), str(path), host)


def for_host(hardware: Hardware) -> Hardware:
    """What is really compiled: `hardware`, with the host's instructions if the host lacks its own.

    Features alone select instructions, and each description lists all that its features imply.
    """
    wanted, present = hardware.isa, host().isa
    is_present = wanted.arch == present.arch and set(wanted.features) <= set(present.features)
    return hardware if is_present or hardware.gpu else replace(hardware, isa=present)
