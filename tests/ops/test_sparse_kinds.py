"""Sparse convolution in other ranks, transposed and in groups, and sparse pooling."""

import numpy as np
import pytest

from kachel import ops
from kachel.ops import reference
from tests.ops.test_sparse import (
    HALVING,
    SHAPE,
    SUBMANIFOLD,
    assert_close,
    assert_same_rules,
    points,
)

TRANSPOSED = {"transposed": True, "stride": 2, "padding": 1, "output_padding": 1}


def both(coords, *args, **options):
    return [each.sparse_rulebook(coords, *args, **options) for each in (ops, reference)]


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((900,), 5, {**SUBMANIFOLD, "dilation": 2}),
        ((900,), 5, {"stride": 3, "padding": 1}),
        ((30, 31), (2, 3), {**TRANSPOSED, "dilation": (3, 2), "output_padding": (1, -2)}),
        ((4, 5, 6, 7), 3, {**SUBMANIFOLD, "dilation": (1, 2, 1, 1)}),
        ((4, 5, 6, 7), (3, 2, 1, 3), {"stride": (2, 1, 3, 2), "padding": (1, 0, 0, 2)}),
    ],
)
def test_rulebooks_of_any_rank(shape, kernel, options, rng):
    assert_same_rules(points(rng, shape=shape), shape, kernel, **options)


def test_duplicates_meet_the_same_outputs(rng):
    coords = np.tile(points(rng, 350), (2, 1))
    rules = assert_same_rules(coords, SHAPE, 3, **HALVING, allow_duplicates=True)
    assert rules.num_pairs == 2 * ops.sparse_rulebook(coords[:350], SHAPE, 3, **HALVING).num_pairs


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(2, 3, 9), (3, 2, 2)])
def test_groups(groups, inputs, outputs, rng):
    rules, right = both(points(rng), SHAPE, 3, **SUBMANIFOLD)
    shapes = (700, groups * inputs), (3, 3, 3, inputs, groups * outputs), (700, groups * outputs)
    x, weight, grad = map(rng.standard_normal, shapes)
    got, expected = (
        (
            each.sparse_conv(x, weight, own, grad[0], groups=groups),
            *each.sparse_conv_grad(x, weight, grad, own, groups=groups),
        )
        for each, own in ((ops, rules), (reference, right))
    )
    assert_close(got, expected)
    last = reference.sparse_conv(x[:, -inputs:], weight[..., -outputs:], right, grad[0, -outputs:])
    assert_close([got[0][:, -outputs:]], [last])


@pytest.mark.parametrize("reduce", ["max", "mean", "sum"])
def test_pooling_and_its_gradient(reduce, rng):
    rules, right = both(points(rng), SHAPE, 3, **HALVING)
    x = rng.integers(-9, 3, (700, 3)).astype("f8")  # With ties, and with negative maxima.
    grad = rng.standard_normal((rules.num_outputs, 3))
    y = ops.sparse_pool(x, rules, reduce)
    got = y, ops.sparse_pool_grad(x, y, grad, rules, reduce)
    expected = (
        reference.sparse_pool(x, right, reduce),
        reference.sparse_pool_grad(x, y, grad, right, reduce),
    )
    assert_close(got, expected)


def test_a_maximum_keeps_nan_and_an_output_with_no_inputs_is_zero():
    pairs = np.array([[0, 0, 0], [1, 0, 1], [1, 2, 0]])
    rules = ops.Rulebook.from_pairs(pairs, num_inputs=2, num_outputs=3, kernel_size=(2,))
    x = np.array([[np.nan, -1, -np.inf], [1, -2, -np.inf]])
    expected = np.array([[np.nan, -1, -np.inf], [0, 0, 0], [1, -2, -np.inf]])
    np.testing.assert_array_equal(ops.sparse_pool(x, rules), expected)
    np.testing.assert_array_equal(ops.sparse_pool(x, rules, initial=0), expected.clip(0))


def test_mistakes_are_named(rng):
    rules, x = ops.sparse_rulebook(points(rng), SHAPE, 3, **SUBMANIFOLD), np.zeros((700, 4))
    with pytest.raises(ValueError, match="groups=2 does not divide the 3 output channels"):
        ops.sparse_conv(x, np.zeros((3, 3, 3, 2, 3)), rules, groups=2)
    with pytest.raises(ValueError, match=r"features must have shape \(700, 2\)"):
        ops.sparse_conv(x, np.zeros((3, 3, 3, 2, 4)), rules)
    with pytest.raises(ValueError, match="reduce must be 'max' or 'mean' or 'sum'"):
        ops.sparse_pool(x, rules, "min")
    with pytest.raises(ValueError, match=r"features must have shape \(700, C\)"):
        ops.sparse_pool(x[1:], rules)
    with pytest.raises(ValueError, match=r"grad_out must have the result's shape, \(700, 4\)"):
        ops.sparse_pool_grad(x, x, x[1:], rules)
