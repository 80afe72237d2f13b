"""Run a function in IEEE 754's default mode, whatever mode its thread is in.

Flush-to-zero and the direction of rounding belong to a thread, and any library may change them.
"""

from __future__ import annotations

from kachel.dialect.text import region
from kachel.hardware import Isa
from kachel.ir.types import Type
from kachel.lowering.codegen.builder import Builder, Value

_DEFAULT_MXCSR = 0x1F80
_MXCSR_CONTROL_BITS = 0xFFC0
"""The lower bits are the sticky exception flags."""


def enter_default_mode(builder: Builder, isa: Isa) -> str:
    """At the top of a function. Returns the code that restores the thread's own mode."""
    if isa.arch == "x86_64":
        cell = builder.let(
            f"llvm.alloca {builder.word(1)} x i32 : (i64) -> !llvm.ptr", label="mxcsr"
        )
        builder.line(f'llvm.call_intrinsic "llvm.x86.sse.stmxcsr"({cell}) : (!llvm.ptr) -> ()')
        own = builder.let(f"llvm.load {cell} : !llvm.ptr -> i32", Type.I32, "mode")
        control = builder.op("arith.andi", own, builder.constant(_MXCSR_CONTROL_BITS, Type.I32))
        default = builder.constant(_DEFAULT_MXCSR, Type.I32)
        setter = [
            f"llvm.store {{}}, {cell} : i32, !llvm.ptr",
            f'llvm.call_intrinsic "llvm.x86.sse.ldmxcsr"({cell}) : (!llvm.ptr) -> ()',
        ]
    else:
        getter = 'llvm.call_intrinsic "llvm.aarch64.get.fpcr"() : () -> i64'
        own = control = builder.let(getter, label="mode")
        default = builder.word(0)
        setter = ['llvm.call_intrinsic "llvm.aarch64.set.fpcr"({}) : (i64) -> ()']
    differs = builder.op("arith.cmpi ne,", control, default)

    def switch_to(mode: Value) -> str:
        return region(f"scf.if {differs}", [line.format(mode) for line in setter])

    builder.line(switch_to(default))
    return switch_to(own)
