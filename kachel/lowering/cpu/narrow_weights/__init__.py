"""Products with narrow weights, which stay narrow in memory and are unpacked where they are used.

`products.py` brings the spellings to one form, `words.py` puts integers into dot products, and
`panels.py` copies weights into the order of their use. This file chooses among the loop bodies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

from kachel.dialect.operations import native
from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir import intervals
from kachel.ir.affine import affine
from kachel.ir.expr import Expr, Index
from kachel.ir.kernel import (
    BF16_DOT,
    NIBBLE_DOT,
    Load,
    address,
    always_evaluated,
    indices_of,
    loops,
    map_bodies,
)
from kachel.ir.nodes import Node, contains, find, names_in, rewrite, substitute
from kachel.ir.program import Assign, Block, Body, Buffer, Declare, Read, Reduce, Role, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.dependences import determined
from kachel.lowering.analysis.dots import BYTE_DOTS, NIBBLE_CHAIN, available_dots, half_word
from kachel.lowering.analysis.iteration_counts import size_of, trips
from kachel.lowering.cpu.cost.parameters import threshold
from kachel.lowering.cpu.narrow_weights.panels import Panels
from kachel.lowering.cpu.narrow_weights.products import (
    Axes,
    WeightedSum,
    plus,
    points_of,
    split,
    summed,
    times,
    weighted_sum,
)
from kachel.lowering.cpu.narrow_weights.words import Dots
from kachel.lowering.transforms.stages import Stage, find_stages, inlined, without_unread

_PANEL_VECTORS = 4
_MAX_GROUP = 512
"""The longest sum that one accumulator takes before it is scaled."""

Pairs = list[tuple[Expr, Expr]]


def stream_narrow_weights(
    body: Body, fresh: Callable[[str], str], bound: Collection[str], hardware: Hardware
) -> Body:
    """It takes the statements of a checked op. `bound` has the names of its bound inputs."""
    constant = {b for b in names_in(body) if isinstance(b, Buffer) and b.name in bound}
    constant |= {b for b in names_in(body) if isinstance(b, Buffer) and b.role is Role.TABLE}
    once: list[Statement] = []

    def block(body: Body, around: Axes, outer: Mapping[Buffer, Stage]) -> Body:
        """Weights that a statement has unpacked into a buffer are read from their source."""
        own = find_stages(body, lambda _: True) if contains(body, Reduce) else {}
        result: list[Statement] = []
        for at, statement in enumerate(body):
            earlier = {b: s._replace(position=-1) for b, s in own.items() if s.position < at}
            stages = {**outer, **earlier}
            if isinstance(statement, Assign):
                unpacking = {b: s for b, s in stages.items() if _unpacks(s.definition, hardware)}
                ways = dict.fromkeys([inlined(statement, unpacking, 0), statement])
                found = (rewritten(way, around) for way in ways)
                result += next(filter(None, found), (statement,))
            else:
                inside = around + indices_of(statement)
                result.append(map_bodies(statement, partial(block, around=inside, outer=stages)))
        new = tuple(result)
        return without_unread(new, own) if own and new != body else new

    def rewritten(statement: Assign, around: Axes) -> Body | None:
        if not (output := _output_axis(statement)):
            return None
        width = _PANEL_VECTORS * hardware.vector.bytes // 4
        panels = Panels(statement, output, width, around, constant, fresh)
        statements = _Rewriter(panels, hardware).statements()
        once.extend(panels.once)
        return statements

    body = block(body, (), {})
    return *once, *body


def _unpacks(stage: Assign, hardware: Hardware) -> bool:
    """Whether it makes a large buffer from far fewer bytes."""
    size = size_of(stage.target.buffer)
    sources = sum(map(size_of, {read.buffer for read in find(stage.value, Read)}))
    return 0 < 3 * sources <= 2 * size and size >= threshold("min_narrow_bytes", hardware)


def _output_axis(statement: Assign) -> Index | None:
    """The axis along which the results of a statement with a sum are contiguous."""
    axes, subscripts = statement.axes, statement.target.subscripts
    stops = [axis.stop for axis in axes]
    is_box = statement.condition is e.TRUE and names_in(stops).isdisjoint(axes)
    if not (is_box and find(statement.value, Reduce)) or find(stops, Read):
        return None
    if len(determined(subscripts, axes)) < len(axes):
        return None
    return next((axis for axis in axes if _stride(statement.target, axis) == 1), None)


def _stride(read: Read, axis: Index) -> int | None:
    return affine(address(Load(read.buffer, read.subscripts)), [axis]).step(axis)


@dataclass
class _Rewriter:
    panels: Panels
    hardware: Hardware

    def __post_init__(self) -> None:
        self.statement, self.output = self.panels.statement, self.panels.output
        self.ops, self.fresh = available_dots(self.hardware), self.panels.fresh
        self.rows: Axes = ()

    def statements(self) -> Body | None:
        parts = always_evaluated(self.statement.value, (Reduce, Block))
        sums = (part for part in parts if isinstance(part, Reduce))
        found = {part: weighted_sum(part, self.output, self.fresh) for part in sums}
        new: dict[Node, Expr] = {
            part: value for part, total in found.items() if total and (value := self.sum(total))
        }
        return self.panels.build(rewrite(self.statement, new.get), self.rows) if new else None

    def sum(self, total: WeightedSum) -> Expr | None:
        """None if the later passes do as well with the sum as it was written."""
        axes, element = (*total.groups, *total.depth), total.element
        rows = tuple(axis for axis in self.statement.axes if axis not in element.names)
        weights = trips(a for a in (*self.statement.axes, *axes) if a in element.names)
        is_short = trips(axes) < threshold("min_weighted_terms", self.hardware)
        if is_short or trips([self.output]) < 2 or self.has_window(total, rows):
            return None
        has_many_rows = trips(rows) >= threshold("min_rows_to_unpack", self.hardware)
        is_large = weights * element.type.bytes >= threshold("min_narrow_bytes", self.hardware)
        is_bound = is_large and self.panels.is_constant(element, axes)
        stride = _stride(element, self.output)
        is_in_panels = stride in (1, 4) and trips([self.output]) <= 2 * self.panels.width
        is_bound &= not is_in_panels
        self.rows = rows
        activation, weight = total.products[0]
        if not activation.type.is_float:
            is_dense = total.is_plain and not total.groups
            has_bytes = any(op in self.ops for op in BYTE_DOTS)
            if is_dense and has_many_rows and (has_bytes or not is_bound):
                return None  # Its words are packed like any operand.
            is_along_depth = _stride(element, total.depth[-1]) == 1 and not total.groups
            is_packed = is_bound or has_many_rows or not is_along_depth
            return self.of_integers(total, is_packed=is_packed and not is_in_panels)
        is_paired = BF16_DOT in self.ops and half_word(activation) and half_word(weight)
        if (total.is_plain or stride is None) and (not is_bound or (is_paired and has_many_rows)):
            return None
        total = self.packed(total) if is_bound else total
        if has_many_rows:
            return self.dequantised(total)
        return self.of_floats(total.unrolled(total.fields), is_nested=is_bound or stride == 1)

    def has_window(self, total: WeightedSum, rows: Axes) -> bool:
        """Whether rows share activations, as in a convolution, or have weights of their own."""
        axes = (*total.groups, *total.depth)
        reads = find([x for x, _ in total.products], Read)
        subscripts = (at.names for read in reads for at in read.subscripts)
        slides = any(not (at.isdisjoint(rows) or at.isdisjoint(axes)) for at in subscripts)
        return slides or not names_in([w for _, w in total.products]).isdisjoint(rows)

    def packed(self, total: WeightedSum) -> WeightedSum:
        """With a copy in the place of each element that belongs to an output.

        Where neighbouring outputs share a word, each gets a byte.
        """
        axes = (*total.groups, *total.depth)
        is_shared = _stride(total.element, self.output) is None

        def rule(node: Node) -> Node | None:
            if not isinstance(node, Expr) or node.is_name or node.names.isdisjoint(axes):
                return node
            is_own = node.names.isdisjoint(self.rows) and contains(node, Read)
            if is_own and is_shared and _fits_a_byte(node) and total.element in find(node, Read):
                return e.cast(self.panels.pack(e.cast(node, Type.I8), axes), node.type)
            if isinstance(node, Read) and not find(node.subscripts, Read):
                return self.panels.pack(node, axes)
            return None

        scales, products = rewrite((total.scales, total.products), rule)
        return replace(total, scales=scales, products=products)

    def dequantised(self, total: WeightedSum) -> Expr:
        """For many rows: plain products, whose weights the tiler unpacks a tile at a time."""
        own = [scale for scale in total.scales if scale.names.isdisjoint(self.rows)]
        others = [scale for scale in total.scales if scale not in own]
        axes = (*total.groups, *total.depth)
        terms = (e.apply("mul", times([x, *others]), times([w, *own])) for x, w in total.products)
        return plus(summed(axes, term) for term in terms)

    def of_floats(self, total: WeightedSum, *, is_nested: bool) -> Expr:
        """For few rows. With the lanes along the depth, the scale is applied for each element."""
        (first, *others), zero = total.products, e.const(0, total.type)
        if is_nested and total.groups and trips(total.depth) * len(total.products) <= _MAX_GROUP:
            add = partial(_chained, "fma", list(total.products))
            return self.scaled(total, total.groups, self.in_registers(total.depth, zero, add))
        term = _chained("fma", others, e.apply("mul", *first))
        return self.scaled(total, (*total.groups, *total.depth), term)

    def of_integers(self, total: WeightedSum, *, is_packed: bool) -> Expr | None:
        total = total.unrolled(total.fields)
        if not (dots := Dots.of(total, self.ops)):
            return None
        pack = self.panels.pack if is_packed else lambda value, _: value
        depth, pairs, start = dots.build(self.panels.stage, pack, self.fresh)
        if dots.op == NIBBLE_DOT:  # Several words at a step, whose products are widened once.
            *outer, last = depth
            most = max(1, NIBBLE_CHAIN // len(pairs)) if is_packed or total.groups else 1
            count = math.gcd(e.known(last.stop) or 1, most)
            step, word = split(last, count, self.fresh)
            places = ({last: step * count + place[word]} for place in points_of((word,)))
            pairs = [pair for place in places for pair in substitute(tuple(pairs), place)]
            depth = (*outer, step)
        add = partial(_chained, dots.op, pairs)
        if not total.groups:
            whole = e.apply("add", summed(depth, add(e.const(0, Type.I32))), start)
            return self.scaled(total, (), e.cast(whole, total.type))
        total = self.packed(replace(total, products=())) if is_packed else total
        part = self.in_registers(depth, start, add)
        return self.scaled(total, total.groups, e.cast(part, total.type))

    def in_registers(self, axes: Axes, start: Expr, add: Callable[[Expr], Expr]) -> Expr:
        """A sum as a loop in its statement's body, so that it gets no buffer."""
        part, where = Read(Buffer(self.fresh("part"), start.type, ()), ()), self.statement.where
        step = Assign((), part, None, add(part), e.TRUE, where)
        return Block((Declare(part.buffer, start, where), *loops(axes, (step,))), part)

    def scaled(self, total: WeightedSum, axes: Axes, term: Expr) -> Expr:
        """A scale that is the same for all groups leaves the outer sum too."""
        inner = [scale for scale in total.scales if not scale.names.isdisjoint(axes)]
        outer = (scale for scale in total.scales if scale not in inner)
        return times([*outer, summed(axes, times([*inner, term]))])


def _chained(op: str, pairs: Pairs, start: Expr) -> Expr:
    return reduce(lambda total, pair: native(op, *pair, total, type=total.type), pairs, start)


def _fits_a_byte(value: Expr) -> bool:
    return value.type is Type.I32 and intervals.contains(Type.I8.limits, e.span_of(value))
