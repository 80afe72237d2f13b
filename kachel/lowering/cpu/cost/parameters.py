"""The fitted parameters of the CPU's cost model: what a hardware description leaves out."""

from __future__ import annotations

from dataclasses import dataclass

from kachel.hardware import Hardware


@dataclass(frozen=True, slots=True)
class CpuCosts:
    """Fitted on AMD's Zen 3 and Zen 5, to rank plans well rather than to predict their times.

    `cycles` are those of one core. `loads` are costs in units of one aligned vector load.
    """

    # Threads and loops.
    fork_cycles: int = 9000  # To start and join the threads.
    min_threaded_forks: int = 2  # Work is threaded only if it takes over this many forks.
    min_elastic_growth: float = 1.3  # Work that may grow to this multiple of that is threaded then,
    max_elastic_growth: int = 8  # but in a loop only if it is planned at over 1 / this of that.
    short_axis_penalty: float = 0.1  # If the lanes or the cores need a size with a wide range.
    migration_rate: float = 4  # In bytes a cycle, from one core's own cache to another's.
    line_migration_cycles: int = 300  # For a line that nothing prefetches, there and back.
    task_cycles: int = 150  # To start a task, or a block of its reduction axis.
    statement_cycles: int = 30  # To start the loop nest of a statement.
    imbalance: float = 0.5  # In tasks: by how much the last core ends after the average.
    coarse_imbalance: float = 1.5  # The same, with fewer than two tasks for each core.
    task_length_penalty: float = 0.03  # Of the longest task, as short ones absorb delays.
    partial_tile_overhead: float = 0.25  # The fraction of a tile's time that a partial one keeps.
    partial_task_overhead: float = 0.5  # The same, of the time that a task is not computing.

    # Caches and the hardware prefetcher.
    cache_ways: int = 8  # The associativity of L1.
    prefetcher_streams: int = 16  # The sequential streams that it follows at once.
    run_start_bytes: int = 1800  # A contiguous run costs this many more bytes, over the rate.
    cut_row_cycles: int = 300  # For each row of a stencil's result that a tile ends inside.
    exposed_fetch: float = 0.1  # The fraction of a fetch that arithmetic never hides.
    local_traffic: float = 0.5  # The fraction that is exposed of traffic in a tile's own buffers.
    tile_overflow_power: float = 0.08  # A tile slows as (working set / cache) to this power.
    task_overflow_power: float = 0.5  # The same, for the operands that a task reuses.
    min_streams: int = 4  # Fewer streams than this do not saturate memory.
    stream_slowdown: float = 0.1  # For each stream that is missing, or beyond the ways of L1.
    min_streamed_budgets: int = 1  # An array is read as streams if it is this many last caches.
    max_panel_lanes: int = 128  # Up to so many results may have their operands side by side.
    min_streamed_row: int = 128  # In bytes. Shorter rows are read as one stream.
    max_streamed_row: int = 16384  # In bytes. Longer rows are streams already.

    # One step of a register tile.
    step_cycles: float = 0.3  # Loop overhead.
    load_overhead: float = 0.06  # The fraction of the loads' time that is never hidden.
    contention: float = 0.25  # The fraction that is lost of the loads' time between these two:
    contention_start: float = 0.75  # from this multiple of the arithmetic's time,
    contention_end: float = 1.1  # up to this one.
    l2_slowdown: float = 1.5  # Against the rate in the description.
    window_traffic: float = 1 / 3  # The fraction of a sliding window's loads that miss L1.
    conflict_traffic: float = 1.3  # A factor on L2 traffic, for rows that conflict in L1.
    spill_loads: float = 4.0  # For each use of a spilled register.
    spill_latency: int = 8  # The cycles of store forwarding, for a spilled accumulator.
    address_registers: int = 8  # Those that are free for the addresses of gathered rows.
    address_spill_loads: int = 2  # For each further row.
    gather_check_cycles: int = 6  # The bounds check of a gathered row.
    reduction_cycles: int = 8  # To enter and leave a reduction loop.
    horizontal_cycles: int = 8  # To combine the lanes of an accumulator.
    unaligned_loads: float = 1.7  # An argument's vectors straddle cache lines.
    shuffle_loads: float = 2.5  # For each vector that is shuffled, or each lane that is gathered.
    masked_gather_factor: int = 3  # For lanes whose inner loops differ in length.
    masked_edge: int = 6  # The cost of a band's edge in masked lanes, for each term beyond it.
    store_loads: float = 1.5  # A vector store.
    serial_store_loads: int = 2  # For each lane, if all update one element in turn.
    scatter_loads: int = 4  # For each lane of a scatter, or each row of a transposed store.
    conflict_scatter_loads: int = 24  # For each such row, if they conflict in L1.
    near_tie: float = 1.03  # Register tiles within this factor of the best are searched too.
    long_chain: int = 16  # The dependent instructions that fill the out-of-order window.
    min_invariant_arithmetic: int = 12  # Instructions that are worth an unroll-and-jam to share.
    long_sum: int = 128  # From this many terms on, the order of the stores no longer matters.

    # Operands, in place or packed. A `stall` is a fraction of the task's compute time.
    write_fetches: int = 2  # A result is read for ownership, then written back.
    transposed_fetches: float = 0.5  # More, and exposed, if it is stored transposed.
    transposed_conflict_fetches: int = 4  # The same, if its rows conflict in L1.
    partial_sum_cycles: int = 4  # For each vector of sums that goes through memory.
    conflict_fetches: int = 2  # For an operand whose rows conflict in L1.
    many_row_fetches: float = 1.3  # For one with more rows than the prefetcher has streams.
    conflict_stall: float = 0.25  # For a reused operand whose rows conflict in L1.
    l1_stall: float = 0.03  # For an unpacked one whose rows stay in L1,
    l2_stall: float = 0.15  # in the core's own cache,
    l3_stall: float = 0.35  # or in neither.
    exposed_line_fill: float = 0.75  # The fraction that is exposed of a broadcast's L1 miss.
    copy_cycles: int = 3  # To pack a vector.
    transpose_cycles: int = 5  # More, if the copy transposes it.
    copy_arithmetic_cycles: float = 1.5  # More, for each instruction that the copy computes.
    exposed_copy_fetch: float = 0.5  # The fraction of its source's fetch that a copy waits for.
    window_residency: int = 3  # A packed window shares the cache with its source and results.
    prepack_traffic: int = 3  # The passes through memory of packing before all loops.

    # Software prefetching.
    prefetch_bytes: int = 2048  # The distance. It is doubled for packed panels, which go faster.
    prefetch_rows: int = 32  # The distance for gathered rows,
    max_prefetch_rows: int = 256  # which grows with the block of a sum, up to this.
    min_pipelined_budgets: float = 0.25  # In last caches: an array whose next tile is fetched.
    long_run_bytes: int = 4096  # A shorter run ends before the hardware prefetcher has found it.
    min_fetch_ratio: float = 0.25  # Where prefetches are costly, they pay between these ratios
    max_fetch_ratio: float = 2  # of the time to fetch to the time to compute.

    # Passes.
    min_split_points: int = 32  # Along an axis, for index set splitting to pay.
    min_row_sum: int = 12  # The terms from which a sum in a body takes the lanes for itself.
    min_weighted_terms: int = 32  # A shorter sum with narrow weights is left as it was written.
    min_rows_to_unpack: int = 8  # So many share a tile of unpacked weights. Fewer use registers.
    min_narrow_bytes: int = 1 << 15  # Smaller bound weights may be widened.
    min_owned_points: int = 64  # With fewer points or fewer bytes, an indexed update is over
    min_owned_bytes: int = 1 << 18  # before the cores have divided it.
    max_owned_row: int = 1 << 13  # With this many bytes of a row for each core, split the rows.
    min_sorted_row: int = 256  # In bytes, times the cores. Shorter rows sort only if they miss.
    hash_lookup_elements: int = 64  # A lookup takes as long as widening this many, and back.
    min_hashed_elements: int = 1 << 16  # The wide copy of a smaller target stays in the cache.


COSTS = CpuCosts()


def threshold(field: str, hardware: Hardware) -> int:
    """A field of `COSTS` that the description's chooser may override."""
    default: int = getattr(COSTS, field)
    return hardware.chooser.threshold(field, default)
