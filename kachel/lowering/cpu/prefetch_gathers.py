"""Software prefetching of the gathered rows of a contraction, which hardware cannot predict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from kachel.ir.expr import TRUE, ZERO, Apply, Expr, Index, ceil_div, maximum, minimum
from kachel.ir.kernel import Check, Load, Prefetch, Store, always_evaluated
from kachel.ir.nodes import Node, find, rewrite, substitute, transform
from kachel.ir.program import Body, For, Role
from kachel.lowering.analysis.operands import Access
from kachel.lowering.cpu.cost.parameters import COSTS
from kachel.lowering.cpu.prefetch import Prefetcher, defined_in

_MAX_LINES = 16
"""Of one row. The hardware follows a longer one by itself."""
_NEVER_TRAP = frozenset({"cast", "and", "le", "lt", "add", "sub", "mul", "min", "max"})


@dataclass(frozen=True)
class _Rows:
    """`x[ids[across], along]`, where the data decide the row and `along` is contiguous."""

    access: Access
    across: Index
    along: Index
    start: Expr
    per_line: int
    lines: int

    def prefetch(self, lead: int, line: Expr) -> Prefetch:
        moves = {self.across: self.across + lead, self.along: self.start + line * self.per_line}
        indices = substitute(self.access.element.indices, moves)
        return Prefetch(self.access.buffer, rewrite(indices, self._speculated))

    def _speculated(self, node: Node) -> Node | None:
        """Rows past the last are prefetched too, so drop the checks and clamp the reads."""
        if isinstance(node, Check):
            return TRUE if self.across in node.names else rewrite(node.test, self._speculated)
        if isinstance(node, Load) and node.indices:
            pairs = zip(rewrite(node.indices, self._speculated), node.buffer.shape, strict=True)
            return Load(node.buffer, tuple(maximum(minimum(at, n - 1), 0) for at, n in pairs))
        return node if node.is_name else None  # A variable keeps its range, reads and all.


def for_each_tile(plan: Prefetcher) -> Iterator[Prefetch]:
    """For the start of a register tile whose rows are gathered: those of a later one."""
    for rows in _gathered(plan, plan.tiling.work.parallel):
        yield from (rows.prefetch(COSTS.prefetch_rows, ZERO + line) for line in range(rows.lines))


def for_each_step(plan: Prefetcher) -> Iterator[Prefetch]:
    """For a sum over gathered rows: the next ones."""
    for rows in _gathered(plan, plan.tiling.work.serial):
        block = max(plan.tiling.sizes[rows.across], COSTS.prefetch_rows)
        yield from _spread(plan, rows, min(block, COSTS.max_prefetch_rows), plan.tiling.parallel)


def in_loops(plan: Prefetcher, body: Body) -> Body:
    """For a loop in a body, such as a sum over a range that is data: its later rows."""
    vector = plan.tiling.registers.vector

    def with_prefetches(node: Node) -> Node | None:
        if not (vector and isinstance(node, For) and vector not in node.index.names):
            return None
        values = [store.value for store in node.body if isinstance(store, Store)]
        elements = [e for value in values for e in always_evaluated(value) if isinstance(e, Load)]
        inner = defined_in(node.body)
        accesses = [
            Access.of(element, (vector, node.index), {})
            for element in elements
            if element.indices and element.names.isdisjoint(inner)
        ]
        early = (_spread(plan, r, COSTS.prefetch_rows, (vector,)) for r in _rows_of(plan, accesses))
        streams = plan.streams((access.element for access in accesses), node.index)
        return node.but(body=(*chain.from_iterable(early), *streams, *node.body))

    return transform(body, with_prefetches)


def _spread(plan: Prefetcher, rows: _Rows, lead: int, axes: Iterable[Index]) -> list[Prefetch]:
    """Spread the lines of a row over the register tiles along `axes`."""
    number, tiles = plan.progress(axes)
    first = number * rows.lines // tiles
    return [rows.prefetch(lead, first + line) for line in range(ceil_div(rows.lines, tiles))]


def _gathered(plan: Prefetcher, axes: tuple[Index, ...]) -> Iterator[_Rows]:
    """The main part's rows that one of `axes` picks, if they are read unconditionally."""
    work = plan.tiling.work
    operands = work.main.operands if work.accumulates and work.main.repeats == 1 else ()
    every = _rows_of(plan, [a for o in operands if o.coordinates for a in o.accesses])
    return (rows for rows in every if rows.across in axes)


def _rows_of(plan: Prefetcher, accesses: Iterable[Access]) -> Iterator[_Rows]:
    for access in accesses:
        if not plan.misses(access) or list(access.steps.values()) != [1, None]:
            continue
        along, across = access.steps
        is_tiled = along in plan.tiling.sizes and across is not plan.tiling.registers.vector
        if is_tiled and _can_look_ahead(access, across):
            per_line = plan.per_line(access)
            lines = min(ceil_div(plan.tiling.sizes[along], per_line), _MAX_LINES)
            yield _Rows(access, across, along, plan.tiles.get(along, ZERO) + 0, per_line, lines)


def _can_look_ahead(access: Access, across: Index) -> bool:
    subscripts = access.element.indices
    tables = [element.buffer for element in find(subscripts, Load) if element.indices]
    steps = [part.op for part in find(subscripts, Apply) if across in part.names]
    are_inputs = all(table.role is Role.INPUT and ZERO not in table.shape for table in tables)
    return are_inputs and _NEVER_TRAP.issuperset(steps)
