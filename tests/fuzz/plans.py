"""Ways to make the planner choose what it seldom would."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

from kachel import hardware
from kachel.lowering import cache_tile, parallel_loops, register_tile, search, tiler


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

    def any_cycles(*arguments, true_cycles=register_tile.cycles):
        return true_cycles(*arguments) * chooser.lognormvariate(0, 1.5)

    with ExitStack() as stack:
        for module, name, value in [
            (register_tile, "cycles", any_cycles),
            (cache_tile, "min", any_item),
            (search, "min", any_item),
            (cache_tile, "FORK_CYCLES", 0),
            (tiler, "FORK_CYCLES", 0),
            (parallel_loops, "OPERATIONS_WORTH_SHARING", chooser.choice([0, -(10**9)])),
        ]:
            stack.enter_context(patch.object(module, name, value, create=True))
        yield
