"""Sums of integer activations times bit fields of bytes, by dot products on words of four bytes.

A weight is an unsigned field less an offset, so `sum(x * w)` is `sum(x * field) - offset * sum(x)`.
One shift and one mask take a field from all four bytes of a word.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from kachel.dialect.operations import native
from kachel.ir import expr as e
from kachel.ir.expr import Apply, Expr
from kachel.ir.intervals import contains
from kachel.ir.kernel import DOTS, I16_DOT, NIBBLE_DOT
from kachel.ir.nodes import find, names_in, replaced, substitute
from kachel.ir.program import Read
from kachel.ir.types import Type
from kachel.lowering.analysis.dots import BYTE_DOTS, low_bytes, word_of
from kachel.lowering.cpu.narrow_weights.products import Axes, WeightedSum, plus, split, summed

_BYTES = 4
_SIGN = 0x80


class Field(NamedTuple):
    """The value `((byte ^ flips) >> shift & mask) - offset`."""

    flips: int
    shift: int
    mask: int
    offset: Expr


def field_of(weight: Expr, element: Read) -> Field | None:
    """It is found from the weight's value for each byte, so any spelling will do."""
    offset: Expr = _word(0)
    match weight:
        case Apply("sub", (rest, zero_point)) if element not in find(zero_point, Read):
            weight, offset = rest, zero_point
        case Apply("add", (rest, other)) if element not in find(other, Read):
            weight, offset = rest, e.apply("neg", other)
        case Apply("add", (other, rest)) if element not in find(other, Read):
            weight, offset = rest, e.apply("neg", other)
    if find(weight, Read) != [element] or weight.names != element.names:
        return None
    known = [e.known(replaced(weight, element, e.const(n, element.type))) for n in range(256)]
    values = [value for value in known if value is not None]
    if len(values) < len(known) or len(set(values)) == 1:
        return None
    changes = {bit: values[1 << bit] - values[0] for bit in range(8)}
    shift = min((bit for bit, change in changes.items() if change), default=0)
    flips, least = sum(1 << bit for bit, change in changes.items() if change < 0), min(values)
    mask = max(values) - least
    is_field = all(v - least == (n ^ flips) >> shift & mask for n, v in enumerate(values))
    offset = e.apply("sub", offset, _word(least)) if least else offset
    return Field(flips, shift, mask, offset) if is_field and mask << shift < 256 else None


@dataclass(frozen=True)
class Dots:
    """How the products of a sum go into dot product instructions."""

    total: WeightedSum
    fields: tuple[Field, ...]
    op: str
    side: int
    """Which of the instruction's words holds the weights."""

    @classmethod
    def of(cls, total: WeightedSum, ops: Sequence[str]) -> Dots | None:
        """`total` has no axis that picks fields."""
        element, last = total.element, total.depth[-1]
        if element.type.bytes != 1 or (e.known(last.stop) or 1) % _BYTES:
            return None
        found = [field_of(weight, element) for _, weight in total.products]
        fields = tuple(field for field in found if field)
        flips = reduce(or_, (field.flips for field in fields), 0)
        agree = all(flips & field.mask << field.shift == field.flips for field in fields)
        agree &= len(set(fields)) == 1 or all(field.mask < _SIGN for field in fields)
        if (
            len(fields) < len(found)
            or not agree
            or names_in([f.offset for f in fields]) & {*total.depth}
        ):
            return None
        ways = [(op, side) for op in BYTE_DOTS for side in (0, 1)]
        ways += [(NIBBLE_DOT, 0)] * all(field.mask < 16 for field in fields) + [(I16_DOT, 0)]
        for op, side in ways:
            limits = DOTS[op][1 - side].limits
            if op in ops and all(contains(limits, e.span_of(x)) for x, _ in total.products):
                return cls(total, fields, op, side)
        return None

    def build(
        self,
        stage: Callable[[Expr, Axes], Expr],
        pack: Callable[[Expr, Axes], Expr],
        fresh: Callable[[str], str],
    ) -> tuple[Axes, list[tuple[Expr, Expr]], Expr]:
        """The axes that are left, the words to multiply at each point, and the sum's start.

        `stage` stores what the activations give, and `pack` the words of weights.
        """
        total, part = self.total, DOTS[self.op][self.side]
        *outer, last = total.depth
        step, _ = split(last, _BYTES, fresh)
        is_one_word = bool(outer) and step.stop is e.ONE
        depth, fields = (*outer, *[step] * (not is_one_word)), self.fields
        start = e.ZERO if is_one_word else step * _BYTES
        if part is Type.I8 and any(field.mask >= _SIGN for field in fields):
            moved = fields[0]._replace(flips=fields[0].flips ^ _SIGN)
            fields = (moved._replace(offset=e.apply("sub", moved.offset, _word(_SIGN))),) * len(
                fields
            )

        def word(value: Expr, first: int, size: int) -> Expr:
            places = ({last: start + at} for at in range(first, _BYTES, size))
            return word_of([low_bytes(substitute(value, place), size) for place in places])

        raw = word(e.cast(total.element, Type.I32), 0, 1)
        if flips := reduce(or_, (field.flips for field in fields)):
            raw = e.apply("xor", raw, _repeated(flips, 1))
        raw, pairs = pack(raw, (*total.groups, *depth)), []
        for (activation, _), field in zip(total.products, fields, strict=True):
            for first in range(part.bytes):
                shift = 8 * first + field.shift
                weights = native("arith.shrui", raw, _word(shift)) if shift else raw
                if (mask := _repeated(field.mask, part.bytes)) is not _word(-1):
                    weights = e.apply("and", weights, mask)
                others = stage(word(activation, first, part.bytes), (*total.groups, *depth))
                pairs.append((others, weights) if self.side else (weights, others))
        return depth, pairs, self.excess(fields, stage, pack)

    def excess(
        self,
        fields: Sequence[Field],
        stage: Callable[[Expr, Axes], Expr],
        pack: Callable[[Expr, Axes], Expr],
    ) -> Expr:
        """What the offsets add to a group's sum."""
        total, start = self.total, list[Expr]()
        for offset in dict.fromkeys(f.offset for f in fields if f.offset is not _word(0)):
            own = (
                x for (x, _), f in zip(total.products, fields, strict=True) if f.offset is offset
            )
            activations = summed(total.depth, plus(own))
            factor = e.apply("neg", offset)
            if offset.names:
                start.append(
                    e.apply("mul", stage(activations, total.groups), pack(factor, total.groups))
                )
            else:
                start.append(stage(e.apply("mul", activations, factor), total.groups))
        return plus(start) if start else _word(0)


def _word(value: int) -> Expr:
    return e.const(value, Type.I32)


def _repeated(value: int, size: int) -> Expr:
    """In each part of a word, whose parts have `size` bytes."""
    return _word(sum(value << shift for shift in range(0, 32, 8 * size)))
