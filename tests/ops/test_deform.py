import numpy as np
import pytest
from ml_dtypes import bfloat16

import kachel
from kachel import ops
from kachel.ops import deform, reference
from tests.language.harness import assert_matches, fenced, normal
from tests.ops.support import awkward_copies, compilations

WILD = [np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, -3e9, 2.0**63, -(2.0**63)]


def layer(
    batch=2, channels=6, outputs=4, image=(5, 7), kernel=(3, 2), groups=1, parts=1, **options
):
    """The arguments of the forward pass, by name."""
    dtype = options.pop("dtype", np.float32)
    x = normal(batch, channels, *image, dtype=dtype)
    weight = normal(outputs, channels // groups, *kernel, dtype=dtype)
    output = reference.conv(x[:0], weight, groups=groups, **options).shape[2:]
    samples = parts * kernel[0] * kernel[1]
    offset = (2 * normal(batch, 2 * samples, *output)).astype(dtype)
    mask = normal(batch, samples, *output, dtype=dtype)
    return {"x": x, "offset": offset, "weight": weight, "mask": mask, **options}


def assert_forward(arguments, **more):
    y = ops.deform_conv2d(**arguments, **more)
    assert y.dtype == arguments["x"].dtype.newbyteorder("=")
    assert_matches(y, reference.deform_conv2d(**arguments, **more))
    return y


def assert_gradients(arguments, y):
    grad_out = normal(*y.shape, dtype=y.dtype)
    got = ops.deform_conv2d_grad(**arguments, grad_out=grad_out)
    expected = reference.deform_conv2d_grad(**arguments, grad_out=grad_out)
    for one, other in zip(got, expected, strict=True):
        if other is None:
            assert one is None
        else:
            assert_matches(one, other)


@pytest.mark.parametrize("library", [ops, reference])
@pytest.mark.parametrize(
    ("dy", "expected"), [(-1, 0), (-0.5, 0.5), (1.5, 1.5), (2, 0), *((dy, 0) for dy in WILD)]
)
def test_samples_at_the_edge(library, dy, expected):
    x, offset = np.float32([[[[1, 2], [3, 4]]]]), np.zeros((1, 2, 2, 2), np.float32)
    offset[0, 0, 0, 0] = dy
    y = library.deform_conv2d(x, offset, np.ones((1, 1, 1, 1), np.float32))
    assert y.ravel().tolist() == [expected, 2, 3, 4]


@pytest.mark.parametrize("target", ["reference", "host", "h100"])
def test_a_sample_at_minus_one_is_zero_but_has_a_slope(target):
    """The expected slopes are torchvision's. The image's infinity is beside the last sample."""
    places = [(-1, 0), (-1, 0.5), (-1, -1), (0, -1), (1, 0), (2, 0), (-1, 4), (-1.5, 0), (-1, 3)]
    expected = [(1, 0), (1.5, 0), (0, 0), (0, 1), (-5, 1), (0, 0), (0, 0), (0, 0)]
    x = np.tile(np.float32([[1, 2, 3, np.inf], [5, 6, 7, 8]]), (9, 1, 1, 1))
    offset, ones = np.float32(places).reshape(9, 2, 1, 1), np.ones((9, 1, 1, 1), np.float32)
    library, options = (reference, {}) if target == "reference" else (ops, {"hardware": target})
    with kachel.simulate_gpu():
        _, of_offset, of_weight, of_mask = library.deform_conv2d_grad(
            x, offset, ones[:1], ones, stride=4, mask=ones, **options
        )
    np.testing.assert_array_equal(of_offset[:8, :, 0, 0], expected)
    assert (of_weight.item(), of_mask.ravel().tolist()) == (5, [0, 0, 0, 0, 5, 0, 0, 0, 0])


def test_with_no_offsets_it_is_a_convolution():
    arguments = layer(groups=2, stride=(2, 1), padding="same", dilation=(1, 2))
    x, offset, weight = (arguments.pop(name) for name in ("x", "offset", "weight"))
    del arguments["mask"]
    grouped = weight.reshape(2, 2, *weight.shape[1:])
    y = ops.deform_conv2d(x, 0 * offset, grouped, normal(4), **arguments)
    assert_matches(y, reference.conv(x, weight, normal(4), groups=2, **arguments))


@pytest.mark.parametrize(
    ("seed", "dtype"), [(0, np.float32), (1, np.float32), (2, np.float16), (3, bfloat16)]
)
def test_random_layers_follow_the_reference(seed, dtype):
    rng = np.random.default_rng(seed)
    groups, parts = [(1, 1), (2, 3), (3, 1), (1, 2)][seed]

    def pair(low, high):
        return tuple(rng.integers(low, high, 2).tolist())

    arguments = layer(
        channels=6 * int(rng.integers(1, 7)),
        outputs=groups * int(rng.integers(1, 20)),
        image=pair(7, 24),
        kernel=pair(1, 4),
        groups=groups,
        parts=parts,
        dtype=dtype,
        stride=pair(1, 3),
        dilation=pair(1, 3),
        padding=(pair(0, 3), pair(0, 3)),
    )
    if seed == 1:
        arguments["mask"] = None
    assert_gradients(arguments, assert_forward(arguments))


def test_gradients_agree_with_finite_differences(rng):
    arguments = layer(groups=2, parts=3, padding=1, stride=(1, 2), dtype=np.float64)
    grad_out = normal(*ops.deform_conv2d(**arguments).shape, dtype=np.float64)
    gradients = ops.deform_conv2d_grad(**arguments, grad_out=grad_out)
    for name, gradient in zip(("x", "offset", "weight", "mask"), gradients, strict=True):
        for _ in range(8):
            step = 1e-7 * rng.standard_normal(gradient.shape)
            up, down = (
                ops.deform_conv2d(**arguments | {name: arguments[name] + side})
                for side in (step, -step)
            )
            change = np.vdot(up - down, grad_out) / 2
            assert change == pytest.approx(np.vdot(gradient, step), rel=1e-6, abs=1e-13)


def test_the_bits_do_not_depend_on_the_threads():
    arguments = layer(3, channels=32, outputs=16, image=(30, 30), kernel=(3, 3), padding=1)
    grad_out, before, runs = normal(3, 16, 30, 30), kachel.get_num_threads(), set()
    try:
        for threads in (1, 2, 7):
            kachel.set_num_threads(threads)
            gradients = ops.deform_conv2d_grad(**arguments, grad_out=grad_out)
            runs.add(b"".join(x.tobytes() for x in (ops.deform_conv2d(**arguments), *gradients)))
    finally:
        kachel.set_num_threads(before)
    assert len(runs) == 1


@pytest.mark.parametrize("side", ["before", "after"])
def test_wild_offsets_read_nothing(side, rng):
    arguments = layer()
    is_wild = rng.random(arguments["offset"].shape) < 0.3
    arguments["offset"][is_wild] = rng.choice(WILD, is_wild.sum())
    arguments = {name: fenced(array, side) for name, array in arguments.items()}
    assert_gradients(arguments, assert_forward(arguments))
    arguments["x"][...], arguments["offset"][:, ::2] = np.nan, np.nan
    assert not ops.deform_conv2d(**arguments).any()


def test_a_batch_is_its_images_stacked():
    with compilations() as compiled:
        for batch in (33, 80):
            arguments = layer(batch, channels=3)
            singles = [
                ops.deform_conv2d(
                    **arguments
                    | {name: arguments[name][n : n + 1] for name in ("x", "offset", "mask")}
                )
                for n in range(batch)
            ]
            assert_matches(ops.deform_conv2d(**arguments), np.concatenate(singles))
    assert len(compiled) == 2


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"outputs": 0}, {"image": (0, 3), "padding": 2}])
def test_empty_tensors(sizes):
    arguments = layer(**sizes)
    assert_gradients(arguments, assert_forward(arguments))


def test_any_array_will_do():
    arguments = layer()
    copies = [awkward_copies(array) for array in arguments.values()]
    for shift in (0, 2):
        mixed = [each[(shift + n) % len(each)] for n, each in enumerate(copies)]
        assert_forward(dict(zip(arguments, mixed, strict=True)))


def test_the_column_matrix_is_never_whole():
    x, offset = np.zeros((1, 64, 128, 128), np.float32), np.zeros((1, 18, 128, 128), np.float32)
    options = {"stride": 1, "padding": 1, "dilation": 1, "mask": None, "hardware": "avx2"}
    weight = np.zeros((64, 64, 3, 3), np.float32)
    op, operands, attributes = deform.invocation(x, offset, weight, None, **options)
    assert op.plan(*operands, **attributes).to_dict()["workspace_bytes"] < 9 * x.nbytes / 3


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("offset", (3, 12, 3, 6), r"offset must have shape \(2, 12, 3, 6\), not \(3, 12, 3, 6\)"),
        ("mask", (1, 6, 3, 6), r"mask must have shape \(2, 6, 3, 6\), not \(1, 6, 3, 6\)"),
        ("offset", (2, 12, 4, 6), "offset must have shape"),
        ("offset", (2, 13, 3, 6), r"offset must be \[N, 2 \* DG \* 6"),
        ("offset", (2, 48, 3, 6), "DG divides the 6 channels"),
        ("x", (6, 5, 7), r"x must be \[N, C, H, W\]"),
        ("x", (2, 7, 5, 7), "x must have a multiple of weight's 6 channels"),
        ("x", (2, 6, 2, 7), "x must be at least 3 long"),
        ("weight", (4, 6, 3), "weight must be"),
        ("weight", (2, 2, 6, 3, 2), "x must have 12 channels"),
        ("bias", (5,), "bias must have shape"),
    ],
)
def test_bad_shapes_are_named(name, shape, message):
    with pytest.raises(ValueError, match=message):
        ops.deform_conv2d(**layer() | {name: normal(*shape)})


def test_bad_types_and_gradients_are_named():
    arguments = layer()
    with pytest.raises(TypeError, match="offset must be float32 like weight, not float64"):
        ops.deform_conv2d(**arguments | {"offset": arguments["offset"].astype(np.float64)})
    with pytest.raises(ValueError, match=r"grad_out must have shape \(2, 4, 3, 6\)"):
        ops.deform_conv2d_grad(**arguments, grad_out=normal(2, 4, 3, 5))
