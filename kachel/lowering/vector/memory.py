"""Loads and stores: contiguous, shuffled, transposed, gathered or lane by lane."""

from __future__ import annotations

from dataclasses import dataclass

from kachel.dialect.kernel import Load, Prefetch, Store, update_of
from kachel.dialect.text import region
from kachel.dsl import bounds
from kachel.dsl.expr import Expr, Index, factors_of, index, known, linear, product, terms_of
from kachel.dsl.nodes import find, rewrite, substitute
from kachel.dsl.program import Buffer
from kachel.dsl.types import Type
from kachel.lowering.cost.register_tile import LONGEST_SHUFFLED_STEP
from kachel.lowering.vector.builder import Builder, Value, element_name, shaped
from kachel.lowering.vector.frame_access import Frame, memref
from kachel.lowering.vector.lanes import is_register, varies
from kachel.lowering.vector.values import Active, Values

_READ_SOON = "rw = 0 : i32, hint = 3 : i32, cache = 1 : i32"


@dataclass(frozen=True)
class _Strided:
    """Stores whose lanes are `stride` apart, from `base` plus a constant."""

    buffer: Buffer
    base: Value
    stride: Value
    count: int


class Memory:
    def __init__(
        self,
        builder: Builder,
        values: Values,
        frame: Frame,
        widths: dict[Buffer, int],
    ) -> None:
        self.builder, self.values, self.frame, self.widths = builder, values, frame, widths
        self.array = frame.array
        self.versions: dict[Buffer, Value] = {}
        """Stands for the last store to each buffer, which no load may pass."""
        self.delayed: dict[_Strided, dict[int, Value]] = {}

    def touch(self, buffer: Buffer) -> None:
        self.versions[buffer] = Value(
            f"v{next(self.builder.numbers)}", Type.BOOL, 0, self.builder.depth
        )

    def split(self, access: Load | Store | Prefetch, where: Active) -> tuple[Expr, Expr | None]:
        """An offset as what all lanes share, and their stride if they have one."""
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
        if bounds.span_of(access.buffer.shape[0])[1] < 2**31:
            return self.values.narrow(access.indices[0], where)
        return self.builder.op(
            "arith.index_cast", self.values(access.indices[0], where), type=Type.I64
        )

    # Loads

    def load(self, node: Load, where: Active) -> Value:
        buffer, builder = node.buffer, self.builder
        if is_register(buffer):
            return self.values.given[buffer]
        if any(key.buffer is buffer for key in self.delayed):
            self.flush()
        base, stride = self.split(node, where)
        step = stride and known(stride)
        everywhere = Active(where.lane, where.lane and where.lane.stop)
        loading = everywhere if _is_inside(node) else where
        if step == 0:
            at = self.values(base, where)
            text = f"memref.load {self.array(buffer)}[{at}] : {memref(buffer)}"
            return builder.guarded(loading.mask, text, node.type, 0, self.uses(buffer, at))
        if step == 1:
            at = self.values(base, where)
            return self.contiguous(buffer, at, where.lanes, self.values.mask(loading))
        count = loading.count and known(loading.count)
        if (
            step
            and abs(step) <= LONGEST_SHUFFLED_STEP
            and count
            and not (loading.mask and loading.mask.lanes)
        ):
            return self.shuffled(buffer, base, step, count, where, loading.mask)
        offsets, mask = self.offsets(node, where), self.full_mask(where)
        zero = builder.constant(0, node.type, where.lanes)
        text = (
            f"vector.gather {self.array(buffer)}[{builder.index(0)}] [{offsets}], {mask}, {zero}"
            f" : {memref(buffer)}, {offsets.mlir}, {mask.mlir}, {zero.mlir} into {zero.mlir}"
        )
        return builder.emit(text, node.type, where.lanes, self.uses(buffer, offsets, mask))

    def uses(self, buffer: Buffer, *values: Value) -> list[Value]:
        return [
            self.array(buffer),
            *values,
            *([self.versions[buffer]] if buffer in self.versions else []),
        ]

    def full_mask(self, where: Active) -> Value:
        mask = self.values.mask(where) or self.builder.constant(True, Type.BOOL, where.lanes)
        return self.builder.spread(mask, where.lanes)

    def contiguous(self, buffer: Buffer, at: Value, lanes: int, mask: Value | None) -> Value:
        builder, place = self.builder, f"{self.array(buffer)}[{at}]"
        vector = shaped(element_name(buffer.type), lanes)
        if mask is None or not mask.lanes:
            text = f"vector.load {place} : {memref(buffer)}, {vector}"
            return builder.guarded(mask, text, buffer.type, lanes, self.uses(buffer, at))
        zero = builder.constant(0, buffer.type, lanes)
        text = f"vector.maskedload {place}, {mask}, {zero} : {memref(buffer)}, {mask.mlir}, {vector} into {vector}"
        return builder.emit(text, buffer.type, lanes, self.uses(buffer, at, mask))

    def shuffled(
        self, buffer: Buffer, base: Expr, step: int, count: int, where: Active, mask: Value | None
    ) -> Value:
        """Load everything from the first element to the last, and pick."""
        lanes, builder = where.lanes, self.builder
        wanted = [lane * step for lane in range(count)]
        low, high = min(wanted), max(wanted)
        if high - low < lanes - 1:
            mask = builder.both(
                mask, builder.vector([at <= high - low for at in range(lanes)], Type.BOOL)
            )
        result = None
        for first in range(low, high + 1, lanes):
            start = max(low, min(first, high + 1 - lanes))
            part = self.contiguous(buffer, self.values(base + start, where), lanes, mask)
            picks = [
                lanes + at - start if 0 <= at - start < lanes else n for n, at in enumerate(wanted)
            ]
            result = builder.shuffle(result or part, part, [*picks, *range(count, lanes)])
        assert result
        return result

    def prefetch(self, node: Prefetch, where: Active) -> None:
        builder = self.builder
        base, stride = self.split(node, where)
        if stride is None:  # Only elements that are gathered need a line for each lane.
            is_gathered = find(node.indices, Load) or not where.lane
            base = (
                node.indices[0]
                if is_gathered
                else substitute(node.indices[0], {where.lane: index(0)})
            )
        offset = self.values(base, where)
        start, type = self.frame.address(node.buffer), element_name(node.buffer.type)
        for lane in range(offset.lanes or 1):
            at = builder.op(
                "arith.index_cast", builder.extract(offset, builder.index(lane)), type=Type.I64
            )
            text = f"llvm.getelementptr {start}[{at}] : (!llvm.ptr, i64) -> !llvm.ptr, {type}"
            pointer = builder.emit(text, Type.I64, 0, (start, at))
            text = f'"llvm.intr.prefetch"({pointer}) <{{{_READ_SOON}}}> : (!llvm.ptr) -> ()'
            builder.emit(text, Type.BOOL, 0, [pointer], results=False)

    # Stores

    def store(self, node: Store, where: Active) -> None:
        buffer, values, builder = node.buffer, self.values, self.builder
        base, stride = self.split(node, where)
        step = stride and known(stride)
        update = update_of(node)
        if update and where.lane and not step:
            self.update_in_order(node, update[1], where)
            return
        value = values(node.value, where)
        count = where.count and known(where.count)
        if stride and step not in (0, 1) and count and where.mask is None:
            terms, constant = terms_of(base)
            key = _Strided(buffer, values(linear(terms), where), values(stride, where), count)
            if any(other.buffer is buffer and other.base != key.base for other in self.delayed):
                self.flush()
            self.delayed.setdefault(key, {})[constant] = builder.spread(value, where.lanes)
            return
        self.flush()
        if step == 1:
            self.store_vector(
                buffer, values(base, where), builder.spread(value, where.lanes), values.mask(where)
            )
        elif step == 0 and not value.lanes:
            text = f"memref.store {value}, {self.array(buffer)}[{values(base, where)}] : {memref(buffer)}"
            self.when(where.mask, text)
        else:
            offsets = builder.spread(self.offsets(node, where), where.lanes)
            self.scatter(
                buffer,
                builder.index(0),
                offsets,
                builder.spread(value, where.lanes),
                self.full_mask(where),
            )
        self.touch(buffer)

    def when(self, test: Value | None, text: str) -> None:
        self.builder.line(region(f"scf.if {self.builder.any(test)}", [text]) if test else text)

    def store_vector(self, buffer: Buffer, at: Value, value: Value, mask: Value | None) -> None:
        place = f"{self.array(buffer)}[{at}]"
        if mask and mask.lanes:
            if buffer.type.bytes < 4:
                # LLVM 22 stores too many bytes if it sees that just one lane is set, so hide that.
                mask = self.builder.both(self.frame.surely_true(), mask)
            types = f"{memref(buffer)}, {mask.mlir}, {value.mlir}"
            self.builder.line(f"vector.maskedstore {place}, {mask}, {value} : {types}")
        else:
            self.when(mask, f"vector.store {value}, {place} : {memref(buffer)}, {value.mlir}")

    def scatter(self, buffer: Buffer, at: Value, offsets: Value, value: Value, mask: Value) -> None:
        self.builder.line(
            f"vector.scatter {self.array(buffer)}[{at}] [{offsets}], {mask}, {value}"
            f" : {memref(buffer)}, {offsets.mlir}, {mask.mlir}, {value.mlir}"
        )

    def update_in_order(self, node: Store, operands: tuple[Expr, ...], where: Active) -> None:
        """Lanes that may update one element take turns."""
        builder, values = self.builder, self.values
        parts = [values(operand, where) for operand in operands]
        offset, mask = (
            values(node.indices[0] if node.indices else index(0), where),
            self.full_mask(where),
        )
        self.flush()
        ends = f"{builder.index(0)} to {builder.index(where.lanes)} step {builder.index(1)}"
        with builder.scope() as outer:
            lane = builder.fresh(Type.INDEX, label="lane")
            is_active = builder.extract(mask, lane)
            with builder.scope() as inner:
                self.touch(node.buffer)
                at = (values.named(builder.extract(offset, lane)),)[: len(node.indices)]
                given = {
                    operand: values.named(builder.extract(part, lane))
                    for operand, part in zip(operands, parts, strict=True)
                }
                value = rewrite(node.value, {**given, node.target: Load(node.buffer, at)}.get)
                self.store(Store(node.buffer, at, value), Active())
            builder.line(region(f"scf.if {is_active}", inner))
        builder.line(region(f"scf.for {lane} = {ends}", outer))
        self.touch(node.buffer)

    def flush(self) -> None:
        """Emit the strided stores. Those to neighbouring elements become one transposition."""
        delayed, self.delayed = self.delayed, {}
        for key, columns in delayed.items():
            pending = sorted(columns)
            while pending:
                first, lanes = pending[0], columns[pending[0]].lanes
                width = next(
                    (n for n, at in enumerate(pending[:lanes]) if at != first + n),
                    min(lanes, len(pending)),
                )
                self.store_columns(key, first, [columns[at] for at in pending[:width]])
                pending = pending[width:]
            self.touch(key.buffer)

    def store_columns(self, key: _Strided, first: int, columns: list[Value]) -> None:
        builder, lanes = self.builder, columns[0].lanes
        if len(columns) == 1:
            steps = builder.op("arith.muli", builder.vector(range(lanes), Type.INDEX), key.stride)
            offsets = builder.op("arith.index_cast", steps, type=Type.I64)
            at = self.values.total([(key.base, 1)], first, Type.INDEX)
            mask = builder.vector([lane < key.count for lane in range(lanes)], Type.BOOL)
            self.scatter(key.buffer, at, offsets, columns[0], mask)
            return
        width = 1 << (len(columns) - 1).bit_length()
        mask = builder.vector([at < len(columns) for at in range(width)], Type.BOOL)
        vectors = self.interleaved(columns + columns[-1:] * (width - len(columns)))
        for row in range(key.count):
            number, start = divmod(row * width, lanes)
            value = builder.shuffle(vectors[number], vectors[number], range(start, start + width))
            at = self.values.total([(key.base, 1), (key.stride, row)], first, Type.INDEX)
            self.store_vector(key.buffer, at, value, mask if len(columns) < width else None)

    def interleaved(self, vectors: list[Value]) -> list[Value]:
        """The first lane of each vector, then the second of each, and so on."""
        lanes, half = vectors[0].lanes, len(vectors) // 2
        zips = [[at + n // 2 + n % 2 * lanes for n in range(lanes)] for at in (0, lanes // 2)]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [self.builder.shuffle(a, b, picks) for a, b in pairs for picks in zips]
        return vectors


def _scale_of(term: Expr, lane: Index) -> Expr | None:
    """What `lane` is multiplied by in a term, if that is all that the term does with it."""
    factors = factors_of(term)
    if lane not in factors:
        return None
    factors.remove(lane)
    return product(factors)


def _is_inside(node: Load) -> bool:
    """Whether an element exists even where the program does not read it."""
    if not node.indices:
        return True
    low, high = bounds.span_of(node.indices[0])
    return low >= 0 and high < bounds.span_of(node.buffer.shape[0])[0]
