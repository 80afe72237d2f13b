"""`kachel tune`."""

from pathlib import Path
from typing import Annotated

import typer

import kachel
from kachel.cli.application import JobOptions, job_command
from kachel.cli.options import Threads
from kachel.hardware.writer import merged_with_file


@job_command(
    "tune linear.tile --size M=512 --seconds 60",
    "tune conv2d --size C=128 --to machine.toml",
    "run conv2d --size C=128 --hardware machine.toml",
)
def tune(
    options: JobOptions,
    to: Annotated[
        Path, typer.Option(metavar="FILE", help="The description to write, or to add to.")
    ] = Path("tuned.toml"),
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to go on trying.")] = 20,
    threads: Threads = None,
) -> None:
    """Time the planner's best candidates, and save the fastest.

    Each is checked against NumPy. Give the file to --hardware, or to hardware=, to use it.
    """
    if threads is not None:
        kachel.set_num_threads(threads)
    job = options.job(runs=True)
    start = job.op.on(merged_with_file(job.op.hardware, to.resolve()))
    print(job.title, end="\n\n", flush=True)
    job.results()
    tuning = start.tune(*job.args, seconds=seconds, **job.kwargs)
    tuning.save(to)
    plan = start.on(tuning.hardware).plan(*job.args, **job.kwargs)
    print(plan, tuning, f"To use it, add: --hardware {to}", sep="\n\n")
