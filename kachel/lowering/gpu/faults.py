"""How a thread reports a fault.

A call has one record of eight words, initially all ones and updated by atomic minimum. Word 0 is
the number of the earliest launch that faulted; later launches read it and do nothing. Each other
word has the thread's number in its high half, and 32 bits of the fault or its details in its low
half. So all words end up with the values of the lowest thread, however the threads were timed.

The thread also sets an alarm flag in host memory, so that a call with no fault copies nothing.
Launch numbers rise from call to call, so the next call can reuse the record while the last
launches of this one still read it.
"""

from __future__ import annotations

from collections.abc import Sequence

from kachel.dialect.text import commas, region
from kachel.ir.expr import Index
from kachel.ir.kernel import Check
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Body

RECORD, ALARM, LAUNCH = "kachel.record", "kachel.alarm", "kachel.launch"
"""The names of the arguments that hold the record, that flag, and the number of the launch."""

RECORD_TYPE, ALARM_TYPE = "memref<8xi64>", "memref<1xi64>"
FLAG_TYPE, NOTE_TYPE = "memref<i32>", "memref<4xindex>"
"""Those of `%failed` and `%note`, which are a thread's own."""

_NOTED = ("fault", "value", "start", "stop")
_NOTING = commas([FLAG_TYPE, NOTE_TYPE, *["index"] * len(_NOTED)])
_REPORTING = commas([NOTE_TYPE, RECORD_TYPE, ALARM_TYPE, "index", "index"])


def may_fault(body: Body) -> bool:
    """The range of a loop can raise too."""
    stops = [name.stop for name in names_in(body) if isinstance(name, Index)]
    return bool(find([body, stops], Check))


def note(operands: Sequence[object]) -> str:
    """Keep a fault and its details until the thread ends. Reporting it here would delay loads."""
    return f"func.call @kachel_note(%failed, %note, {commas(operands)}) : ({_NOTING}) -> ()"


def report(operands: Sequence[object]) -> str:
    """Publish the note as a thread ends. It takes the record, alarm, launch and thread."""
    return f"func.call @kachel_report(%note, {commas(operands)}) : ({_REPORTING}) -> ()"


def functions() -> list[str]:
    """Only a thread's first fault counts. Both are inlined, so its note stays in registers."""
    places = [f"%at{at} = arith.constant {at} : index" for at in range(8)]
    own = f"%note: {NOTE_TYPE}"
    noting = [
        *places,
        "%one = arith.constant 1 : i32",
        f"%earlier = memref.load %failed[] : {FLAG_TYPE}",
        "%is_first = arith.cmpi ne, %earlier, %one : i32",
        f"memref.store %one, %failed[] : {FLAG_TYPE}",
    ]
    stores = [f"memref.store %{x}, %note[%at{at}] : {NOTE_TYPE}" for at, x in enumerate(_NOTED)]
    details = commas(f"%{name}: index" for name in _NOTED)
    reporting = [
        *places,
        *(f"%{x} = memref.load %note[%at{at}] : {NOTE_TYPE}" for at, x in enumerate(_NOTED)),
        "%has_fault = arith.cmpi ne, %fault, %at0 : index",
        region("scf.if %has_fault", _recording()),
    ]
    shared = f"%record: {RECORD_TYPE}, %alarm: {ALARM_TYPE}, %launch: index, %thread: index"
    return [
        _function(
            f"kachel_note(%failed: {FLAG_TYPE}, {own}, {details})",
            [*noting, region("scf.if %is_first", stores)],
        ),
        _function(f"kachel_report({own}, {shared})", reporting),
    ]


def _function(head: str, lines: list[str]) -> str:
    facts = 'llvm.linkage = #llvm.linkage<internal>, passthrough = ["alwaysinline"]'
    return region(f"func.func private @{head} attributes {{{facts}}}", [*lines, "return"])


def _recording() -> list[str]:
    numbers = ("launch", "thread", *_NOTED)
    lines = [
        *(f"%{name}.word = arith.index_cast %{name} : index to i64" for name in numbers),
        "%half = arith.constant 32 : i64",
        "%mask = arith.constant 0xFFFFFFFF : i64",
        "%rank = arith.shli %thread.word, %half : i64",
    ]
    words = ["%launch.word"]
    for name in _NOTED:
        halves = {"low": f"andi %{name}.word, %mask", "high": f"shrui %{name}.word, %half"}
        for part in ("low",) if name == "fault" else halves:
            words.append(f"%{name}.{part}.ranked")
            lines.append(f"%{name}.{part} = arith.{halves[part]} : i64")
            lines.append(f"{words[-1]} = arith.ori %rank, %{name}.{part} : i64")
    for at, word in enumerate(words):
        update = f"memref.atomic_rmw minu {word}, %record[%at{at}]"
        lines.append(f"%old{at} = {update} : (i64, {RECORD_TYPE}) -> i64")
    return [*lines, f"memref.store %half, %alarm[%at0] : {ALARM_TYPE}"]
