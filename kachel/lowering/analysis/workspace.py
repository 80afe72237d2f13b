"""How many cores or blocks may each have buffers of their own in main memory."""

from __future__ import annotations

from kachel.ir.kernel import Kernel
from kachel.lowering.analysis.iteration_counts import size_of

_MIN_BUDGET = 512 << 20


def workers_within_budget(kernel: Kernel, workers: int, bytes_each: int) -> int:
    """Fewer run if their buffers would take more than the arguments do, and more than a minimum."""
    budget = max(_MIN_BUDGET, sum(map(size_of, kernel.arguments)))
    return max(1, min(workers, budget // bytes_each)) if bytes_each else workers


def may_privatise(kernel: Kernel, workers: int, bytes_each: int) -> bool:
    """Whether all may have a copy. The only other way is one worker, so the budget is doubled."""
    return workers_within_budget(kernel, workers, bytes_each // 2) == workers
