"""`kachel check`: the faults in some sources, in the form that editors parse."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kachel.cli.application import app, examples
from kachel.dsl.definition import Definition, Instance
from kachel.errors import CompileError

if TYPE_CHECKING:
    from kachel.dsl.module import Module

_PLACE = re.compile(r".*?:\d+:\d+: ")


@app.command(epilog=examples("check linear.tile", "check kernels/*.tile"))
def check(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="The .tile files.")],
) -> None:
    """Report the faults in some sources, without compiling them.

    Each starts with FILE:LINE:COLUMN: error: MESSAGE. Every op is checked, with every choice of
    each type variable, without each optional input, and with up to two axes for each *B.
    """
    # A fault in an imported file, or in a def, is met by all that use it.
    found = {line.partition("\n")[0]: line for path in files for line in _diagnostics(path)}
    if found:
        print(*found.values(), sep="\n", file=sys.stderr)
        raise typer.Exit(1)


def _diagnostics(path: Path) -> Iterator[str]:
    from kachel.dsl.module import load_module

    try:
        module = load_module(path)
    except (CompileError, OSError) as error:
        yield _diagnostic(path, getattr(error, "strerror", None) or str(error))
        return
    for name in module.op_names:
        if fault := _first_fault(module, name):
            yield _diagnostic(path, fault)


def _first_fault(module: "Module", name: str) -> str | None:
    note = ""
    try:
        definition = module.op(name)
        for change, instance in _other_instances(definition):
            note = f"\n  with {change}"
            definition.equations(instance)
    except CompileError as error:
        return f"{error}{note}"
    return None


def _other_instances(definition: Definition) -> Iterator[tuple[str, Instance]]:
    """Each differs from the first in one respect, which the text names."""
    for variable, choices in definition.type_choices.items():
        for type in choices[1:]:
            yield f"{variable} = {type}", definition.instance({variable: type})
    for pack in definition.packs:
        for rank in (0, 2):
            yield f"{rank} axes for *{pack}", definition.instance(ranks={pack: rank})
    for name, default in definition.defaults.items():
        if default is None:
            yield f"{name} = None", definition.instance(absent=[name])


def _diagnostic(path: Path, text: str) -> str:
    """A fault of the whole file is put at its start."""
    if place := _PLACE.match(text):
        return f"{place[0]}error: {text[place.end() :]}"
    return f"{path}:1:1: error: {text}"
