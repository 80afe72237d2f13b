"""Split tiling of time loops: a core takes its rows through several steps while they are cached.

The rows form a ring, which is cut into chunks. A block of steps has two phases. In the first, each
chunk advances a trapezoid that narrows from step to step, and so needs nothing of its neighbours.
In the second, the widening triangles between those are filled in. Nothing is computed twice.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import count, product

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.dependences import defined_in
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Load,
    Store,
    accesses,
    groups,
    loaded,
    map_bodies,
    strides_of,
    written,
)
from kachel.ir.nodes import contains, find, names_in, substitute
from kachel.ir.presburger import can_hold
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.lowering.analysis.caches import budget
from kachel.lowering.analysis.dependences import private_buffers
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.analysis.iteration_counts import size_of, trips, typical
from kachel.lowering.analysis.operands import is_array
from kachel.lowering.analysis.pipelines import is_large_contraction
from kachel.lowering.transforms.factorisations.pivots import MAX_PARTS
from kachel.lowering.transforms.subranges import restricted

_MIN_ROWS = 16
_MIN_BYTES = 1 << 16
_MIN_RUN = 4096
"""The bytes of one array in a chunk. With fewer, the ends of loops take most of the time."""
_MAX_REACH = 8
_ENOUGH_STEPS, _MAX_STEPS = 6, 64
"""In a block. A larger cache is used only if a smaller one holds fewer than enough."""


def tile_time_loops(kernel: Kernel, hardware: Hardware) -> Kernel:
    """It takes a loop whose statements reach only a few rows away in the arrays that it writes.

    Before:  for t in T: (b[i] = f(a[i - 1], a[i + 1]);  a[i] = g(b[i]))
    After:   for ts in tiles(T), phase in 2: parallel chunk: for t in ts: (b[i] = ... for i in ...)
    """
    numbers = count()

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            nest = isinstance(statement, For) and _nest_of(statement, hardware)
            if nest and (sizes := nest.sizes(hardware)):
                yield from nest.build(*sizes, f"s{next(numbers)}")
            else:
                yield statement if isinstance(statement, Parallel) else map_bodies(statement, block)

    return kernel.with_body(block(kernel.body))


@dataclass(frozen=True)
class _Stage:
    """A statement, or a group, of a time step. Each of its points has a position among the rows."""

    body: Body
    position: e.Expr
    axis: e.Index | None
    """The one that moves the position, a row at a time."""
    reach: tuple[tuple[Buffer, bool, int, int], ...]
    """For each access: the array, whether it is a write, and its least and greatest distance."""

    def lag_behind(self, earlier: _Stage, sign: int) -> int | None:
        """How far inside an earlier stage's rows it must stay: at the low end, or high if -1."""
        pairs = product(earlier.reach, self.reach)
        ties = ((a, b) for a, b in pairs if a[0] is b[0] and (a[1] or b[1]))
        return max((a[3] - b[2] if sign > 0 else b[3] - a[2] for a, b in ties), default=None)

    def between(self, low: e.Expr, high: e.Expr) -> Body:
        """Its points whose positions are in a range."""
        if not (axis := self.axis):
            return (If(e.within(self.position, low, high), self.body),)
        offset = self.position - axis
        start = e.maximum(low - offset, 0)
        rows = Subrange(start, e.minimum(high - offset, axis.stop) - start)
        if isinstance(loop := self.body[0], Parallel):
            own = e.Index(axis.name, rows.length)
            indices = tuple(own if each is axis else each for each in loop.indices)
            return (loop.but(indices=indices, body=substitute(loop.body, {axis: start + own})),)
        return tuple(restricted(x, {axis: rows}) for x in self.body if isinstance(x, Generic))


def _nest_of(loop: For, hardware: Hardware) -> _Nest | None:
    kinds = Alloc | Store | If | For | Parallel | Generic
    is_plain = all(isinstance(each, kinds) for each in find(loop, Statement))
    if not is_plain or loop.running or loop.index.step is not e.ONE or find(loop, Check):
        return None
    extents = [axis.stop for each in find(loop, Generic) for axis in each.axes]
    if trips([loop.index]) <= MAX_PARTS and loop.index in names_in(extents):  # It is not time.
        return None
    if any(map(is_large_contraction, find(loop, Generic))):  # It has tiles of its own.
        return None
    private = {buffer for buffers in private_buffers(loop.body).values() for buffer in buffers}
    own = {each.buffer for each in loop.body if isinstance(each, Alloc) and each.buffer.shape}
    temporaries = sorted(own - private, key=lambda buffer: buffer.name)
    arrays = [x for x in written(loop.body) - defined_in(loop.body) if x.shape] + temporaries
    least = hardware.chooser.threshold("min_time_tiled_rows", _MIN_ROWS)
    dimensions = {x: n for x in arrays if (n := _row_dimension(x, least)) is not None}
    shapes = names_in([buffer.shape for buffer in temporaries])
    if not arrays or len(dimensions) < len(arrays) or not shapes.isdisjoint(defined_in(loop)):
        return None
    extents = sorted((x.shape[n] for x, n in dimensions.items()), key=lambda extent: extent.digest)
    rows, items = reduce(e.maximum, extents), list[Statement | _Stage]()
    for item in groups(loop.body):
        body = item if isinstance(item, tuple) else (item,)
        if isinstance(item, Alloc):
            items += [item] * (item.buffer not in temporaries)
        elif names_in(body).isdisjoint(arrays) and not any(x.shape for x in written(body)):
            if contains(body, Generic, For, Parallel):
                return None
            items += body
        elif stage := _stage_of(body, dimensions, rows, written(loop.body) - private):
            items.append(stage)
        else:
            return None
    return _Nest(loop, items, temporaries, rows)


def _touched(element: Load, time: e.Index) -> int:
    """The bytes of an array that one step uses."""
    pairs = zip(element.indices, element.buffer.shape, strict=True)
    return size_of(element.buffer) // max([1, *(typical(n) for at, n in pairs if at is time)])


def _row_dimension(buffer: Buffer, least: int) -> int | None:
    """The axis with the longest stride, of those that are long enough to cut."""
    long = [n for n, extent in enumerate(buffer.shape) if typical(extent) >= least]
    return max(long, key=lambda n: abs(typical(strides_of(buffer)[n])), default=None)


def _stage_of(
    body: Body, dimensions: dict[Buffer, int], rows: e.Expr, changed: frozenset[Buffer]
) -> _Stage | None:
    first, inner = body[0], defined_in(body)
    targets = [store.target for store in find(body, Store) if store.buffer not in inner]
    targets = [target for target in targets if target.buffer in changed]
    if not targets or any(target.buffer not in dimensions for target in targets):
        return None
    position = targets[0].indices[dimensions[targets[0].buffer]]
    free = first.parallel if isinstance(first, Generic) else ()
    if isinstance(first, Parallel) and not first.accumulated:
        free = tuple(axis for axis in first.indices if axis.step is e.ONE)
    axis = next((axis for axis in free if affine(position, [axis]).step(axis) == 1), None)
    if not (position - axis if axis else position).names.isdisjoint({*inner, *changed}):
        return None
    ranges = [name.stop for name in inner if isinstance(name, e.Index)]
    is_outside = can_hold(e.negate(e.within(position, e.ZERO, rows)))
    if is_outside or not loaded(ranges).isdisjoint(dimensions):
        return None
    reach = []
    for element in (each for each in accesses(body) if each.buffer in dimensions):
        if not (ends := _distances(element.indices[dimensions[element.buffer]], position, rows)):
            return None
        reach.append((element.buffer, element in targets, *ends))
    return _Stage(body, position, axis, tuple(dict.fromkeys(reach)))


def _distances(row: e.Expr, position: e.Expr, rows: e.Expr) -> tuple[int, int] | None:
    """The least and greatest distance of a row from a position, round the ring."""
    if isinstance(row, e.Apply) and row.op == "mod" and row.args[1] is rows:
        row = row.args[0]
    gap = row - position
    if (exact := e.known(gap)) is not None and (size := e.known(rows)):
        nearest = (exact + size // 2) % size - size // 2
        gap = e.index(nearest)
    if max(map(abs, gap.interval)) <= _MAX_REACH:
        return gap.interval
    for most in (1, 2, _MAX_REACH) if not find(gap, Load) else ():
        if not can_hold(e.negate(e.within(gap, e.index(-most), e.index(most + 1)))):
            return -most, most
    return None


@dataclass
class _Nest:
    loop: For
    items: list[Statement | _Stage]
    """The stages, and the statements on scalars between them, which every task repeats."""
    temporaries: list[Buffer]
    rows: e.Expr

    def __post_init__(self) -> None:
        self.stages = [item for item in self.items if isinstance(item, _Stage)]
        self.low, self.high = self.skew(1), self.skew(-1)

    def skew(self, sign: int) -> tuple[list[int], int]:
        """How far one edge of a trapezoid has moved in at each stage, and after each whole step."""
        lags = {
            (a, b): lag
            for (a, one), (b, other) in product(enumerate(self.stages), repeat=2)
            if (lag := other.lag_behind(one, sign)) is not None
        }
        shifts: list[int] = []
        for b in range(len(self.stages)):
            shifts.append(max([0, *(shifts[a] + lags[a, b] for a in range(b) if (a, b) in lags)]))
        return shifts, max([0, *(shifts[a] + lag - shifts[b] for (a, b), lag in lags.items())])

    def steps_within(self, chunk: int) -> int:
        """The longest block whose triangles neither meet nor depend on each other."""
        (lows, low), (highs, high) = self.low, self.high
        reach = max(max(-least, most) for stage in self.stages for *_, least, most in stage.reach)
        room = chunk - max(lows) - max(highs) - 2 * reach
        return min(_MAX_STEPS, room // max(1, low + high) + 1, trips([self.loop.index]))

    def spreads(self) -> bool:
        """Whether a step reads what the last left in other rows. If not, `fuse_halos` is better."""
        reach = (each for stage in self.stages for each in stage.reach)
        return any((least or most) and x not in self.temporaries for x, _, least, most in reach)

    def sizes(self, hardware: Hardware) -> tuple[e.Expr, int] | None:
        """The number of chunks, and the steps in a block. None if tiling would not pay."""
        if self.temporaries and not self.spreads():
            return None
        rows, fewest = typical(self.rows), e.span_of(self.rows)[0]
        moving = {
            element.buffer: element
            for stage in self.stages
            for element in filter(is_array, accesses(stage.body))
            if stage.axis in element.names and Alloc(element.buffer) not in self.items
        }
        total = sum(_touched(each, self.loop.index) for each in moving.values())
        if total <= hardware.chooser.threshold("min_time_tiled_bytes", _MIN_BYTES):
            return None
        row_bytes = max(map(size_of, written(self.loop.body))) / rows
        best, enough = (0, 1), min(_ENOUGH_STEPS, trips([self.loop.index]))
        for level in hardware.levels:
            room = budget(level) / (hardware.cores if level.shared else 1)
            chunks = e.round_up(e.ceil_div(total, max(1, int(room))), hardware.cores)
            chunk = min(rows // chunks, fewest)
            if chunk * row_bytes < hardware.chooser.threshold("min_time_tiled_run", _MIN_RUN):
                continue
            if best[1] < enough and self.steps_within(chunk) > best[1]:
                best = chunk, self.steps_within(chunk)
                number = e.index(chunks) if rows == fewest else self.rows // chunk
        return (number, best[1]) if best[0] else None

    def build(self, chunks: e.Expr, steps: int, suffix: str) -> Body:
        time, rows = self.loop.index, self.rows
        block = e.Index(f"{time.name}.block", time.stop, e.index(steps))
        step = e.Index(time.name, block.length)
        phase, chunk = e.Index(f"phase.{suffix}", e.index(2)), e.Index(f"chunk.{suffix}", chunks)
        is_first = e.apply("eq", phase, e.ZERO)
        start, stop = chunk * rows // chunks, (chunk + 1) * rows // chunks
        # The triangle at the end of the last chunk goes on at row 0, on a second lap.
        wraps = e.all_of([e.negate(is_first), e.apply("eq", chunk, chunks - 1)])
        body: list[Statement] = []
        for item in self.items:
            if not isinstance(item, _Stage):
                body.append(item)
                continue
            number = next(n for n, stage in enumerate(self.stages) if stage is item)
            low, high = (step * each + shifts[number] for shifts, each in (self.low, self.high))
            lap = e.Index(f"lap.{suffix}.{number}", e.cond(e.negate(wraps), e.ONE, e.index(2)))
            first = e.cond(is_first, start + low, stop - high) - lap * rows
            end = e.cond(is_first, stop - high, stop + low) - lap * rows
            own = [each for each in body if isinstance(each, Alloc) and each.buffer.shape]
            own = [each for each in own if each.buffer in names_in(item.body)]
            body = [each for each in body if each not in own]
            body.append(For(lap, (*own, *item.between(first, end))))
        scalars = tuple(item for item in self.items if isinstance(item, Statement))
        carried = sorted(written(scalars) - defined_in(scalars), key=lambda buffer: buffer.name)
        copies = {x: x.but(name=f"{x.name}.{suffix}") for x in carried}
        task = (
            *(s for old, new in copies.items() for s in (Alloc(new), Store(new, (), Load(old)))),
            For(step, substitute(tuple(body), {time: block + step, **copies})),
        )
        result = [For(phase, (Parallel((chunk,), task),))]
        if carried:
            again = e.Index(f"{time.name}.again", block.length)
            scalars = tuple(x for x in scalars if not (isinstance(x, Alloc) and x.buffer.shape))
            result.append(For(again, substitute(scalars, {time: block + again})))
        return *map(Alloc, self.temporaries), For(block, tuple(result))
