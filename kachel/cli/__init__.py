"""The `kachel` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from kachel.cli import check, commands, export, grad, tune
from kachel.cli.application import app
from kachel.errors import CompileError, InternalError
from kachel.runtime.gpu.loader import GpuError

COMMAND_MODULES = (commands, tune, export, check, grad)
"""Importing one registers its commands."""

_BAD_INPUT = (
    TypeError,
    ValueError,
    IndexError,
    ZeroDivisionError,
    AssertionError,
    OSError,
    MemoryError,
    GpuError,
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. An error is one message, with no traceback."""
    try:
        app(arguments, prog_name="kachel")
    except (CompileError, InternalError, *_BAD_INPUT) as error:
        prefix = "" if isinstance(error, CompileError) else "error: "
        message = prefix + (str(error) or type(error).__name__)
        print(message, *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(1)
