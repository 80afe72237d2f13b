import numpy as np
import pytest
from ml_dtypes import bfloat16

from kachel import ops
from tests.language.harness import assert_matches, normal


def inputs(batch, heads, groups, queries, keys, dtype=np.float32):
    shapes = (batch, heads, queries, 12), (batch, groups, keys, 12), (batch, groups, keys, 5)
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((2, 4, 2, 37, 150), {"causal": True, "lengths": [150, 20]}),
        ((3, 6, 2, 1, 300), {"causal": True, "window": 40, "lengths": [0, 300, 17]}),
        ((1, 2, 2, 9, 7), {"window": 2, "scale": 0.7}),
        ((1, 2, 1, 110, 110, bfloat16), {}),
        ((0, 2, 1, 3, 3), {}),
        ((1, 2, 1, 3, 0), {"causal": True}),
    ],
)
def test_it_matches_the_reference(sizes, options):
    q, k, v = inputs(*sizes)
    assert_matches(ops.attention(q, k, v, **options), ops.reference.attention(q, k, v, **options))


def test_what_lies_beyond_a_length_is_never_used():
    q, k, v = inputs(3, 6, 2, 1, 300)
    options = {"causal": True, "window": 40, "lengths": [0, 300, 17]}
    expected = ops.attention(q, k, v, **options)
    k[0], v[0], k[2, :, 17:], v[2, :, 17:] = np.nan, np.inf, np.inf, np.nan
    np.testing.assert_array_equal(ops.attention(q, k, v, **options), expected)
    assert not expected[0].any()
    with pytest.raises(ValueError, match="each length must be from 0 to the number of keys"):
        ops.attention(q, k, v, **options | {"lengths": [0, 301, 17]})


def test_the_reference_is_pytorchs_attention():
    torch = pytest.importorskip("torch")
    arrays = inputs(2, 4, 2, 9, 9)
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(*map(torch.from_numpy, arrays), is_causal=True, enable_gqa=True)
    assert_matches(ops.reference.attention(*(x[0] for x in arrays), causal=True), expected[0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": normal(1, 3, 2, 12)}, ValueError, "the 2 heads of k must divide the 3 of q"),
        ({"v": normal(1, 2, 4, 5)}, ValueError, r"must be \[B, H, S, D\]"),
        ({"q": normal(2, 12)}, ValueError, "must all have 4 axes"),
        ({"v": normal(1, 2, 3, 5, dtype="f8")}, TypeError, "v must be float32 like k"),
        ({"window": 0}, ValueError, "window must be from 1"),
        ({"lengths": [1, 2]}, ValueError, "one for each sequence"),
        ({"lengths": [1.5]}, TypeError, "lengths must be int32 or int64"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        ops.attention(**dict(zip("qkv", inputs(1, 2, 2, 2, 3), strict=True)) | change)
