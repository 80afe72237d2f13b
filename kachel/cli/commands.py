"""`kachel run`, `dump`, `plan`, `bench` and `hardware`."""

import json
import math
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

import kachel
from kachel.cli.application import JobOptions, app, examples, job_command
from kachel.cli.jobs import Job
from kachel.cli.options import Check, Outputs, Threads, as_saved, require_known, split_pairs
from kachel.errors import NoTilingFunctionError
from kachel.files import npy_bytes, write_files
from kachel.hardware import builtin_names, load
from kachel.plan.header import comment
from kachel.plan.words import duration
from kachel.runtime.timing import show_rate, time_calls

_RUN_SECONDS = 0.25
_IR_STAGES = ("tile", "linalg", "vector", "llvm")


@job_command(
    "run conv2d --size C=128 --set stride=2 --type T=f16",
    "run ops.tile:linear --size M=512 --threads 1",
    "run linear.tile --input x=x.npy --output y=y.npy",
)
def run(
    options: JobOptions,
    outputs: Outputs = None,
    threads: Threads = None,
    check: Check = True,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Run a GPU's kernels on the CPU, and time nothing.")
    ] = False,
    tiling: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Use the bytes of a struct from its tiling function."),
    ] = None,
) -> None:
    """Run an op, check it against NumPy and time it.

    It prints the plan, the error and the speed. Inputs that are not given are made up.
    """
    if threads is not None:
        kachel.set_num_threads(threads)
    job = options.job(runs=True)
    if tiling:
        job = replace(job.with_tiling(tiling.read_bytes()), files=(*job.files, tiling))
    paths = split_pairs("--output", outputs)
    require_known("--output", paths, job.output_names)
    if simulate and not job.is_for_gpu:
        raise ValueError("--simulate needs a GPU in --hardware")
    plan = job.op.plan(*job.args, **job.kwargs)
    print(job.title, plan, sep="\n\n", end="\n\n", flush=True)
    with kachel.simulate_gpu() if simulate else nullcontext():
        results = job.results()
    files = [(Path(path), npy_bytes(as_saved(results[name]))) for name, path in paths.items()]
    write_files(files, job.files)
    if check:
        _print_error(job, results)
    if simulate:
        return
    median = job.measure(_RUN_SECONDS).median
    count = kachel.get_num_threads() if plan.cores.used > 1 else 1
    where = "with its copies" if plan.launches else f"on {count} thread{'s' * (count > 1)}"
    print(f"time: {duration(median)} {where}, {show_rate(job.flops or plan.flops, median)} GFLOP/s")


def _print_error(job: Job, results: dict[str, object]) -> None:
    error = job.check(list(results.values()))
    print(f"error against NumPy: {error:.2g} of the largest output", flush=True)


@job_command(
    "dump linear.tile --stage tile",
    "dump conv2d --stage asm --hardware neon",
    "dump linear.tile --to passes",
)
def dump(
    options: JobOptions,
    stage: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="source, tile, linalg (the default), vector, llvm or asm."
        ),
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write every pass to a file of its own instead."),
    ] = None,
) -> None:
    """Show an op's code, at one stage or after every pass."""
    if to is not None and stage is not None:
        raise ValueError("--to writes every stage: leave out --stage")
    job = options.job(runs=False)
    if to is None:
        print(job.op.ir(*job.args, stage=stage or "linalg", **job.kwargs).rstrip("\n"))
        return
    files = [(f"{name}.mlir", text) for name, text in job.op.passes(*job.args, **job.kwargs)]
    suffix = job.op._lower(job.args, job.kwargs).target.assembly_suffix
    files.append((f"asm.{suffix}", job.op.ir(*job.args, stage="asm", **job.kwargs)))
    to.mkdir(parents=True, exist_ok=True)
    numbered = [(to / f"{n:02}-{name}", text.encode()) for n, (name, text) in enumerate(files)]
    write_files(numbered, job.files)
    print(*(path for path, _ in numbered), sep="\n")


@job_command(
    "plan conv2d",
    "plan linear.tile --hardware avx2 --json",
    "plan conv2d --hardware ascend910b --html plan.html",
    "plan linear.tile --hardware Ascend910B1.ini --header tiling.h",
)
def plan(
    options: JobOptions,
    file: Annotated[
        Path | None,
        typer.Argument(metavar="[FILE]", help="Write the JSON or the header here instead."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
    as_header: Annotated[
        bool, typer.Option("--header", help="Print the tiling data, and its function, in C.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw it on a self-contained page.")
    ] = None,
) -> None:
    """Print an op's tiles, buffers and partition across the cores."""
    if as_json and as_header:
        raise ValueError("give --json or --header, not both")
    if file and not (as_json or as_header):
        raise ValueError(f"unexpected argument {file}: a FILE goes with --json or --header")
    job = options.job(runs=False)
    chosen = cache(lambda: job.op.plan(*job.args, **job.kwargs))
    files = []
    if html:
        stages = {name: job.op.ir(*job.args, stage=name, **job.kwargs) for name in _IR_STAGES}
        page = chosen().to_html(job.op.definition.where.source.text, stages)
        files.append((html, page.encode()))
    if as_header:
        try:
            text = job.tiling_function().header
        except NoTilingFunctionError as reason:
            text = chosen().to_header() + comment(f"There is no function: {reason}.") + "\n"
    elif as_json:
        text = json.dumps(chosen().to_dict(), indent=2) + "\n"
    else:
        text = f"{job.title}\n\n{chosen()}\n"
    if file:
        files.append((file, text.encode()))
    write_files(files, job.files)
    if not file:
        print(text, end="")


@job_command("bench conv2d --size N=8", "bench linear.tile --threads 2 --seconds 5")
def bench(
    options: JobOptions,
    seconds: Annotated[
        float, typer.Option(metavar="S", help="How long to time each number of threads.")
    ] = 1.0,
    threads: Annotated[
        int | None, typer.Option(metavar="N", help="Time this number of threads alone.")
    ] = None,
    check: Check = True,
) -> None:
    """Time an op's compilation, and its calls by thread count."""
    if not 0 <= seconds < math.inf:
        raise ValueError(f"--seconds must be finite and not negative, not {seconds}")
    if threads is not None:
        kachel.set_num_threads(threads)
    most = kachel.get_num_threads()
    counts = [threads] if threads else [*(2**n for n in range((most - 1).bit_length())), most]
    job = options.job(runs=True)
    counts = counts[-1:] if job.is_for_gpu else counts
    print(job.title, end="\n\n", flush=True)
    print(f"first call, compiling or from the cache: {duration(time_calls(job.results))}")
    results = job.results()
    if check:
        _print_error(job, results)
    flops = job.flops or job.op.plan(*job.args, **job.kwargs).flops
    moved = job.input_bytes + sum(result.nbytes for result in results.values())
    row = "{:>7} {:>10} {:>10} {:>9} {:>9} {:>8}".format
    print("\n" + row("threads", "median", "best", "calls", "GFLOP/s", "GB/s"))
    for count in counts:
        kachel.set_num_threads(count)
        timing = job.measure(seconds)
        times = duration(timing.median), duration(timing.best)
        rates = show_rate(flops, timing.median), show_rate(moved, timing.median)
        print(row(count, *times, timing.calls, *rates), flush=True)


@app.command(epilog=examples("hardware", "hardware avx2", "hardware Ascend910B1.ini"))
def hardware(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]", help="A built-in description, a TOML file or a CANN .ini."
        ),
    ] = None,
) -> None:
    """Print a hardware description. With no name, print the host's and list the others."""
    print(str(load("host" if name is None else name)).rstrip("\n"))
    if name is None:
        print(f"\n# Built-in descriptions: {', '.join(builtin_names())}")
