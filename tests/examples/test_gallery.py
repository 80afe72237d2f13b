import pytest

import kachel
from examples import gallery


@pytest.mark.parametrize("name", gallery.CASES)
def test_each_op_of_the_gallery_is_right_and_says_how_it_runs(name):
    op, inputs = kachel.load(gallery.SOURCE, name), gallery.inputs(name, gallery.CASES[name][1])
    statements = op.plan(*inputs).statements
    assert op.check(*inputs) < 1e-5
    assert all(bool(each.vector) != bool(each.not_vectorised) for each in statements)
