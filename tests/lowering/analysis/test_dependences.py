import pytest

from kachel.ir.expr import Index, Param, index
from kachel.ir.types import Type
from kachel.lowering.analysis.dependences import determined

ROW, COLUMN = Index("i", index(10)), Index("j", index(4))
SHIFT = Param("shift", Type.INDEX, (0, 9))


@pytest.mark.parametrize(
    ("subscripts", "axes"),
    [
        ([ROW, COLUMN], {ROW, COLUMN}),
        ([ROW], {ROW}),
        ([ROW * 4 + COLUMN], {ROW, COLUMN}),
        ([ROW * 3 + COLUMN], set()),
        ([ROW + COLUMN, COLUMN], {ROW, COLUMN}),
        ([ROW * SHIFT], set()),
        ([ROW // 3], set()),
        ([ROW // 3, ROW % 3], {ROW}),
        ([ROW // (COLUMN + 1), ROW % (COLUMN + 1)], set()),
    ],
)
def test_which_axes_the_subscripts_determine(subscripts, axes):
    assert determined(subscripts, [ROW, COLUMN]) == axes
