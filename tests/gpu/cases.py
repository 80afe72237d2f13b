"""Small calls of every operator and of the gallery, each compared with NumPy.

The tests run them on the simulator and on a GPU, and `bundle.py` exports the ops that they call.
"""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

import kachel
from examples import gallery
from kachel import ops
from kachel.ops import reference
from tests.language.harness import assert_matches, compiled, integers, normal

GPU = "h100"


def same(name, *args, exact=False, hardware=GPU, **options):
    got = getattr(ops, name)(*args, **options, hardware=hardware)
    options.pop("algorithm", None)
    expected = getattr(reference, name)(*args, **options)
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    for one, other in pairs:
        assert_matches(one, other, exact=exact)


def conv():
    operands = normal(2, 5, 9, 11), normal(19, 5, 3, 3), normal(19)
    same("conv", *operands, padding=1, activation="relu")


def conv_in_groups_with_channels_last():
    x, weight = normal(1, 40, 16, dtype=np.float16), normal(32, 8, 3, dtype=np.float16)
    same("conv", x, weight, stride=2, groups=2, channels_last=True)


def conv_by_winograd():
    same("conv", normal(1, 4, 6, 6), normal(4, 4, 3, 3), padding=1, algorithm="winograd")


def _deformed():
    x, offset, weight = normal(2, 16, 5, 7), 2 * normal(2, 16, 4, 6), normal(17, 16, 2, 2)
    return x, offset, weight, normal(2, 8, 4, 6)


def deform_conv2d():
    *operands, mask = _deformed()
    same("deform_conv2d", *operands, normal(17), mask=mask)


def deform_conv2d_grad():
    *operands, mask = _deformed()
    same("deform_conv2d_grad", *operands, normal(2, 17, 4, 6), mask=mask)


def scatter_nd():
    """Long enough to be sorted, in two passes. The order of the sums shows in their bits."""
    indices = integers(-1, 41, 1500, 2, dtype=np.int64) // [1, 8]
    same("scatter_nd", indices, normal(1500, 3), (40, 30, 3), out_of_range="skip", exact=True)


def scatter_nd_update():
    same("scatter_nd_update", normal(9, 40), integers(-9, 9, 50, 1), normal(50, 40), exact=True)


def gather_nd():
    same("gather_nd", normal(9, 7, 5), integers(-7, 7, 70, 2), exact=True)


def _coords():
    cells = np.random.default_rng(0).choice(4 * 5 * 6, 40, replace=False)
    return np.stack([0 * cells, *np.unravel_index(cells, (4, 5, 6))], axis=1).astype(np.int32)


def _rulebook(**options):
    got = ops.sparse_rulebook(_coords(), (4, 5, 6), (1, 1, 3), **options, hardware=GPU)
    expected = reference.sparse_rulebook(_coords(), (4, 5, 6), (1, 1, 3), **options)
    pairs = np.stack([expected.inputs, expected.outputs, expected.taps], axis=1)
    assert sorted(got.pairs.tolist()) == sorted(pairs.tolist())
    np.testing.assert_array_equal(got.out_coords, expected.out_coords)
    return got, expected


def sparse_conv3d():
    (rules, right), x, weight = _rulebook(stride=2), normal(40, 20), normal(1, 1, 3, 20, 17)
    got = ops.sparse_conv3d(x, weight, rules, normal(17), hardware=GPU)
    assert_matches(got, reference.sparse_conv3d(x, weight, right, normal(17)))


def sparse_conv3d_grad():
    rules, right = _rulebook(submanifold=True)
    operands = normal(40, 16), normal(1, 1, 3, 16, 18), normal(40, 18)
    got = ops.sparse_conv3d_grad(*operands, rules, hardware=GPU)
    for one, other in zip(got, reference.sparse_conv3d_grad(*operands, right), strict=True):
        assert_matches(one, other)


def gaussian_targets():
    boxes = np.abs(normal(300, 9)) * np.float32([9, 9, 1, 4, 4, 4, 1e5, 1, 1])
    grid = {"voxel_size": (0.1, 0.1), "range_min": (0, 0), "map_size": (20, 20)}
    same("gaussian_targets", boxes, stride=8, overlap=0.1, min_radius=2, **grid)


def draw_heatmap():
    boxes = integers(0, 20, 8, 2), integers(0, 12, 8), integers(0, 3, 8), integers(0, 9, 8) > 0
    same("draw_heatmap", *boxes, num_classes=3, map_size=(20, 17))


def layouts():
    x = normal(2, 11, 4, 5)
    same("to_nc1hwc0", x, exact=True)
    same("from_nc1hwc0", reference.to_nc1hwc0(x), 11, exact=True)
    same("to_fractal_z", x, exact=True)


def bad_index():
    op = compiled("op pick(x: f32[N], at: i64[P]) -> (y: f32[P]): y[p] = x[at[p]]", GPU)
    at = np.zeros(700, np.int64)
    at[[300, 301, 650]] = -(2**40), 8, 9
    with pytest.raises(
        IndexError, match=rf"index {-(2**40)} is out of range\(0, 5\) on axis 0 of x"
    ):
        op(normal(5), at)


def _from_gallery(name):
    sizes = (40, 640) if name == "nms" else gallery.CASES[name][1]
    kachel.load(gallery.SOURCE, name, GPU).check(*gallery.inputs(name, sizes))


_OWN = [
    *(conv, conv_in_groups_with_channels_last, conv_by_winograd),
    *(deform_conv2d, deform_conv2d_grad, scatter_nd, scatter_nd_update, gather_nd),
    *(sparse_conv3d, sparse_conv3d_grad, gaussian_targets, draw_heatmap, layouts, bad_index),
]
CASES = {
    **{case.__name__: case for case in _OWN},
    **{name: partial(_from_gallery, name) for name in gallery.CASES},
}


@contextmanager
def recording():
    """Gives a list that grows by each op for a GPU that is called, with its arguments."""
    calls = []

    def call(op, *args, **kwargs):
        calls.extend([(op, args, kwargs)] * bool(op.hardware.gpu))
        return op._function(*args, **kwargs)

    with patch.object(kachel.Op, "__call__", call):
        yield calls
