"""How many cores or blocks may each have buffers of their own in main memory."""

from __future__ import annotations

from kachel.ir.kernel import Kernel
from kachel.lowering.analysis.iteration_counts import Sizes, size_of
from kachel.lowering.analysis.symbolic import least, most

_MIN_BUDGET = 512 << 20


def workers_within_budget(
    kernel: Kernel, workers: int, bytes_each: int, sizes: Sizes | None = None
) -> int:
    """Fewer run if their buffers would take more than the arguments do, and more than a minimum."""
    budget = most(_MIN_BUDGET, sum(size_of(each, sizes) for each in kernel.arguments))
    return most(1, least(workers, budget // most(1, bytes_each)))


def may_privatise(kernel: Kernel, workers: int, bytes_each: int) -> bool:
    """Whether all may have a copy. The only other way is one worker, so the budget is doubled."""
    return workers_within_budget(kernel, workers, bytes_each // 2) == workers
