import pickle

import numpy as np
import pytest

from kachel import ops
from tests.language.harness import assert_matches, normal


@pytest.mark.parametrize(
    ("bits", "group", "quantise_input"),
    [(8, 32, True), (8, None, False), (4, 32, True), (4, 6, False)],
)
def test_a_layer_matches_the_reference(bits, group, quantise_input):
    weight, x, bias = normal(70, 96), normal(2, 2, 96), normal(70)
    weight[3], x[0, 0] = 0, 0
    codes, scales = ops.quantise(weight, bits=bits, group=group)
    for got, expected in zip(
        (codes, scales), ops.reference.quantise(weight, bits=bits, group=group), strict=True
    ):
        np.testing.assert_array_equal(got, expected, strict=True)
    y = ops.quantised_linear(x, codes, scales, bias, quantise_input=quantise_input)
    assert_matches(
        y, ops.reference.quantised_linear(x, codes, scales, bias, quantise_input=quantise_input)
    )
    exact = x @ weight.T + bias
    assert np.linalg.norm(y - exact) < np.linalg.norm(exact) * 2.0 ** (1 - bits) * 2


def test_a_prepared_layer_keeps_its_own_weights_and_pickles():
    codes, scales = ops.reference.quantise(normal(130, 512), bits=4)
    x = normal(11, 512, dtype="f2")
    expected = ops.reference.quantised_linear(x, codes, scales, quantise_input=True)
    layer = ops.prepare_quantised_linear(codes, scales, quantise_input=True)
    codes[:] = 0
    assert_matches(pickle.loads(pickle.dumps(layer))(x), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": normal(4, 8)}, TypeError, "weight must be int8, or uint8"),
        ({"scales": normal(4, 3)}, ValueError, "the groups divide the 8 columns"),
        ({"x": normal(2, 16)}, ValueError, r"x must be \[..., 8\]"),
        ({"bias": normal(3)}, ValueError, "bias must have shape"),
        ({"bias": normal(4, dtype="f2")}, TypeError, "x must be float16 like bias"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    arguments = {"x": normal(2, 8), "weight": np.ones((4, 8), "i1"), "scales": normal(4)}
    with pytest.raises(error, match=message):
        ops.quantised_linear(**arguments | change)


def test_groups_must_divide_a_row():
    with pytest.raises(ValueError, match="groups of 32 must divide the 40 inputs"):
        ops.quantise(normal(4, 40))
