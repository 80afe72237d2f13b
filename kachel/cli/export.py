"""`kachel export`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from kachel.cli.application import JobOptions, job_command
from kachel.cli.jobs import Job, job_for
from kachel.cli.options import Ranges, split_pairs
from kachel.files import write_files
from kachel.ops.catalog import ENTRIES


@job_command(
    "export linear.tile --size M=512 --size K=256 --size N=1024",
    "export conv2d --size C=128 --range N=1:8 --hardware avx2 --to build",
    "export deform_conv2d --hardware h100 --to build",
)
def export(
    options: JobOptions,
    to: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write the files.")] = Path(),
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Of the function. By default, kachel_OP."),
    ] = None,
    ranges: Ranges = None,
) -> None:
    """Write an op as an object file and a C header that need no Python.

    For a GPU, write its PTX, a launch description and a loader that needs no MLIR.
    """
    from kachel.runtime.export import export
    from kachel.runtime.export.parameters import c_name, require_symbol

    limits = {key: _read_range(key, text) for key, text in split_pairs("--range", ranges).items()}
    choices = options.choices()
    row_major = {key: np.asarray(array, order="C") for key, array in choices.inputs.items()}
    is_library = options.op in ENTRIES
    job = job_for(options.op, options.hardware, replace(choices, inputs=row_major), runs=is_library)
    symbol = f"kachel_{c_name(job.name)}" if name is None else name
    if job.is_for_gpu:
        from kachel.runtime.export import gpu as for_gpu

        if limits:
            raise ValueError("--range is not for a GPU: give sizes of the magnitude that you need")
        require_symbol(symbol)
        paths = for_gpu.save(for_gpu.export(job.op, job.args, job.kwargs), to, symbol, job.files)
        print(job.title, "", *paths, sep="\n")
        return
    shapes = dict(_public_shapes(job)) if is_library else {}
    exported = export(job.op, job.args, job.kwargs, symbol, limits, shapes)
    to.mkdir(parents=True, exist_ok=True)
    header, code = to / f"{symbol}.h", to / f"{symbol}.o"
    write_files([(header, exported.header.encode()), (code, exported.object)], job.files)
    variants = f"{exported.variants} variant{'s' * (exported.variants > 1)}"
    print(f"{job.title}\n\n{header}\n{code}, with {variants}")


def _read_range(name: str, text: str) -> tuple[int, int]:
    low, _, high = text.partition(":")
    try:
        return int(low), int(high)
    except ValueError:
        raise ValueError(f"--range {name} takes LOW:HIGH, such as 1:999, not {text!r}") from None


def _public_shapes(job: Job) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The shapes that a library operator's caller sees, as its kernel gets reshaped views."""
    definition = job.op.definition
    for name, view in zip(definition.input_names, job.args, strict=False):
        for array in job.inputs.values():
            if np.may_share_memory(view, array):
                yield name, array.shape
    if len(definition.output_names) == len(job.output_names):
        for name, result in zip(definition.output_names, job.results().values(), strict=True):
            yield name, result.shape
