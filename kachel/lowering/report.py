"""The parts of a plan that do not depend on the kind of machine."""

from __future__ import annotations

import math
from collections.abc import Iterable

from kachel.hardware import Hardware
from kachel.ir.expr import Apply, Expr, Index, known, terms_of
from kachel.ir.kernel import Kernel, Load, Store, walk
from kachel.ir.nodes import find
from kachel.ir.program import Buffer
from kachel.lowering.analysis.iteration_counts import (
    Sizes,
    loop_indices,
    size_of,
    typical,
    whole_trips,
)
from kachel.lowering.analysis.operands import Extents
from kachel.plan.records import Prediction, TensorPlan


def flops(kernel: Kernel, sizes: Sizes) -> int:
    """The arithmetic of the op as written, a multiply-add counting as two."""
    total = 0.0
    for store, around in walk(kernel.body):
        if isinstance(store, Store):
            ops = [a.op for a in find(store.value, Apply) if a.type != "index" and a.type != "bool"]
            each = sum({"fma": 2, "cast": 0, "bitcast": 0}.get(op, 1) for op in ops)
            total += each * whole_trips(loop_indices(around), sizes)
    return round(total)


def argument_bytes(kernel: Kernel, values: Sizes) -> int:
    def own(buffer: Buffer) -> int:
        """A broadcast axis takes no room."""
        pairs = zip(buffer.shape, buffer.strides, strict=True)
        return size_of(buffer.but(shape=tuple(n for n, step in pairs if known(step) != 0)), values)

    return sum(map(own, kernel.arguments))


def vector_peak(kernel: Kernel, hardware: Hardware) -> float:
    """In operations a cycle, on all vector cores."""
    floats = [buffer.type.wide.bytes for buffer in kernel.arguments if buffer.type.is_float]
    lanes = hardware.vector.bytes / max(floats, default=4)
    return 2 * lanes * hardware.vector.fma_units * hardware.cores


def prediction(
    cycles: float, limit: str | None, moved: int, peak: float, cores: int, hardware: Hardware
) -> Prediction:
    hertz = hardware.ghz * 1e9
    return Prediction(
        cycles / hertz, limit, moved, peak * hertz, hardware.memory_rate * cores * hertz
    )


def tensors(
    kernel: Kernel, uses: Iterable[tuple[Load, Extents]], values: Sizes
) -> dict[str, TensorPlan]:
    """`uses` are accesses with the extents of their tiles, the most important first."""
    first: dict[str, tuple[Load, Extents]] = {}
    for use in uses:
        first.setdefault(use[0].buffer.name, use)
    result = {}
    for buffer in kernel.arguments:
        shape = [typical(extent, values) for extent in buffer.shape]
        tile, gathered = [min(1, extent) for extent in shape], []
        element, extents = first.get(buffer.name, (Load(buffer), {}))
        for axis, subscript in enumerate(element.indices):
            if (reach := _reach(subscript, extents)) is None:
                gathered.append(axis)
                reach = math.prod(n for index, n in extents.items() if index in subscript.names) - 1
            tile[axis] = min(shape[axis], reach + 1)
        result[buffer.label] = TensorPlan(str(buffer.role), str(buffer.type), shape, tile, gathered)
    return result


def _reach(subscript: Expr, extents: Extents) -> int | None:
    """How far a subscript moves within a tile. None if data decide."""
    total = 0
    for term, factor in terms_of(subscript)[0]:
        if isinstance(term, Index):
            total += abs(factor) * (extents.get(term, 1) - 1)
        elif not term.names.isdisjoint(extents):
            if not (isinstance(term, Apply) and (by := known(term.args[-1]))):
                return None
            if (inner := _reach(term.args[0], extents)) is None:
                return None
            steps = {"floordiv": inner // by, "mod": min(inner, by - 1)}
            steps |= {"arith.divsi": steps["floordiv"], "arith.remsi": steps["mod"]}
            total += abs(factor) * steps.get(term.op, inner)
    return total
