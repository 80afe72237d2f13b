"""The application that every command registers with, and what the commands share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from inspect import Signature, signature
from typing import Any

import typer

from kachel.cli.jobs import Choices, Job, job_for
from kachel.cli.options import HardwareName, Inputs, OpName, Settings, Sizes, Types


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


@dataclass(frozen=True)
class JobOptions:
    """The argument and the options that describe one call of an op."""

    op: OpName
    sizes: Sizes = None
    settings: Settings = None
    types: Types = None
    inputs: Inputs = None
    hardware: HardwareName = "host"

    def choices(self) -> Choices:
        return Choices.read(self.sizes, self.settings, self.types, self.inputs)

    def job(self, *, runs: bool) -> Job:
        return job_for(self.op, self.hardware, self.choices(), runs=runs)


def job_command(*lines: str) -> Callable[[Callable[..., None]], None]:
    """Register a command whose first parameter is a `JobOptions`. `lines` are its examples."""
    shared = signature(JobOptions).parameters

    def register(command: Callable[..., None]) -> None:
        @wraps(command, assigned=("__name__", "__doc__"))
        def run(**given: Any) -> None:
            command(JobOptions(*map(given.pop, shared)), **given)

        (op, *options), (_, *own) = shared.values(), signature(command).parameters.values()
        vars(run)["__signature__"] = Signature([op, *own, *options])  # What Typer reads.
        app.command(epilog=examples(*lines))(run)

    return register
