"""A rough count of instructions, to choose between storing a stage and computing it again."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from kachel.hardware import Hardware
from kachel.ir.expr import ONE, Apply, Expr, zero_extended
from kachel.ir.kernel import Generic, Load, Store, indices_of, loaded, walk
from kachel.ir.nodes import find
from kachel.ir.program import If, Statement
from kachel.lowering.analysis.iteration_counts import loop_indices, trips
from kachel.lowering.analysis.operands import instructions, is_array
from kachel.lowering.analysis.reordering import SLOT

_STAGE_COST = 4
_GATHER_COST = 8
_SATURATION_COST = 5


def stage_cost(hardware: Hardware) -> int:
    """The instructions that it is worth to not pass an element through a buffer."""
    return hardware.chooser.threshold("stage_cost", _STAGE_COST)


def operations_in(values: Iterable[Expr]) -> list[Expr]:
    """The distinct parts of some values, without subscripts that are only address arithmetic."""
    seen: dict[Expr, None] = {}
    pending = list(values)
    while pending:
        if (part := pending.pop()) not in seen and part.names and not part.is_name:
            seen[part] = None
            operands = [child for child in part.children if isinstance(child, Expr)]
            pending += [at for at in operands if not isinstance(part, Load) or _is_data(at)]
    return list(seen)


def _is_data(subscript: Expr) -> bool:
    return not all(buffer.name.endswith(SLOT) for buffer in loaded(subscript))


def cost_of(part: Expr) -> int:
    """Of the outermost operation."""
    if isinstance(part, Apply) and part.op == "cast" and part.args[0].type.is_float:
        return 1 if part.type.is_float else _SATURATION_COST
    if not isinstance(part, Load):
        return 0 if _is_widening(part) else instructions(part)
    return is_array(part) * (_GATHER_COST if any(map(is_array, find(part.indices, Load))) else 1)


def _is_widening(part: Expr) -> bool:
    """Whether it only extends an integer element, as a CPU does while it loads."""
    match part:
        case Apply("cast", (Load() as element,)):
            return element.type.is_integer and part.type.is_integer
        case Apply("and", (Apply("cast", (Load() as element,)), _)):
            return element.type.is_integer and part is zero_extended(element, part.type)
    return False


def effort(value: Expr) -> int:
    return sum(map(cost_of, operations_in([value])))


def evaluations(statement: Statement) -> Iterator[tuple[Expr, int]]:
    """Each operation of a statement, and how often it runs once it is hoisted out of sums."""
    for inner, around in walk([statement]):
        if isinstance(inner, Store | If):
            serial = {
                axis for outer in around if isinstance(outer, Generic) for axis in outer.serial
            }
            loops, root = (
                loop_indices(around),
                inner.value if isinstance(inner, Store) else inner.test,
            )
            whole, counts = trips(loops), {axis: trips([axis]) for axis in serial}
            for part in operations_in([root]):
                yield part, whole // math.prod(n for a, n in counts.items() if a not in part.names)


def is_tiled(statement: Statement) -> bool:
    """Whether it loops over tiles. The buffers in there are part of a schedule, and are kept."""
    return any(each.step is not ONE for each in indices_of(statement))
