"""Try random programs: lower each for every description at large sizes, and run it."""

import argparse
import gc
import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

import kachel
from tests.fuzz.steps import WRITERS, describe, steps_of, steps_on_arm, trial_for
from tests.fuzz.workers import run_seeds


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("first", type=int, help="the first seed")
    add("count", type=int, help="the number of programs")
    add("seconds", type=float, nargs="?", default=float("inf"), help="start no program after this")
    add("--workers", type=int, default=1, help="the number of processes")
    add("--failures", type=Path, help="append failures to this file, and print only their seeds")
    add("--kind", choices=WRITERS, help="write only this kind of program")
    add("--everywhere", action="store_true", help="run each program on every description")
    add("--arm", action="store_true", help="only run NEON code, under qemu-aarch64")
    return parser.parse_args()


def report(seed, failed, options):
    """Steps that fail in the same way are reported together."""
    alike = defaultdict(list)
    for step in failed:
        alike[step.failure].append(f"{step.action} {step.machine}")
    text = f"=== seed {seed}\n{describe(trial_for(seed, options.kind))}\n"
    text += "".join(f"--- {', '.join(steps)}\n{failure}" for failure, steps in alike.items())
    if options.failures:
        with options.failures.open("a", encoding="utf-8") as file:
            print(text, file=file)
        text = f"seed {seed} failed: {', '.join(f'{s.action} {s.machine}' for s in failed)}"
    print(text, flush=True)


def table(counts):
    """A row for each thing counted, and a column for each machine."""
    machines = list(dict.fromkeys(machine for row in counts.values() for machine in row))
    width = max(map(len, counts))
    yield " ".join([" " * width, *(f"{machine:>6}" for machine in machines)])
    for name, row in counts.items():
        cells = (f"{row[machine] or '-':>{max(6, len(machine))}}" for machine in machines)
        yield " ".join([f"{name:{width}}", *cells])


def warm_up():
    """Load once what every child needs."""
    kachel.compile("op f(x: f32[N]) -> (y: f32[N]): y[i] = exp(x[i])").check(np.ones(9, "f4"))


def main(options):
    def steps_for(seed):
        trial = trial_for(seed, options.kind)
        return (
            steps_on_arm(trial) if options.arm else steps_of(trial, everywhere=options.everywhere)
        )

    os.environ.update(KACHEL_CACHE_BYTES="0", KACHEL_VERIFY="1")
    warm_up()
    gc.freeze()
    seeds = range(options.first, options.first + options.count)
    counts = defaultdict(Counter, {name: Counter() for name in ("lowered", "ran", "failed")})
    tried = passed = 0
    for seed, steps in run_seeds(
        steps_for, seeds, workers=options.workers, seconds=options.seconds
    ):
        if steps is None:
            print(f"seed {seed} had not ended at the time limit")
            continue
        for step in steps:
            for name in ["failed"] if step.failure else [step.action, *step.notes]:
                counts[name][step.machine] += 1
        if failed := [step for step in steps if step.failure]:
            report(seed, failed, options)
        tried, passed = tried + 1, passed + (not failed)
    print(*table(counts), sep="\n")
    print(f"{sum(os.times()[:4]):.0f} s of CPU time")
    print(f"{passed} of {tried} programs passed")
    return passed < tried


if __name__ == "__main__":
    sys.exit(main(parse_options()))
