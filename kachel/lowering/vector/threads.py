"""A `parallel` loop as a function that each thread runs.

Each thread has an even share of the tasks, so that it meets the same data from call to call, and
takes from the others' shares when its own is done. So a late thread, or a smaller team than was
asked for, costs little. No result depends on which thread runs a task.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kachel.dialect.text import region
from kachel.dsl.types import Type
from kachel.lowering.frame import Slot
from kachel.lowering.vector.builder import Builder, Value
from kachel.lowering.vector.frame_access import Frame, slot_address

_TAKES_PER_THREAD = 32
_FRAME, _TEAM, _CAPTURED = range(3)
_WORKER = "(!llvm.ptr) -> ()"


def fork(
    builder: Builder, frame: Frame, worker: str, tasks: Value, captured: list[tuple[Value, str]]
) -> None:
    """Run `worker` on a team. `captured` pairs values with their MLIR types."""
    one = builder.constant(1, Type.I64)
    size = builder.constant(_CAPTURED + len(captured), Type.I64)
    closure = frame.top(f"llvm.alloca {size} x i64 : (i64) -> !llvm.ptr", label="closure")
    team = builder.op(
        "arith.minsi",
        frame.slot(Slot.THREADS),
        builder.op("arith.index_cast", tasks, type=Type.I64),
    )
    for position, (value, type) in enumerate(
        [(Value("%frame", Type.I64), "!llvm.ptr"), (team, "i64"), *captured]
    ):
        builder.line(
            f"llvm.store {value}, {frame.top(slot_address(closure.name, position))} : {type}, !llvm.ptr"
        )
    with _each(builder, team) as thread:
        zero = builder.constant(0, Type.I64)
        builder.line(f"llvm.store {zero}, {frame.thread_part(thread)} : i64, !llvm.ptr")
    is_team = builder.op("arith.cmpi sgt,", team, one)
    function = builder.let(f"func.constant @{worker} : {_WORKER}")
    pointer = builder.let(f"builtin.unrealized_conversion_cast {function} : {_WORKER} to !llvm.ptr")
    count, flags = builder.op("arith.trunci", team, type=Type.I32), builder.constant(0, Type.I32)
    call = (
        f"llvm.call {frame.slot(Slot.FORK, '!llvm.ptr')}({pointer}, {closure}, {count}, {flags})"
        " : !llvm.ptr, (!llvm.ptr, !llvm.ptr, i32, i32) -> ()"
    )
    alone = region(" else", [f"func.call @{worker}({closure}) : {_WORKER}"])
    builder.line(region(f"scf.if {is_team}", [call], alone))


def open_closure(
    builder: Builder, frame: Frame, captured: list[tuple[Value, str]]
) -> tuple[Value, list[Value]]:
    """At the top of a worker: the size of its team, and its copies of the captured values."""

    def item(position: int, type: str, like: Type = Type.I64) -> Value:
        return frame.top(
            f"llvm.load {frame.top(slot_address('%closure', position))} : !llvm.ptr -> {type}", like
        )

    builder.line("%frame = llvm.load %closure : !llvm.ptr -> !llvm.ptr")
    team = item(_TEAM, "i64")
    is_team = builder.op("arith.cmpi sgt,", team, builder.constant(1, Type.I64))
    text = f"llvm.call {frame.slot(Slot.THREAD_NUMBER, '!llvm.ptr')}() : !llvm.ptr, () -> i32"
    frame.thread = builder.op(
        "arith.extui", builder.guarded(is_team, text, Type.I32, 0, ()), type=Type.I64
    )
    return team, [
        item(_CAPTURED + at, type, value.type) for at, (value, type) in enumerate(captured)
    ]


def take_tasks(
    builder: Builder, frame: Frame, team: Value, tasks: Value, run: Callable[[Value], None]
) -> None:
    def word(number: int) -> Value:
        return builder.constant(number, Type.I64)

    def share_start(thread: Value) -> Value:
        return builder.op("arith.minsi", builder.op("arith.muli", thread, share), total)

    total, team = (
        builder.op("arith.index_cast", tasks, type=Type.I64),
        builder.op("arith.maxsi", team, word(1)),
    )
    share = builder.op(
        "arith.divui",
        builder.op("arith.addi", total, builder.op("arith.subi", team, word(1))),
        team,
    )
    grain = builder.op(
        "arith.addi", builder.op("arith.divui", share, word(_TAKES_PER_THREAD)), word(1)
    )
    with _each(builder, team) as turn:
        owner = builder.op("arith.remui", builder.op("arith.addi", frame.thread, turn), team)
        start, stop = share_start(owner), share_start(builder.op("arith.addi", owner, word(1)))
        counter = frame.thread_part(owner)
        with builder.scope() as test:
            taken = builder.fresh(Type.I64)
            builder.line(
                f"{taken} = llvm.atomicrmw add {counter}, {grain} monotonic : !llvm.ptr, i64"
            )
            first = builder.op("arith.addi", start, taken)
            builder.line(
                f"scf.condition({builder.op('arith.cmpi slt,', first, stop)}) {first} : i64"
            )
        with builder.scope() as body:
            first = builder.fresh(Type.I64)
            end = builder.op("arith.minsi", builder.op("arith.addi", first, grain), stop)
            with _each(builder, builder.op("arith.subi", end, first)) as offset:
                run(
                    builder.op(
                        "arith.index_cast", builder.op("arith.addi", first, offset), type=Type.INDEX
                    )
                )
        after = region(" do", [f"^bb0({first}: i64):", *body, "scf.yield"])
        builder.let(region("scf.while : () -> i64", test, after))


@contextmanager
def _each(builder: Builder, stop: Value) -> Iterator[Value]:
    zero, one = builder.constant(0, Type.I64), builder.constant(1, Type.I64)
    with builder.scope() as lines:
        number = builder.fresh(Type.I64)
        yield number
    builder.line(region(f"scf.for {number} = {zero} to {stop} step {one} : i64", lines, AS_WRITTEN))


AS_WRITTEN = " {loop_annotation = #as_written}"
"""Keeps LLVM from unrolling or vectorising a loop again."""
