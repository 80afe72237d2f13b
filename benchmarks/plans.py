"""Plans for Ascend chips: the busiest core against hand-written plans, and the time to plan.

python -m benchmarks.plans
python -m benchmarks.plans --check    run every library operator for every chip, against NumPy
"""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product
from pathlib import Path

import numpy as np

import kachel
from kachel.cli.jobs import Choices, Job, job_for
from kachel.lowering.pipeline import Lowering
from kachel.ops.catalog import ENTRIES
from kachel.plan import Plan

SPARSE_GRAD = Path(__file__).parents[1] / "examples" / "sparse_grad.tile"

DRIVING_SDK = {
    (100_000, 16, 32, 27): 2208,
    (50_000, 128, 128, 3): 1120,
    (50_000, 16, 32, 125): 1152,
    (100, 16, 32, 27): 100,
}
"""The points on its busiest core of ascend910b, by points, channels in and out, and taps."""


CHIPS = ("ascend910b", "ascend910_93", "ascend950")

SMALL = {
    "conv1d": {"C": 20, "O": 33, "W": 70},
    "conv2d": {"N": 2, "C": 5, "O": 20, "H": 9, "W": 16},
    "conv3d": {"C": 3, "O": 17, "D": 4, "H": 5, "W": 7},
    "deform_conv2d": {"C": 8, "O": 6, "H": 9, "W": 7},
    "scatter_nd": {"P": 700},
    "gaussian_targets": {"N": 130},
    "draw_heatmap": {"N": 40},
    "sparse_conv3d": {"N": 900, "C": 5, "O": 18},
    "sparse_conv3d_grad": {"N": 900, "C": 5, "O": 18},
}


def library_job(name: str, chip: str, sizes: dict[str, int], turn: int) -> Job:
    """The operator's types take turns."""
    types = ENTRIES[name].types
    return job_for(name, chip, Choices(sizes, {}, {"T": types[turn % len(types)]}, {}), runs=True)


def checks() -> Iterator[str]:
    """Each case has other sizes, from 1 to three times the small ones."""
    random = np.random.default_rng(0)
    for name, chip in product(SMALL, CHIPS):
        for turn in range(4):
            sizes = {key: int(random.integers(1, 3 * n)) for key, n in SMALL[name].items()}
            job = library_job(name, chip, sizes, turn)
            yield f"{chip} {job.title}: error {job.check(list(job.results().values())):.1e}"


def sparse_grad_plan(points: int, inputs: int, outputs: int, taps: int) -> Plan:
    shapes = (points, inputs), (taps, inputs, outputs), (points, outputs)
    x, w, grad = (np.empty(shape, np.float32) for shape in shapes)
    op = kachel.load(SPARSE_GRAD, hardware="ascend910b")
    return op.plan(x, w, np.empty((points, taps), np.int32), grad)


def gaussian_plan(boxes: int) -> Plan:
    choices = Choices({"N": boxes}, {}, {}, {})
    job = job_for("gaussian_targets", "ascend950", choices, runs=False)
    return job.op.plan(*job.args, **job.kwargs)


def shares() -> Iterator[str]:
    yield "| case | hand-written, busiest core | Kachel, busiest core | Kachel, cores |"
    yield "|---|---|---|---|"
    for case, theirs in DRIVING_SDK.items():
        cores = sparse_grad_plan(*case).cores
        name = "sparse gradient, {:,} points, {}→{}, {} taps".format(*case)
        yield f"| {name} | {theirs:,} | {cores.main:,} | {cores.used} |"
    for boxes in (100, 500, 5000):
        cores, theirs = gaussian_plan(boxes).cores, -(-boxes // (64 * 8)) * 8
        yield f"| Gaussian targets, {boxes:,} boxes | {theirs} | {cores.main} | {cores.used} |"


def best_time(fresh: Callable[[], Lowering]) -> float:
    """From a checked op to its plan. No run can reuse the nodes of another."""
    times = []
    for _ in range(5):
        gc.collect()
        start = time.perf_counter()
        fresh().plan()
        times.append(time.perf_counter() - start)
    return min(times)


def planning_times() -> Iterator[str]:
    machines = ("host", "ascend910b")
    yield "| operator | " + " | ".join(f"planning for {name}, ms" for name in machines) + " |"
    yield "|---|---|---|"
    for name in ENTRIES:
        times = []
        for machine in machines:
            job = job_for(name, machine, Choices({}, {}, {}, {}), runs=False)
            variant = job.op._lower(job.args, job.kwargs).variant
            times.append(best_time(partial(Lowering, variant, job.op.hardware)))
        yield f"| {name} | " + " | ".join(f"{seconds * 1e3:.0f}" for seconds in times) + " |"


if __name__ == "__main__":
    for line in checks() if "--check" in sys.argv else chain(shares(), [""], planning_times()):
        print(line, flush=True)
