import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kachel import hardware, ops
from kachel.ops import convolution
from kachel.ops.convolution.shapes import ALGORITHMS
from kachel.runtime import variants

TOLERANCES = {np.float32: 2e-5, np.float16: 2**-10, bfloat16: 2**-7, np.float64: 1e-13}


def assert_right(y, x, weight, bias=None, **options):
    expected = ops.reference.conv(x.astype(np.float64), weight, bias, **options)
    assert (y.shape, y.dtype) == (expected.shape, x.dtype)
    assert y.flags.c_contiguous
    bound = TOLERANCES[x.dtype.type] * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=0, atol=bound)


def normal(rng, *shapes, dtype=np.float32):
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


@pytest.fixture
def layer(rng):
    """Many tests use these shapes with a padding of 1, and so share one compile."""
    return normal(rng, (2, 3, 6, 7), (5, 3, 3, 3), 5)


@pytest.mark.parametrize("seed", [*range(36), 150, 175])
def test_a_random_layer_agrees_with_the_reference(seed):
    rng = np.random.default_rng(seed)
    rank, dtype, last = 1 + seed % 3, list(TOLERANCES)[seed // 3 % 4], bool(seed // 12 % 2)
    groups, channels, outputs = rng.choice([1, 1, 2, 5]), *rng.choice([1, 2, 3, 8, 19], 2)
    kernel, stride, dilation = (
        rng.choice(values, rank) for values in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2, 3])
    )
    pairs = rng.integers(0, 4, (rank, 2))
    if seed % 5 == 0:  # The commonest layer, which has algorithms of its own.
        kernel, stride, dilation = np.full(rank, 3), 1, 1
    forms = [("valid", 0), ("same", 99), (1, 2), (pairs[:, 0], 2 * pairs[:, 0])]
    padding, added = [*forms, (pairs.tolist(), pairs.sum(1))][rng.integers(5)]
    least = np.maximum(1, dilation * (kernel - 1) + 1 - added)
    spatial = least + rng.integers(0, [70, 22, 8][rank - 1], rank)
    image = (*spatial, groups * channels) if last else (groups * channels, *spatial)
    shapes = (rng.integers(1, 4), *image), (groups * outputs, channels, *kernel), groups * outputs
    x, weight, bias = normal(rng, *shapes, dtype=dtype)
    bias = bias if rng.integers(4) else None
    options = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "activation": [None, "relu"][rng.integers(2)],
        "channels_last": last,
        "algorithm": ["auto", "direct"][rng.integers(2)],
    }
    target = ["host", "host", "avx2", "neon"][rng.integers(4)]
    if seed < 24:
        y = ops.conv(x, weight, bias, **options, hardware=target)
    else:
        y = ops.prepare_conv(weight, bias, **options, hardware=target)(x)
    assert_right(y, x, weight, bias, **options)


@pytest.mark.parametrize("seed", range(8))
def test_winograd_agrees_with_the_reference(seed):
    rng = np.random.default_rng(seed)
    rank, dtype, last = 1 + seed % 3, list(TOLERANCES)[seed % 4], bool(seed // 3 % 2)
    groups, channels, outputs = rng.choice([1, 1, 3]), *rng.choice([1, 5, 16, 37], 2)
    kinds = [(3, 1, 1), (3, 1, 1), (3, 2, 1), (3, 1, 2), (5, 1, 1), (3, 1, 3), (1, 1, 1)]
    axes = [rng.integers(1, [4, 3, 3]), kinds[rng.integers(7)], kinds[seed % 7 % 6]]
    axes[1:] = axes[1:] if rank == 1 else rng.permutation(axes[1:])
    kernel, stride, dilation = zip(*axes[-rank:], strict=True)
    spatial = 7 + rng.integers(0, [90, 24, 7][rank - 1], rank)
    image = (*spatial, groups * channels) if last else (groups * channels, *spatial)
    shapes = (rng.integers(1, 4), *image), (groups * outputs, channels, *kernel), groups * outputs
    x, weight, bias = normal(rng, *shapes, dtype=dtype)
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": rng.integers(0, 4, (rank, 2)),
        "groups": groups,
        "activation": [None, "relu"][rng.integers(2)],
        "channels_last": last,
        "algorithm": "winograd",
    }
    target = ["host", "host", "avx2", "neon"][rng.integers(4)]
    if seed % 2:
        y = ops.conv(x, weight, bias, **options, hardware=target)
    else:
        y = ops.prepare_conv(weight, bias, **options, hardware=target)(x)
    assert_right(y, x, weight, bias, **options)


@pytest.mark.parametrize(("kernel", "stride"), [((3, 3), 1), ((3, 3), 2), ((5, 5), 1)])
def test_winograd_keeps_its_error_bound_with_the_most_channels_auto_allows(kernel, stride, rng):
    x, weight = normal(rng, (1, 2048, 17, 17), (16, 2048, *kernel))
    assert_right(ops.conv(x, weight, stride=stride, algorithm="winograd"), x, weight, stride=stride)


@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": 2}])
def test_winograd_with_a_step_keeps_nan_and_infinity_in_their_places(options, rng):
    x, weight = normal(rng, (1, 8, 19, 18), (8, 8, 3, 3))
    x[0, 1, 4, 6], x[0, 2, 13, 11] = np.nan, np.inf
    y = ops.conv(x, weight, algorithm="winograd", **options)
    np.testing.assert_allclose(y, ops.reference.conv(x, weight, **options), atol=1e-3)


@pytest.mark.parametrize("options", [{"stride": 3}, {"stride": 2, "dilation": 2}])
def test_winograd_is_refused_where_it_does_not_apply(layer, options):
    with pytest.raises(ValueError, match="a stride of 2 and no dilation"):
        ops.conv(*layer, algorithm="winograd", **options)


def plan_of(x, weight, algorithm):
    options = {"stride": 1, "padding": 1, "dilation": 1, "groups": 1, "activation": None}
    op, args, kwargs = convolution.invocation(
        x, weight, None, **options, channels_last=False, algorithm=algorithm, hardware="avx512"
    )
    return op.plan(*args, **kwargs)


@pytest.mark.parametrize(("channels", "size", "op"), [(128, 64, "winograd_conv"), (512, 2, "conv")])
def test_the_plan_shows_the_algorithm_that_the_cost_model_chose(channels, size, op):
    shapes = (1, channels, size, size), (channels, channels, 3, 3)
    assert plan_of(*(np.zeros(shape, np.float32) for shape in shapes), "auto").op == op


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_working_memory_does_not_grow_with_the_image(algorithm):
    x, weight = np.empty((1, 32, 2048, 2048), np.float32), np.zeros((32, 32, 3, 3), np.float32)
    plan = plan_of(x, weight, algorithm)
    assert plan.workspace_bytes / plan.cores.used < x.nbytes / 100


def test_a_kernel_longer_than_the_input_is_refused(rng):
    with pytest.raises(ValueError, match=r"x must be at least 3 long on spatial axis 0.*not 2"):
        ops.conv(*normal(rng, (1, 1, 2), (1, 1, 3)), stride=2)


def test_columns_that_see_only_padding_hold_the_bias(layer):
    y = ops.conv(*layer, padding=(1, 3))
    assert (y[..., [0, -1]] == layer[2][:, None, None]).all()
    assert_right(y, *layer, padding=(1, 3))


def test_taps_that_all_fall_in_the_padding_give_the_bias(rng):
    x, weight, bias = normal(rng, (1, 2, 1, 4, 4), (3, 2, 2, 3, 3), 3)
    y = ops.conv(x, weight, bias, dilation=(2, 1, 1), padding=(1, 0, 0))
    assert y.shape == (1, 3, 1, 2, 2)
    assert (y == bias[:, None, None, None]).all()


def test_one_channel_gives_the_same_numbers_in_both_layouts(rng):
    x, weight = (rng.integers(-9, 9, shape).astype("f4") for shape in [(2, 1, 9, 8), (4, 1, 3, 3)])
    last = ops.conv(x.reshape(2, 9, 8, 1), weight, channels_last=True)
    np.testing.assert_array_equal(np.moveaxis(last, -1, 1), ops.conv(x, weight), strict=True)
    assert_right(last, x.reshape(2, 9, 8, 1), weight, channels_last=True)


def test_changed_weights_count_for_conv_and_not_for_a_prepared_one(layer):
    x, weight, bias = layer
    prepared, old = ops.prepare_conv(weight, bias, padding=1), (weight.copy(), bias.copy())
    assert_right(ops.conv(*layer, padding=1), *layer, padding=1)
    weight *= -2
    bias += 1
    assert_right(ops.conv(*layer, padding=1), *layer, padding=1)
    assert_right(prepared(x), x, *old, padding=1)


def test_a_prepared_conv_pickles_with_the_options_that_it_was_given(layer):
    x, weight, bias = layer
    padding = [1, 1]
    prepared = ops.prepare_conv(weight, bias, padding=padding)
    padding[0] = 0
    y = prepared(x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(prepared))(x), y)
    np.testing.assert_allclose(ops.reference.prepare_conv(weight, bias, padding=1)(x), y, atol=1e-4)


def test_a_prepared_conv_pads_each_size_of_input_afresh(rng):
    weight, *inputs = normal(rng, (4, 2, 3), (1, 2, 8), (3, 2, 9))
    prepared = ops.prepare_conv(weight, stride=2, padding="same")
    for x in inputs * 2:
        assert_right(prepared(x), x, weight, stride=2, padding="same")


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3,), {"padding": 1, "algorithm": "winograd"}),
        ((5, 3), {"padding": "same", "stride": (3, 2), "activation": "relu"}),
        ((2, 1, 3), {"padding": (1, 0, 1), "channels_last": True}),
    ],
)
def test_a_dynamic_layer_has_one_variant_for_all_sizes(kernel, options, rng, monkeypatch):
    specs, compiled = set(), variants.Compiler.kernel
    monkeypatch.setattr(
        variants.Compiler, "kernel", lambda *args: specs.add(args[2]) or compiled(*args)
    )
    weight, bias = normal(rng, (3, 2, *kernel), 3)
    prepared = pickle.loads(pickle.dumps(ops.prepare_conv(weight, bias, **options, dynamic=True)))
    sizes = (1, 1, 1), (2, 1, 7), (3, 13, 1), (1, 2, 2), (4, 9, 131)
    for batch, size in zip((1, 3, 1, 12, 2), sizes, strict=True):
        spatial = size[-len(kernel) :]
        image = (*spatial, 2) if options.get("channels_last") else (2, *spatial)
        [x] = normal(rng, (batch, *image))
        assert_right(prepared(x), x, weight, bias, **options)
    assert prepared(x[:0]).shape == (0, *prepared(x).shape[1:])
    assert len(specs) == 1


def test_a_dynamic_layer_takes_and_refuses_the_sizes_that_any_layer_does(rng):
    weight, *inputs = normal(rng, (2, 2, 2), (1, 2, 0), (1, 2, 20_001))
    prepared = ops.prepare_conv(weight, padding=1, dynamic=True)
    reference = ops.reference.prepare_conv(weight, padding=1, dynamic=True)
    for x in inputs:
        np.testing.assert_allclose(prepared(x), reference(x), atol=1e-5)
    with pytest.raises(ValueError, match="x must be at least 2 long on spatial axis 0"):
        ops.prepare_conv(weight, dynamic=True)(zeros(1, 2, 1))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_types_accumulate_in_f32(dtype):
    ones = np.ones((1, 1024, 4), dtype)
    assert ops.conv(ones, ones).astype(float).tolist() == [[[4096]]]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_nan_and_infinity_reach_only_their_windows(rng, algorithm):
    x, weight = normal(rng, (1, 16, 14, 14), (16, 16, 3, 3))
    x[0, 3, 0, 0], x[0, 5, 6, 7], x[0, 15, 13, 2] = np.nan, np.inf, -np.inf
    options = {"padding": 1, "activation": "relu", "algorithm": algorithm}
    y = ops.conv(x, weight, **options)
    assert np.isnan(y).sum() == 16 * 4
    assert_right(y, x, weight, **options)


def read_only(array, _):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def mapped(array, folder):
    np.save(folder / f"{array.ndim}.npy", array)
    return np.load(folder / f"{array.ndim}.npy", mmap_mode="r")


def misaligned(array, _):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


ODD_ARRAYS = {
    "sliced": lambda array, _: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array, _: np.flip(array),
    "transposed": lambda array, _: np.moveaxis(np.moveaxis(array, -1, 0).copy(), 0, -1),
    "broadcast": lambda array, _: np.broadcast_to(array[..., :1], array.shape),
    "fortran": lambda array, _: np.asfortranarray(array),
    "byte-swapped": lambda array, _: array.astype(array.dtype.newbyteorder()),
    "read-only": read_only,
    "mapped": mapped,
    "misaligned": misaligned,
}


@pytest.mark.parametrize("kind", ODD_ARRAYS)
def test_any_array_gives_the_result_of_its_copy(kind, layer, tmp_path):
    x, weight, bias = odd = [ODD_ARRAYS[kind](array, tmp_path) for array in layer]
    copies = [np.array(array, np.float32, order="C") for array in odd]
    for y in ops.conv(*odd, padding=1), ops.prepare_conv(weight, bias, padding=1)(x):
        assert type(y) is np.ndarray
        assert_right(y, *copies, padding=1)
    assert all(map(np.array_equal, odd, copies))


@pytest.mark.parametrize(
    ("image", "filters"),
    [
        ((0, 2, 5), (4, 2, 3)),
        ((1, 0, 5), (4, 0, 3)),
        ((1, 2, 5), (0, 2, 3)),
        ((1, 2, 0), (4, 2, 2)),
    ],
)
def test_empty_axes(image, filters, rng):
    operands = normal(rng, image, filters, filters[0])
    assert_right(ops.conv(*operands, padding=1), *operands, padding=1)


def test_an_input_of_more_than_2_to_the_31_elements(tmp_path):
    """The file is sparse, so only the pages that are touched exist."""
    x = np.memmap(tmp_path / "x", np.float16, "w+", shape=(1, 1, 2**31 + 2))
    x[0, 0, :: 2**30], x[0, 0, 1 :: 2**30] = [1, 2, 3], [4, 5, 6]
    y = ops.conv(x, np.array([[[10, 1]]], np.float16), stride=2**30)
    assert y.tolist() == [[[14, 25, 36]]]


def test_varying_batches_do_not_keep_recompiling(rng, monkeypatch):
    lowered, lower = [], variants.lower
    monkeypatch.setattr(variants, "lower", lambda *args: lowered.append(args) or lower(*args))
    for batch in range(1, 41):
        operands = normal(rng, (batch, 2, 11), (3, 2, 2))
        assert_right(ops.conv(*operands), *operands)
    assert 1 <= len(lowered) <= 5


def test_the_call_reuses_the_plan_that_chose_its_algorithm(rng, monkeypatch):
    lowered, lower = [], variants.lower
    monkeypatch.setattr(variants, "lower", lambda *args: lowered.append(args[1]) or lower(*args))
    operands = normal(rng, (1, 8, 2, 2), (9, 8, 3, 3), 9)
    assert_right(ops.conv(*operands, padding=1), *operands, padding=1)
    assert len({form._replace(arrays=()) for form in lowered}) == len(lowered) > 1


def test_an_edited_description_is_read_again(layer, tmp_path):
    path = tmp_path / "chip.toml"
    path.write_text(str(replace(hardware.host(), name="chip")))
    assert_right(ops.conv(*layer, padding=1, hardware=path), *layer, padding=1)
    path.write_text("format = 0")
    with pytest.raises(hardware.HardwareError, match="format"):
        ops.conv(*layer, padding=1, hardware=path)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a NumPy array, not list"),
        ({"x": zeros(1, 3, 6, 7, dtype="f8")}, TypeError, "x must be float32 like weight, not fl"),
        ({"x": zeros(3, 6, 7)}, ValueError, "x must have 4 axes like weight, not shape (3, 6, 7)"),
        ({"x": zeros(1, 4, 6, 7)}, ValueError, "x must have 3 channels on axis 1"),
        ({"channels_last": True}, ValueError, "x must have 3 channels on axis 3"),
        ({"weight": None}, TypeError, "weight must be a NumPy array, not NoneType"),
        ({"weight": zeros(5, 3, 3, 3, dtype="i4")}, TypeError, "weight must be one of float32"),
        ({"weight": zeros(5, 3)}, ValueError, "weight must be [O, C/groups, *kernel]"),
        ({"weight": zeros(5, 3, 0, 3)}, ValueError, "none empty, not of shape (5, 3, 0, 3)"),
        ({"bias": 1.0}, TypeError, "bias must be a NumPy array, not float"),
        ({"bias": zeros(5, 1)}, ValueError, "bias must have shape (5,) to match weight, not (5, 1"),
        ({"bias": zeros(5, dtype="f2")}, TypeError, "bias must be float32 like weight, not float1"),
        ({"groups": 3}, ValueError, "groups=3 does not divide the 5 output channels of weight"),
        ({"groups": 0}, ValueError, "groups must be from 1"),
        ({"stride": (1, 0)}, ValueError, "stride must be from 1"),
        ({"stride": 2**64}, ValueError, "stride must be from 1 to 2147483647"),
        ({"stride": (1, 1.0)}, TypeError, "stride must be an integer, not 1.0"),
        ({"stride": True}, TypeError, "stride must be an integer, not True"),
        ({"dilation": (1, 1, 1)}, ValueError, "dilation must have one entry for each of the 2"),
        ({"dilation": 3}, ValueError, "x must be at least 7 long on spatial axis 0"),
        ({"padding": -1}, ValueError, "padding must be from 0"),
        ({"padding": "full"}, ValueError, "padding must be 'valid' or 'same', not 'full'"),
        ({"padding": [(1, 1, 1), 1]}, ValueError, "padding must hold integers or (before, after)"),
        ({"padding": [[[1]], 1]}, TypeError, "padding must be an integer, not [1]"),
        ({"activation": "gelu"}, ValueError, "activation must be None or 'relu', not 'gelu'"),
        ({"channels_last": "no"}, ValueError, "channels_last must be False or True, not 'no'"),
        ({"algorithm": "fft"}, ValueError, "algorithm must be 'auto' or 'direct'"),
        ({"hardware": "avx"}, ValueError, "did you mean 'avx2'"),
    ],
)
def test_a_bad_argument_is_named(change, kind, message, layer):
    arguments = dict(zip(["x", "weight", "bias"], layer, strict=True)) | change
    x = arguments.pop("x")
    with pytest.raises(kind, match=re.escape(message)):
        ops.conv(x, **arguments)
    with pytest.raises(kind, match=re.escape(message)):
        ops.prepare_conv(**arguments)(x)


@pytest.mark.parametrize(("kernel", "algorithm"), [((3, 3), "auto"), ((1, 3), "winograd")])
def test_a_huge_dilation_takes_no_memory(kernel, algorithm, rng):
    x, weight = normal(rng, (1, 8, 4, 4), (8, 8, *kernel))
    far = 2**30 if kernel[0] > 1 else 0
    y = ops.conv(x, weight, dilation=(2**30, 1), padding=(far, 1), algorithm=algorithm)
    assert_right(y, x, weight[:, :, kernel[0] // 2, None], padding=(0, 1))


@pytest.mark.parametrize(
    "options",
    [
        {"padding": ((0, 2), (3, 1)), "stride": (2, 3), "groups": 2, "channels_last": True},
        {"padding": "same", "dilation": (1, 2), "algorithm": "winograd"},
    ],
)
def test_the_gradients_agree_with_the_reference(options, rng):
    x = rng.standard_normal((2, 8, 9, 8), np.float32)
    weight = rng.standard_normal((6, 8 // options.get("groups", 1), 3, 3), np.float32)
    grad_y = rng.standard_normal(ops.reference.conv(x, weight, **options).shape, np.float32)
    found = (each.conv_grad(x, weight, grad_y, **options) for each in (ops, ops.reference))
    for got, expected in zip(*found, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4, strict=True)
    with pytest.raises(ValueError, match="grad_y must have the result's shape"):
        ops.conv_grad(x, weight, grad_y[:1], **options)
