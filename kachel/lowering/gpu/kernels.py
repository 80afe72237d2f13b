"""Write the launches as the `vector` stage: a kernel of MLIR's `gpu` dialect for each."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kachel.dialect.operations import type_name
from kachel.dialect.text import commas, region
from kachel.hardware import Isa
from kachel.ir.expr import Apply, Index, Param, known, product, span_of
from kachel.ir.kernel import AtomicUpdate, Barrier, Kernel, Load, Store, address
from kachel.ir.nodes import find
from kachel.ir.program import Buffer, For, Role, Statement
from kachel.ir.scalars import APPROXIMATE
from kachel.ir.types import Type
from kachel.lowering.codegen.arena import Arena
from kachel.lowering.codegen.builder import Builder, Value, element_name
from kachel.lowering.codegen.frame import MemorySizes
from kachel.lowering.codegen.frame_access import Frame, memref
from kachel.lowering.codegen.stores import Stores
from kachel.lowering.codegen.values import Active
from kachel.lowering.codegen.vectorise import FunctionWriter, tables_in
from kachel.lowering.gpu import faults
from kachel.lowering.gpu.axes import power_of_two
from kachel.lowering.gpu.cost_record import COSTS
from kachel.lowering.gpu.grids import Launch, launches_in
from kachel.lowering.gpu.narrow import NarrowValues

_SHARED = "#gpu.address_space<workgroup>"
_LONGEST = 2**56
_INTRINSICS = {
    "trunc": "llvm.intr.trunc({})",
    "popcount": "llvm.intr.ctpop({})",
    "clz": '"llvm.intr.ctlz"({}) <{{is_zero_poison = false}}>',
}
"""The conversion to `nvvm` would leave those of the `math` dialect as they are."""
# Otherwise the conversion defines an array of no bytes, and LLVM may rely on that size.
_SHARED_MEMORY = (
    "llvm.mlir.global external @kachel_shared() {addr_space = 3 : i32, alignment = 16 : i64}"
    " : !llvm.array<0 x i8>"
)


Signatures = dict[str, list[str]]
"""The arguments of each kernel: buffers, parameters and the host's loop variables, by name."""


def write_kernels(kernel: Kernel, isa: Isa) -> tuple[str, Signatures]:
    stem = "kachel_" + re.sub(r"\W", "_", kernel.name, flags=re.ASCII)
    launches, signatures = launches_in(kernel), Signatures()
    parts = [*tables_in(kernel.body), _SHARED_MEMORY]
    risky = [number for number, launch in enumerate(launches) if faults.may_fault(launch.body)]
    for number, launch in enumerate(launches):
        loop, symbol = launch.loops[:1], f"{stem}_{number}"
        follows_fault = any(n < number or (loop and launches[n].loops[:1] == loop) for n in risky)
        writer = _KernelWriter(kernel, launch, isa)
        parts.append(writer.text(symbol, follows_fault))
        signatures[symbol] = list(writer.frame.given)
    module = region(f"gpu.module @{stem}", [*parts, *(faults.functions() if risky else ())])
    return region("module attributes {gpu.container_module}", [module]) + "\n", signatures


def _length(buffer: Buffer) -> int:
    return max(1, min(_LONGEST, span_of(product(buffer.shape))[1]))


class _Arguments(Frame):
    """A GPU kernel's arguments, in place of a frame. Each is declared when it is first needed."""

    def __init__(self, builder: Builder, kernel: Kernel, launch: Launch) -> None:
        super().__init__(builder, kernel, Arena({}, MemorySizes()))
        self.shared, self.may_fault = dict(launch.shared), faults.may_fault(launch.body)
        self.has_barriers = bool(find(launch.body, Barrier))
        self.changed = {store.buffer.name for store in find(launch.body, Store)}
        self.given: dict[str, tuple[Value, str]] = {}

    def argument(self, name: str, label: str, declared: str, type: Type = Type.I64) -> Value:
        if name not in self.given:
            value = Value(self.builder.names.new(label), type)
            self.given[name] = value, f"{value}: {declared}"
        return self.given[name][0]

    def param(self, param: Param | Index) -> Value:
        return self.argument(param.name, param.label, type_name(param.type), param.type)

    def record(self) -> Value:
        return self.argument(faults.RECORD, "record", faults.RECORD_TYPE)

    def launch_number(self) -> Value:
        return self.argument(faults.LAUNCH, "launch", "index", Type.INDEX)

    def opaque_true(self) -> Value:
        return self.builder.constant(True, Type.BOOL)

    def has_failed(self) -> Value:
        return self.builder.let(f"memref.load %failed[] : {faults.FLAG_TYPE}", Type.I32)

    def set_failed(self, value: Value) -> None:
        self.builder.line(f"memref.store {value}, %failed[] : {faults.FLAG_TYPE}")

    def memref(self, buffer: Buffer) -> str:
        if buffer.role is Role.TABLE:
            return memref(buffer)
        space = f", {_SHARED}" * (buffer.name in self.shared)
        return f"memref<{_length(buffer)}x{element_name(buffer.type)}{space}>"

    def view(self, buffer: Buffer) -> Value:
        if buffer.role is Role.TABLE:
            return super().view(buffer)
        if buffer.name in self.shared:
            type = f"memref<?xi8, {_SHARED}>"
            whole = self.top(f"gpu.dynamic_shared_memory : {type}")
            offset = self.builder.index(self.shared[buffer.name])
            text = f"memref.view {whole}[{offset}][] : {type} to {self.memref(buffer)}"
            return self.top(text, label=buffer.label)
        # LLVM would move an access to a `noalias` array past a barrier.
        is_fixed = buffer.name not in self.changed
        facts = ["llvm.noalias"] * (is_fixed or not self.has_barriers)
        facts += ["llvm.readonly"] * is_fixed
        facts += ["llvm.align = 16 : i64"] * (buffer.role is Role.LOCAL)
        notes = f" {{{commas(facts)}}}" * bool(facts)
        return self.argument(buffer.name, buffer.label, self.memref(buffer) + notes)


class _DeviceValues(NarrowValues):
    inlined_in_f64 = APPROXIMATE - {"sin", "cos", "erf", "pow"}  # Those come from libdevice.

    def apply(self, node: Apply, where: Active) -> Value:
        if node.op in _INTRINSICS:
            word = self(node.args[0], where)
            text = f"{_INTRINSICS[node.op].format(word)} : ({word.mlir}) -> {word.mlir}"
            return self.builder.emit(text, word.type, word)
        return super().apply(node, where)

    def fault_call(self, operands: Sequence[object]) -> str:
        return faults.note(operands)


class _DeviceMemory(Stores):
    frame: _Arguments
    values: _DeviceValues
    barriers = 0

    def offset(self, access: Load | Store, where: Active) -> Value:
        return self.values.offset(address(access), _length(access.buffer), where)

    def store(self, node: Store, where: Active) -> None:
        at, value = self.offset(node, where), self.values(node.value, where)
        place, type = self.place(node.buffer, at), self.frame.memref(node.buffer)
        if isinstance(node, AtomicUpdate):
            types = f"({value.mlir}, {type}) -> {value.mlir}"
            self.builder.let(f"memref.atomic_rmw {node.kind} {value}, {place} : {types}")
        else:
            self.builder.line(f"memref.store {value}, {place} : {type}")
        self.touch(node.buffer)

    def load(self, node: Load, where: Active) -> Value:
        """No load is speculated, and no load of a written buffer moves past a barrier."""
        buffer, builder = node.buffer, self.builder
        at = self.offset(node, where)
        uses = self.uses(buffer, at)
        if buffer.name in self.frame.changed:
            uses.append(Value(f"barrier{self.barriers}", Type.BOOL, 0, builder.depth))
        text = f"memref.load {self.place(buffer, at)} : {self.frame.memref(buffer)}"
        return builder.guarded(where.mask, text, node.type, *uses)


class _KernelWriter(FunctionWriter):
    memory: _DeviceMemory
    frame: _Arguments

    def __init__(self, kernel: Kernel, launch: Launch, isa: Isa) -> None:
        self.launch, builder = launch, Builder("failed", "note")
        frame = _Arguments(builder, kernel, launch)
        self.shares_faults = frame.may_fault and any(s.running for s in find(launch.body, For))
        values = _DeviceValues(builder, isa, frame.param, self.load)
        super().__init__(_DeviceMemory(builder, values, frame, {}))

    def text(self, symbol: str, follows_fault: bool) -> str:
        builder, launch, frame = self.builder, self.launch, self.frame
        block, thread = launch.indices
        blocks = max(1, span_of(block.stop)[1])
        self.values.given |= {
            block: frame.top(f"gpu.block_id x upper_bound {blocks}", Type.INDEX, "block"),
            thread: frame.top("gpu.thread_id x", Type.INDEX, "thread"),
            **{loop: frame.param(loop) for loop in launch.loops},
        }
        if frame.may_fault:
            builder.line(f"%failed = memref.alloca() : {faults.FLAG_TYPE}")
            frame.set_failed(builder.constant(0, Type.I32))
            builder.line(f"%note = memref.alloca() : {faults.NOTE_TYPE}")
            for at in map(builder.index, range(4)):
                builder.line(f"memref.store {builder.index(0)}, %note[{at}] : {faults.NOTE_TYPE}")
        if follows_fault:
            first = f"memref.load {frame.record()}[{builder.index(0)}] : {faults.RECORD_TYPE}"
            own = builder.convert(frame.launch_number(), Type.I64)
            # This launch may be storing its own number there, which gives the same answer.
            may_run = builder.op("arith.cmpi uge,", frame.top(first), own)
            self.choose(may_run, [(launch.body, Active())])
        else:
            self.block(launch.body, Active())
        if frame.may_fault:
            number = self.values(block * thread.stop + thread, Active())
            record, alarm = frame.record(), frame.argument(faults.ALARM, "alarm", faults.ALARM_TYPE)
            builder.line(faults.report([record, alarm, frame.launch_number(), number]))
        declared = commas(text for _, text in frame.given.values())
        size = f"known_block_size = array<i32: {known(thread.stop)}, 1, 1>"
        # Without this bound, `ptxas` would rather spill than lower the occupancy.
        facts = f"{size}, nvvm.minctasm = {launch.min_resident} : i32"
        head = f"gpu.func @{symbol}({declared}) kernel attributes {{{facts}}}"
        return region(head, [*builder.scopes[0].lines, "gpu.return"])

    def statement(self, statement: Statement, where: Active) -> None:
        if not isinstance(statement, Barrier):
            super().statement(statement, where)
            return
        self.memory.barriers += 1
        if not self.shares_faults:
            self.builder.line("gpu.barrier")
            return
        # All threads must leave a loop together, and one may be reading what a fault has spoiled.
        barrier = f"nvvm.barrier #nvvm.reduction<or> {self.frame.has_failed()} -> i32"
        self.frame.set_failed(self.builder.let(barrier, Type.I32))

    def unless_failed(self, test: Value) -> Value:
        builder = self.builder
        if not self.frame.may_fault:
            return builder.both(test, builder.constant(True, Type.BOOL))
        zero = builder.constant(0, Type.I32)
        return builder.both(test, builder.op("arith.cmpi eq,", self.frame.has_failed(), zero))

    def loop_hint(self, loop: For) -> str:
        """Unrolling overlaps the loads of several iterations, as a thread waits only at a use."""
        if any(find(loop.body, kind) for kind in (For, Barrier)):
            return ""
        times = known(loop.index.count) or 0
        size = max(1, len(find(loop.body, Apply)) + len(find(loop.body, AtomicUpdate)))
        if not 0 < times <= min(COSTS.max_unroll, COSTS.max_full_unroll_operations // size):
            loads = max(1, sum(bool(element.indices) for element in find(loop.body, Load)))
            most = COSTS.max_unroll_by_data if find(loop.index.stop, Load) else COSTS.max_unroll
            times = power_of_two(min(COSTS.max_partial_unroll_operations // size, most // loads))
        return f" {{loop_annotation = #llvm.loop_annotation<unroll = <count = {times} : i32>>}}"
