"""Histograms and group sums: keys are computed in vectors, and each core has its own bins."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from kachel.hardware import Hardware
from kachel.ir.expr import (
    ONE,
    Apply,
    Const,
    Expr,
    Index,
    apply,
    cast,
    ceil_div,
    const,
    identity_of,
    index,
    known,
    linear,
    maximum,
    product,
    span_of,
)
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    groups,
    indices_of,
    is_in_range,
    loaded,
    loops,
    map_bodies,
    pointwise,
    put,
    update_of,
    walk,
    written,
)
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Body, Buffer, If, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.caches import budget
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.analysis.iteration_counts import size_of, trips, typical
from kachel.lowering.transforms.dead_fills import whole_fill
from kachel.lowering.transforms.subranges import restricted

_BLOCK = 256
"""The points whose keys are computed together."""
_COPIES = 4
"""Neighbouring points use different copies of the bins, so that none waits for the one before."""
_MIN_POINTS_PER_BIN = 4
_MIN_BINS = 64
"""Fewer cost as much to set up and to merge."""
_MIN_BLOCKED_AXIS = 16
_MAX_UPDATES = 8
_EXACT_INTEGERS = {Type.F32: 2**24, Type.F64: 2**53}


def privatise_histograms(kernel: Kernel, hardware: Hardware) -> Kernel:
    """For updates whose order is free, or shows in no bit: those of integers, extremes and counts.

    Before:  y[key(x[p])] += 1 for p in P if test(x[p])
    After:   parallel share: (bins[share, :] = 0
                 for ps in tiles(share): (keys[p] = key(x[p]) if test(x[p]) else SPARE for p in ps
                                          bins[share, keys[p]] += 1 for p in ps))
             y[k] += bins[share, k] for share in order
    """
    numbers = count()

    def block(body: Body) -> Iterator[Statement]:
        fills: dict[Buffer, Expr] = {}  # The buffers that still hold a constant.
        for item in groups(body):
            members = item if isinstance(item, tuple) else (item,)
            generic = _as_generic(members[0]) if len(members) == 1 else None
            found = generic and _Histogram(generic, fills, f"h{next(numbers)}", hardware)
            if found and found.is_legal and found.pays:
                yield from found.privatised()
            else:
                is_leaf = isinstance(members[0], Generic | Parallel)
                yield from members if is_leaf else (map_bodies(members[0], block),)
            fills = {b: value for b, value in fills.items() if b not in written(members)}
            fills |= {store.buffer: store.value for store in map(whole_fill, members) if store}

    return kernel.with_body(block(kernel.body))


def _as_generic(statement: Statement) -> Generic | None:
    """A statement or a `parallel` loop on scalars, with no loop inside."""
    if not isinstance(statement, Generic | Parallel):
        return None
    axes, inner = indices_of(statement), [each for each, _ in walk(statement.body)]
    is_box = not find([a.stop for a in axes], Load) and all(a.step is ONE for a in axes)
    if not (is_box and all(isinstance(each, Store | If | Alloc) for each in inner)):
        return None
    if any(alloc.buffer.shape for alloc in find(statement, Alloc)):
        return None
    if isinstance(statement, Generic):
        return statement
    kinds = (Kind.REDUCTION,) * len(axes)
    return Generic(axes, kinds, statement.body, statement.line) if statement.accumulated else None


@dataclass
class _Histogram:
    generic: Generic
    fills: Mapping[Buffer, Expr]
    suffix: str
    hardware: Hardware

    @cached_property
    def updates(self) -> list[Store]:
        """The stores that outlive a point."""
        own = {alloc.buffer for alloc in find(self.generic, Alloc)}
        return [
            s for s, _ in walk(self.generic.body) if isinstance(s, Store) and s.buffer not in own
        ]

    @cached_property
    def ops(self) -> dict[Buffer, str]:
        return {s.buffer: update[0] for s in self.updates if (update := update_of(s))}

    @cached_property
    def is_legal(self) -> bool:
        stores = self.updates
        updates = [update_of(store) for store in stores]
        if not all(u and u[0] == self.ops[s.buffer] for s, u in zip(stores, updates, strict=True)):
            return False
        blanks: dict[Node, Node] = dict.fromkeys(stores, Statement())
        operands = [(s.indices, u[1]) for s, u in zip(stores, updates, strict=True) if u]
        read = loaded([rewrite(self.generic.body, blanks.get), operands])
        is_free = Kind.ORDERED not in self.generic.kinds or all(map(self.is_exact, stores))
        return is_free and read.isdisjoint(self.ops) and self.share is not None

    def is_exact(self, store: Store) -> bool:
        """Whether consecutive parts of the updates can be done apart, and then be combined."""
        type, update = store.buffer.type, update_of(store)
        if not type.is_float or self.ops[store.buffer] in ("min", "max"):
            return True
        match update, self.fills.get(store.buffer):
            case ("add", (Const(step),)), Const(start) if step > 0 and step % 1 == start % 1 == 0:
                points = math.prod(span_of(axis.stop)[1] for axis in self.generic.axes)
                most = abs(start) + step * points * len(self.updates)
                return most <= _EXACT_INTEGERS.get(type, 0)
        return False

    @cached_property
    def keeps_order(self) -> bool:
        """Of 0 and -0, the least or the greatest is the last."""
        is_extreme = (b.type.is_float and op in ("min", "max") for b, op in self.ops.items())
        return Kind.ORDERED in self.generic.kinds and any(is_extreme)

    @cached_property
    def long_axes(self) -> list[Index]:
        return [a for a in self.generic.axes if typical(a.stop) >= _MIN_BLOCKED_AXIS]

    @cached_property
    def share(self) -> Index | None:
        """The axis that the cores divide."""
        axes = self.generic.serial[:1] if self.keeps_order else self.generic.serial
        return next((axis for axis in axes if axis in self.long_axes), None)

    @property
    def pays(self) -> bool:
        """Updates of long rows are vectors as they are. Many bins cost too much to merge."""
        generic, hardware = self.generic, self.hardware
        is_keyed = all(loaded(store.indices) for store in self.updates)
        sizes = [span_of(product(buffer.shape))[1] for buffer in self.ops]
        bins = sum(max(_MIN_BINS, typical(product(buffer.shape))) for buffer in self.ops)
        least = hardware.chooser.threshold("min_points_per_bin", _MIN_POINTS_PER_BIN)
        inner = generic.axes[generic.axes.index(self.long_axes[-1]) + 1 :]
        return (
            is_keyed
            and 0 < len(self.updates) <= _MAX_UPDATES
            and trips(generic.parallel) <= _COPIES
            and all(span_of(axis.stop)[1] < _MIN_BLOCKED_AXIS for axis in inner)
            and max(sizes) < 2**28
            and trips(generic.axes) >= least * hardware.cores * self.copies * bins
        )

    @cached_property
    def copies(self) -> int:
        fits = _COPIES * sum(map(size_of, self.ops)) <= budget(self.hardware.levels[0])
        return _COPIES if fits and not self.keeps_order else 1

    def spacing(self, target: Buffer) -> Expr:
        """From one copy of the bins to the next. Spare bins take the points that are skipped."""
        return (
            product(target.shape) + max(_field(s) for s in self.updates if s.buffer is target) + 1
        )

    def privatised(self) -> Iterator[Statement]:
        axis, cores, line = self.share, self.hardware.cores, self.generic.line
        assert axis
        size = maximum(ceil_div(axis.stop, cores), 1)
        share = Index(f"{axis.name}.{self.suffix}", axis.stop, size)
        bins, fills, merges = dict[Buffer, Buffer](), list[Statement](), list[Statement]()
        for target, op in self.ops.items():
            name, spacing = f"{target.name}.{self.suffix}", self.spacing(target)
            # A line apart, so that cores share none.
            row = spacing * self.copies + self.hardware.levels[0].alignment // target.type.bytes
            bins[target] = own = Buffer(name, target.type, (index(cores), row))
            each = Index(f"bin.{name}", row)
            start = Store(own, (share // size, each), identity_of(op, own.type))
            fills.append(pointwise([each], start, line))
            axes = tuple(Index(f"d{n}.{name}", extent) for n, extent in enumerate(target.shape))
            parts = Index(f"core.{name}", share.count), Index(f"copy.{name}", index(self.copies))
            part = Load(own, (parts[0], parts[1] * spacing + _flat(target, axes)))
            merge = Store(target, axes, Apply(op, (Load(target, axes), part), target.type))
            kinds = (Kind.PARALLEL,) * len(axes) + (Kind.ORDERED,) * 2
            merges.append(Generic((*axes, *parts), kinds, (merge,), line))
            yield Alloc(own)
        points = restricted(self.generic, {axis: Subrange(share, share.length)})
        yield Parallel((share,), (*fills, *self.in_blocks(points, bins, share // size)), line=line)
        yield from merges

    def in_blocks(self, generic: Generic, bins: dict[Buffer, Buffer], core: Expr) -> Body:
        """Loop fission: for each block of points, first the keys and values, then the updates."""
        at = self.generic.axes.index(self.long_axes[-1])
        outer, axis = generic.axes[:at], generic.axes[at]
        block = Index(f"{axis.name}.block.{self.suffix}", axis.stop, index(_BLOCK))
        inner = restricted(generic.along(generic.axes[at:]), {axis: Subrange(block, block.length)})
        shape = tuple(maximum(each.stop, 0) for each in inner.axes)
        allocs, first, last, updates = (list[Statement]() for _ in range(4))

        def staged(default: Expr, offset: Expr | None = None) -> tuple[Load, Load]:
            """A scalar for the first loop to set, and the element that the second finds it in."""
            name = f"{self.suffix}.{len(allocs)}"
            scalar = Load(Buffer(f"item.{name}", default.type, ()))
            element = Load(Buffer(f"items.{name}", default.type, shape), inner.axes)
            allocs.append(Alloc(element.buffer))
            first.extend([Alloc(scalar.buffer), put(scalar, default)])
            last.append(put(element, apply("add", scalar, offset) if offset else scalar))
            return scalar, element

        def keyed(body: Body, *, is_certain: bool = False) -> Iterator[Statement]:
            # Those that neighbouring updates can share.
            keys: dict[tuple[Expr, Expr, Expr], Load] = {}
            for statement in body:
                update = update_of(statement) if isinstance(statement, Store) else None
                if not (isinstance(statement, Store) and update and statement.buffer in bins):
                    keys.clear()
                    yield map_bodies(statement, keyed)
                    continue
                target, spacing = statement.buffer, self.spacing(statement.buffer)
                field = _field(statement)
                if (
                    key := (
                        _flat(target, statement.indices) - field,
                        spacing,
                        product(target.shape),
                    )
                ) not in keys:
                    copy = cast(inner.axes[0] % self.copies * spacing, Type.I32)
                    scalar, keys[key] = staged(cast(product(target.shape), Type.I32), copy)
                    yield put(scalar, key[0])
                own = Load(bins[target], (core, cast(keys[key], Type.INDEX) + field))
                moves: dict[Node, Node] = {statement.target: own}
                for operand in (each for each in update[1] if each.names):
                    if not _is_plain_load(operand, is_certain):
                        scalar, moves[operand] = staged(const(0, operand.type))
                        yield put(scalar, operand)
                updates.append(put(own, rewrite(statement.value, moves.get)))

        body = tuple(keyed(inner.body, is_certain=True))
        kinds = [(kind,) * len(inner.axes) for kind in (Kind.PARALLEL, Kind.ORDERED)]
        keys = inner.but(kinds=kinds[0], body=(*first, *body, *last))
        counts = inner.but(kinds=kinds[1], body=tuple(updates))
        return loops((*outer, block), (*allocs, keys, counts))


def _flat(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    return linear((at * stride, 1) for at, stride in zip(indices, buffer.row_major, strict=True))


def _field(update: Store) -> int:
    """A small constant as the last subscript. The updates of a record's fields share its key."""
    last = known(update.indices[-1]) or 0
    return last if 0 <= last < _MIN_BLOCKED_AXIS else 0


def _is_plain_load(value: Expr, is_certain: bool) -> bool:
    """Whether the loop of updates can read it for itself, at the points that are skipped too."""
    is_direct = isinstance(value, Load) and bool(value.indices) and not loaded(value.indices)
    return isinstance(value, Load) and is_direct and (is_certain or is_in_range(value))
