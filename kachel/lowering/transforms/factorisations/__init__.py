"""Blocks the recurrences of triangular solves, matrix factorisations and eliminations.

Each step of such a loop passes over a matrix and uses every element once. After blocking, most of
the work of several steps is one matrix product. Dependences alone decide where that is legal.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from kachel.hardware import Hardware
from kachel.ir.expr import ONE, Index, index
from kachel.ir.kernel import Kernel, map_bodies
from kachel.ir.program import Body, For, Statement
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.transforms.factorisations.interchange import by_columns
from kachel.lowering.transforms.factorisations.left_looking import with_prefixes_ahead
from kachel.lowering.transforms.factorisations.pivots import with_pivots_first
from kachel.lowering.transforms.factorisations.right_looking import with_updates_delayed
from kachel.lowering.transforms.factorisations.steps import Steps

_MIN_BLOCKS = 8
_BLOCKS = {3000: 64, 1000: 32, 400: 16, 0: 8}
"""The steps in a block, from each number of steps on. The work left inside grows with both."""


def block_factorisations(kernel: Kernel, hardware: Hardware) -> Kernel:
    """The modules of this package show their rewrites."""
    numbers = count()

    def blocked(loop: For) -> Body | None:
        length = trips([loop.index])
        usual = next(size for least, size in _BLOCKS.items() if length >= least)
        size = hardware.chooser.threshold("factorisation_block", usual)
        if loop.running or loop.is_reduction or loop.index.step is not ONE:
            return None
        if length < hardware.chooser.threshold("min_factorisation_blocks", _MIN_BLOCKS) * size:
            return None
        suffix = f"f{next(numbers)}"
        first = Index(f"{loop.index.name}.{suffix}", loop.index.stop, index(size))
        steps = Steps(loop.index, first, Index(f"step.{suffix}", first.length))
        columns = by_columns(loop, suffix)
        return (
            (columns and with_prefixes_ahead(columns, steps, suffix))
            or with_prefixes_ahead(loop.body, steps, suffix)
            or with_updates_delayed(loop.body, steps, suffix)
            or with_pivots_first(loop.body, steps, suffix, hardware)
        )

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            result = blocked(statement) if isinstance(statement, For) else None
            yield from result or [map_bodies(statement, block)]

    return kernel.with_body(block(kernel.body))
