"""How near the planner's own choice comes to the best that `op.tune` finds.

python -m benchmarks.tuning [--seconds S] [-k SUBSTRING] [--records]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any

import kachel
from examples import gallery
from kachel.cli.jobs import Choices, job_for
from kachel.ops.catalog import ENTRIES
from kachel.plan.words import duration
from kachel.runtime import Op

Call = tuple[Op, tuple[Any, ...], dict[str, Any]]


def _of_library(name: str) -> Call:
    job = job_for(name, "host", Choices({}, {}, {}, {}), runs=True)
    return job.op, job.args, job.kwargs


def _of_gallery(name: str, sizes: gallery.Sizes) -> Call:
    return kachel.load(gallery.SOURCE, name), tuple(gallery.inputs(name, sizes)), {}


def cases() -> Iterator[tuple[str, Callable[[], Call]]]:
    yield from ((name, partial(_of_library, name)) for name in ENTRIES)
    for name, (_, *both) in gallery.CASES.items():
        for sizes in both:
            yield f"{name} {'x'.join(map(str, sizes))}", partial(_of_gallery, name, sizes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, metavar="S", help="for each case")
    parser.add_argument("-k", default="", metavar="SUBSTRING", help="only cases named with it")
    parser.add_argument("--records", action="store_true", help="print what the tuner chose")
    options, shares = parser.parse_args(), []
    print(
        "| case | plans tried | untuned | tuned | share of the tuned speed |\n|---|--:|--:|--:|--:|"
    )
    for name, make in (case for case in cases() if options.k in case[0]):
        op, args, kwargs = make()
        found = op.tune(*args, seconds=options.seconds, progress=False, **kwargs)
        shares.append(found.tuned / found.untuned)
        times = f"{duration(found.untuned)} | {duration(found.tuned)}"
        print(f"| {name} | {found.tried} | {times} | {shares[-1]:.0%} |", flush=True)
        for record in found.hardware.tuned if options.records else ():
            print(record.tiles, *record.statements, sep="\n")
    if shares:
        print(f"\nGeometric mean {geometric_mean(shares):.0%}, lowest {min(shares):.0%}.")


if __name__ == "__main__":
    main()
