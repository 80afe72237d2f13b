"""Plans for Ascend chips: the busiest core against hand-written plans, and the time to plan.

python -m benchmarks.plans
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import kachel
from kachel.cli.jobs import Choices, job_for
from kachel.lowering.pipeline import Lowering
from kachel.lowering.plan import Plan
from kachel.ops.catalog import ENTRIES

SPARSE_GRAD = Path(__file__).parents[1] / "examples" / "sparse_grad.tile"

DRIVING_SDK = {
    (100_000, 16, 32, 27): 2208,
    (50_000, 128, 128, 3): 1120,
    (50_000, 16, 32, 125): 1152,
    (100, 16, 32, 27): 100,
}
"""The points on its busiest core of ascend910b, by points, channels in and out, and taps."""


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
    print(*shares(), "", *planning_times(), sep="\n")
