"""The library as a source imports it, against its NumPy references."""

from pathlib import Path

import numpy as np
import pytest

import kachel
from kachel import ops
from kachel.ops import reference
from kachel.ops.rulebook import BLOCK


def library(name):
    return kachel.load(Path(ops.__file__).with_suffix(".tile"), name)


def close(got, expected):
    np.testing.assert_allclose(got, expected, atol=1e-4, strict=True)


def normals(rng, *shapes):
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def test_a_block_of_calls_compiles(rng):
    op = kachel.compile("""
        from kachel.ops import conv, conv2d
        op block(x: f32[N, C, H, W], w: f32[O, CG, 3, 2], b: f32[O], v: f32[C, O, 1, 1]) -> (
            y: f32[N, C, (H + 1) // 2, W + 1]
        ):
            h = conv2d(x, w, b, stride=(2, 1), padding=1, groups=2)
            h[*i] = max(h[*i], 0)
            y = conv(h, v)
    """)
    x, w, b, v = inputs = normals(rng, (2, 4, 5, 7), (6, 2, 3, 2), 6, (4, 6, 1, 1))
    h = reference.conv(x, w, b, stride=(2, 1), padding=1, groups=2, activation="relu")
    close(op(*inputs), reference.conv(h, v))


@pytest.mark.parametrize("axes", [1, 3])
def test_convolution(axes, rng):
    x, w = normals(rng, (1, 3, *(5, 4, 7)[:axes]), (2, 3, *(2, 1, 3)[:axes]))
    op, options = library(f"conv{axes}d"), {"stride": 2, "padding": 1, "dilation": 2}
    close(op.reference(x, w, **options), reference.conv(x, w, **options))
    with pytest.raises(ValueError, match="the channels must split into the groups"):
        op.reference(x, w, groups=3)


def test_deformable_convolution(rng):
    shapes = (1, 4, 3, 4), (1, 8, 2, 3), (2, 2, 1, 2), 2, (1, 4, 2, 3), (1, 2, 2, 3)
    x, offset, w, bias, mask, grad = normals(rng, *shapes)
    forward, backward = library("deform_conv2d"), library("deform_conv2d_grad")
    expected = reference.deform_conv2d(x, offset, w, bias, stride=(2, 1))
    close(forward.reference(x, offset, w, bias, stride=(2, 1)), expected)
    expected = reference.deform_conv2d_grad(x, offset, w, grad, stride=(2, 1), mask=mask)
    got = backward.reference(x, offset, w, grad, stride=(2, 1), mask=mask, whole=True)
    for pair in zip(got, expected, strict=True):
        close(*pair)
    with pytest.raises(ValueError, match="offset must have the height and width"):
        forward.reference(x, offset, w)


def test_scatter_and_gather(rng):
    op = kachel.compile("""
        from kachel.ops import MAX, gather_nd, scatter_nd, scatter_nd_update
        op f(data: u16[A, B, C], at: i32[P, Q, 2]) -> (y: u16[A, B, C], z: u16[A, B, C]):
            picked = gather_nd(data[::-1], at)
            y = scatter_nd(at, picked, data.shape)
            z = scatter_nd_update(data, at, picked, reduce=MAX)
    """)
    data, at = rng.integers(0, 2**16, (3, 4, 5), np.uint16), rng.integers(0, 3, (2, 7, 2), np.int32)
    picked = reference.gather_nd(data[::-1], at)
    y, z = op.reference(data, at)
    close(y, reference.scatter_nd(at, picked, data.shape))
    close(z, reference.scatter_nd_update(data, at, picked, reduce="max"))


def test_sparse_convolution(rng):
    coords = np.argwhere(np.ones((1, 2, 9, 29))).astype(np.int32)
    assert BLOCK < len(coords) < 2 * BLOCK
    rules, expected = (
        each.sparse_rulebook(coords, (2, 9, 29), (1, 1, 3), submanifold=True)
        for each in (ops, reference)
    )
    x, w = normals(rng, (len(coords), 2), (1, 1, 3, 2, 3))
    got = library("sparse_conv3d").reference(x, w, *rules.groups, num_outputs=rules.num_outputs)
    close(got, reference.sparse_conv3d(x, w, expected))


def test_layouts(rng):
    x = rng.standard_normal((2, 19, 2, 3)).astype(np.float16)
    blocked = library("to_nc1hwc0").reference(x)
    close(blocked, reference.to_nc1hwc0(x))
    close(library("from_nc1hwc0").reference(blocked, channels=19), x)
    close(library("to_fractal_z").reference(x), reference.to_fractal_z(x))
