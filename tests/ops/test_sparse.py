import math
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import kachel
from kachel import ops
from kachel.cli.jobs import Choices, job_for
from kachel.ops import reference
from tests.ops.support import awkward_copies, compilations

SHAPE = (9, 10, 11)
HALVING = {"stride": 2, "padding": 1}
SUBMANIFOLD = {"submanifold": True}


def points(rng, count=700, shape=SHAPE, batches=2):
    cells = rng.choice(batches * math.prod(shape), count, replace=False)
    return np.column_stack(np.unravel_index(cells, (batches, *shape))).astype(np.int32)


def operands(rng, rules, inputs=3, outputs=5, dtype=np.float64):
    """Features, weight, bias and grad_out. Many tests keep these sizes, and so share compiles."""
    shapes = [(rules.num_inputs, inputs), (*rules.kernel_size, inputs, outputs), (outputs,)]
    return [rng.standard_normal(s).astype(dtype) for s in (*shapes, (rules.num_outputs, outputs))]


def results(library, rules, x, weight, bias, grad):
    y = library.sparse_conv3d(x, weight, rules, bias)
    return y, *library.sparse_conv3d_grad(x, weight, grad, rules)


def assert_close(got, expected, tolerance=1e-12):
    for one, other in zip(got, expected, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        scale = np.abs(other.astype("f8")).max(initial=0)
        np.testing.assert_allclose(one.astype("f8"), other.astype("f8"), 0, tolerance * scale)


def pairs_of(rules):
    """Input, output and tap, in one order."""
    if isinstance(rules, reference.Rulebook):
        pairs = np.column_stack([rules.inputs, rules.outputs, rules.taps])
    else:
        starts, sources, targets = rules.groups
        counts = np.diff(starts).reshape(math.prod(rules.kernel_size), -1).sum(axis=1)
        pairs = np.column_stack([sources, targets, np.arange(len(counts)).repeat(counts)])
    return pairs[np.lexsort(pairs.T)]


def assert_same_rules(*args, **options):
    rules = ops.sparse_rulebook(*args, **options)
    expected = reference.sparse_rulebook(*args, **options)
    assert rules.out_shape == expected.out_shape
    np.testing.assert_array_equal(rules.out_coords, expected.out_coords)
    np.testing.assert_array_equal(pairs_of(rules), pairs_of(expected))
    return rules


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (3, SUBMANIFOLD),
        (3, HALVING),
        ((3, 1, 5), {"dilation": (2, 1, 2), **SUBMANIFOLD}),
        ((2, 3, 4), {"stride": (1, 3, 2), "padding": (0, 2, 3), "dilation": (3, 1, 2)}),
    ],
)
def test_results_and_gradients_are_those_of_a_dense_convolution(kernel, options, rng):
    coords = points(rng)
    rules = assert_same_rules(coords, SHAPE, kernel, **options)
    x, weight, bias, grad = arguments = operands(rng, rules)
    window = {key: value for key, value in options.items() if key != "submanifold"}
    if "submanifold" in options:
        window["padding"] = "same"

    def dense(x, weight, bias=None):
        grid = np.zeros((2, *SHAPE, x.shape[1]))
        grid[*coords.T] = x
        weight = weight.transpose(4, 3, 0, 1, 2)
        return reference.conv(grid, weight, bias, channels_last=True, **window)

    counts = dense(np.ones((len(x), 1)), np.ones((*rules.kernel_size, 1, 1)))[..., 0]
    assert counts.shape[1:] == rules.out_shape
    outputs = coords if "submanifold" in options else np.argwhere(counts)
    np.testing.assert_array_equal(rules.out_coords, outputs)

    y, grad_x, grad_weight = got = results(ops, rules, *arguments)
    assert_close([y], [dense(x, weight, bias)[*outputs.T]])
    # The convolution is linear in each operand, so a gradient predicts it along any direction.
    other_x, other_weight, *_ = operands(rng, rules)
    along_x, along_weight = dense(other_x, weight), dense(x, other_weight)
    assert np.vdot(grad_x, other_x) == pytest.approx(np.vdot(along_x[*outputs.T], grad))
    assert np.vdot(grad_weight, other_weight) == pytest.approx(
        np.vdot(along_weight[*outputs.T], grad)
    )
    plain = reference.sparse_rulebook(coords, SHAPE, kernel, **options)
    assert_close(got, results(reference, plain, *arguments))


def test_the_inverse_leads_back_to_the_inputs(rng):
    coords = points(rng)
    down = ops.sparse_rulebook(coords, SHAPE, 3, **HALVING)
    up, plain = down.inverse(), reference.sparse_rulebook(coords, SHAPE, 3, **HALVING).inverse()
    original = coords.copy()
    coords[:] = 0
    np.testing.assert_array_equal(up.out_coords, original, strict=True)
    assert (up.out_shape, up.inverse().out_shape) == (SHAPE, down.out_shape)
    arguments = operands(rng, up)
    assert_close(results(ops, up, *arguments), results(reference, plain, *arguments))


def test_a_rulebook_pickles_and_can_be_made_again_from_its_pairs(rng):
    down = ops.sparse_rulebook(points(rng), SHAPE, 3, **HALVING)
    for rules in (down, down.inverse()):
        arguments = operands(rng, rules)
        expected = results(ops, rules, *arguments)
        counts = {"num_inputs": rules.num_inputs, "num_outputs": rules.num_outputs}
        copy = pickle.loads(pickle.dumps(rules))
        np.testing.assert_array_equal(copy.out_coords, rules.out_coords)
        for same in (copy, ops.Rulebook.from_pairs(rules.pairs, **counts, kernel_size=3)):
            assert_close(results(ops, same, *arguments), expected, 0)


@pytest.mark.parametrize("row", [[2, 0, 0], [0, 3, 0], [0, 0, 27], [-1, 0, 0], [2**32, 0, 0]])
def test_a_bad_pair_is_named(row):
    pairs = np.array([[1, 2, 26], row])
    with pytest.raises(ValueError, match=r"row 1 of pairs.*below \(2, 3, 27\)"):
        ops.Rulebook.from_pairs(pairs, num_inputs=2, num_outputs=3, kernel_size=3)


@pytest.mark.parametrize(
    ("dtype", "channels", "tolerance"),
    [(np.float32, (19, 77), 1e-5), (np.float16, (3, 5), 1e-3), (ml_dtypes.bfloat16, (3, 5), 8e-3)],
)
def test_every_type_has_the_same_bits_at_any_thread_count(dtype, channels, tolerance, rng):
    coords, before, runs = points(rng, 5000, batches=8), kachel.get_num_threads(), []
    rules = ops.sparse_rulebook(coords, SHAPE, 3, **SUBMANIFOLD)
    arguments = operands(rng, rules, *channels, dtype)
    try:
        for threads in (1, 2, 5):
            kachel.set_num_threads(threads)
            rules = ops.sparse_rulebook(coords, SHAPE, 3, **SUBMANIFOLD)
            runs.append(results(ops, rules, *arguments))
    finally:
        kachel.set_num_threads(before)
    assert len({b"".join(part.tobytes() for part in run) for run in runs}) == 1
    plain = reference.sparse_rulebook(coords, SHAPE, 3, **SUBMANIFOLD)
    assert_close(runs[0], results(reference, plain, *arguments), tolerance)


def test_half_types_accumulate_in_f32():
    offsets, ones = np.array([0, 4096]), np.ones((4096, 1), np.float16)
    rules = ops.Rulebook.from_sorted_pairs(np.arange(4096), offsets, num_inputs=4096, kernel_size=1)
    y, _, grad_weight = results(ops, rules, ones, ones[:1].reshape([1] * 5), None, ones[:1])
    assert (y.item(), grad_weight.item()) == (4096, 4096)


def test_a_nan_reaches_only_its_own_outputs(rng):
    coords = points(rng)
    rules = ops.sparse_rulebook(coords, SHAPE, 3, **SUBMANIFOLD)
    x, weight, *_ = operands(rng, rules)
    x[0, 1] = np.nan
    near = (np.abs(coords - coords[0]) <= (0, 1, 1, 1)).all(axis=1)
    np.testing.assert_array_equal(np.isnan(ops.sparse_conv3d(x, weight, rules)).all(axis=1), near)


def test_any_array_will_do(rng):
    coords = points(rng)
    rules = ops.sparse_rulebook(coords, SHAPE, 3, **SUBMANIFOLD)
    for other in (*awkward_copies(coords), coords.astype(np.uint8), coords.astype(np.uint64)):
        same = ops.sparse_rulebook(other, np.array(SHAPE), [3, 3, 3], **SUBMANIFOLD)
        np.testing.assert_array_equal(pairs_of(same), pairs_of(rules))
    arguments = operands(rng, rules)
    expected = results(ops, rules, *arguments)
    for others in zip(*map(awkward_copies, arguments), strict=True):
        assert_close(results(ops, rules, *others), expected)


@pytest.mark.parametrize("options", [SUBMANIFOLD, HALVING])
def test_no_points_give_no_rows_and_a_zero_gradient(options, rng):
    rules = ops.sparse_rulebook(np.zeros((0, 4), np.int32), SHAPE, 3, **options)
    y, grad_x, grad_weight = results(ops, rules, *operands(rng, rules))
    assert (rules.out_coords.shape, y.shape, grad_x.shape) == ((0, 4), (0, 5), (0, 3))
    np.testing.assert_array_equal(grad_weight, np.zeros((3, 3, 3, 3, 5)), strict=True)


def test_points_that_reach_no_output_have_no_gradient(rng):
    rules = ops.sparse_rulebook(np.array([[0, 1, 1, 1], [0, 3, 0, 0]]), SHAPE, 1, stride=2)
    y, grad_x, grad_weight = results(ops, rules, *operands(rng, rules))
    assert (y.shape, grad_x.shape) == ((0, 5), (2, 3))
    assert not grad_x.any()
    assert not grad_weight.any()


@pytest.mark.parametrize("library", [ops, reference])
def test_drivingsdk_arrays_with_their_padding_first(library):
    ids, offsets = np.array([0, 2, 4, 6, 7, 1, 5, 3, 8], np.int32), np.array([5, 7, 9], np.int32)
    rules = library.Rulebook.from_sorted_pairs(ids, offsets, num_inputs=3, kernel_size=(1, 1, 3))
    x, weight = np.array([[1.0], [2], [3]]), np.array([10.0, 20, 30]).reshape(1, 1, 3, 1, 1)
    got = results(library, rules, x, weight, None, np.array([[1.0], [100]]))
    assert [part.ravel().tolist() for part in got] == [[80, 110], [20, 1030, 3000], [200, 1, 302]]


@pytest.mark.parametrize(("inputs", "kernel"), [(700_001, 3), (7_000_001, 7)])
def test_large_pair_ids_are_exact(inputs, kernel):
    taps = kernel**3
    last = inputs * taps - 1
    ids, offsets = np.array([-1, last, last - 1, last - taps, last + 9]), np.array([1, 3, 3, 4])
    rules = ops.Rulebook.from_sorted_pairs(ids, offsets, num_inputs=inputs, kernel_size=kernel)
    expected = [[inputs - 1, 0, taps - 2], [inputs - 1, 0, taps - 1], [inputs - 2, 2, taps - 1]]
    assert pairs_of(rules).tolist() == expected


def test_more_points_than_an_f32_could_number():
    """Each row of cells gives two outputs: from its first three cells and from its last three."""
    coords = np.argwhere(np.ones((1, 125, 1001, 5), bool)).astype(np.int32) * (1, 4, 4, 1)
    assert len(coords) * 27 > 2**24
    rules = ops.sparse_rulebook(coords, (500, 4004, 5), 3, stride=(4, 4, 2))
    row, tap = np.divmod(np.arange(rules.num_outputs * 3), 3)
    expected = np.column_stack([row // 2 * 5 + row % 2 * 2 + tap, row, tap])
    assert rules.num_outputs == 2 * 125 * 1001
    np.testing.assert_array_equal(pairs_of(rules), expected[np.lexsort(expected.T)])


@pytest.mark.parametrize("options", [SUBMANIFOLD, HALVING])
def test_343_taps_searched_in_several_calls(options, rng):
    shape = (19, 20, 21)
    assert_same_rules(points(rng, 2500, shape), shape, 7, **options)  # A call takes 2,376 points.


@pytest.mark.parametrize("side", [2048, 2**20])
@pytest.mark.parametrize("options", [SUBMANIFOLD, HALVING])
def test_memory_follows_the_points_and_not_the_grid(side, options):
    near = np.array([[3, 7, 6, 7], [3, 0, 0, 0], [3, 6, 7, 7]])
    far = near + (side - 8) * (near > 3)
    small = ops.sparse_rulebook(near, 8, 3, **options)
    tracemalloc.start()
    try:
        large = ops.sparse_rulebook(far, side, 3, **options)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(pairs_of(large), pairs_of(small))
    assert_same_rules(far, side, 3, **options)


def test_a_stream_of_sweeps_stops_compiling(rng):
    def step(count, side):
        for options in (SUBMANIFOLD, HALVING):
            shape = (9, 10, side)
            rules = ops.sparse_rulebook(points(rng, count, shape), shape, 3, **options)
            results(ops, rules, *operands(rng, rules))

    step(700, 11)
    with compilations() as compiled:
        for count in range(500, 800, 7):
            step(count, 11 + count % 3)
    assert not compiled


@pytest.mark.parametrize("options", [SUBMANIFOLD, HALVING])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1, 2, 3, 4], r"row 2 of coords, \[1, 2, 3, 4\], duplicates row 0"),
        ([0, 2, 3, 11], r"row 2 of coords, \[0, 2, 3, 11\], is outside"),
        ([0, 2, -1, 0], "row 2 .* is outside"),
        ([-1, 0, 0, 0], "row 2 .* is outside"),
        ([0, 2**32, 0, 0], "row 2 .* is outside"),
        ([2**62, 0, 0, 0], "row 2 .* is outside"),
    ],
)
def test_a_bad_point_is_named(row, message, options):
    with pytest.raises(ValueError, match=message):
        ops.sparse_rulebook(np.array([[1, 2, 3, 4], [0, 0, 0, 0], row]), SHAPE, 3, **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"coords": np.zeros((1, 4))}, TypeError, "coords must hold integers, not float64"),
        ({"coords": np.zeros((1, 6), int)}, ValueError, "a batch and 1 to 4 coordinates"),
        ({"spatial_shape": (8, 8)}, ValueError, "one for each of 3 spatial axes"),
        ({"spatial_shape": 2**30}, ValueError, r"under 2\^63 cells"),
        ({"spatial_shape": 2, "stride": 2}, ValueError, "must hold a kernel_size"),
        ({"kernel_size": 1000}, ValueError, "at most 32768 taps"),
        ({"kernel_size": 2, **SUBMANIFOLD}, ValueError, "kernel_size must be odd"),
        ({"stride": 2, **SUBMANIFOLD}, ValueError, "stride must be 1"),
        ({"transposed": True, **SUBMANIFOLD}, ValueError, "transposed must be False"),
        ({"allow_duplicates": True, **SUBMANIFOLD}, ValueError, "allow_duplicates must be False"),
        ({"output_padding": 1}, ValueError, "output_padding must be 0 unless transposed"),
        ({"transposed": True, "padding": 5}, ValueError, "must leave an output"),
        ({"transposed": True, "stride": 2**30}, ValueError, r"under 2\^63 cells"),
        ({"stride": 0}, ValueError, "stride must be from 1"),
        ({"padding": 0.5}, TypeError, "padding must be an integer"),
    ],
)
def test_bad_options_are_named(changes, error, message):
    arguments = {"coords": np.zeros((1, 4), int), "spatial_shape": 8, "kernel_size": 3}
    with pytest.raises(error, match=message):
        ops.sparse_rulebook(**arguments | changes)


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([0, 1, 2], [0, 2, 1], "indices_offset must not decrease, but entry 2 is 1"),
        ([0, 1, 2], [0, 4], "indices_offset must lie between 0 and 3"),
        ([0, 1, 2], [-1, 2], "indices_offset must lie between 0 and 3"),
        ([0, 1, 2], [], "indices_offset must have an entry"),
        ([0, 1, 9], [1, 3], r"former_sorted_indices\[2\] must be an id below 9"),
        ([0, -1, 2], [0, 3], r"former_sorted_indices\[1\] must be an id"),
    ],
)
def test_bad_sorted_pairs_are_named(ids, offsets, message):
    arrays = np.array(ids), np.array(offsets, int)
    with pytest.raises(ValueError, match=message):
        ops.Rulebook.from_sorted_pairs(*arrays, num_inputs=3, kernel_size=(1, 1, 3))


@pytest.mark.parametrize(
    ("position", "change", "error", "message"),
    [
        (0, lambda x: x[1:], ValueError, r"features must have shape \(700, 3\).* not \(699, 3\)"),
        (0, np.float32, TypeError, "features must be float64 like weight, not float32"),
        (0, np.ndarray.tolist, TypeError, "features must be a NumPy array"),
        (1, lambda w: w[1:], ValueError, r"weight must have shape \(3, 3, 3, Ci, Co\)"),
        (1, np.int32, TypeError, "weight must be one of float32"),
        (2, lambda b: b[1:], ValueError, r"bias must have shape \(5,\)"),
        (3, np.transpose, ValueError, r"grad_out must have shape \(700, 5\)"),
    ],
)
def test_a_mismatched_operand_is_named(position, change, error, message, rng):
    rules = ops.sparse_rulebook(points(rng), SHAPE, 3, **SUBMANIFOLD)
    arguments = operands(rng, rules)
    arguments[position] = change(arguments[position])
    with pytest.raises(error, match=message):
        results(ops, rules, *arguments)


@pytest.mark.parametrize("name", ["sparse_conv3d", "sparse_conv3d_grad"])
def test_the_command_makes_up_points_and_checks_the_result(name):
    settings = {"submanifold": False, "spatial_shape": SHAPE, **HALVING}
    choices = Choices({"N": 700, "C": 3, "O": 5}, settings, {"T": "f64"}, {})
    job = job_for(name, "host", choices, runs=True)
    assert job.check(list(job.results().values())) < 1e-13
    assert job.op.check(*job.args, **job.kwargs) < 1e-13
    pairs = len(reference.sparse_rulebook(job.inputs["coords"], kernel_size=3, **settings).taps)
    assert job.flops == 2 * len(job.output_names) * pairs * 3 * 5
