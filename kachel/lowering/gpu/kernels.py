"""Write the launches as the `vector` stage: a kernel of MLIR's `gpu` dialect for each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from kachel.dialect.kernel import Check, Kernel, Load, Store, address
from kachel.dialect.operations import spelling, type_name
from kachel.dialect.text import commas, region
from kachel.dsl import bounds
from kachel.dsl.expr import ZERO, Apply, Index, Param, known, product
from kachel.dsl.nodes import find
from kachel.dsl.program import Body, Buffer, For, Role, Statement
from kachel.dsl.types import Type
from kachel.hardware import Isa
from kachel.lowering.frame import Memory as Sizes
from kachel.lowering.gpu import faults
from kachel.lowering.gpu.barriers import Barrier
from kachel.lowering.gpu.grids import Launch
from kachel.lowering.gpu.threads import for_threads
from kachel.lowering.placement import Arena
from kachel.lowering.vector.builder import Builder, Value, element_name
from kachel.lowering.vector.frame_access import Frame, memref
from kachel.lowering.vector.lanes import is_register
from kachel.lowering.vector.memory import Memory
from kachel.lowering.vector.values import Active, Values
from kachel.lowering.vector.vectorise import Function, tables_in

_SHARED = "#gpu.address_space<workgroup>"
_LONGEST = 2**56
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
    may_fault = faults.may_fault(kernel.body)
    parts, signatures = [_SHARED_MEMORY], []
    tables: dict[str, None] = {}
    for number, (launch, follows_fault) in enumerate(_after_faults(launches)):
        function = _Kernel(kernel, launch, isa)
        parts.append(function.text(f"{stem}_{number}", follows_fault))
        signatures.append(Signature(f"{stem}_{number}", tuple(function.arguments.given)))
        tables |= dict.fromkeys(tables_in(function.body))
    parts = [*tables, *parts, *(faults.functions() if may_fault else ())]
    module = region(f"gpu.module @{stem}", parts)
    return region("module attributes {gpu.container_module}", [module]) + "\n", signatures


def _after_faults(launches: list[Launch]) -> Iterator[tuple[Launch, bool]]:
    """Each launch, and whether an earlier one may have met a fault that the host has not seen.

    The host looks once, after the last step that can meet one.
    """
    each = [list(step) for _, step in groupby(launches, lambda x: x.loops[:1] or id(x))]
    risky = [at for at, own in enumerate(each) if any(faults.may_fault(x.body) for x in own)]
    for at, own in enumerate(each):
        for launch in own:
            yield launch, bool(risky) and risky[0] + (not launch.loops) <= at <= risky[-1]


class _Arguments(Frame):
    """What a kernel takes in place of a frame. Each is declared when it is first needed."""

    loop_hint = ""

    def __init__(self, builder: Builder, kernel: Kernel, launch: Launch, body: Body) -> None:
        super().__init__(builder, kernel, Arena({}, Sizes()))
        self.launch, self.may_fault = launch, faults.may_fault(body)
        self.has_barriers = bool(find(body, Barrier))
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
        length = max(1, min(_LONGEST, bounds.span_of(product(buffer.shape))[1]))
        space = f", {_SHARED}" * (buffer.name in self.launch.shared)
        return f"memref<{length}x{element_name(buffer.type)}{space}>"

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
        facts = " {llvm.noalias}" * (not self.has_barriers)
        if buffer.role is Role.INPUT:
            facts = " {llvm.noalias, llvm.readonly}"
        return self.argument(buffer.name, Type.I64, self.memref(buffer) + facts)


class _Values(Values):
    arguments: _Arguments

    def apply(self, node: Apply, where: Active) -> Value:
        """A GPU divides in software, and 64 bits take it several times as long as 32."""
        name = spelling(node) if node.op in ("floordiv", "mod") else None
        is_small = all(bounds.span_of(arg)[1] < 2**31 for arg in node.args) if name else False
        if not (isinstance(name, str) and node.type is Type.INDEX and is_small):
            return super().apply(node, where)
        top, bottom = (self.builder.convert(self(arg, where), Type.I32) for arg in node.args)
        if not known(node.args[1]):
            bottom = self.builder.op("arith.maxui", bottom, self.builder.constant(1, Type.I32))
        result = self.builder.op(name, top, bottom)
        return self.builder.op("arith.index_castui", result, type=Type.INDEX)

    def check(self, node: Check, where: Active) -> Value:
        builder, launch = self.builder, self.arguments.launch
        test = self(node.test, where)
        details = [self(detail, where) for detail in (*node.details, ZERO, ZERO, ZERO)[:3]]
        thread = self(launch.block * launch.thread.stop + launch.thread, where)
        failed = builder.both(where.mask, builder.negate(test))
        where_from = self.arguments.record(), self.arguments.number(), thread
        call = faults.call([*where_from, builder.index(node.fault), *details])
        text = region(f"scf.if {failed}", [call])
        builder.emit(text, Type.BOOL, 0, (failed, thread, *details), results=False)
        return test


class _Memory(Memory):
    frame: _Arguments
    barriers = 0

    def element(self, buffer: Buffer, at: Value) -> str:
        return f"{self.place(buffer, at)} : {self.frame.memref(buffer)}"

    def store(self, node: Store, where: Active) -> None:
        value, at = self.values(node.value, where), self.values(address(node), where)
        self.builder.line(f"memref.store {value}, {self.element(node.buffer, at)}")
        self.touch(node.buffer)

    def load(self, node: Load, where: Active) -> Value:
        """No load is speculated, and none of what threads may write moves past a barrier."""
        buffer, builder = node.buffer, self.builder
        at = self.values(address(node), where)
        uses = self.uses(buffer, at)
        if buffer.role not in (Role.INPUT, Role.TABLE):
            uses.append(Value(f"barrier{self.barriers}", Type.BOOL, 0, builder.depth))
        text = f"memref.load {self.element(buffer, at)}"
        return builder.guarded(where.mask, text, node.type, 0, uses)


class _Kernel(Function):
    memory: _Memory

    def __init__(self, kernel: Kernel, launch: Launch, isa: Isa) -> None:
        builder = Builder()
        builder.names.new("failed")
        self.launch, self.body = launch, for_threads(launch, kernel)
        self.arguments = arguments = _Arguments(builder, kernel, launch, self.body)
        self.shares_faults = arguments.may_fault and any(
            loop.running for loop in find(self.body, For)
        )
        values = _Values(builder, isa, arguments.param, self.load)
        values.arguments = arguments
        super().__init__(_Memory(builder, values, arguments, {}))

    def text(self, symbol: str, follows_fault: bool) -> str:
        builder, launch, arguments = self.builder, self.launch, self.arguments
        blocks = max(1, bounds.span_of(launch.block.stop)[1])
        block = arguments.top(f"gpu.block_id x upper_bound {blocks}", Type.INDEX, "block")
        self.values.given |= {
            launch.block: block,
            launch.thread: arguments.top("gpu.thread_id x", Type.INDEX, "thread"),
            **{loop: arguments.param(loop) for loop in launch.loops},
        }
        if arguments.may_fault:
            builder.line(f"%failed = memref.alloca() : {faults.FLAG_TYPE}")
            arguments.set_failed(builder.constant(0, Type.I32))
        if follows_fault:
            first = f"memref.load {arguments.record()}[{builder.index(0)}] : {faults.RECORD_TYPE}"
            own = builder.convert(arguments.number(), Type.I64)
            # This launch may be storing its own number there, which gives the same answer.
            is_sound = builder.op("arith.cmpi uge,", arguments.top(first), own)
            self.regions.choose(is_sound, [(self.body, Active())])
        else:
            self.block(self.body, Active())
        declared = commas(text for _, text in arguments.given.values())
        size = f"known_block_size = array<i32: {known(launch.thread.stop)}, 1, 1>"
        # Otherwise `ptxas` would rather spill than let fewer blocks share a multiprocessor.
        head = (
            f"gpu.func @{symbol}({declared}) kernel attributes {{{size}, nvvm.minctasm = 1 : i32}}"
        )
        return region(head, [*builder.scopes[0].lines, "gpu.return"])

    def statement(self, statement: Statement, where: Active) -> None:
        if isinstance(statement, Barrier):
            self.barrier()
        elif isinstance(statement, Store) and not is_register(statement.buffer):
            self.memory.store(statement, where)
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
