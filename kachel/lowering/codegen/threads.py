"""Outline a `parallel` loop as a function that each thread runs, with work stealing.

Each thread has an equal range of the tasks, so that it meets the same data from call to call, and
steals from the other ranges when its own is done. So a late thread, or a smaller team than was
asked for, costs little. No result depends on which thread runs a task.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from kachel.dialect.text import commas, region
from kachel.ir.types import Type
from kachel.lowering.codegen.builder import Builder, Value, element_name
from kachel.lowering.codegen.frame import Slot
from kachel.lowering.codegen.frame_access import AS_WRITTEN, Frame, slot_address

ALIASES = "#as_written = #llvm.loop_annotation<disableNonforced = true>"

_CHUNKS_PER_THREAD = 32
_WORKER = "(!llvm.ptr) -> ()"
_BUSY_OFFSET = 8
"""In a thread's part of the workspace, its flag for `Slot.JOIN` follows its task counter."""


def fork(frame: Frame, worker: str, tasks: Value, captured: list[Value], has_polls: bool) -> None:
    """Run `worker` on a team. Its closure holds the frame, the team's size, then `captured`."""
    builder, words = frame.builder, frame.builder.word(2 + len(captured))
    closure = frame.top(f"llvm.alloca {words} x i64 : (i64) -> !llvm.ptr", label="closure")
    team = builder.op("arith.minsi", frame.slot(Slot.THREADS), builder.convert(tasks, Type.I64))
    team = builder.op("arith.maxsi", team, builder.word(1))
    builder.line(f"llvm.store %frame, {closure} : !llvm.ptr, !llvm.ptr")
    for position, value in enumerate([team, *captured], 1):
        word = builder.convert(value, _stored(value))
        slot = frame.top(slot_address(closure.name, position))
        builder.line(f"llvm.store {word}, {slot} : {word.mlir}, !llvm.ptr")
    with _each(builder, team) as thread:
        builder.line(f"llvm.store {builder.word(0)}, {frame.thread_part(thread)} : i64, !llvm.ptr")
        if has_polls:
            builder.line(set_busy(frame, thread, 0))
    function = builder.let(f"func.constant @{worker} : {_WORKER}")
    pointer = builder.let(f"builtin.unrealized_conversion_cast {function} : {_WORKER} to !llvm.ptr")
    count, flags = builder.op("arith.trunci", team, type=Type.I32), builder.constant(0, Type.I32)
    call = (
        f"llvm.call {frame.slot(Slot.FORK, '!llvm.ptr')}({pointer}, {closure}, {count}, {flags})"
        " : !llvm.ptr, (!llvm.ptr, !llvm.ptr, i32, i32) -> ()"
    )
    alone = region(" else", [f"func.call @{worker}({closure}) : {_WORKER}"])
    builder.line(region(f"scf.if {_is_several(builder, team)}", [call], alone))


def open_closure(frame: Frame, captured: Sequence[Value]) -> tuple[Value, list[Value]]:
    """At the top of a worker: the size of its team, and its copies of the captured values."""
    builder = frame.builder

    def item(position: int, type: Type) -> Value:
        slot = frame.top(slot_address("%closure", position))
        return frame.top(f"llvm.load {slot} : !llvm.ptr -> {element_name(type)}", type)

    builder.line("%frame = llvm.load %closure : !llvm.ptr -> !llvm.ptr")
    team = item(1, Type.I64)
    text = f"llvm.call {frame.slot(Slot.THREAD_NUMBER, '!llvm.ptr')}() : !llvm.ptr, () -> i32"
    number = builder.guarded(_is_several(builder, team), text, Type.I32)
    frame.thread = builder.op("arith.extui", number, type=Type.I64)
    return team, [builder.convert(item(at, _stored(v)), v.type) for at, v in enumerate(captured, 2)]


@contextmanager
def each_task(frame: Frame, team: Value, tasks: Value) -> Iterator[Value]:
    """The loops in which a worker claims chunks of tasks, from one thread's range after another."""
    builder = frame.builder
    add, subtract, multiply, divide, least = (
        partial(builder.op, f"arith.{name}") for name in ("addi", "subi", "muli", "divui", "minsi")
    )
    one, total = builder.word(1), builder.convert(tasks, Type.I64)
    portion = divide(add(total, subtract(team, one)), team)
    grain = add(divide(portion, builder.word(_CHUNKS_PER_THREAD)), one)
    with _each(builder, team) as turn:
        owner = builder.op("arith.remui", add(frame.thread, turn), team)
        start, counter = multiply(owner, portion), frame.thread_part(owner)
        stop = least(add(start, portion), total)
        with builder.scope() as test:
            taken = builder.let(f"llvm.atomicrmw add {counter}, {grain} monotonic : !llvm.ptr, i64")
            has_more = builder.op("arith.cmpi slt,", first := add(start, taken), stop)
            builder.line(f"scf.condition({has_more}) {first} : i64")
        with builder.scope() as body:
            first = builder.fresh(Type.I64)
            with _each(builder, least(grain, subtract(stop, first))) as offset:
                yield builder.convert(add(first, offset), Type.INDEX)
        after = region(" do", [f"^bb0({first}: i64):", *body, "scf.yield"])
        builder.let(region("scf.while : () -> i64", test, after))


def set_busy(frame: Frame, thread: Value, flag: int) -> str:
    value = frame.builder.word(flag)
    return f"llvm.store volatile {value}, {_busy_flag(frame, thread)} : i64, !llvm.ptr"


def join(frame: Frame, team: Value) -> None:
    """The calling thread waits here, as OpenMP's own barrier could not be interrupted."""
    builder = frame.builder
    zero, one = builder.word(0), builder.word(1)
    is_first = builder.op("arith.cmpi eq,", frame.thread, zero)
    is_given = builder.op("arith.cmpi ne,", frame.slot(Slot.JOIN), zero)
    test = builder.both(builder.both(is_first, is_given), _is_several(builder, team))
    stride = builder.word(frame.arena.memory.per_thread)
    operands = "%frame", _busy_flag(frame, one), stride, builder.op("arith.subi", team, one)
    call = f"llvm.call {frame.slot(Slot.JOIN, '!llvm.ptr')}({commas(operands)})"
    builder.when(test, f"{call} : !llvm.ptr, (!llvm.ptr, !llvm.ptr, i64, i64) -> ()")


def _busy_flag(frame: Frame, thread: Value) -> Value:
    return frame.offset(frame.thread_part(thread), frame.builder.word(_BUSY_OFFSET))


def _stored(value: Value) -> Type:
    return Type.I64 if value.type is Type.INDEX else value.type


def _is_several(builder: Builder, team: Value) -> Value:
    return builder.op("arith.cmpi sgt,", team, builder.word(1))


@contextmanager
def _each(builder: Builder, stop: Value) -> Iterator[Value]:
    zero, one = builder.word(0), builder.word(1)
    with builder.scope() as lines:
        number = builder.fresh(Type.I64)
        yield number
    builder.line(region(f"scf.for {number} = {zero} to {stop} step {one} : i64", lines, AS_WRITTEN))
