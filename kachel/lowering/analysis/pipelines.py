"""Finds pipelines: runs of statements that can share one loop over tiles, and gain by it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

from kachel.hardware import Hardware
from kachel.ir.dependences import defined_in
from kachel.ir.expr import ONE, Expr, Index
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Group,
    Load,
    Store,
    bodies,
    groups,
    indices_of,
    join,
    loaded,
    reduction_indices,
    strides_of,
    written,
)
from kachel.ir.nodes import Node, find, names_in
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.lowering.analysis.bounds_inference import (
    Cut,
    Stage,
    elements_of,
    parallel_axes,
    results_of,
)
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.contractions import reused_factors
from kachel.lowering.analysis.iteration_counts import operations, size_of, trips, typical
from kachel.lowering.analysis.reordering import commute

_MAX_STAGES = 24
_MAX_HALO = 1 / 8
"""As a fraction of its axis. With a wider halo, tiles would recompute too much."""
_MAX_ALIGNMENT = 16
_MIN_ROWS = 8
_MIN_WIDTH = 64
_MERGE_PASSES = 4
"""How often a core's own copy of a reduction's results is written or read."""
_MIN_PACKED_REUSE = 32
_MIN_GAIN = 1.02
"""A longer pipeline must pass on this many times the bytes, unlike a pyramid's small levels."""
_SMALL_SHARE = 1 / 16
"""A statement with this share of a pipeline's operations may be moved out of its way."""


@dataclass(frozen=True)
class Pipeline:
    before: tuple[Body, ...]
    """The groups and other statements of the block that stay ahead of it."""
    body: Body
    after: Body
    """The epilogue of a reduction across its tiles."""
    cuts: tuple[Cut, ...]
    private: tuple[Buffer, ...]
    """The buffers that nothing else uses, so that each tile can have its own."""

    @cached_property
    def sinks(self) -> list[Stage]:
        """The stages whose results outlive a tile."""
        return [s for s in self.cuts[0].parts if not set(results_of(s)) <= set(self.private)]

    @property
    def has_loops(self) -> bool:
        return not all(map(as_stage, groups(self.body)))

    @cached_property
    def uses(self) -> dict[Buffer, int]:
        """How many stages use each buffer, apart from those that can stay in registers."""
        uses = Counter(buffer for stage in self.cuts[0].parts for buffer in elements_of(stage))
        return {b: count for b, count in uses.items() if count > 1 or b not in self.private}

    @cached_property
    def passed(self) -> int:
        """The bytes that stages find in the cache, and would otherwise fetch again."""
        total = 0
        for buffer in self.uses:
            each = [_bytes_used(stage, buffer) for stage in self.cuts[0].parts]
            total += sum(each) - max(each)
        return total


def _bytes_used(stage: Stage, buffer: Buffer) -> int:
    """All of a buffer, unless a stage keeps to one slice of it, such as a column."""
    varying, used = defined_in(stage), []
    for element in elements_of(stage).get(buffer, ()):
        pairs = zip(element.indices, buffer.shape, strict=True)
        fixed = [n for at, n in pairs if at.names.isdisjoint(varying) and _is_long(Index("", n))]
        used.append(size_of(buffer) // math.prod(map(typical, fixed)))
    return max(used, default=0)


def as_stage(item: Statement | Group | Body) -> Stage | None:
    """A group, or a `parallel` loop over single points, if its range is fixed before it runs."""
    match item if isinstance(item, tuple) else (item,):
        case (Parallel(indices) as loop,) if all(each.step is ONE for each in indices):
            stage: Stage = (loop,)
        case (Generic(), *_) as members:
            stage = tuple(member for member in members if isinstance(member, Generic))
        case _:
            return None
    axes = [axis for member in stage for axis in indices_of(member)]
    stops = [axis.stop for axis in axes]
    return None if find(stops, Load) or not names_in(stops).isdisjoint(axes) else stage


def last_pipeline(
    items: Sequence[Body], later: Sequence[Body], constant: frozenset[Buffer], hardware: Hardware
) -> Pipeline | None:
    """The best one that ends with the last of a block's `items`. `later` is the block's rest."""
    if not (stages := _stages(items[-1])):
        return None
    search, last = _Search(names_in(later), constant, hardware), stages[-1]
    found = [search.longest(items, axis, ()) for axis in parallel_axes(last)]
    reductions = [member for member in last if reduction_indices(member)]
    if last == items[-1] and len(reductions) == 1 and (axis := major_axis(reductions[0])):
        at = last.index(reductions[0])
        start, main, end = (_regrouped(s) for s in (last[:at], last[at : at + 1], last[at + 1 :]))
        found.append(search.longest([*items[:-1], *[start] * bool(start), main], axis, end))
    best = max(filter(None, found), key=lambda each: each.passed, default=None)
    return best and search.with_other_cuts(best)


def _regrouped(members: Body) -> Body:
    generics = [member for member in members if isinstance(member, Generic)]
    return join(generics) if generics else members


def major_axis(reduction: Statement) -> Index | None:
    """The reduction axis along which its largest array has its longest stride, if there is one."""

    def weight(element: Load) -> tuple[int, int]:
        """Of two reads of one array, the one that moves along more axes reads more of it."""
        return size_of(element.buffer), len(element.names.intersection(indices_of(reduction)))

    largest = max((e for e in find(reduction, Load) if e.indices), key=weight, default=None)
    if not largest or (isinstance(reduction, Generic) and is_large_contraction(reduction)):
        return None
    pairs = zip(strides_of(largest.buffer), largest.indices, strict=True)
    for _, subscript in sorted(pairs, key=lambda pair: -typical(pair[0])):
        axes = [a for a in indices_of(reduction) if a in subscript.names and _is_long(a)]
        if axes:
            return axes[0] if set(axes) <= set(reduction_indices(reduction)) else None
    return None


def _is_long(axis: Index) -> bool:
    return typical(axis.stop) >= _MIN_ROWS


def _stages(item: Body) -> list[Stage]:
    """The stages of a group, or of sequential loops that hold little else. Otherwise none."""
    if stage := as_stage(item):
        return [stage]
    own = {alloc.buffer for alloc in find(item, Alloc)}
    found: list[Stage] = []

    def visit(statement: Statement | Group) -> bool:
        if stage := as_stage(statement):
            found.append(stage)
        elif isinstance(statement, Store):
            return statement.buffer in own and not statement.indices
        elif isinstance(statement, If) or (isinstance(statement, For) and not statement.running):
            return all(visit(each) for body in bodies(statement) for each in groups(body))
        else:
            return isinstance(statement, Alloc) and _is_movable(statement.buffer)
        return True

    is_plain = isinstance(item[0], For) and not item[0].is_reduction and visit(item[0])
    extents = [axis.stop for stage in found for member in stage for axis in indices_of(member)]
    extents += [extent for buffer in own for extent in buffer.shape]
    counters = (loop.index for loop in find(item, For))
    return found if is_plain and names_in(extents).isdisjoint(counters) else []


def _is_movable(buffer: Buffer) -> bool:
    return not buffer.level and not loaded(buffer.shape)


@dataclass
class _Search:
    used_later: frozenset[Node]
    constant: frozenset[Buffer]
    hardware: Hardware
    rows: int = field(init=False)
    """The extent of the axis that is being cut."""

    def longest(self, items: Sequence[Body], axis: Index, after: Body) -> Pipeline | None:
        """Grow a pipeline backwards, for as long as its stages can follow tiles of `axis`."""
        best, cut, self.rows = None, Cut(), typical(axis.stop)
        taken: Body = ()
        skipped: list[Body] = []
        work = 0  # Of what is taken.
        for at in reversed(range(len(items))) if _is_long(axis) else ():
            item = items[at]
            longer = written(item).isdisjoint(self.constant) and self.extended(cut, item, axis)
            if longer and commute(item, sum(skipped, ())):
                cut, taken, work = longer, item + taken, work + operations(item)
                pipeline = self.closed((*items[:at], *skipped), taken, after, cut)
                is_better = pipeline and (not best or pipeline.passed > _MIN_GAIN * best.passed)
                best = pipeline if pipeline and is_better and self.pays(pipeline) else best
            elif taken and operations(item) <= _SMALL_SHARE * work:
                skipped.insert(0, item)
            else:
                break
        return best

    def extended(self, cut: Cut, item: Body, axis: Index) -> Cut | None:
        stages = _stages(item)
        if not stages or len(cut.parts) + len(stages) > _MAX_STAGES:
            return None
        if not (longer := _preceded(cut, stages, axis)) or not self.is_narrow(longer):
            return None
        # Other passes know better what to do with a loop that holds no stencil.
        has_halo = any(longer.parts[stage].window.halo for stage in stages)
        return longer if has_halo or as_stage(item) else None

    def is_narrow(self, cut: Cut) -> bool:
        widest = self.hardware.chooser.threshold("max_halo", _MAX_HALO) * self.rows
        windows = [window for _, window in cut.parts.values()]
        return all(
            max(w.halo, abs(w.low)) <= widest * w.scale and w.scale.denominator <= _MAX_ALIGNMENT
            for w in windows
        )

    def closed(
        self, before: tuple[Body, ...], body: Body, after: Body, cut: Cut
    ) -> Pipeline | None:
        """None if a halo would be written to a buffer that others use."""
        others = [item for item in before if not isinstance(item[0], Alloc)]
        outside = names_in([others, after]) | self.used_later | _control_reads(body)
        declared = {item[0].buffer for item in before if isinstance(item[0], Alloc)}
        declared |= {alloc.buffer for alloc in find(body, Alloc)}
        private = tuple(b for b in cut.slabs if b in declared - outside and _is_movable(b))
        rest = tuple(i for i in before if not (isinstance(i[0], Alloc) and i[0].buffer in private))
        pipeline = Pipeline(rest, body, after, (cut,), private)
        is_fixed = _control_reads(body).isdisjoint([*cut.slabs, *cut.accumulated])
        return pipeline if is_fixed and pipeline.sinks and _is_partition(pipeline, cut) else None

    def pays(self, pipeline: Pipeline) -> bool:
        """Stages that merely share their rows are left to `fuse_rows`."""
        (cut,), hardware = pipeline.cuts, self.hardware
        parts, times = cut.parts.values(), hardware.chooser.threshold("min_passed_budgets", 1)
        if any(window.halo for _, window in parts):
            is_large = pipeline.passed > times * budget(hardware.levels[0])
            return is_large and not (times and self.is_too_tall(pipeline))
        are_rows = len({(axis.stop, window) for axis, window in parts}) == 1
        if not cut.accumulated and (are_rows or any(map(_has_contraction, cut.parts))):
            return False
        merged = _MERGE_PASSES * hardware.cores * sum(map(size_of, cut.accumulated))
        # A reduction that runs by itself, on one core, has to fetch what the others wrote.
        is_small = cut.accumulated and merged < budget(hardware.levels[0])
        level = hardware.levels[0] if is_small else home_level(hardware)
        return pipeline.passed > times * (hardware.cores * budget(level) + merged)

    def is_too_tall(self, pipeline: Pipeline) -> bool:
        """Whether it cuts only across rows, into strips that must be narrow to fit the cache."""
        (cut,), hardware = pipeline.cuts, self.hardware
        is_across = not hardware.scratchpads and 0 < _stride(cut) <= len(cut.slabs)
        column = sum(map(size_of, pipeline.uses)) / self.rows
        return is_across and column * _MIN_WIDTH > budget(home_level(hardware))

    def with_other_cuts(self, pipeline: Pipeline) -> Pipeline:
        """Cut it along every other dimension that its stages can follow, outermost first."""
        (first,) = cuts = [*pipeline.cuts]
        stages = list(first.parts)[::-1]
        for axis in () if first.accumulated else parallel_axes(stages[-1]):
            self.rows, cut = typical(axis.stop), _preceded(Cut(), stages, axis)
            is_legal = cut and not cut.accumulated and _is_partition(pipeline, cut)
            if cut and is_legal and self.is_narrow(cut) and all(_cross(cut, c) for c in cuts):
                cuts.append(cut)
        return replace(pipeline, cuts=tuple(sorted(cuts, key=_stride, reverse=True)))


def _stride(cut: Cut) -> int:
    return sum(typical(strides_of(buffer)[slab.dimension]) for buffer, slab in cut.slabs.items())


def _preceded(cut: Cut, stages: Sequence[Stage], axis: Index) -> Cut | None:
    """With more stages in front. The very last one is cut along `axis`."""

    def step(cut: Cut | None, stage: Stage) -> Cut | None:
        if not cut or stage in cut.parts:
            return None
        return cut.preceded_by(stage) if cut.parts else cut.along(stage, axis)

    start: Cut | None = cut
    return reduce(step, stages[::-1], start)


def _control_reads(body: Body) -> frozenset[Buffer]:
    """What is read outside the stages, which every tile does in full."""

    def parts(body: Body) -> Iterator[Node]:
        for item in groups(body):
            if isinstance(item, Statement) and not as_stage(item):
                yield from (part for part in item.children if isinstance(part, Expr))
                yield from (each.stop for each in indices_of(item))
                yield from (part for inner in bodies(item) for part in parts(inner))

    return loaded(list(parts(body)))


def _is_partition(pipeline: Pipeline, cut: Cut) -> bool:
    return not any(cut.parts[stage].window.halo for stage in pipeline.sinks)


def _cross(one: Cut, other: Cut) -> bool:
    """Whether two cuts are along different axes of each stage, and of each buffer."""
    axes = (part.axis is not other.parts[stage].axis for stage, part in one.parts.items())
    sides = (slab.dimension != other.slabs[b].dimension for b, slab in one.slabs.items())
    return all(axes) and all(sides)


def is_large_contraction(generic: Generic) -> bool:
    """Whether it reuses its operands enough to pack them."""
    axes = generic.parallel, generic.serial
    return reused_factors(generic.body, *axes, _MIN_PACKED_REUSE, trips) > 1


def _has_contraction(stage: Stage) -> bool:
    return any(map(is_large_contraction, find(stage, Generic)))
