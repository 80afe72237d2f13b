"""Autotuning: apply a tuning record to the planner's choices, and list the records to try next."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from kachel.hardware import Hardware
from kachel.hardware.tuned import Choice, Tuned
from kachel.ir.expr import Expr, Index, Param
from kachel.ir.variant import Variant
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.analysis.operands import Operand
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.cpu.cost.cache_tile import Tiling, TilingProblem
from kachel.lowering.cpu.cost.packing_model import Packing
from kachel.lowering.cpu.cost.register_choice import every_tile
from kachel.lowering.cpu.cost.register_tile import RegisterTile
from kachel.lowering.cpu.cost.tuning_neighbours import nearest, neighbours, resized

T = TypeVar("T")
Candidates = Callable[[], Iterable[tuple[float, Tuned]]]
"""Other records for one choice, each with its predicted slowdown."""

_MIN_FRACTION = 0.04
"""Of the whole time. A statement that takes less is not worth timing."""
_MODEL_ERROR = 0.1
"""Relative. It keeps a small statement's near-ties from all being tried first."""


class TuningSpace:
    """The choices made so far, by the record for this variant or else by the cost model."""

    def __init__(self, variant: Variant, hardware: Hardware) -> None:
        blank = Tuned(variant.program.name, _arguments(variant))
        self.record = next(filter(blank.replaces, hardware.tuned), blank)
        self._seen: Counter[str] = Counter()
        self._choices: list[tuple[float, Candidates]] = []

    def tile_sizes(
        self,
        best: dict[Param, int],
        options: Mapping[Param, Sequence[int]],
        cost: Callable[[Mapping[Param, int]], float],
    ) -> dict[Param, int]:
        """Of one loop nest, given the model's. A recorded size becomes the nearest allowed."""
        names = {p: _numbered(f"tile {p.label}", self._seen).removeprefix("tile ") for p in best}
        recorded = dict(self.record.tiles)
        sizes = {p: nearest(recorded.get(name, best[p]), options[p]) for p, name in names.items()}
        sizes = sizes if cost(sizes) < math.inf else best

        def candidates() -> Iterator[tuple[float, Tuned]]:
            for other in resized(sizes, options):
                tiles = recorded | {names[param]: size for param, size in other.items()}
                yield cost(other) / cost(sizes), replace(self.record, tiles=tuple(tiles.items()))

        self._choices.append((math.inf, candidates))
        return sizes

    def tiling(self, problem: TilingProblem, runs: float) -> Tiling:
        """Of a group that runs `runs` times."""
        labels = sorted(axis.label for axis in problem.work.extents)
        name = _numbered(" ".join(labels), self._seen)
        others = tuple(each for each in self.record.statements if each.statement != name)
        own = (_recorded(each, problem) for each in self.record.statements if each not in others)
        tiling = next(own, None) or problem.best

        def candidates() -> Iterator[tuple[float, Tuned]]:
            for other in neighbours(tiling, problem):
                statements = (*others, _choice(name, other))
                yield other.cycles / tiling.cycles, replace(self.record, statements=statements)

        self._choices.append((runs * tiling.cycles, candidates))
        return tiling

    def alternatives(self) -> list[Tuned]:
        """Records that differ in one place, the most promising first."""
        total = sum(cycles for cycles, _ in self._choices if cycles < math.inf) or 1
        ranked = [
            ((_MODEL_ERROR + abs(math.log(factor))) / fraction, record)
            for cycles, candidates in self._choices
            if (fraction := min(1, cycles / total)) >= _MIN_FRACTION
            for factor, record in candidates()
            if factor < math.inf
        ]
        return list(dict.fromkeys(record for _, record in sorted(ranked, key=lambda item: item[0])))


def _arguments(variant: Variant) -> str:
    """A record's key for a variant. A dynamic size shows as the middle of its range."""

    def show(values: Iterable[Expr]) -> str:
        return ",".join(str(typical(value)) for value in values)

    program, parts = variant.program, []
    for buffer, layout in zip((*program.inputs, *program.outputs), variant.layouts, strict=True):
        bound = "bound " * (buffer.label in variant.bound)
        parts.append(f"{bound}{buffer.type}[{show(layout.shape)}] by {show(layout.strides)}")
    fixed = [(p, v) for p, v in variant.values if p not in program.sizes and not p.type.is_float]
    return "; ".join(parts + [f"{param.label}={typical(value)}" for param, value in fixed])


def _numbered(label: str, seen: Counter[str]) -> str:
    seen[label] += 1
    return label if seen[label] == 1 else f"{label} #{seen[label]}"


def _named(items: Iterable[T], label: Callable[[T], str]) -> dict[T, str]:
    seen: Counter[str] = Counter()
    return {item: _numbered(label(item), seen) for item in items}


def _labels(work: GroupProfile) -> tuple[dict[Index, str], dict[Operand, str]]:
    """The names that a record gives to axes and to operands."""
    axes = _named(work.extents, lambda axis: axis.label)
    return axes, _named(work.main.operands, lambda operand: operand.access.buffer.label)


def _steps(axes: Mapping[Index, str], tile: RegisterTile) -> tuple[str, dict[str, int]]:
    steps = {name: tile.step(axis) for axis, name in axes.items() if tile.step(axis) > 1}
    return axes[tile.vector] if tile.vector else "", steps


def _choice(name: str, tiling: Tiling) -> Choice:
    (axes, operands), extents = _labels(tiling.work), tiling.work.extents
    vector, steps = _steps(axes, tiling.registers)
    cut = {axes[axis]: size for axis, size in tiling.sizes.items() if size < extents[axis]}
    packed = tuple((operands[operand], str(how)) for operand, how in tiling.packing.items())
    return Choice(name, vector, tuple(steps.items()), tuple(cut.items()), packed, tiling.threaded)


def _recorded(choice: Choice, problem: TilingProblem) -> Tiling | None:
    """Only what the planner could have chosen itself is taken, so no record can break the code."""
    (axes, operands), wanted = _labels(problem.work), (choice.vector, dict(choice.registers))
    tiles = (t for t in every_tile(problem.work, problem.hardware) if _steps(axes, t) == wanted)
    if (registers := next(tiles, None)) is None:
        return None
    cut, packed = dict(choice.tile), dict(choice.packed)
    packing = {o: Packing(packed[name]) for o, name in operands.items() if name in packed}
    search = problem.search(registers, choice.threaded)
    sizes = {a: nearest(cut.get(axes[a], each[0]), each) for a, each in search.options.items()}
    return search.tiling(sizes, packing)
