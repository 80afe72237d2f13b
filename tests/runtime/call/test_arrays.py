"""Any array as an input, and the rules for `out=`. Calls are made twice, to take both paths."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal


def misaligned(x):
    array = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    array[...] = x
    return array


def field(x):
    array = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])["value"]
    array[...] = x
    return array


def read_only(x):
    x.flags.writeable = False
    return x


WRITABLE = {
    "transposed": np.asfortranarray,
    "sliced": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "padded": lambda x: np.pad(x, 1)[1:-1, 1:-1],
    "reversed": lambda x: x[::-1, ::-1],
    "misaligned": misaligned,
    "field": field,
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "subclass": lambda x: x.view(np.recarray),
}
VIEWS = {
    **WRITABLE,
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "windows": lambda x: as_strided(x, x.shape, (4, 4)),
    "read-only": read_only,
    "empty": lambda x: x[:0, ::-1],
}


@pytest.fixture
def x(rng):
    return rng.standard_normal((5, 7), np.float32)


@pytest.mark.parametrize("view", VIEWS)
def test_any_input(double, x, view):
    double(x)
    x = VIEWS[view](x)
    for _ in range(2):
        assert_array_equal(double(x), 2 * np.array(x, np.float32), strict=True)


def test_a_memory_mapped_input(double, x, tmp_path):
    np.save(tmp_path / "x.npy", x)
    assert_array_equal(double(np.load(tmp_path / "x.npy", mmap_mode="r")), 2 * x)


@pytest.mark.parametrize("view", WRITABLE)
def test_any_out(double, x, view):
    for call in (double, double, double.reference):
        out = WRITABLE[view](np.full_like(x, np.nan))
        assert call(x, out=out) is out
        assert_array_equal(out, 2 * x)


def test_the_gaps_of_an_out_are_left_alone(double, x):
    both = np.zeros((5, 7, 2), np.float32)
    both[..., 0] = x
    for _ in range(2):
        double(both[..., 0], out=both[..., 1])
        assert_array_equal(both, np.stack([x, 2 * x], axis=-1))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (np.ndarray.tolist, TypeError, "must be a NumPy array, not list"),
        (np.float64, TypeError, "must have type float32, not float64"),
        (np.transpose, ValueError, r"must have shape \(5, 7\), not \(7, 5\)"),
        (read_only, ValueError, "is read-only"),
        (lambda x: as_strided(x, x.shape, (0, 4)), ValueError, "overlap itself"),
        (lambda x: as_strided(x, x.shape, (24, 4)), ValueError, "overlap itself"),
        (lambda x: (x, x.copy()), TypeError, "for each of: y"),
    ],
)
def test_a_bad_out(double, x, make, error, message):
    double(x, out=x.copy())
    with pytest.raises(error, match=message):
        double(x, out=make(x.copy()))


@pytest.mark.parametrize("shift", [-34, -1, 0, 1, 34])
def test_an_out_that_overlaps_an_input(double, shift):
    memory = np.ones(105, np.float32)
    x = memory[35:70].reshape(5, 7)
    for start in (0, 70):
        double(x, out=memory[start : start + 35].reshape(5, 7))
    with pytest.raises(ValueError, match="out= for y overlaps x"):
        double(x, out=memory[35 + shift : 70 + shift].reshape(5, 7))
    assert (x == 1).all()


def test_an_out_that_overlaps_an_input_that_is_copied(double, x):
    for view in (x[::-1], x.view(x.dtype.newbyteorder())):
        with pytest.raises(ValueError, match="overlaps x"):
            double(view, out=x)


def test_outs_for_some_of_several_outputs(stats):
    x = np.array([1, -2, 3], np.float32)
    for _ in range(2):
        negated, count = np.empty_like(x), np.empty((), np.int64)
        result = stats(x, out=(None, negated, count))
        assert result.negated is negated
        assert (result.twice.tolist(), negated.tolist(), count) == ([2, -4, 6], [-1, 2, -3], 2)
    stats(x, out=(np.empty_like(x), negated, None))
    with pytest.raises(ValueError, match="out= for negated overlaps twice"):
        stats(x, out=(negated, negated, None))
