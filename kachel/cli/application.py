"""The application that every command registers with, and what the commands share."""

from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from kachel.cli.jobs import Job


def examples(*lines: str) -> str:
    """The end of a command's help."""
    return "\n".join(["\b", "Examples:", *(f"  kachel {line}" for line in lines)])


app = typer.Typer(
    help="Compile, run and inspect tensor operators written in Kachel's tiling language.",
    epilog=examples(
        "run conv2d",
        "run linear.tile --size M=512 --size K=256 --size N=1024",
        "dump linear.tile --stage vector",
        "plan conv2d --hardware avx2 --json",
    ),
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def read_job(op: str, hardware: str, *pairs: list[str] | None, runs: bool) -> "Job":
    """The pairs are those of `--size`, `--set`, `--type` and `--input`, in that order."""
    from kachel.cli.jobs import Choices, job_for

    return job_for(op, hardware, Choices.read(*pairs), runs=runs)
