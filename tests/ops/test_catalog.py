import numpy as np
import pytest
from typer.testing import CliRunner

from kachel import ops
from kachel.cli.application import app
from kachel.ops.catalog import ENTRIES


def test_conv2d_defaults_to_a_real_layer():
    entry = ENTRIES["conv2d"]
    shapes = entry.input_shapes(entry.sizes, entry.settings)
    assert shapes == {"x": (1, 64, 56, 56), "weight": (64, 64, 3, 3), "bias": (64,)}


@pytest.mark.parametrize(
    ("name", "changes"),
    [("conv1d", {"stride": 2}), ("conv2d", {"channels_last": True, "groups": 2}), ("conv3d", {})],
)
def test_the_three_faces_of_an_entry_agree(name, changes, rng):
    entry = ENTRIES[name]
    sizes = {key: min(size, 6) for key, size in entry.sizes.items()} | {"C": 4}
    settings = entry.settings | changes
    shapes = entry.input_shapes(sizes, settings)
    inputs = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    y = entry.function(**inputs, **settings, hardware="host")
    np.testing.assert_allclose(y, entry.reference(**inputs, **settings), atol=1e-4, strict=True)

    op, args, kwargs = entry.invocation(**inputs, **settings, hardware="host")
    assert op.check(*args, **kwargs) < 1e-5
    np.testing.assert_array_equal(kwargs["out"].ravel("K"), y.ravel())


def test_every_operator_has_a_reference():
    assert {*ops.reference.__all__, "reference"} == set(ops.__all__)


def test_a_heatmap_counts_the_cells_that_are_drawn():
    center, radius = np.int32([[0, 0], [4, 2], [4, 2], [-9, 0]]), np.int32([1, 1, 2, 1])
    inputs = {"center": center, "radius": radius, "mask": np.uint8([1, 1, 0, 1, 1])}
    assert ENTRIES["draw_heatmap"].flops(inputs, {"map_size": (8, 4)}) == 2 * (4 + 9)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deform_conv2d", "--size C=4 --size O=6 --size H=5 --size W=6 --size DG=2 --set stride=2"),
        ("scatter_nd", "--size P=50 --size R=1 --set shape=7,3 --type T=f16"),
        ("gaussian_targets", "--size N=30 --set max_objs=40"),
        ("draw_heatmap", "--size N=30 --set num_classes=2 --set map_size=20,9"),
    ],
)
def test_the_command_makes_valid_indices_and_checks_every_output(name, options):
    result = CliRunner().invoke(app, ["run", name, *options.split()], catch_exceptions=False)
    assert "error against NumPy" in result.output
