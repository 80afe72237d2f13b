import pytest

from kachel.ir.expr import Index, Param, index
from kachel.ir.types import Type
from kachel.lowering.analysis.footprints import Subrange, hull, swept, touched, union

ROW, COLUMN = Index("i", index(10)), Index("j", index(4))
SHIFT = Param("shift", Type.INDEX, (0, 9))
TILE = {ROW: Subrange(SHIFT, index(3)), COLUMN: Subrange.whole(COLUMN)}


def part(start, length):
    return Subrange(index(start), index(length))


@pytest.mark.parametrize(
    ("subscript", "expected"),
    [
        (ROW + COLUMN - 1, part(SHIFT - 1, 6)),
        (ROW * -2 + 30, part(SHIFT * -2 + 26, 5)),
        (SHIFT, part(SHIFT, 1)),
        (ROW // 2, None),
        (ROW * 2**60, None),
    ],
)
def test_what_a_tile_touches(subscript, expected):
    assert touched(subscript, TILE, ()) == expected


def test_an_unknown_name_leaves_no_bound():
    assert touched(ROW + SHIFT, TILE, {SHIFT}) is None


def test_a_union_is_clipped_to_its_axis():
    assert union([part(-1, 4), part(5, 9)]).clipped(index(10)) == part(0, 10)


@pytest.mark.parametrize(("length", "expected"), [(2, (part(1, 20),)), (1, None)])
def test_a_sweep_is_a_box_only_if_it_leaves_no_gap(length, expected):
    assert swept((part(ROW * 2 + 1, length),), ROW) == expected


def test_a_hull_keeps_what_does_not_move():
    assert hull(ROW * 4 - COLUMN, [COLUMN]) == (ROW * 4 - 3, ROW * 4)
