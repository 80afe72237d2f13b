from kachel.ir.affine import affine
from kachel.ir.expr import Index, Param, index
from kachel.ir.types import Type

ROW, COLUMN = Index("i", index(10)), Index("j", index(4))
SHIFT = Param("shift", Type.INDEX, (0, 9))


def test_a_subscript_splits_into_a_base_steps_and_the_rest():
    form = affine(ROW * 3 + COLUMN // 2 + SHIFT + 1, [ROW, COLUMN])
    assert (form.base, form.step(ROW), form.step(COLUMN)) == (SHIFT + 1, 3, None)
