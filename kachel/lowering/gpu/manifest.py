"""What a launcher needs to know about the kernels of a variant, as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from kachel.dsl import printing
from kachel.errors import Fault
from kachel.ir.expr import known, product
from kachel.ir.kernel import Kernel
from kachel.ir.program import Body, For, Print
from kachel.lowering.emit import Emitted
from kachel.lowering.gpu.faults import RECORD
from kachel.lowering.gpu.formulas import formula
from kachel.lowering.gpu.grids import Launch, global_buffers
from kachel.lowering.gpu.kernels import Signatures

_BLANKS = -(2**70), -(2**71), -(2**72)
"""Placeholders: numbers that occur in no message for any other reason."""


def manifest_of(kernel: Kernel, signatures: Signatures, source: Emitted) -> dict[str, Any]:
    """`docs/gpu.md` describes the keys."""
    pending = iter(signatures.items())

    def described(body: Body) -> Iterator[dict[str, Any]]:
        for step in body:
            if isinstance(step, For):
                ends = {"stop": formula(step.index.stop), "step": known(step.index.step)}
                yield {"for": step.index.name, **ends, "steps": list(described(step.body))}
            elif isinstance(step, Launch):
                (symbol, arguments), (block, thread) = next(pending), step.indices
                yield {
                    "kernel": symbol,
                    "blocks": formula(block.stop),
                    "threads": known(thread.stop),
                    "shared_bytes": step.shared_bytes,
                    "arguments": arguments,
                }

    may_fault = any(RECORD in arguments for arguments in signatures.values())
    logs = [buffer for buffer in kernel.arguments if buffer.name == printing.LOG]
    prints = printing.prints_of(source.variant.program)
    return {
        "arrays": [buffer.name for buffer in kernel.arguments if buffer not in logs],
        "params": [param.name for param in kernel.params],
        "workspace": {
            buffer.name: formula(product(buffer.shape) * buffer.type.bytes)
            for buffer in (*logs, *global_buffers(kernel))
        },
        "steps": list(described(kernel.body)),
        "faults": [fault_of(fault) for fault in source.faults if may_fault],
        "log": _log_of(prints) if prints else None,
    }


def _log_of(prints: Sequence[Print]) -> dict[str, Any]:
    """A line is a list of texts, and of `{"type": ...}` where a value goes."""
    lines = [
        [part if isinstance(part, str) else {"type": part.type.dtype.name} for part in each.parts]
        for each in prints
    ]
    return {"lines": lines, "capacity": printing.log_capacity(prints), "full": printing.LOG_FULL}


def fault_of(fault: Fault) -> dict[str, str]:
    """Its message is a format string of the bad value and the ends of its range."""
    message = str(fault.error(*_BLANKS)).replace("{", "{{").replace("}", "}}")
    for position, blank in enumerate(_BLANKS):
        message = message.replace(str(blank), f"{{{position}}}", 1)
    return {"error": fault.kind.__name__, "message": message}
