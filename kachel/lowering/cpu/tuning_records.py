"""Where the planner has a choice: what a tuning record settles, and what else is worth timing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from kachel.hardware import Hardware
from kachel.hardware.tuned import Choice, Tuned
from kachel.ir.expr import Expr, Param
from kachel.ir.variant import Variant
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.analysis.operands import Operand
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.cpu.cost.cache_tile import Tiling, TilingProblem
from kachel.lowering.cpu.cost.packing_model import Packing
from kachel.lowering.cpu.cost.register_choice import every_tile
from kachel.lowering.cpu.cost.register_tile import RegisterTile
from kachel.lowering.cpu.cost.tuning_neighbours import nearby, rivals

T = TypeVar("T")
Offer = Callable[[], Iterable[tuple[float, Tuned]]]
"""Other records, each with the factor by which the model expects it to slow its part."""

_MIN_SHARE = 0.04
"""Of the whole time. A statement that takes less is not worth timing."""


class Choices:
    def __init__(self, variant: Variant, hardware: Hardware) -> None:
        blank = Tuned(variant.program.name, _arguments(variant))
        self.record = next(filter(blank.replaces, hardware.tuned), blank)
        self._seen: Counter[str] = Counter()
        self._offers: list[tuple[float, Offer]] = []

    def tile_sizes(
        self,
        best: dict[Param, int],
        options: Mapping[Param, Sequence[int]],
        cost: Callable[[Mapping[Param, int]], float],
    ) -> dict[Param, int]:
        """Of one loop nest, given the model's. A recorded size becomes the nearest allowed."""
        names = {param: _numbered(f"tile {param.label}", self._seen)[5:] for param in best}
        recorded = dict(self.record.tiles)
        sizes = {
            param: min(options[param], key=lambda size: abs(size - recorded.get(name, best[param])))
            for param, name in names.items()
        }
        sizes = sizes if cost(sizes) < math.inf else best

        def offer() -> Iterator[tuple[float, Tuned]]:
            for other in nearby(sizes, options):
                tiles = recorded | {names[param]: size for param, size in other.items()}
                yield cost(other) / cost(sizes), replace(self.record, tiles=tuple(tiles.items()))

        self._offers.append((math.inf, offer))
        return sizes

    def tiling(self, problem: TilingProblem, runs: float) -> Tiling:
        """Of a group that runs so many times."""
        labels = sorted(axis.label for axis in problem.work.extents)
        name = _numbered(" ".join(labels), self._seen)
        others = tuple(each for each in self.record.statements if each.statement != name)
        own = (_recorded(each, problem) for each in self.record.statements if each not in others)
        tiling = next(own, None) or problem.best()

        def offer() -> Iterator[tuple[float, Tuned]]:
            for rival in rivals(tiling, problem):
                statements = (*others, _choice(name, rival))
                yield rival.cycles / tiling.cycles, replace(self.record, statements=statements)

        self._offers.append((runs * tiling.cycles, offer))
        return tiling

    def alternatives(self) -> list[Tuned]:
        """Records that differ in one place, the most promising first."""
        total = sum(cycles for cycles, _ in self._offers if cycles < math.inf) or 1
        ranked = [
            ((0.1 + abs(math.log(factor))) / share, record)
            for cycles, offer in self._offers
            if (share := min(1, cycles / total)) >= _MIN_SHARE
            for factor, record in offer()
            if factor < math.inf
        ]
        return list(dict.fromkeys(record for _, record in sorted(ranked, key=lambda item: item[0])))


def _arguments(variant: Variant) -> str:
    """What tells one variant from another. A dynamic size shows as the middle of its range."""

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


def _operands(work: GroupProfile) -> dict[Operand, str]:
    return _named(work.main.operands, lambda operand: operand.access.buffer.label)


def _steps(work: GroupProfile, tile: RegisterTile) -> tuple[str, dict[str, int]]:
    axes = _named(work.extents, lambda axis: axis.label)
    steps = {name: tile.step(axis) for axis, name in axes.items() if tile.step(axis) > 1}
    return axes[tile.vector] if tile.vector else "", steps


def _choice(name: str, tiling: Tiling) -> Choice:
    work = tiling.work
    axes, operands = _named(work.extents, lambda axis: axis.label), _operands(work)
    vector, steps = _steps(work, tiling.registers)
    cut = {axes[axis]: size for axis, size in tiling.sizes.items() if size < work.extents[axis]}
    packed = tuple((operands[operand], str(how)) for operand, how in tiling.packing.items())
    return Choice(name, vector, tuple(steps.items()), tuple(cut.items()), packed, tiling.threaded)


def _recorded(choice: Choice, problem: TilingProblem) -> Tiling | None:
    """Only what the planner could have chosen itself is taken, so no record can break the code."""
    work, wanted = problem.work, (choice.vector, dict(choice.registers))
    tiles = (tile for tile in every_tile(work, problem.hardware) if _steps(work, tile) == wanted)
    if (registers := next(tiles, None)) is None:
        return None
    cut, packed = dict(choice.tile), dict(choice.packed)
    axes = _named(work.extents, lambda axis: axis.label)
    packing = {o: Packing(packed[name]) for o, name in _operands(work).items() if name in packed}
    search = problem.search(registers, choice.threaded)
    sizes = {
        axis: min(options, key=lambda size: abs(size - cut.get(axes[axis], options[0])))
        for axis, options in search.options.items()
    }
    return search.tiling(sizes, packing)
