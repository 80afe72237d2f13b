"""How a thread reports a fault.

A call has one record, of eight words that start with every bit set. The first is the number of the
earliest launch that met a fault; later launches do nothing. The others hold the fault and its
details, half a word each, below the number of the thread. Each word keeps its least value, so all
end up with those of one thread, however the threads were timed.

The thread also sets an alarm in the host's memory, so that a call with no fault copies nothing.
The numbers of launches rise from call to call, so the next call can have the record while the last
launches of this one still read it.
"""

from __future__ import annotations

from collections.abc import Sequence

from kachel.dialect.kernel import Check
from kachel.dialect.text import commas, region
from kachel.dsl.expr import Index
from kachel.dsl.nodes import find, names_in
from kachel.dsl.program import Body

RECORD, ALARM, LAUNCH = "kachel.record", "kachel.alarm", "kachel.launch"
"""The names of the arguments that hold the record, that flag, and the number of the launch."""

RECORD_TYPE, ALARM_TYPE = "memref<8xi64>", "memref<1xi64>"
FLAG_TYPE = "memref<i32>"
"""That of `%failed`, which is a thread's own."""

_NUMBERS = ("launch", "thread", "fault", "value", "start", "stop")
_TYPES = commas([RECORD_TYPE, ALARM_TYPE, *["index"] * len(_NUMBERS)])


def may_fault(body: Body) -> bool:
    """The range of a loop can raise too."""
    stops = [name.stop for name in names_in(body) if isinstance(name, Index)]
    return bool(find([body, stops], Check))


def call(operands: Sequence[object]) -> str:
    """It takes the record, the alarm, the launch, the thread, the fault and its three details."""
    return f"func.call @kachel_fail(%failed, {commas(operands)}) : ({FLAG_TYPE}, {_TYPES}) -> ()"


def functions() -> list[str]:
    """Only a thread's first fault counts. The test is inlined, so its flag stays in a register."""
    names = commas(f"%{name}" for name in ("record", "alarm", *_NUMBERS))
    arrays = f"%record: {RECORD_TYPE}", f"%alarm: {ALARM_TYPE}"
    arguments = commas([*arrays, *(f"%{name}: index" for name in _NUMBERS)])
    first = [
        f"memref.store %one, %failed[] : {FLAG_TYPE}",
        f"func.call @kachel_record({names}) : ({_TYPES}) -> ()",
    ]
    test = [
        "%one = arith.constant 1 : i32",
        f"%earlier = memref.load %failed[] : {FLAG_TYPE}",
        "%is_first = arith.cmpi ne, %earlier, %one : i32",
        region("scf.if %is_first", first),
    ]
    return [
        _function(f"kachel_fail(%failed: {FLAG_TYPE}, {arguments})", "alwaysinline", test),
        _function(f"kachel_record({arguments})", "noinline", _recording()),
    ]


def _function(head: str, inlining: str, lines: list[str]) -> str:
    facts = f'llvm.linkage = #llvm.linkage<internal>, passthrough = ["{inlining}"]'
    return region(f"func.func private @{head} attributes {{{facts}}}", [*lines, "return"])


def _recording() -> list[str]:
    lines = [
        *(f"%{name}.word = arith.index_cast %{name} : index to i64" for name in _NUMBERS),
        "%half = arith.constant 32 : i64",
        "%mask = arith.constant 0xFFFFFFFF : i64",
        "%rank = arith.shli %thread.word, %half : i64",
    ]
    words = ["%launch.word"]
    for name in _NUMBERS[2:]:
        halves = {"low": f"andi %{name}.word, %mask", "high": f"shrui %{name}.word, %half"}
        for part in ("low",) if name == "fault" else halves:
            words.append(f"%{name}.{part}.ranked")
            lines.append(f"%{name}.{part} = arith.{halves[part]} : i64")
            lines.append(f"{words[-1]} = arith.ori %rank, %{name}.{part} : i64")
    for at, word in enumerate(words):
        update = f"memref.atomic_rmw minu {word}, %record[%at{at}]"
        lines.append(f"%at{at} = arith.constant {at} : index")
        lines.append(f"%old{at} = {update} : (i64, {RECORD_TYPE}) -> i64")
    return [*lines, f"memref.store %half, %alarm[%at0] : {ALARM_TYPE}"]
