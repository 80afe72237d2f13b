"""Random machines and a random chooser, to reach the plans that the planner seldom picks."""

from dataclasses import dataclass, replace
from functools import cached_property
from random import Random

from kachel import hardware
from kachel.hardware.chooser import Chooser

THRESHOLDS = {
    "fork_cycles": [0],
    "min_owned_bytes": [0],
    "min_owned_points": [0],
    "min_sorted_row": [0, 256],
    "min_streamed_budgets": [0, 1],
    "min_streamed_row": [0],
    "min_invariant_arithmetic": [1, 12],
    "min_row_sum": [0, 12],
    "streamed_caches": [0, 0.9],
    "min_streamed_run": [0],
    "min_split_points": [0],
    "min_operations_to_split": [0, -(10**9)],
    "max_halo": [100],
    "min_rows_per_core": [0, 8],
    "max_reservation": [64, 2**26],
    "vectors_worth_a_head": [1],
    "accesses_worth_a_head": [0, 3],
    "terms_worth_a_band": [0],
    "min_recurrence_steps": [0],
    "min_time_tiled_rows": [3],
    "min_time_tiled_bytes": [0],
    "min_time_tiled_run": [0],
    "min_reordered_axis": [2, 8],
    "min_reordered_passes": [0],
    "min_table_reuse": [1, 16],
    "max_recomputed": [0, 100],
    "min_passed_budgets": [0],
    "stage_cost": [-(10**6), 4, 4, 10**6],
    "min_points_per_bin": [0, 0, 4],
    "factorisation_block": [1, 2, 3],
    "min_factorisation_blocks": [0, 0, 8],
    "min_caches_in_parts": [0],
    "min_saved_ahead": [0, 12],
    "min_shrunk_fill": [0],
    "lagged_bytes": [8, 32, 64],
    "wavefront_vectors": [1, 1, 2],
    "min_wavefront_corners": [0],
    "min_selected_trips": [0],
    "min_sunk_fill": [0],
    "transposed_byte_cost": [0, 0, 16],
    "max_unrolled_stores": [0, 700, 700],
    "min_online_columns": [0],
    "min_weighted_terms": [0],
    "min_rows_to_unpack": [2, 8],
    "min_narrow_bytes": [0],
    "stretch": [3, 2**20, 2**20],
}
"""Other values for the thresholds that keep a transformation to large problems."""


@dataclass(frozen=True)
class RandomChooser(Chooser):
    """Every plan that the planner considers must be correct. A threshold has one value a seed."""

    seed: int | str

    @cached_property
    def random(self):
        return Random(self.seed)

    @cached_property
    def thresholds(self):
        choose = Random(f"thresholds {self.seed}").choice
        return {name: choose(values) for name, values in THRESHOLDS.items()}

    def threshold(self, name, default):
        return self.thresholds.get(name, default)

    def cheapest(self, candidates, cost):
        is_random = self.random.random() < 0.5
        return self.random.choice(list(candidates)) if is_random else min(candidates, key=cost)

    def estimate(self, cycles):
        return cycles * self.random.lognormvariate(0, 1.5)


def with_random_plans(machine, seed):
    """It gets its own name, because the key of compiled code does not include the chooser."""
    return replace(machine, name=f"{machine.name}, seed {seed}", chooser=RandomChooser(seed))


_DOT_FEATURES = {
    "avx2": [(), ("avxvnni",)],
    "neon": [(), ("dotprod",), ("dotprod", "i8mm", "bf16")],
}


def with_features(machine, *features):
    return replace(machine, isa=replace(machine.isa, features=(*machine.isa.features, *features)))


def random_hardware(choose):
    """Slow, tiny caches make small problems worth threads, packing and blocking."""
    base = hardware.load(choose(["host", "host", "avx2", "neon"]))
    smaller, slower = choose([1, 8, 128]), choose([1, 1, 30])
    levels = tuple(
        replace(level, capacity=level.capacity // smaller, reserved=0, rate=level.rate / slower)
        for level in base.levels
    )
    cores = choose([1, 2, 2, 3, 4, 7])
    base = with_features(base, *choose(_DOT_FEATURES.get(base.name, [()])))
    return replace(base, cores=cores, levels=levels, memory_rate=base.memory_rate / slower)
