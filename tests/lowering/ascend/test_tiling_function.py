"""The generated C, compiled so that any overflow traps. `benchmarks.tiling` tries more shapes."""

import shutil
import subprocess
from functools import cache
from itertools import product
from pathlib import Path
from random import Random

import numpy as np
import pytest
from typer.testing import CliRunner

import kachel
from benchmarks.tiling import SHAPES, CompiledFunction, example_job, log_uniform, python_cycles
from kachel.cli import app, commands
from tests.fuzz.tilings import EXTREMES, TRAPS, assert_answers_are_valid
from tests.language.harness import integers, normal
from tests.lowering.ascend.support import CHAIN, GATHER, empty

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="no C and C++ compilers")

OPEN_GATHER = GATHER.replace("dynamic N", "dynamic P, C, N")
EXAMPLE = empty(9, 128), empty(1000, dtype=np.int32)


def built(source, *inputs, **attributes):
    op = kachel.compile(source, hardware="ascend910b")
    function = op.tiling_function(*inputs, **attributes)
    return function, CompiledFunction(function, op.name, *TRAPS)


@cache
def gather():
    return built(OPEN_GATHER, *EXAMPLE)


def numbers(data):
    return {name: getattr(data, name) for name, _ in data._fields_}


def test_it_takes_the_dynamic_values_in_order_and_solves_the_sizes():
    function, compiled = gather()
    signature = "int gather_tiling_for(int64_t P, int64_t C, int64_t N, gather_tiling_data *out)"
    assert f"static inline {signature}" in function.header
    status, data = compiled({"P": 100_000, "C": 128, "N": 9})
    assert (status, data.tile_ps, data.ub_picked_bytes * data.ub_picked_copies) == (0, 176, 180_224)
    assert (data.used_cores, data.main_share, data.tail_share) == (48, 2084, 2052)
    assert (data.shape_y_0, data.shape_y_1, data.dynamic_N) == (100_000, 128, 9)
    assert [compiled({"P": 5, "C": c, "N": 9})[0] for c in (-1, 22_528, 22_529)] == [1, 0, 2]


def test_another_buffer_changes_the_function():
    extra = "twice: f32[ps, C]; twice[p, c] = 2 * picked[p, c]; y[p, c] = twice"
    _, compiled = built(OPEN_GATHER.replace("y[p, c] = picked", extra), *EXAMPLE)
    data = compiled({"P": 100_000, "C": 128, "N": 9})[1]
    assert (data.tile_ps, data.ub_twice_offset, data.ub_twice_bytes) == (117, 2 * 117 * 512, 59_904)


def test_no_input_overflows():
    function, compiled = gather()
    cases = [dict(zip("PCN", each, strict=True)) for each in product(EXTREMES, repeat=3)]
    assert 100 < assert_answers_are_valid(function, compiled, cases) < len(cases) / 2


def test_a_while_loop_is_no_reason_to_refuse():
    source = """
op f(x: f32[N], start: i32) -> (y: f32[N]):
    dynamic N
    n = start
    while n < 3:
        n += 1
    y[i] = x[i] * f32(n)
"""
    function, compiled = built(source, empty(1000), np.int32(0))
    assert assert_answers_are_valid(function, compiled, [{"N": 5}, {"N": 70_000}]) == 2


def test_a_buffer_with_a_loose_bound_is_not_placed_outside_its_memory():
    source = """
op f(x: f32[D, C, B], w: f32[B + C]) -> (y: f32[D]):
    dynamic D, C, B
    y[d] = sum(x[d, c // 3, b] * w[b + c] for c in C, b in B)
"""
    function, compiled = built(source, empty(524288, 2, 7), empty(9))
    cases = [{"D": 2, "C": 1000, "B": size} for size in (7, 2**20)]
    assert assert_answers_are_valid(function, compiled, cases)


def test_it_tests_what_the_op_requires():
    source = """
    op f(x: f32[N], *, parts: int, seed: int, ratio: float) -> (y: f32[N - 3]):
        dynamic seed, N in range(0, 1000, 2), parts
        require parts == 0 or N % parts == 0, "*/ #error"
        require 100 // (seed * seed) != 4 and N * ratio < 400
        y[i] = x[i] + f32(seed)
    """
    function, compiled = built(source, empty(8), parts=2, seed=1, ratio=0.5)
    op = kachel.compile(source)
    for size, parts, seed in product([2, 6, 7, 800, 1000], [0, -3, 4], [0, 5, 2**32, 2**63 - 1]):
        try:
            op.reference(np.zeros(size, "f4"), parts=parts, seed=seed, ratio=0.5)
            expected = 0
        except (ValueError, ZeroDivisionError):
            expected = 1
        assert compiled({"N": size, "parts": parts, "seed": seed})[0] == expected
    data = compiled({"N": 6, "parts": -3, "seed": 2**63 - 1})[1]
    assert (data.attr_parts, data.attr_seed, data.attr_ratio) == (-3, 2**63 - 1, 0.5)
    function.validate(data)


def test_buffers_that_outgrow_the_chip_get_another_kernel():
    function, compiled = built(CHAIN, empty(4, 4), dynamic=["P", "C"])
    small, large = (compiled({"P": 96, "C": c})[1] for c in (64, 50_000))
    assert (small.tiling_key, small.workspace_bytes, small.ub_a_offset) == (0, 0, small.ub_d_offset)
    assert (large.tiling_key, large.workspace_bytes > 0) == (1, True)
    assert function.op(compiled({"P": 3, "C": 30_000})[1]).check(normal(3, 30_000)) == 0


class TestRunningWithTheNumbers:
    def data(self, rows=500, **changes):
        return numbers(gather()[1]({"P": rows, "C": 24, "N": 9})[1]) | changes

    def test_the_op_takes_its_tiles_shares_and_offsets_from_them(self):
        shares = {"cores_ps": 2, "used_cores": 2, "tail_share": 250}
        shares |= {"share_ps": 250, "main_share": 250}
        op = gather()[0].op(self.data(tile_ps=7, ub_picked_offset=64, **shares))
        x, rows = normal(24, 9).T, integers(0, 9, 500)
        np.testing.assert_array_equal(op(x, rows), x[rows])
        plan = op.plan(x, rows)
        assert (plan.tiles, plan.cores.used, plan.layout[0].offset) == ({"ps": 7}, 2, 64)
        with pytest.raises(ValueError, match="is for P = 500, not 499"):
            op(x, rows[1:])

    def test_an_empty_call(self):
        op = gather()[0].op(self.data(rows=0))
        assert op(normal(9, 24), integers(0, 9, 0)).shape == (0, 24)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"ub_picked_bytes": 1055}, "ub_picked_bytes = 1,055, which must be 1,056"),
            ({"ub_picked_offset": 178_144}, "2,112 bytes fit the 180,224 of UB"),
            ({"ub_picked_offset": 8}, "a multiple of 32"),
            ({"tile_ps": 0}, "tile_ps = 0"),
            ({"share_ps": 10}, "share_ps = 10, which must be 11"),
            ({"tiling_key": 1}, "tiling_key = 1, which must be 0"),
            ({"tile_qs": 1}, "cannot have tile_qs"),
            ({"tile_ps": "7"}, "tile_ps must be a number"),
        ],
    )
    def test_numbers_that_are_no_plan_are_refused(self, changes, message):
        with pytest.raises((ValueError, TypeError), match=message):
            gather()[0].op(self.data(**changes))


def test_a_library_operator_fits_and_is_near_the_planner():
    job = example_job("scatter_nd", "ascend910b")
    function, draw = job.tiling_function(), log_uniform(Random(1))
    compiled = CompiledFunction(function, job.op.name, *TRAPS)
    cases = [SHAPES["scatter_nd"](draw) for _ in range(20)]
    assert assert_answers_are_valid(function, compiled, cases) > 15
    assert function.plan(compiled(cases[0])[1]).cycles < 1.5 * python_cycles(job, cases[0])


def test_the_example_for_cann(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "_RUN_SECONDS", 0)
    layer = "conv2d --hardware ascend910b --type T=f16"
    assert CliRunner().invoke(app, f"plan {layer} --header conv_tiling.h").exit_code == 0
    source = Path(__file__).parents[3] / "examples" / "cann_tiling.cpp"
    subprocess.run(["c++", "-Wall", "-Werror", *TRAPS, "-I.", source, "-o", "tiling"], check=True)
    Path("tiling.bin").write_bytes(subprocess.check_output(["./tiling", "2", "3", "40", "9", "16"]))
    sizes = "--size N=2 --size C=3 --size O=40 --size H=9 --size W=16"
    result = CliRunner().invoke(app, f"run {layer} --tiling tiling.bin {sizes}")
    assert "error against NumPy" in result.stdout


@pytest.mark.parametrize(
    ("line", "chip", "reason"),
    [
        ("pass", "ascend910b", "gather has no dynamic value"),
        ("dynamic P", "avx2", "plans for avx2 have no tiling function"),
        ("dynamic P; require sqrt(P) > 1", "ascend910b", "it would need sqrt"),
    ],
)
def test_a_header_says_why_it_has_no_function(tmp_path, line, chip, reason):
    (path := tmp_path / "gather.tile").write_text(
        GATHER.replace("dynamic N", line).replace("@ UB", "")
    )
    header = CliRunner().invoke(app, ["plan", str(path), "--hardware", chip, "--header"]).stdout
    assert "gather_tiling = {" in header
    assert f"There is no function: {reason}" in header
