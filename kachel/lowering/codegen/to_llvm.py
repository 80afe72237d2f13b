"""The last stage: upstream's conversions, and the target's instructions."""

from __future__ import annotations

from typing import Any

from mlir import ir

from kachel.dialect.context import plain_operations, run_passes
from kachel.dialect.text import commas, string
from kachel.hardware import Isa

_CONVERSIONS = (
    "convert-scf-to-cf",
    "convert-vector-to-llvm",
    "convert-math-to-llvm",
    "convert-math-to-libm",  # For what LLVM has no intrinsic.
    "convert-to-llvm",
    "reconcile-unrealized-casts",
)


@plain_operations()
def to_llvm(module: Any, isa: Isa) -> None:
    """Convert a module of the `vector` stage in place."""
    run_passes(module, ",".join(_CONVERSIONS))
    features = commas(string(f"+{feature}") for feature in isa.features)
    # Without any one of these, LLVM generates the instructions of the machine that it runs on.
    facts = {
        "target_cpu": string("x86-64" if isa.arch == "x86_64" else "generic"),
        "tune_cpu": string(isa.cpu),
        "target_features": f"#llvm.target_features<[{features or string('+sse2')}]>",
        "no_inline": "unit",
    }
    for op in module.body.operations:
        if op.operation.name == "llvm.func" and len(op.regions[0].blocks):
            for name, text in facts.items():
                op.attributes[name] = ir.Attribute.parse(text, module.context)
