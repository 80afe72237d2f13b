import numpy as np
import pytest

from kachel import ops

SIZE, BOUNDS = (0.5, 0.25, 1.1), (-2, 0, -1, 2, 1.6, 2.3)


@pytest.fixture
def points(rng):
    """Some outside the grid, some on the faces of voxels, and some that are not finite."""
    points = rng.uniform(-2.5, 2.5, (900, 4)).astype(np.float32)
    points[::3] = points[::3].round(1)
    points[:4, 1] = np.nan, np.inf, -np.inf, 3e38
    return points


def assert_matches(points, *grid, **options):
    got = ops.voxelise(points, *grid, **options)
    for one, other in zip(got, ops.reference.voxelise(points, *grid, **options), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6, strict=True)
    return got


@pytest.mark.parametrize("max_voxels", [0, 50, 10_000])
def test_voxels_come_in_the_order_that_they_are_met(points, max_voxels):
    got = assert_matches(points, SIZE, BOUNDS, max_points=2, max_voxels=max_voxels)
    assert len(got.coords) == max_voxels or 50 < len(got.coords) <= 8 * 6 * 3


def test_pillars_padded_with_their_means(points):
    got = assert_matches(
        points.astype("f8"), (1, 1), (-2, -2, 2, 2), max_points=40, pad_with_mean=True
    )
    assert got.counts.min() < got.counts.max() == 40


def test_no_points_give_no_voxels(points):
    assert assert_matches(points[:0], SIZE, BOUNDS, max_points=2).points.shape == (0, 2, 4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"points": np.zeros((1, 4), int)}, TypeError, "points must be float32 or float64"),
        ({"points": np.zeros((1, 2))}, ValueError, "F at least 3 to match voxel_size"),
        ({"voxel_size": 1}, TypeError, "voxel_size must hold numbers"),
        ({"voxel_size": (1, 1)}, ValueError, "bounds twice as many, not 2 and 6"),
        ({"voxel_size": (1, 0, 1)}, ValueError, "of a positive voxel_size"),
        ({"voxel_size": (1e-7,) * 3}, ValueError, r"under 2\^63 in all"),
        ({"bounds": BOUNDS[::-1]}, ValueError, "must hold 1 to"),
        ({"max_points": 0}, ValueError, "max_points must be from 1"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    arguments = {"points": np.zeros((1, 4)), "voxel_size": SIZE, "bounds": BOUNDS, "max_points": 2}
    with pytest.raises(error, match=message):
        ops.voxelise(**arguments | changes)
