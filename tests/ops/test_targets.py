import numpy as np
import pytest

from kachel import ops
from kachel.ops import reference
from tests.language.harness import fenced
from tests.ops.support import awkward_copies, compilations

NUSCENES = {
    "stride": 8,
    "overlap": 0.1,
    "min_radius": 2,
    "voxel_size": (0.1, 0.1),
    "range_min": (-51.2, -51.2),
    "map_size": (128, 128),
}
WILD = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, 0, -1, 1e-42])


def random_boxes(rng, count, width=9):
    boxes = rng.uniform(-60, 60, (count, width)).astype(np.float32)
    boxes[:, 3:6] = rng.uniform(0.1, 25, (count, 3))
    return boxes


def assert_targets(boxes, **changes):
    got = ops.gaussian_targets(boxes, **NUSCENES | changes)
    expected = reference.gaussian_targets(boxes, **NUSCENES | changes)
    assert got._fields == expected._fields
    for one, other in zip(got[:4], expected[:4], strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
    np.testing.assert_allclose(got.boxes, expected.boxes, rtol=1e-6, atol=1e-7, strict=True)
    return got


def assert_heatmap(*inputs, **options):
    expected = reference.draw_heatmap(*inputs, **options)
    got = ops.draw_heatmap(*inputs, **options)
    np.testing.assert_allclose(got, expected, rtol=3e-6, strict=True)
    np.testing.assert_array_equal(got[expected == 1], 1)


@pytest.mark.parametrize("library", [ops, reference])
def test_worked_examples(library):
    boxes = [
        [10, -20.2, 1, 4, 2, 1.5, 0.5],
        [-51.6, 0.2, 0, 20, 8, 1, 0],
        [-52.4, 0.2, 0, 20, 8, 1, 0],
        [0.2, 0.2, 0, 0, 2, 1, 0],
    ]
    center, radius, mask, ind, rows = library.gaussian_targets(np.float32(boxes), **NUSCENES)
    assert center.tolist() == [[76, 38], [0, 64], [-1, 64], [64, 64]]
    assert radius.tolist() == [2, 6, 6, 2]
    assert mask.tolist() == [1, 1, 0, 0]
    assert ind.tolist() == [4940, 8192, 0, 0]
    first = [0.5, 0.75, 1, 1.386294, 0.693147, 0.405465, 0.479426, 0.877583]
    second = [-0.499997, 0.25, 0, 2.995732, 2.079442, 0, 0, 1]
    np.testing.assert_allclose(rows[:2], [first, second], atol=1e-5)
    assert not rows[2:].any()


@pytest.mark.parametrize("library", [ops, reference])
def test_x_comes_first_in_a_size_and_last_in_a_heatmap(library):
    options = {"stride": 1, "voxel_size": (1, 1), "range_min": (0, 0), "map_size": (8, 4)}
    center, radius, mask, ind, _ = library.gaussian_targets(
        np.float32([[6.5, 1.5, 0, 1, 1, 1, 0]]), **NUSCENES | options
    )
    heatmap = library.draw_heatmap(
        center, radius, np.array([1]), mask, num_classes=2, map_size=(8, 4)
    )
    assert ind.tolist() == [14]
    assert heatmap.shape == (2, 4, 8)
    assert np.argwhere(heatmap == 1).tolist() == [[1, 1, 6]]
    assert heatmap[1, 0, 4] == pytest.approx(np.exp(-5 / (2 * (5 / 6) ** 2)))
    assert np.count_nonzero(heatmap) == 4 * 4


@pytest.mark.parametrize(
    ("count", "width", "changes"),
    [
        (503, 9, {}),
        (503, 9, {"max_objs": 100}),
        (503, 9, {"max_objs": 999}),
        (37, 7, {"norm_bbox": False, "flip_angle": True, "map_size": [90, 140], "min_radius": 0}),
        (37, 21, {"voxel_size": np.array([0.075, 0.2]), "stride": 4, "overlap": 0.7}),
        (0, 9, {"max_objs": 5}),
        (0, 9, {}),
        (503, 9, {"stride": np.array(8)}),
    ],
)
def test_targets_follow_the_reference(count, width, changes, rng):
    assert_targets(fenced(random_boxes(rng, count, width)), **changes)


def test_cells_come_from_true_divisions(rng):
    boxes = random_boxes(rng, 384)
    edges = np.float32(-51.2) + np.arange(128, dtype=np.float32) * np.float32(0.8)
    boxes[:, 0] = np.concatenate([np.nextafter(edges, -99), edges, np.nextafter(edges, 99)])
    assert_targets(boxes)


@pytest.mark.parametrize("side", ["before", "after"])
def test_wild_boxes_stay_inside_the_arrays(side, rng):
    boxes = random_boxes(rng, 401)
    boxes = np.where(rng.random(boxes.shape) < 0.1, rng.choice(WILD, boxes.shape), boxes)
    center, radius, mask, _, _ = assert_targets(fenced(boxes, side))
    assert not mask[np.isnan(boxes[:, :2]).any(1)].any()
    inputs = center, radius, rng.integers(0, 3, 401), np.ones_like(mask)
    assert_heatmap(*(fenced(x, side) for x in inputs), num_classes=3, map_size=(53, 37))


@pytest.mark.parametrize(("count", "largest"), [(0, 3), (150, 3), (150, 40)])
def test_heatmaps_follow_the_reference(count, largest, rng):
    center = rng.integers(-10, 60, (count, 2), np.int32)
    radius = rng.integers(-1, largest, count, np.int32)
    mask = rng.integers(0, 2, count + 4, np.uint8)
    classes = np.where(mask[:count], rng.integers(0, 3, count), -1)
    assert_heatmap(center, radius, classes, mask, num_classes=3, map_size=(53, 37))


@pytest.mark.parametrize("radius", [-(2**63), -1, 3, 20, 2**62 + 2**60, 2**63 - 1])
@pytest.mark.parametrize("x", [-(2**63) + 2**40, -(2**62), 5, 2**62, 2**63 - 2**40])
def test_no_centre_or_radius_overflows(x, radius):
    inputs = np.int64([[x, 5]]), np.int64([radius]), np.int64([0]), np.uint8([1])
    assert_heatmap(*inputs, num_classes=1, map_size=(53, 37))


def test_any_array_will_do(rng):
    for boxes in awkward_copies(random_boxes(rng, 12)):
        assert_targets(boxes)


def test_counts_of_one_magnitude_share_their_code(rng):
    options = NUSCENES | {"map_size": (40, 30)}
    with compilations() as compiled:
        for count in (10, 37, 99):
            center, radius, mask, _, _ = ops.gaussian_targets(random_boxes(rng, count), **options)
            classes = np.zeros(count, np.int32)
            ops.draw_heatmap(center, radius, classes, mask, num_classes=1, map_size=(40, 30))
    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"boxes": [[0.0] * 7]}, TypeError, "boxes"),
        ({"boxes": np.ones((2, 7))}, TypeError, "boxes.*f32.*64"),
        ({"boxes": np.ones(7, np.float32)}, ValueError, "boxes"),
        ({"boxes": np.ones((2, 6), np.float32)}, ValueError, "boxes must have at least 7 columns"),
        ({"voxel_size": (1, 2, 3)}, ValueError, r"voxel_size must be an \(x, y\) pair"),
        ({"range_min": 0}, TypeError, r"range_min must be an \(x, y\) pair"),
        ({"map_size": (-1, 2)}, ValueError, "map_size"),
        ({"max_objs": -1}, ValueError, "max_objs"),
        ({"min_radius": 1.5}, TypeError, "min_radius"),
        ({"stride": [8]}, TypeError, "stride must be a number"),
    ],
)
def test_bad_boxes_and_settings_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        ops.gaussian_targets(**{"boxes": np.ones((2, 7), np.float32)} | NUSCENES | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"classes": np.array([0, 3])}, ValueError, "classes must be from 0"),
        ({"classes": np.array([-1, 0])}, ValueError, "classes must be from 0"),
        ({"classes": np.array([0])}, ValueError, "classes must have an entry"),
        ({"mask": np.uint8([1])}, ValueError, "mask must have an entry"),
        ({"radius": np.int32([1])}, ValueError, "radius"),
        ({"center": np.ones((2, 2))}, TypeError, "center"),
    ],
)
def test_bad_heatmap_inputs_are_named(changes, error, message):
    inputs = {
        "center": np.ones((2, 2), np.int32),
        "radius": np.int32([1, 1]),
        "classes": np.array([0, 2]),
        "mask": np.uint8([1, 1]),
    }
    with pytest.raises(error, match=message):
        ops.draw_heatmap(**inputs | changes, num_classes=3, map_size=(5, 5))
