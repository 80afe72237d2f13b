import pytest

from kachel.ir.expr import Index, Param, index, maximum, minimum
from kachel.ir.types import Type
from kachel.lowering.analysis.extents import upper_bound

SIZE = Param("size", Type.INDEX, (1, 2**30))
TILE = Index("tile", index(1000), SIZE)


@pytest.mark.parametrize(
    ("extent", "bound"),
    [
        (TILE.length, 64),
        (TILE.length * 2 + 1, 129),
        (minimum(TILE + TILE.length + 1, 1000) - maximum(TILE - 1, 0), 66),
        (TILE % SIZE + 1, 64),
        (-SIZE, 0),
        (SIZE * 2**58, 2**63 - 1),
    ],
)
def test_the_upper_bound_of_an_extent_for_a_tile_size(extent, bound):
    assert upper_bound(extent, {SIZE: 64}) == bound
