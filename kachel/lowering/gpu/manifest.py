"""What a launcher needs to know about the kernels of a variant, as JSON."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from kachel.errors import Fault
from kachel.ir.expr import known, product
from kachel.ir.kernel import Kernel
from kachel.lowering.gpu.faults import RECORD
from kachel.lowering.gpu.formulas import formula
from kachel.lowering.gpu.grids import Repeat, Steps, global_buffers
from kachel.lowering.gpu.kernels import Signature

_BLANKS = -(2**70), -(2**71), -(2**72)
"""Numbers that no message has for another reason."""


def manifest_of(
    kernel: Kernel, steps: Steps, signatures: Sequence[Signature], faults: Sequence[Fault]
) -> dict[str, Any]:
    """`docs/gpu.md` describes the keys."""
    pending = iter(signatures)

    def described(steps: Steps) -> Iterator[dict[str, Any]]:
        for step in steps:
            if isinstance(step, Repeat):
                loop = step.index
                ends = {"stop": formula(loop.stop), "step": known(loop.step)}
                yield {"for": loop.name, **ends, "steps": list(described(step.steps))}
                continue
            signature = next(pending)
            yield {
                "kernel": signature.symbol,
                "blocks": formula(step.block.stop),
                "threads": known(step.thread.stop),
                "shared_bytes": step.shared_bytes,
                "arguments": list(signature.arguments),
            }

    may_fault = any(RECORD in signature.arguments for signature in signatures)
    return {
        "arrays": [buffer.name for buffer in kernel.arguments],
        "params": [param.name for param in kernel.params],
        "workspace": {
            buffer.name: formula(product(buffer.shape) * buffer.type.bytes)
            for buffer in global_buffers(kernel, steps)
        },
        "steps": list(described(steps)),
        "faults": [fault_of(fault) for fault in faults if may_fault],
    }


def fault_of(fault: Fault) -> dict[str, str]:
    """Its message is a format string of the bad value and the ends of its range."""
    message = str(fault.error(*_BLANKS)).replace("{", "{{").replace("}", "}}")
    for position, blank in enumerate(_BLANKS):
        message = message.replace(str(blank), f"{{{position}}}", 1)
    return {"error": fault.kind.__name__, "message": message}
