"""Loads, contiguous, shuffled or gathered, and what they share with stores."""

from __future__ import annotations

from dataclasses import dataclass, field

from kachel.ir import bounds
from kachel.ir.expr import (
    Apply,
    Const,
    Expr,
    Index,
    Sum,
    factors_of,
    index,
    known,
    linear,
    product,
    span_of,
    terms_of,
    value_of,
)
from kachel.ir.kernel import Load, Prefetch, Store
from kachel.ir.nodes import find, names_in, substitute
from kachel.ir.program import Buffer
from kachel.ir.types import Type
from kachel.lowering.analysis.operands import LONGEST_SHUFFLED_STEP
from kachel.lowering.codegen.builder import Builder, Value, element_name, shaped
from kachel.lowering.codegen.frame_access import Frame, memref
from kachel.lowering.codegen.lanes import varies
from kachel.lowering.codegen.values import Active, Values

_AVX_BYTES = 32
_READ_SOON = "rw = 0 : i32, hint = 3 : i32, cache = 1 : i32"


@dataclass
class Loads:
    builder: Builder
    values: Values
    frame: Frame
    widths: dict[Buffer, int]
    versions: dict[Buffer, Value] = field(default_factory=dict)
    """An ordering token for the last store to each buffer. No load is hoisted above it."""

    def touch(self, buffer: Buffer) -> None:
        self.versions[buffer] = self.builder.token()

    def place(self, buffer: Buffer, at: Value) -> str:
        return f"{self.frame.array(buffer)}[{at}]"

    def split(self, access: Load | Store | Prefetch, where: Active) -> tuple[Expr, Expr | None]:
        """An offset's uniform part, and its stride from lane to lane, or None if that varies."""
        offset = access.indices[0] if access.indices else index(0)
        if where.lane is None:
            return offset, index(0)
        terms, constant = terms_of(offset)
        moving = [item for item in terms if varies(item[0], where.lane, self.widths)]
        base = linear([item for item in terms if item not in moving], constant)
        stride = index(0)
        for term, factor in moving:
            scale = _scale_of(term, where.lane)
            if scale is None or varies(scale, where.lane, self.widths):
                return base, None
            stride += scale * factor
        return base, stride

    def offsets(self, access: Load | Store, where: Active) -> Value:
        """Each lane's offset, in 32 bits if the buffer is short enough."""
        if span_of(access.buffer.shape[0])[1] < 2**31:
            return self.values.narrow(access.indices[0], where)
        return self.builder.convert(self.values(access.indices[0], where), Type.I64)

    def full_mask(self, where: Active) -> Value:
        mask = self.values.mask(where) or self.builder.constant(True, Type.BOOL, where.lanes)
        return self.builder.spread(mask, where.lanes)

    def uses(self, buffer: Buffer, *values: Value) -> list[Value]:
        version = [self.versions[buffer]] if buffer in self.versions else []
        return [self.frame.array(buffer), *values, *version]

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
            at = self.values(base, where)
            text = f"memref.load {self.place(buffer, at)} : {memref(buffer)}"
            return self.builder.guarded(loading.mask, text, node.type, *self.uses(buffer, at))
        if step == 1:
            at = self.values(base, where)
            return self.load_vector(buffer, at, where.lanes, self.values.mask(loading))
        count = known(loading.count) if loading.count else None
        is_masked = loading.mask and loading.mask.lanes
        pattern = node.indices[0] - base
        if count and not is_masked and pattern.names == {where.lane} and _is_plain(pattern):
            wanted = [int(value_of(pattern, {where.lane: lane})) for lane in range(count)]
            if max(wanted) - min(wanted) <= LONGEST_SHUFFLED_STEP * (count - 1):
                return self.shuffled(buffer, base, wanted, where, loading.mask)
        return self.gathered(node, where)

    def is_divergent(self, node: Load, where: Active) -> bool:
        """Whether a subscript depends on a divergent loop, which lanes leave at different times."""
        stops = names_in([name.stop for name in node.names if isinstance(name, Index)])
        return where.lane in stops or not stops.isdisjoint(self.widths)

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
        self, buffer: Buffer, base: Expr, wanted: list[int], where: Active, mask: Value | None
    ) -> Value:
        """Load everything from the first element wanted to the last, and pick."""
        lanes, builder, low, high = where.lanes, self.builder, min(wanted), max(wanted)
        if high - low < lanes - 1:
            mask = builder.both(mask, builder.prefix(high - low + 1, lanes))
        result = None
        for first in range(low, high + 1, lanes):
            start = max(low, min(first, high + 1 - lanes))
            part = self.load_vector(buffer, self.values(base + start, where), lanes, mask)
            picks = [
                lanes + at - start if 0 <= at - start < lanes else n for n, at in enumerate(wanted)
            ]
            result = builder.shuffle(result or part, part, [*picks, *range(len(wanted), lanes)])
        assert result
        return result

    def gathered(self, node: Load, where: Active) -> Value:
        builder, buffer = self.builder, node.buffer
        offsets, mask = self.offsets(node, where), self.full_mask(where)
        zero = builder.constant(0, node.type, where.lanes)
        text = (
            f"vector.gather {self.place(buffer, builder.index(0))} [{offsets}], {mask}, {zero}"
            f" : {memref(buffer)}, {offsets.mlir}, {mask.mlir}, {zero.mlir} into {zero.mlir}"
        )
        return builder.emit(text, node.type, *self.uses(buffer, offsets, mask), lanes=where.lanes)

    def prefetch(self, node: Prefetch, where: Active) -> None:
        """Prefetch the first lane's cache line, or every lane's for a gather."""
        builder = self.builder
        first, stride = self.split(node, where)
        if stride is None:
            is_gathered = find(node.indices, Load)
            first = substitute(node.indices[0], {} if is_gathered else {where.lane: index(0)})
        offset = builder.convert(self.values(first, where), Type.I64)
        start, type = self.frame.address(node.buffer), element_name(node.buffer.type)
        for lane in range(offset.lanes or 1):
            at = builder.extract(offset, builder.index(lane))
            text = f"llvm.getelementptr {start}[{at}] : (!llvm.ptr, i64) -> !llvm.ptr, {type}"
            pointer = builder.emit(text, Type.I64, start, at)
            text = f'"llvm.intr.prefetch"({pointer}) <{{{_READ_SOON}}}> : (!llvm.ptr) -> ()'
            builder.effect(text, pointer)


def _scale_of(term: Expr, lane: Index) -> Expr | None:
    """What `lane` is multiplied by in a term, if that is all that the term does with it."""
    factors = factors_of(term)
    if lane not in factors:
        return None
    factors.remove(lane)
    return product(factors)


def _is_plain(offset: Expr) -> bool:
    """Whether it can be evaluated at compile time, given the lane."""
    return all(
        isinstance(part, Const | Index | Sum)
        or (isinstance(part, Apply) and part.op in ("floordiv", "mod", "min", "max"))
        for part in find(offset, Expr)
    )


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
