"""Ways to make the planner choose what it seldom would."""

import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

from kachel import hardware
from kachel.lowering.cpu import target  # noqa: F401 (It imports every pass.)
from kachel.lowering.cpu.cost import cache_tile, register_choice, register_tile
from kachel.lowering.gpu import poll_for_faults  # noqa: F401
from kachel.lowering.transforms import search

THRESHOLDS = {
    "FORK_CYCLES": [0],
    "_OPERATIONS_WORTH_SHARING": [0, -(10**9)],
    "_MIN_BYTES": [0],
    "_WIDEST_HALO": [100],
    "_ROWS_A_CORE": [0, 8],
    "_MIN_POINTS": [0],
    "_SCANNED_BYTES": [0, 256],
    "_LARGEST_RESERVATION": [64, 2**26],
    "_FAR": [0, 1],
    "_SHORT_ROW": [0],
    "_VECTORS_WORTH_A_HEAD": [1],
    "_ACCESSES_WORTH_A_HEAD": [0, 3],
    "_TERMS_WORTH_A_BAND": [0],
    "_ARITHMETIC_WORTH_SHARING": [1, 12],
    "_POINTS_WORTH_CUTTING": [0],
    "_STRETCH": [3, 2**20, 2**20],
}
"""Other values for the constants that keep a transformation to large problems."""


def random_hardware(choose):
    """Slow, tiny caches make small problems worth threads, packing and blocking."""
    base = hardware.load(choose(["host", "host", "avx2", "neon"]))
    smaller, slower = choose([1, 8, 128]), choose([1, 1, 30])
    levels = tuple(
        replace(level, capacity=level.capacity // smaller, reserved=0, rate=level.rate / slower)
        for level in base.levels
    )
    cores = choose([1, 2, 2, 3, 4, 7])
    return replace(base, cores=cores, levels=levels, memory_rate=base.memory_rate / slower)


@contextmanager
def erratic_planner(chooser):
    """Make the planner choose at random. Every plan that it considers must be correct."""

    def any_item(*items, **options):
        if "key" in options and chooser.random() < 0.5:
            options["key"] = lambda _: chooser.random()
        return min(*items, **options)

    def any_cycles(*arguments):
        return register_tile.cycles(*arguments) * chooser.lognormvariate(0, 1.5)

    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, KACHEL_CACHE_BYTES="0"))
        stack.enter_context(patch.object(register_choice, "cycles", any_cycles))
        for module in cache_tile, search:
            stack.enter_context(patch.object(module, "min", any_item, create=True))
        for name, values in THRESHOLDS.items():
            value = chooser.choice(values)
            for module in _modules_with(name):
                stack.enter_context(patch.object(module, name, value))
        yield


def _modules_with(name):
    passes = [module for path, module in sys.modules.items() if path.startswith("kachel.lowering")]
    modules = [module for module in passes if name in vars(module)]
    assert modules, f"no pass has a constant {name}"
    return modules
