"""Loads: contiguous, shuffled or gathered."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from kachel.dialect.text import commas, region
from kachel.ir import bounds
from kachel.ir.expr import (
    ZERO,
    Apply,
    Cond,
    Expr,
    Index,
    apply,
    cast,
    cond,
    index,
    known,
    maximum,
    minimum,
    round_up,
    span_of,
    terms_of,
)
from kachel.ir.kernel import Load, Prefetch, unchecked
from kachel.ir.nodes import find, names_in, replaced, substitute
from kachel.ir.program import Buffer, Role
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.analysis.operands import LINE, LONGEST_SHUFFLED_STEP
from kachel.lowering.codegen.addresses import has_pointer, pattern_of
from kachel.lowering.codegen.builder import Value, element_name, shaped
from kachel.lowering.codegen.frame_access import memref
from kachel.lowering.codegen.gathers import Gathers
from kachel.lowering.codegen.lanes import varies
from kachel.lowering.codegen.lookups import MAX_VECTORS, as_words, looked_up, permutation_width
from kachel.lowering.codegen.transpose import (
    BLOCK_BYTES,
    MAX_INTERLEAVED,
    concatenated,
    paired_order,
)
from kachel.lowering.codegen.values import Active

_AVX_BYTES = 32
_MAX_INSERTED = 3
"""Up to this many elements of a partial vector are loaded one by one."""
_MAX_CLAMPS = 2
_READ_SOON = "rw = 0 : i32, hint = 3 : i32, cache = 1 : i32"


@dataclass
class Loads(Gathers):
    def load(self, node: Load, where: Active) -> Value:
        buffer = node.buffer
        base, stride = self.split(node, where)
        step = known(stride) if stride else None
        everywhere = Active(where.lane, where.lane and where.lane.stop)
        is_safe = where == everywhere or _is_inside(
            node, step != 0 and self.is_divergent(node, where)
        )
        loading = everywhere if is_safe else where
        if step == 0:
            return self.load_scalar(buffer, self.values(base, where), loading.mask)
        assert where.lane
        count = known(loading.count) if loading.count else None
        is_ragged = count is None or bool(loading.mask and loading.mask.lanes)
        if step == 1:
            at, mask = self.values(base, where), self.values.mask(loading)
            is_slow = not self.has_masks(node.type) and (is_ragged or (count or 0) > _MAX_INSERTED)
            if mask and mask.lanes and is_slow and has_pointer(buffer):
                return self.load_around(buffer, at, where.lanes)
            return self.load_vector(buffer, at, where.lanes, mask)
        wanted = self.shuffle_pattern(node.indices[0], where.lane)
        if wanted and (has_pointer(buffer) or not is_ragged):
            if is_ragged:
                return self.shuffled(node, base, wanted, where, None, is_inside=False)
            return self.shuffled(node, base, wanted[:count], where, loading.mask)
        if not stride and (choice := self.unclamped(node, where.lane, _MAX_CLAMPS)):
            return self.values(choice, where)
        if not stride and (words := self.from_registers(node, where)):
            return words
        if stride and loading is everywhere and self.is_gathered_by_hand(buffer):
            first = self.values(base, where)
            return self.strided(buffer, first, self.values(stride, where), where.lanes)
        if not stride and (words := self.from_window(node, where)):
            return words
        return self.gathered(node, where, is_strided=stride is not None)

    def load_word(self, first: Load, where: Active) -> Value | None:
        """If every lane reads the same word, or the one after its neighbour's."""
        buffer, parts = first.buffer, 4 // first.type.bytes
        base, stride = self.split(first, where)
        if stride not in (ZERO, index(parts)) or where.mask or not has_pointer(buffer):
            return None
        if stride is ZERO:
            words = self.load_vector(buffer, self.values(base, where), parts, None)
            return self.builder.extract(
                self.builder.bitcast(words, Type.I32), self.builder.index(0)
            )
        if self.values.mask(where):
            return None
        words = self.load_vector(buffer, self.values(base, where), where.lanes * parts, None)
        return self.builder.bitcast(words, Type.I32)

    def from_registers(self, node: Load, where: Active) -> Value | None:
        """A gather from an array that fits a few vectors."""
        builder, buffer = self.builder, node.buffer
        width, length = permutation_width(where.lanes, self.values.isa), known(buffer.shape[0]) or 0
        if not 0 < length <= MAX_VECTORS * width:
            return None
        starts = range(0, length, width)
        if buffer.values and (words := as_words(buffer)):
            numbers = [word.value for word in words] + [0] * width
            vectors = [builder.vector(numbers[at : at + width], words[0].type) for at in starts]
        elif buffer.type.bytes == 4 and not buffer.values:
            masks = (builder.prefix(length - at, width) for at in starts)
            places = zip(map(builder.index, starts), masks, strict=True)
            vectors = [self.load_vector(buffer, at, width, mask) for at, mask in places]
        else:
            return None
        offsets = builder.spread(self.values.narrow(node.indices[0], where), where.lanes)
        found = self.values.named(looked_up(builder, vectors, offsets))
        return self.values(cast(found, node.type), where)

    def from_window(self, node: Load, where: Active) -> Value | None:
        """A gather whose lanes are often close together, as in resampling.

        Where they turn out to be within two vectors, it loads those and permutes them.
        """
        builder, buffer, lanes = self.builder, node.buffer, where.lanes
        shortest, longest = span_of(buffer.shape[0])
        is_native = node.type.bytes == 4 and permutation_width(lanes, self.values.isa) == lanes
        if not (is_native and has_pointer(buffer) and 2 * lanes <= shortest and longest < 2**31):
            return None
        if not (where.lane and self.is_smooth(node.indices[0], where.lane)):
            return None

        def number(value: int) -> Value:
            return builder.constant(value, Type.I32)

        offsets = builder.frozen(builder.spread(self.offsets(node, where), lanes))
        ends = (builder.extract(offsets, builder.index(lane)) for lane in (0, lanes - 1))
        last = builder.op(
            "arith.subi", builder.convert(self.length(buffer), Type.I32), number(2 * lanes)
        )
        first = builder.op("arith.minui", builder.op("arith.minui", *ends), last)
        places = builder.op("arith.subi", offsets, first)
        are_outside = builder.op("arith.cmpi uge,", places, number(2 * lanes))
        is_spread = builder.any(builder.both(self.values.mask(where), are_outside))

        def permuted() -> Value:
            at = builder.convert(first, Type.INDEX)
            starts = at, builder.op("arith.addi", at, builder.index(lanes))
            vectors = [self.load_vector(buffer, start, lanes, None) for start in starts]
            return looked_up(builder, vectors, places)

        key = f"window {commas(self.uses(buffer, offsets, is_spread))}"
        gathered = partial(self.gathered, node, where, is_strided=False)
        return builder.either(key, is_spread, gathered, permuted, *self.uses(buffer))

    def is_smooth(self, offset: Expr, lane: Index) -> bool:
        """Whether the lanes seem to move slowly along one row, and not as an input says."""
        moving = self.moving(unchecked(offset), lane)
        sources = (each for each in find(moving, Load) if varies(each, lane, self.widths))
        if any(each.type.is_integer or each.buffer.role is Role.INPUT for each in sources):
            return False
        first, last = (typical(substitute(moving, {lane: at})) for at in (ZERO, lane.stop - 1))
        is_slow = abs(last - first) < 2 * typical(lane.stop)
        return is_slow and all(abs(factor) == 1 for _, factor in terms_of(moving)[0])

    def is_divergent(self, node: Load, where: Active) -> bool:
        """Whether a subscript depends on a divergent loop, which lanes leave at different times."""
        stops = names_in([name.stop for name in node.names if isinstance(name, Index)])
        return where.lane in stops or not stops.isdisjoint(self.widths)

    def shuffle_pattern(self, offset: Expr, lane: Index) -> tuple[int, ...] | None:
        """What each lane adds to an offset, if that is known and the lanes are close together."""
        wanted = pattern_of(self.moving(offset, lane), lane)
        is_close = wanted and max(wanted) - min(wanted) <= LONGEST_SHUFFLED_STEP * (len(wanted) - 1)
        return wanted if is_close else None

    def unclamped(self, node: Load, lane: Index, depth: int) -> Expr | None:
        """A read that is clamped, mirrored or wrapped, as a choice between regular reads."""
        (offset,) = node.indices
        if (moving := self.moving(offset, lane)) is ZERO or self.shuffle_pattern(offset, lane):
            return node
        for part in find(moving, Expr) if depth and not find(moving, Load) else ():
            match part:
                case Apply("min" | "max" as op, (left, right)) if lane in part.names:
                    test = apply("le", *((left, right) if op == "min" else (right, left)))
                case Apply("mod") if lane in part.names and (choice := _unwrapped(part)):
                    return self.unclamped(replaced(node, part, choice), lane, depth)
                case Cond(test, left, right) if lane in test.names:
                    pass
                case _:
                    continue
            arms = (replaced(node, part, arm) for arm in (left, right))
            then, otherwise = (self.unclamped(arm, lane, depth - 1) for arm in arms)
            return then and otherwise and cond(test, then, otherwise)
        return None

    def load_around(self, buffer: Buffer, at: Value, lanes: int) -> Value:
        """A vector that may reach over the ends of its buffer. Its lanes there hold anything."""
        builder, vector = self.builder, shaped(element_name(buffer.type), lanes)
        if self.has_masks(buffer.type):
            first, lane = self.values.named(at), builder.vector(range(lanes), Type.I32)
            ends = (minimum(maximum(end - first, 0), lanes) for end in (ZERO, buffer.shape[0]))
            low, high = (builder.convert(self.values(end, Active()), Type.I32) for end in ends)
            tests = (
                builder.op("arith.cmpi sle,", low, lane),
                builder.op("arith.cmpi slt,", lane, high),
            )
            return self.load_vector(buffer, at, lanes, builder.both(*tests))
        places = self.values(maximum(buffer.shape[0] - (lanes - 1), 0), Active())
        is_inside, stack = builder.op("arith.cmpi ult,", at, places), self.scratch(lanes * 8)
        whole = f"%.whole = vector.load {self.place(buffer, at)} : {memref(buffer)}, {vector}"
        part = [
            self.copy_inside(stack, buffer, at, lanes),
            f"%.part = llvm.load {stack} {{alignment = 1 : i64}} : !llvm.ptr -> {vector}",
            f"scf.yield %.part : {vector}",
        ]
        then = [whole, f"scf.yield %.whole : {vector}"]
        text = region(f"scf.if {is_inside} -> ({vector})", then, region(" else", part))
        uses = self.uses(buffer, is_inside, self.length(buffer), self.frame.address(buffer))
        return builder.emit(text, buffer.type, *uses, lanes=lanes)

    def load_vector(self, buffer: Buffer, at: Value, lanes: int, mask: Value | None) -> Value:
        builder, place = self.builder, self.place(buffer, at)
        vector = shaped(element_name(buffer.type), lanes)
        if mask is None or not mask.lanes:
            text = f"vector.load {place} : {memref(buffer)}, {vector}"
            return builder.guarded(mask, text, buffer.type, *self.uses(buffer, at), lanes=lanes)
        if self.is_split(buffer.type, lanes):
            mask = self.opaque_mask(mask)
        zero = builder.constant(0, buffer.type, lanes)
        types = f"{memref(buffer)}, {mask.mlir}, {vector} into {vector}"
        text = f"vector.maskedload {place}, {mask}, {zero} : {types}"
        return builder.emit(text, buffer.type, *self.uses(buffer, at, mask), lanes=lanes)

    def is_split(self, type: Type, lanes: int) -> bool:
        """Whether LLVM splits a masked load into several AVX loads, whose masks are vectors."""
        features = self.values.isa.features
        has_them = "avx" in features and "avx512f" not in features and type.bytes >= 4
        return has_them and type.bytes * lanes > _AVX_BYTES

    def opaque_mask(self, mask: Value) -> Value:
        """Fence a mask: LLVM 22 loads a whole register if it folds the mask to zero too late."""
        builder = self.builder
        words = builder.op("arith.extsi", mask, type=Type.I32)
        fenced = builder.fenced(builder.op("arith.bitcast", words, type=Type.F32))
        words = builder.op("arith.bitcast", fenced, type=Type.I32)
        return builder.op("arith.cmpi slt,", words, builder.constant(0, Type.I32))

    def shuffled(
        self,
        node: Load,
        base: Expr,
        wanted: Sequence[int],
        where: Active,
        test: Value | None,
        is_inside: bool = True,
    ) -> Value:
        """Load the stretches that hold the elements `base + wanted`, and pick from them.

        Narrow elements move cheaply only within a block of a vector, so each block has stretches
        of its own. If they are about to be widened, the same shuffle does that too.
        """
        builder, buffer, lanes = self.builder, node.buffer, where.lanes
        period = _period(buffer, base, wanted)
        slack = (terms_of(base)[1] + min(wanted)) % period
        base, wanted = base + min(wanted) - slack, [at - min(wanted) + slack for at in wanted]
        span = round_up(max(wanted) + 1, period)

        def stretch(start: int, length: int) -> Value:
            at = self.values(base + start, where)
            if is_inside:
                return self.load_vector(buffer, at, length, test)
            return self.load_around(buffer, at, length)

        is_regular = wanted == list(range(slack, period * lanes, period))
        if is_regular and period <= MAX_INTERLEAVED and self.values.isa.arch == "aarch64":
            whole = stretch(0, span)  # LLVM makes a de-interleaving load of this.
            return builder.shuffle(whole, whole, wanted)
        is_paired = wanted == list(range(slack, 2 * lanes, 2))
        order = paired_order(node.type, lanes, self.values.isa) if is_paired else None
        wanted = [wanted[lane] for lane in order] if order else wanted
        wide = self.lookahead.widened.get(node, node.type)
        ratio = wide.bytes // node.type.bytes
        block = lanes if node.type.bytes >= 4 else min(lanes, BLOCK_BYTES // wide.bytes)
        length = block * ratio
        if is_inside and span < length:
            is_roomy = bounds.at_most(ZERO, base) and bounds.at_most(base, buffer.shape[0], length)
            span, length = (length, length) if is_roomy else (span, 1 << span.bit_length() - 1)
        starts = [
            _cover(wanted[at : at + block] or wanted[:1], period, length, max(span, length))
            for at in range(0, lanes, block)
        ]
        result = builder.constant(0, node.type, lanes * ratio)
        for number in range(max(map(len, starts))):
            own = [each[min(number, len(each) - 1)] for each in starts]
            if own == list(range(own[0], own[0] + len(own) * length, length)):
                source = stretch(own[0], len(own) * length)
            else:
                source = concatenated(builder, [stretch(start, length) for start in own])
            if source.lanes < result.lanes:
                spread = (n // (block * ratio) * length + n % length for n in range(result.lanes))
                source = builder.shuffle(source, source, list(spread))
            picks = list(range(result.lanes))
            for lane, at in enumerate(wanted):
                if 0 <= (place := at - own[lane // block]) < length:
                    picks[lane * ratio] = result.lanes + lane // block * block * ratio + place
            result = builder.shuffle(result, source, picks)
        if ratio == 1:
            return builder.shuffle(result, result, order) if order else result
        return builder.op("arith.trunci", builder.bitcast(result, wide), type=node.type)

    def prefetch(self, node: Prefetch, where: Active) -> None:
        """Prefetch a vector's cache lines, the first lane's if strided, or all for a gather."""
        builder = self.builder
        first, stride = self.split(node, where)
        if stride is None:
            is_gathered = find(node.indices, Load)
            first = substitute(node.indices[0], {} if is_gathered else {where.lane: index(0)})
        step = known(stride) or 0 if stride else 0
        lines = range(0, where.lanes * step if 0 < step <= 4 else 1, LINE // node.buffer.type.bytes)
        offsets = [builder.convert(self.values(first + n, where), Type.I64) for n in lines]
        start = self.frame.address(node.buffer)
        for offset, lane in ((each, n) for each in offsets for n in range(each.lanes or 1)):
            at = builder.extract(offset, builder.index(lane))
            pointer = self.pointer(start, at, node.buffer.type)
            text = f'"llvm.intr.prefetch"({pointer}) <{{{_READ_SOON}}}> : (!llvm.ptr) -> ()'
            builder.effect(text, pointer)


def _period(buffer: Buffer, base: Expr, wanted: Sequence[int]) -> int:
    """The size of the records, such as pixels, of which each lane reads the same field.

    It divides the buffer's length, so all fields can be loaded, and their reads share the loads.
    """
    (terms, _), (length_terms, length) = terms_of(base), terms_of(buffer.shape[0])
    factors = (factor for _, factor in (*terms, *length_terms))
    spacing = math.gcd(*(at - wanted[0] for at in wanted))
    return math.gcd(spacing, length, *factors) if spacing else 1


def _cover(wanted: Sequence[int], period: int, length: int, span: int) -> list[int]:
    """The starts of the fewest stretches within `span` that hold the wanted elements."""
    starts = range(min(wanted) - min(wanted) % period, max(wanted) + 1, length)
    return [min(s, span - length) for s in starts if any(0 <= at - s < length for at in wanted)]


def _unwrapped(wrap: Apply) -> Expr | None:
    """The remainder of an index that is within a few periods, as a choice between them."""
    value, size = wrap.args
    if wrap.type is not Type.INDEX or not bounds.is_exact(value) or span_of(value)[0] < 0:
        return None
    ends = (size * (lap + 1) for lap in range(_MAX_CLAMPS + 1))
    if not any(bounds.is_exact(end) and bounds.at_most(value, end, 1) for end in ends):
        return None
    result = value - size * _MAX_CLAMPS
    for lap in reversed(range(_MAX_CLAMPS)):
        result = cond(apply("lt", value, size * (lap + 1)), value - size * lap, result)
    return result


def _is_inside(node: Load, is_divergent: bool) -> bool:
    """Whether a load is in bounds in inactive lanes too, and so needs no mask.

    The variable of a divergent loop is past its own stop in the lanes that have left.
    """
    if not node.indices:
        return True
    (offset,), (length,) = node.indices, node.buffer.shape
    if not (bounds.is_exact(offset) and bounds.is_exact(length)) or offset.interval[0] < 0:
        return False
    return bounds.at_most(index(offset.interval[1]) if is_divergent else offset, length, 1)
