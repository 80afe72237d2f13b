"""A plan's predicted time should be within a factor of two of the measured one.

python -m benchmarks.predictions
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import kachel
from benchmarks.kernels import compiled, inputs_for, median_time
from benchmarks.spellings import SETS
from benchmarks.untuned import PROBLEMS
from examples.gallery import CASES, SOURCE, inputs

TARGET = 2
_SECONDS = 0.05

Call = partial[Any]


def calls() -> dict[str, Iterator[tuple[str, Call]]]:
    """By group, each case's name and its call."""
    gallery = (
        (f"{name} {sizes}", partial(kachel.load(SOURCE, name), *inputs(name, sizes)))
        for name, (_, *both) in CASES.items()
        for sizes in both
    )
    spellings = (
        (name, partial(compiled(case.signature, body), *inputs_for(case.signature, case.sizes)))
        for name, case in SETS.items()
        for body in list(case.bodies.values())[:1]
    )
    untuned = (
        (make.__name__, partial(kachel.compile(each.source), *each.arguments, **each.attributes))
        for make in PROBLEMS
        for each in [make()]
    )
    return {"gallery": gallery, "spellings": spellings, "untuned": untuned}


def predicted_over_measured(call: Call) -> float:
    op: Any = call.func
    call()
    return float(
        op.plan(*call.args, **call.keywords).predicted.seconds / median_time(call, _SECONDS)
    )


if __name__ == "__main__":
    print(f"| cases | within {TARGET} | the others: predicted over measured |\n|---|--:|---|")
    for group, cases in calls().items():
        ratios = {name: predicted_over_measured(call) for name, call in cases}
        off = [f"{name} {r:.2g}" for name, r in ratios.items() if not 1 / TARGET <= r <= TARGET]
        print(f"| {group} | {len(ratios) - len(off)} of {len(ratios)} | {', '.join(off)} |")
