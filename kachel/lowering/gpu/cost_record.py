"""The numbers behind the GPU's plans that no hardware description gives."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuCosts:
    """Rules of thumb for an H100."""

    overlapped_loads: int = 4
    """The iterations of a loop whose loads a thread has in flight."""
    memory_fraction: int = 1024
    """A buffer that takes one part in this many of the memory is charged as much as a launch."""
    max_coarsening: int = 4
    """The most points that one thread takes, to overlap their loads."""
    max_coarsened_operations: int = 128
    """A larger body hides the latency of its loads without coarsening."""
    min_uneven_threads: int = 8
    """An axis that coarsening does not divide evenly must still span this many threads."""
    min_terms_per_lane: int = 8
    """A reduction is split no finer than this, as each split costs a barrier."""
    max_merged_work: int = 4
    """In launch times. More hides its own launch, and might suffer from the other's registers."""
    min_sorted_work: int = 8
    """In launch times. An indexed update that takes less without a sort gets none."""
    sort_batch: int = 4096
    """The points sorted at a time, for each cycle that a launch takes."""
    sort_points_per_thread: int = 4
    large_register_tile: int = 32
    """From this many results for each thread, `ptxas` must leave registers for a second block."""
    max_unroll: int = 32
    """The iterations of a fully unrolled loop, and the loads in a partly unrolled one."""
    max_unroll_by_data: int = 12
    """Those loads if the trip count is data, as such a loop is often short."""
    max_full_unroll_operations: int = 2048
    max_partial_unroll_operations: int = 256


COSTS = GpuCosts()
