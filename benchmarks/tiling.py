"""The library's tiling functions for Ascend chips, compiled and called on random shapes.

python -m benchmarks.tiling [OPERATOR...] [--shapes N] [--compare N] [--run N] [--hardware NAME]

Every answer is validated, and every refusal is put to the Python planner. The first answers are
also compared with the plan that Python makes for that shape alone, and small ones run on the host.
"""

from __future__ import annotations

import argparse
import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import geometric_mean, median

import numpy as np

from kachel import CompileError
from kachel.cli.jobs import Choices, Job, job_for
from kachel.dsl.sizes import check, shape_of
from kachel.ir.program import Call
from kachel.lowering.pipeline import Lowering
from kachel.runtime.jit.code import compiles
from kachel.runtime.specialise import ArraySpec, spec_of, variant_of
from kachel.runtime.tiling import TilingFunction

Values = dict[str, int]
Draw = Callable[[int], int]
"""A random size up to a limit."""

_CALLER = """
#include <time.h>
#include "tiling.h"
int call(const int64_t *v, NAME_tiling_data *out) { return NAME_tiling_for(ARGUMENTS, out); }
/* The nanoseconds of one call. No call can be left out, as it is made through a volatile. */
int64_t timed(const int64_t *v, NAME_tiling_data *out) {
    int (*volatile function)(const int64_t *, NAME_tiling_data *) = call;
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    function(v, out);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) * 1000000000 + end.tv_nsec - start.tv_nsec;
}
"""


class CompiledFunction:
    """A tiling function, compiled with `cc` and these flags."""

    def __init__(self, function: TilingFunction, name: str, *flags: str) -> None:
        self.parameters, self.struct = function.parameters, function.struct
        arguments = ", ".join(f"v[{at}]" for at in range(len(self.parameters)))
        strict = [
            "-std=c99",
            "-pedantic",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-D_POSIX_C_SOURCE=199309L",
        ]
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "tiling.h").write_text(function.header, "utf-8")
            source = _CALLER.replace("ARGUMENTS", arguments).replace("NAME", name)
            command = [
                "cc",
                *strict,
                *flags,
                "-I.",
                "-shared",
                "-fPIC",
                "-xc",
                "-",
                "-o",
                "tiling.so",
            ]
            subprocess.run(command, input=source, text=True, cwd=folder, check=True)
            self._library = ctypes.CDLL(f"{folder}/tiling.so")

    def __call__(self, values: Mapping[str, int]) -> tuple[int, ctypes.Structure]:
        return self._call(self._library.call, values)

    def microseconds(self, values: Mapping[str, int]) -> float:
        return self._call(self._library.timed, values)[0] / 1000

    def _call(
        self, function: Callable[..., int], values: Mapping[str, int]
    ) -> tuple[int, ctypes.Structure]:
        numbers = (ctypes.c_int64 * len(self.parameters))(*map(values.__getitem__, self.parameters))
        return function(numbers, ctypes.byref(data := self.struct())), data


def _conv(draw: Draw) -> Values:
    width = draw(512)
    width += -width % 16 * (width % 3 == 0)
    return {"N": draw(64), "C": draw(2048), "O": draw(2048), "H": draw(512), "W": width}


def _deform(draw: Draw) -> Values:
    sizes = {"N": draw(16), "C": draw(2048), "O": draw(1024), "H": draw(256), "W": draw(256)}
    return sizes | {"CG": sizes["C"], "P": sizes["H"] * sizes["W"], "OW": sizes["W"]}


def _sparse(draw: Draw) -> Values:
    points = draw(2_000_000)
    return {"N": points, "M": points, "P": points * draw(27), "C": draw(512), "O": draw(512)}


SHAPES: dict[str, Callable[[Draw], Values]] = {
    "conv2d": _conv,
    "sparse_conv3d_grad": _sparse,
    "scatter_nd": lambda draw: {"P": draw(10**7), "ROWS": draw(10**7), "C": draw(4096)},
    "gaussian_targets": lambda draw: {"N": draw(100_000), "max_objs": draw(100_000)},
    "deform_conv2d": _deform,
}


def log_uniform(random: Random) -> Draw:
    return lambda limit: round(limit ** random.random())


def example_job(name: str, chip: str, sizes: Values | None = None, **settings: object) -> Job:
    types = {"T": "f16"} if name == "conv2d" else {}
    return job_for(name, chip, Choices(sizes or {}, settings, types, {}), runs=sizes is not None)


def small_job(name: str, chip: str, draw: Draw) -> Job:
    sizes = {"N": draw(3), "C": draw(70), "O": draw(70), "H": draw(20), "W": 8 * draw(6)}
    if name == "scatter_nd":
        return example_job(name, chip, {"P": draw(5000)}, shape=(draw(50), draw(50), draw(300)))
    if name == "gaussian_targets":
        return example_job(name, chip, {"N": draw(3000)}, max_objs=draw(3000))
    if name == "sparse_conv3d_grad":
        sizes = {"N": draw(3000), "C": draw(200), "O": draw(200)}
    return example_job(name, chip, sizes)


def values_of(job: Job) -> Values:
    return {p.name: int(x) for p, x in job.op._request(job.args, job.kwargs).call.values.items()}


@compiles
def python_cycles(job: Job, values: Values) -> int | None:
    """Of the plan for these values alone, with none of them dynamic. None if it is refused."""
    example = job.op._request(job.args, job.kwargs).call
    program = replace(example.program, dynamic=())
    own = {param: values.get(param.name, value) for param, value in example.values.items()}
    try:
        check(program.requires, own)
        shapes = [shape_of(buffer, own) for buffer in program.inputs + program.outputs]
        spec, params = spec_of(Call(program, (), own, ()), (), frozenset())
        spec = spec._replace(arrays=(ArraySpec(None, ()),) * len(shapes))
        return Lowering(variant_of(program, spec), job.op.hardware).plan(params).cycles
    except (CompileError, ValueError):
        return None


def measure(name: str, chip: str, counts: Sequence[int], seed: int) -> str:
    shapes, compared, runs = counts
    job, draw = example_job(name, chip), log_uniform(Random(f"{name} {seed}"))
    function = job.tiling_function()
    compiled = CompiledFunction(function, job.op.name, "-O2")
    cases = [SHAPES[name](draw) for _ in range(shapes)]
    # A shape's time is the least of five passes over all shapes, so no call follows its like.
    times = np.min([list(map(compiled.microseconds, cases)) for _ in range(5)], axis=0)
    ratios, refusals = list[float](), 0
    for values in cases:
        status, data = compiled(values)
        if status:
            refusals += 1
            assert python_cycles(job, values) is None, f"only the function refuses {values}"
            continue
        function.validate(data)
        if len(ratios) < compared and (theirs := python_cycles(job, values)):
            ratios.append(function.plan(data).cycles / theirs)
    errors = [0.0]
    for _ in range(runs):
        small = small_job(name, chip, draw)
        tiled = small.with_tiling(compiled(values_of(small))[1])
        errors.append(tiled.check(list(tiled.results().values())))
    quality = f"{geometric_mean(ratios):.3f}, {max(ratios):.2f} ({len(ratios)})" if ratios else ""
    speed = f"{median(times):.1f}, {max(times):.1f}"
    cells = name, f"{shapes - refusals:,}", refusals, quality, speed, f"{max(errors):.1e} ({runs})"
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiling", description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", default=list(SHAPES))
    parser.add_argument("--shapes", type=int, default=10_000, metavar="N")
    parser.add_argument("--compare", type=int, default=300, metavar="N")
    parser.add_argument("--run", type=int, default=5, metavar="N")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument("--hardware", default="ascend910b", metavar="NAME")
    options = parser.parse_args()
    if unknown := [name for name in options.operators if name not in SHAPES]:
        parser.error(f"{unknown[0]} is not one of {', '.join(SHAPES)}")
    print(
        "| operator | fit | refused by both | predicted time over Python's: mean, worst (shapes) ",
        end="",
    )
    print("| µs a call: median, worst | error against NumPy (runs) |\n|---|--:|--:|--:|--:|--:|")
    for name in options.operators:
        counts = options.shapes, options.compare, options.run
        print(measure(name, options.hardware, counts, options.seed), flush=True)


if __name__ == "__main__":
    main()
