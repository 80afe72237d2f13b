"""What the cube asks of a plan besides capacity and alignment, for the passes that follow."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce

from kachel.ir.expr import Expr, Param
from kachel.ir.kernel import TileSize
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.analysis.symbolic import evaluate, gcd, largest_divisor


@dataclass
class CubeRules:
    reasons: dict[Param, str] = field(default_factory=dict)
    """For each tile size that a rule pins or limits."""
    dividends: dict[Param, list[Expr]] = field(default_factory=dict)
    """What a tile size must divide. Every size divides 0."""
    blocks: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By the name of a buffer: the axis that is stored in blocks, and the length of a block."""

    def must_divide(self, size: Param, dividend: Expr, reason: str) -> None:
        if dividend not in self.dividends.setdefault(size, []):
            self.dividends[size].append(dividend)
        self.reasons[size] = reason

    def obeyed(self, tiles: list[TileSize], sizes: Sizes) -> Sizes:
        """With each of `tiles` lowered to the largest size that divides what it must."""
        lowered = dict(sizes)
        for tile in (tile for tile in tiles if tile.param in self.dividends):
            # Of a size that is left to run time, only the alignment is sure to be a divisor.
            units = (
                evaluate(each, sizes) // tile.align if each.names <= sizes.keys() else 1
                for each in self.dividends[tile.param]
            )
            divisor = largest_divisor(reduce(gcd, units), sizes[tile.param] // tile.align)
            lowered[tile.param] = divisor * tile.align
        return lowered
