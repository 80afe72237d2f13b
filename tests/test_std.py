"""`kachel.std` against NumPy's stable sort."""

import numpy as np
import pytest

import kachel
from kachel.ir.types import Type
from kachel.std import argsort, sort, top_k

REAL_TYPES = [type for type in Type if not (type.is_complex or type is Type.INDEX)]


def awkward(rng, type, shape):
    """Any bits, with many ties, neighbours and extremes."""
    bits = rng.integers(0, 256, (*shape, type.bytes), np.uint8)
    bits[rng.random(shape) < 0.4, 2:] = 0x3F  # In 64 bits, these differ only in their low halves.
    with np.errstate(all="ignore"):
        x = bits[..., 0] > 99 if type is Type.BOOL else bits.view(type.dtype)[..., 0]
        ends = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf] if type.is_float else type.limits
        extremes = rng.choice(np.array(ends, type.dtype), shape)
    return np.where(rng.random(shape) < 0.2, extremes, x)


def ascending(x):
    with np.errstate(all="ignore"):
        return np.argsort(x if x.dtype.kind in "biu" else x.astype(np.float64), kind="stable")


def descending(x):
    return (x.shape[-1] - 1 - ascending(x[..., ::-1]))[..., ::-1]


@pytest.mark.parametrize("type", REAL_TYPES)
def test_every_type_has_its_order(type, rng):
    x = awkward(rng, type, (24,))
    assert argsort.reference(x).tolist() == ascending(x).tolist()


@pytest.mark.parametrize(("type", "shape"), [(Type.F32, (2, 3, 333)), (Type.F64, (3, 701))])
def test_long_rows(type, shape, rng):
    x = awkward(rng, type, shape)
    assert sort(x).tobytes() == np.take_along_axis(x, ascending(x), -1).tobytes()


@pytest.mark.parametrize(("length", "k"), [(9, 9), (1003, 7)])
def test_top_k_breaks_ties_by_position(length, k, rng):
    rows = [awkward(rng, Type.F32, (length,)), rng.random(length), rng.integers(0, 3, length)]
    x = np.float32([*rows, np.ones(length), np.arange(length), -np.arange(length)])
    values, indices = top_k(x, k=k)
    np.testing.assert_array_equal(indices, descending(x)[:, :k], strict=True)
    assert values.tobytes() == np.take_along_axis(x, indices, -1).tobytes()


def test_nothing_and_one():
    for shape in (0,), (1,), (0, 5), (2, 0):
        assert sort.reference(np.ones(shape, "f4")).shape == shape
        assert top_k.reference(np.ones(shape, "f4"), k=0)[1].shape == (*shape[:-1], 0)
    with pytest.raises(ValueError, match="k must be from 0 to the length"):
        top_k(np.ones(3, "f4"), k=4)


def test_an_op_calls_them(rng):
    op = kachel.compile("""
        from kachel.std import sort, top_k
        op f(x: f32[M, N]) -> (median: f32[M], best: i64[2]):
            ordered = sort(x)
            median[m] = ordered[m, N // 2]
            _, best = top_k(x[:, 0], k=2)
    """)
    x = rng.standard_normal((41, 5), np.float32)
    median, best = op.reference(x)
    assert median.tolist() == np.median(x, 1).tolist()
    assert best.tolist() == descending(x[:, 0])[:2].tolist()
