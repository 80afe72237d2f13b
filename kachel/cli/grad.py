"""`kachel grad`: the source of an op's backward op."""

from pathlib import Path
from typing import Annotated

import typer

from kachel import ops
from kachel.cli.application import app, examples
from kachel.cli.jobs import op_in_file
from kachel.cli.options import OpName
from kachel.ops.catalog import ENTRIES
from kachel.runtime import load


@app.command(
    epilog=examples("grad linear.tile", "grad ops.tile:scan u dt > back.tile", "grad conv2d")
)
def grad(
    op: OpName,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="The inputs. By default, every float input."),
    ] = None,
    saved: Annotated[
        list[str] | None,
        typer.Option(metavar="OUTPUT", help="An output that it takes, and need not recompute."),
    ] = None,
) -> None:
    """Print the op that computes an op's gradients."""
    library = Path(ops.__file__).with_suffix(".tile")
    forward = load(library, op) if op in ENTRIES else op_in_file(op, "host")
    print(forward.grad(*names or (), saved=saved or ()).source, end="")
