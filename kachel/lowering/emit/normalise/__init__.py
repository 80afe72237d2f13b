"""Normalisation: the spellings of one computation reach the emitter in one form.

A loop nest becomes statements in index notation if it can, or else `parallel` loops around the
loops that carry a dependence. No float operation changes its operands or its order.
"""

from __future__ import annotations

from collections.abc import Callable

from kachel.ir.program import Body
from kachel.lowering.emit.normalise.copies import copies_to_swaps
from kachel.lowering.emit.normalise.loops import raise_loops
from kachel.lowering.emit.normalise.ranges import filters_to_ranges
from kachel.lowering.emit.normalise.searches import loops_to_searches
from kachel.lowering.emit.normalise.updates import regroup_exact_updates


def normalise(body: Body, fresh: Callable[[str], str]) -> Body:
    """`fresh` gives a new name with a label."""
    body = regroup_exact_updates(raise_loops(body, fresh), fresh)
    return copies_to_swaps(filters_to_ranges(loops_to_searches(body, fresh), fresh), fresh)
