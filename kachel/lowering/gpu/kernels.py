"""Write the launches as the `vector` stage: a kernel of MLIR's `gpu` dialect for each."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from kachel.dialect.operations import type_name
from kachel.dialect.text import commas, region
from kachel.hardware import Isa
from kachel.ir.expr import ZERO, Apply, Index, Param, known, product, span_of
from kachel.ir.kernel import Check, Generic, Kernel, Load, Store, address
from kachel.ir.nodes import find
from kachel.ir.program import Body, Buffer, For, Role, Statement
from kachel.ir.types import Type
from kachel.lowering.codegen.arena import Arena
from kachel.lowering.codegen.builder import Builder, Value, element_name
from kachel.lowering.codegen.frame import Memory as Sizes
from kachel.lowering.codegen.frame_access import Frame, memref
from kachel.lowering.codegen.lanes import is_register
from kachel.lowering.codegen.memory import Memory
from kachel.lowering.codegen.values import Active
from kachel.lowering.codegen.vectorise import Function, tables_in
from kachel.lowering.gpu import faults
from kachel.lowering.gpu.atomics import ATOMIC
from kachel.lowering.gpu.axes import power_of_two
from kachel.lowering.gpu.barriers import Barrier
from kachel.lowering.gpu.grids import Launch
from kachel.lowering.gpu.narrow import NarrowValues
from kachel.lowering.gpu.threads import for_threads

_SHARED = "#gpu.address_space<workgroup>"
_LONGEST = 2**56
_LARGE_TILE = 32
"""Results of one thread."""
_MAX_STEPS = 32
_MAX_LOADS_BY_DATA = 12
"""A loop whose length is data is often short."""
_MAX_UNROLLED, _MAX_WHOLE = 256, 2048
"""The operations in the body of an unrolled loop, and in a loop that is unrolled whole."""
# Left to itself, the conversion defines an array of no bytes, which LLVM may take at its word.
_SHARED_MEMORY = (
    "llvm.mlir.global external @kachel_shared() {addr_space = 3 : i32, alignment = 16 : i64}"
    " : !llvm.array<0 x i8>"
)


@dataclass(frozen=True)
class Signature:
    symbol: str
    arguments: tuple[str, ...]
    """The names of buffers, parameters and the host's loop variables. Each is one 64-bit word."""


def write_kernels(kernel: Kernel, launches: list[Launch], isa: Isa) -> tuple[str, list[Signature]]:
    stem = "kachel_" + re.sub(r"\W", "_", kernel.name, flags=re.ASCII)
    parts, signatures = [_SHARED_MEMORY], []
    tables: dict[str, None] = {}
    risky = [number for number, launch in enumerate(launches) if faults.may_fault(launch.body)]
    for number, launch in enumerate(launches):
        loop = launch.loops[:1]
        follows_fault = any(n < number or (loop and launches[n].loops[:1] == loop) for n in risky)
        function = _Kernel(kernel, launch, isa)
        parts.append(function.text(f"{stem}_{number}", follows_fault))
        signatures.append(Signature(f"{stem}_{number}", tuple(function.arguments.given)))
        tables |= dict.fromkeys(tables_in(function.body))
    parts = [*tables, *parts, *(faults.functions() if risky else ())]
    module = region(f"gpu.module @{stem}", parts)
    return region("module attributes {gpu.container_module}", [module]) + "\n", signatures


def _length(buffer: Buffer) -> int:
    return max(1, min(_LONGEST, span_of(product(buffer.shape))[1]))


class _Arguments(Frame):
    """What a kernel takes in place of a frame. Each is declared when it is first needed."""

    loop_hint = ""

    def __init__(self, builder: Builder, kernel: Kernel, launch: Launch, body: Body) -> None:
        super().__init__(builder, kernel, Arena({}, Sizes()))
        self.launch, self.may_fault = launch, faults.may_fault(body)
        self.has_barriers = bool(find(body, Barrier))
        self.changed = {store.buffer.name for store in find(body, Store)}
        self.given: dict[str, tuple[Value, str]] = {}

    def argument(self, name: str, type: Type, declared: str) -> Value:
        if name not in self.given:
            value = Value(self.builder.names.new(name.removeprefix("kachel.").split(".")[0]), type)
            self.given[name] = value, f"{value}: {declared}"
        return self.given[name][0]

    def param(self, param: Param | Index) -> Value:
        return self.argument(param.name, param.type, type_name(param.type))

    def record(self) -> Value:
        return self.argument(faults.RECORD, Type.I64, faults.RECORD_TYPE)

    def alarm(self) -> Value:
        return self.argument(faults.ALARM, Type.I64, faults.ALARM_TYPE)

    def number(self) -> Value:
        return self.argument(faults.LAUNCH, Type.INDEX, "index")

    def surely_true(self) -> Value:
        return self.builder.constant(True, Type.BOOL)

    def has_failed(self) -> Value:
        failed = self.builder.fresh(Type.I32)
        self.builder.line(f"{failed} = memref.load %failed[] : {faults.FLAG_TYPE}")
        return failed

    def set_failed(self, value: Value) -> None:
        self.builder.line(f"memref.store {value}, %failed[] : {faults.FLAG_TYPE}")

    def is_sound(self) -> Value:
        if not self.may_fault:
            return self.surely_true()
        zero = self.builder.constant(0, Type.I32)
        return self.builder.op("arith.cmpi eq,", self.has_failed(), zero)

    def memref(self, buffer: Buffer) -> str:
        if buffer.role is Role.TABLE:
            return memref(buffer)
        space = f", {_SHARED}" * (buffer.name in self.launch.shared)
        return f"memref<{_length(buffer)}x{element_name(buffer.type)}{space}>"

    def view(self, buffer: Buffer) -> Value:
        if buffer.role is Role.TABLE:
            return super().view(buffer)
        if buffer.name in self.launch.shared:
            type = f"memref<?xi8, {_SHARED}>"
            whole = self.top(f"gpu.dynamic_shared_memory : {type}")
            offset = self.builder.index(self.launch.shared[buffer.name])
            text = f"memref.view {whole}[{offset}][] : {type} to {self.memref(buffer)}"
            return self.top(text, label=buffer.label)
        # LLVM would move an access to a `noalias` array past a barrier.
        is_fixed = buffer.name not in self.changed
        facts = ["llvm.noalias"] * (is_fixed or not self.has_barriers)
        facts += ["llvm.readonly"] * is_fixed
        facts += ["llvm.align = 16 : i64"] * (buffer.role is Role.LOCAL)
        notes = f" {{{commas(facts)}}}" * bool(facts)
        return self.argument(buffer.name, Type.I64, self.memref(buffer) + notes)


class _Values(NarrowValues):
    def apply(self, node: Apply, where: Active) -> Value:
        if node.op == "math.ctpop":  # The conversion to `nvvm` would leave it as it is.
            word = self(node.args[0], where)
            text = f"llvm.intr.ctpop({word}) : ({word.mlir}) -> {word.mlir}"
            return self.builder.emit(text, word.type, 0, [word])
        return super().apply(node, where)

    def check(self, node: Check, where: Active) -> Value:
        builder, test = self.builder, self(node.test, where)
        details = [self(detail, where) for detail in (*node.details, ZERO, ZERO, ZERO)[:3]]
        failed = builder.both(where.mask, builder.negate(test))
        text = region(f"scf.if {failed}", [faults.note([builder.index(node.fault), *details])])
        builder.emit(text, Type.BOOL, 0, (failed, *details), results=False)
        return test


class _Memory(Memory):
    frame: _Arguments
    values: _Values
    barriers = 0

    def offset(self, access: Load | Store, where: Active) -> Value:
        return self.values.offset(address(access), _length(access.buffer), where)

    def element(self, buffer: Buffer, at: Value) -> str:
        return f"{self.place(buffer, at)} : {self.frame.memref(buffer)}"

    def store(self, node: Store, where: Active) -> None:
        builder, buffer, at = self.builder, node.buffer, self.offset(node, where)
        match node.value:
            case Apply(op, (operand,)) if op.startswith(ATOMIC):
                value, kind = self.values(operand, where), op.removeprefix(ATOMIC)
                types = f"({value.mlir}, {self.frame.memref(buffer)}) -> {value.mlir}"
                builder.let(f"memref.atomic_rmw {kind} {value}, {self.place(buffer, at)} : {types}")
            case _:
                value = self.values(node.value, where)
                builder.line(f"memref.store {value}, {self.element(buffer, at)}")
        self.touch(node.buffer)

    def load(self, node: Load, where: Active) -> Value:
        """No load is speculated, and none of what threads may write moves past a barrier."""
        buffer, builder = node.buffer, self.builder
        at = self.offset(node, where)
        uses = self.uses(buffer, at)
        if buffer.name in self.frame.changed:
            uses.append(Value(f"barrier{self.barriers}", Type.BOOL, 0, builder.depth))
        text = f"memref.load {self.element(buffer, at)}"
        return builder.guarded(where.mask, text, node.type, 0, uses)


def _unrolling(loop: For) -> str:
    """A thread waits for a load only when it needs the value, so several steps can overlap."""
    if any(find(loop.body, kind) for kind in (For, Barrier)):
        return ""
    steps, size = known(loop.index.count), max(1, len(find(loop.body, Apply)))
    if steps and steps <= _MAX_STEPS and steps * size <= _MAX_WHOLE:
        times = steps
    else:
        loads = sum(bool(element.indices) for element in find(loop.body, Load))
        most = _MAX_LOADS_BY_DATA if find(loop.index.stop, Load) else _MAX_STEPS
        times = power_of_two(min(_MAX_UNROLLED // size, most // max(1, loads)))
    return f" {{loop_annotation = #llvm.loop_annotation<unroll = <count = {times} : i32>>}}"


class _Kernel(Function):
    memory: _Memory

    def __init__(self, kernel: Kernel, launch: Launch, isa: Isa) -> None:
        builder = Builder()
        for reserved in ("failed", "note"):
            builder.names.new(reserved)
        self.launch, self.body = launch, for_threads(launch, kernel)
        self.arguments = arguments = _Arguments(builder, kernel, launch, self.body)
        self.shares_faults = arguments.may_fault and any(
            loop.running for loop in find(self.body, For)
        )
        values = _Values(builder, isa, arguments.param, self.load)
        super().__init__(_Memory(builder, values, arguments, {}))

    def text(self, symbol: str, follows_fault: bool) -> str:
        builder, launch, arguments = self.builder, self.launch, self.arguments
        blocks = max(1, span_of(launch.block.stop)[1])
        block = arguments.top(f"gpu.block_id x upper_bound {blocks}", Type.INDEX, "block")
        self.values.given |= {
            launch.block: block,
            launch.thread: arguments.top("gpu.thread_id x", Type.INDEX, "thread"),
            **{loop: arguments.param(loop) for loop in launch.loops},
        }
        if arguments.may_fault:
            builder.line(f"%failed = memref.alloca() : {faults.FLAG_TYPE}")
            arguments.set_failed(builder.constant(0, Type.I32))
            builder.line(f"%note = memref.alloca() : {faults.NOTE_TYPE}")
            for at in map(builder.index, range(4)):
                builder.line(f"memref.store {builder.index(0)}, %note[{at}] : {faults.NOTE_TYPE}")
        if follows_fault:
            first = f"memref.load {arguments.record()}[{builder.index(0)}] : {faults.RECORD_TYPE}"
            own = builder.convert(arguments.number(), Type.I64)
            # This launch may be storing its own number there, which gives the same answer.
            is_sound = builder.op("arith.cmpi uge,", arguments.top(first), own)
            self.regions.choose(is_sound, [(self.body, Active())])
        else:
            self.block(self.body, Active())
        if arguments.may_fault:
            thread = self.values(launch.block * launch.thread.stop + launch.thread, Active())
            where_from = arguments.record(), arguments.alarm(), arguments.number(), thread
            builder.line(faults.report(where_from))
        declared = commas(text for _, text in arguments.given.values())
        size = f"known_block_size = array<i32: {known(launch.thread.stop)}, 1, 1>"
        # Left to itself, `ptxas` would rather spill than let fewer blocks share a multiprocessor.
        # A large tile of results is planned so that two can.
        tiles = (math.prod(g.schedule.steps) for g in find(launch.body, Generic) if g.schedule)
        resident = 2 if max(tiles, default=1) >= _LARGE_TILE else 1
        facts = f"{size}, nvvm.minctasm = {resident} : i32"
        head = f"gpu.func @{symbol}({declared}) kernel attributes {{{facts}}}"
        return region(head, [*builder.scopes[0].lines, "gpu.return"])

    def statement(self, statement: Statement, where: Active) -> None:
        if isinstance(statement, Barrier):
            self.barrier()
        elif isinstance(statement, Store) and not is_register(statement.buffer):
            self.memory.store(statement, where)
        elif isinstance(statement, For):
            self.arguments.loop_hint = _unrolling(statement)
            super().statement(statement, where)
            self.arguments.loop_hint = ""
        else:
            super().statement(statement, where)

    def barrier(self) -> None:
        builder = self.builder
        self.memory.barriers += 1
        if not self.shares_faults:
            builder.line("gpu.barrier")
            return
        # All threads must leave a loop together, and one may be reading what a fault has spoiled.
        own, found = self.arguments.has_failed(), builder.fresh(Type.I32)
        builder.line(f"{found} = nvvm.barrier #nvvm.reduction<or> {own} -> i32")
        self.arguments.set_failed(found)
