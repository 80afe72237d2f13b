"""Horizontal fusion: run small neighbouring launches as one, if they are independent."""

from __future__ import annotations

from itertools import count

from kachel.hardware import Gpu
from kachel.ir.expr import Index, apply, maximum, minimum
from kachel.ir.kernel import REGISTERS, Alloc, Kernel, map_bodies, written
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, If, Parallel, Statement
from kachel.lowering.analysis.iteration_counts import operations
from kachel.lowering.gpu.axes import points_of, values_at
from kachel.lowering.gpu.cost_record import COSTS
from kachel.lowering.gpu.faults import may_fault
from kachel.lowering.gpu.formulas import is_known_to_host


def merge_launches(kernel: Kernel, gpu: Gpu, cores: int) -> Kernel:
    """Before:  parallel i in 9: a[i] = ...;  parallel j in 4: b[j] = ...
    After:   parallel k in 13: if k < 9: a[k] = ... else: b[k - 9] = ...
    """
    numbers, most = count(), COSTS.max_merged_work * gpu.launch * gpu.warp * cores

    def block(body: Body) -> Body:
        result: list[Statement] = []
        small: Parallel | None = None  # The last of `result`, if another may join it.
        for statement in body:
            if small and isinstance(statement, Alloc) and is_known_to_host(*statement.buffer.shape):
                result.insert(-1, statement)
            elif not isinstance(statement, Parallel):
                small = None
                result.append(map_bodies(statement, block))
            elif small and _is_small(statement, most) and _are_independent(small, statement):
                small = result[-1] = _merged(small, statement, f"task.m{next(numbers)}")
            else:
                small = statement if _is_small(statement, most) else None
                result.append(statement)
        return tuple(result)

    return kernel.with_body(block(kernel.body))


def _is_small(launch: Parallel, most: int) -> bool:
    arrays = [alloc.buffer for alloc in find(launch, Alloc) if alloc.buffer.shape]
    return (
        is_known_to_host(points_of(launch.indices))
        and all(buffer.level == REGISTERS for buffer in arrays)
        and not may_fault((launch,))
        and operations([launch]) < most
    )


def _are_independent(one: Parallel, other: Parallel) -> bool:
    return written([one]).isdisjoint(other.names) and written([other]).isdisjoint(one.names)


def _merged(first: Parallel, second: Parallel, name: str) -> Parallel:
    some, others = points_of(first.indices), points_of(second.indices)
    task = Index(name, some + others)
    then = substitute(first.body, values_at(minimum(task, maximum(some, 1) - 1), first.indices))
    otherwise = substitute(second.body, values_at(maximum(task - some, 0), second.indices))
    return Parallel((task,), (If(apply("lt", task, some), then, otherwise),), (), first.line)
