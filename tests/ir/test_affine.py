import pytest

from kachel.ir.affine import affine
from kachel.ir.expr import Index, Param, index
from kachel.ir.types import Type
from kachel.lowering.analysis.dependences import determined
from kachel.lowering.analysis.footprints import hull

ROW, COLUMN = Index("i", index(10)), Index("j", index(4))
SHIFT = Param("shift", Type.INDEX, (0, 9))


def test_a_subscript_splits_into_a_base_steps_and_the_rest():
    form = affine(ROW * 3 + COLUMN // 2 + SHIFT + 1, [ROW, COLUMN])
    assert (form.base, form.step(ROW), form.step(COLUMN)) == (SHIFT + 1, 3, None)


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


def test_a_hull_keeps_what_does_not_move():
    assert hull(ROW * 4 - COLUMN, [COLUMN]) == (ROW * 4 - 3, ROW * 4)
