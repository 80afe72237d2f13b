"""What is planned for Ascend chips. Nothing here is compiled."""

from dataclasses import replace

import numpy as np
import pytest

import kachel
from benchmarks.plans import DRIVING_SDK, gaussian_plan, sparse_grad_plan
from kachel import hardware
from kachel.plan.records import Cores
from tests.language.examples import ATTENTION, CONV1D_STAGED, GATHER_MATMUL, SEGMENT_SUM
from tests.language.harness import compiled
from tests.lowering.ascend.support import CHAIN, CONV, GATHER, LINEAR, assert_sound, empty

ROWS = empty(9, 128), empty(100_000, dtype=np.int32)


def plan_of(source, *inputs, chip="ascend910b", **attributes):
    plan = compiled(source, chip).plan(*inputs, **attributes)
    assert_sound(plan)
    return plan


def buffers(plan):
    return {name: set(level.buffers) for name, level in plan.levels.items() if level.buffers}


def linear(m, k, n, dtype=np.float16, chip="ascend910b"):
    inputs = (empty(*shape, dtype=dtype) for shape in ((m, k), (k, n), (n,)))
    return plan_of(LINEAR, *inputs, chip=chip)


def refusal(source, *inputs, **attributes):
    with pytest.raises(kachel.CompileError) as error:
        plan_of(source, *inputs, **attributes)
    return str(error.value)


def test_a_pinned_buffer_fills_its_scratchpad_and_the_cores_share_evenly():
    plan = plan_of(GATHER, *ROWS).to_dict()
    assert (plan["hardware"], plan["tiles"]) == ("ascend910b", {"ps": 176})
    assert plan["cores"] == {"used": 48, "main": 2084, "tail": 2052}
    assert plan["levels"]["UB"] == {
        "capacity": 196608,
        "reserved": 16384,
        "used": 180224,
        "buffers": {"picked": {"bytes": 180224, "copies": 2}},
    }
    assert plan["workspace_bytes"] == 0
    assert plan["limits"] == {"ps": "the capacity of UB"}
    assert plan["tensors"]["x"]["gathered"] == [0]


@pytest.mark.parametrize("place", ["", " @ UB"])
def test_another_buffer_shrinks_the_tile(place):
    extra = f"twice: f32[ps, C]{place}; twice[p, c] = 2 * picked[p, c]; y[p, c] = twice"
    plan = plan_of(GATHER.replace("y[p, c] = picked", extra), *ROWS)
    assert plan.tiles["ps"] == 117
    assert buffers(plan) == {"UB": {"picked", "twice"}}


def test_a_refusal_lists_the_buffers_and_a_size_that_fits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gather.tile").write_text(GATHER.replace("tiles(P)", "tiles(P, size=256)"))
    with pytest.raises(kachel.CompileError) as error:
        kachel.load("gather.tile", hardware="ascend910b").plan(*ROWS)
    assert str(error.value) == (
        "gather.tile:4:9: the tiles do not fit UB on ascend910b: "
        "262,144 bytes needed, 180,224 free\n"
        "    4 |         picked: f32[ps, C] @ UB * 2\n"
        "      |         ^^^^^^\n"
        "  picked  256 x 128 x f32 x 2 copies = 262,144\n"
        "  ps is pinned to 256 on line 3; the largest size that fits is 176"
    )


def test_a_refusal_has_advice_where_no_one_pin_is_to_blame():
    assert "picked fits with 22,528 in place of 30,000" in refusal(
        GATHER, empty(9, 30_000), ROWS[1]
    )
    source = """
    op f(x: f32[M, N]) -> (y: f32[M, N]):
        parallel ms in tiles(M, size=50000), ns in tiles(N, size=50000):
            t: f32[ms, ns] @ UB
            t[m, n] = x[m, n]
            y[m, n] = t[m, n] for m in ms, n in ns
    """
    wide = np.broadcast_to(np.float32(0), (50_000 * 48, 50_000))
    assert "these sizes fit together: ms=45056, ns=1" in refusal(source, wide)


def test_tensors_must_fit_the_memory():
    small = replace(hardware.load("ascend910b"), memory_capacity=1 << 20)
    assert "do not fit the memory of ascend910b" in refusal(GATHER, *ROWS, chip=small)


@pytest.mark.parametrize(("dtype", "depth"), [(np.float16, 16), (np.float32, 8)])
def test_a_bare_contraction_goes_through_every_scratchpad_of_a_cube(dtype, depth):
    plan = linear(1000, 1003, 1001, dtype)
    both = {"x", "w"}
    on_cube = {"L0A": {"x"}, "L0B": {"w"}, "L0C": {"sum"}, "BT": {"bias"}}
    assert buffers(plan) == {"L1": {*both, "bias"}, **on_cube}
    assert plan.tiles["m"] % 16 == plan.tiles["n"] % 16 == plan.tiles["k_L0A"] % depth == 0
    assert {place.copies for place in plan.layout if place.buffer in both} == {2}
    assert (plan.loops[0].unit, plan.cores.used, plan.workspace_bytes) == ("cube", 24, 0)
    assert plan.flops / plan.predicted.seconds < plan.predicted.peak_flops


def test_a_larger_scratchpad_gets_larger_tiles():
    small, large = (linear(4096, 4096, 4096, chip=chip) for chip in ("ascend910b", "ascend950"))
    assert 0.9 * 131_072 < small.levels["L0C"].used < 0.9 * 262_144 < large.levels["L0C"].used


def test_small_operands_are_padded_to_the_cube():
    shapes = {place.level: place.shape for place in linear(3, 5, 7).layout}
    assert shapes["L0A"] == shapes["L0B"] == shapes["L0C"] == [16, 16]


@pytest.mark.parametrize("case", [(64, 64, 64, np.float64), (1, 64, 64)])
def test_what_the_cube_cannot_take_runs_on_the_vector_cores(case):
    plan = linear(*case)
    assert (plan.loops[0].unit, list(buffers(plan))) == ("vector", ["UB"])


def test_an_epilogue_that_the_cube_cannot_do_goes_through_the_vector_core():
    plan = plan_of(
        LINEAR.replace("max(", "tanh(").replace(", 0)", ")"),
        *map(empty, (64,) * 2, (64,) * 2),
        empty(64),
    )
    assert buffers(plan)["UB"] == {"bias", "y"}


def test_buffers_are_placed_by_their_use():
    plan = plan_of(GATHER_MATMUL, *ROWS, empty(128, 64))
    assert ("picked" in buffers(plan)["L1"], plan.loops[0].unit) == (True, "cube")
    q = empty(2, 512, 64)
    plan = plan_of(ATTENTION, q, q, q, scale=0.1)
    assert buffers(plan)["UB"] >= {"top", "total", "acc", "s"}
    assert (plan.loops[0].unit, "L0C" in buffers(plan)) == ("vector", True)
    assert plan.tiles["qs"] % 16 == plan.tiles["ls"] % 16 == 0


def test_buffers_whose_lifetimes_do_not_meet_share_space():
    plan = plan_of(CHAIN, empty(100_000, 64))
    offsets = {place.buffer: place.offset for place in plan.layout}
    assert offsets["a"] == offsets["d"] != offsets["b"]
    assert plan.tiles == {"ps": 180_224 // (2 * 64 * 4)}


def test_a_buffer_too_large_for_any_tile_is_in_the_workspace():
    plan = plan_of(CHAIN, empty(96, 50_000))
    assert plan.workspace_bytes == 48 * 3 * plan.tiles["ps"] * 200_000 + 48 * 3 * 64 * (
        plan.tiles["ps"] % 2
    )


def test_the_index_tile_of_a_scatter_is_counted():
    plan = plan_of(SEGMENT_SUM, empty(100_000, 96), empty(100_000, dtype=np.int64), segments=9)
    assert buffers(plan)["UB"] >= {"ids", "values"}


class TestTheLoader:
    def plan(self, width, side=3, stride=1, pad=1):
        return plan_of(
            CONV, empty(16, 192, width), empty(32, 16, side, side), stride=stride, pad=pad
        )

    def test_the_feature_map_keeps_its_halo_clipped_to_the_input(self):
        plan = self.plan(16)
        shape = next(p.shape for p in plan.layout if (p.level, p.buffer) == ("L1", "x"))
        assert shape == [16, plan.tiles["i"] + 2, 16]
        assert plan.tiles["i"] > 1
        assert plan.notes == []

    def test_it_takes_several_rows_only_if_their_width_is_a_multiple_of_16(self):
        plan = self.plan(20)
        assert plan.tiles["i"] == 1
        assert "one row at a time" in plan.limits["i"]

    @pytest.mark.parametrize(
        ("options", "reason"), [({"stride": 64}, "stride is 64"), ({"pad": 3}, "padding is 3")]
    )
    def test_a_window_beyond_its_limits_is_spread_out_earlier(self, options, reason):
        (note,) = self.plan(200, **options).notes
        assert reason in note

    def test_such_a_window_is_refused_if_it_is_staged_by_hand(self):
        source = CONV1D_STAGED.replace("j + s - pad", "j + 64 * s - pad")
        inputs = (empty(*shape, dtype=np.float16) for shape in ((16, 258), (16, 16, 3)))
        message = refusal(source, *inputs, pad=0)
        assert "do not fit L0A on ascend910b: a window's dilation is 64" in message


def test_a_type_that_the_cube_lacks_is_refused():
    source = CONV1D_STAGED.replace("a: f16", "a: f64")
    inputs = (empty(*shape, dtype=np.float16) for shape in ((16, 64), (16, 16, 3)))
    assert "the cube takes no f64" in refusal(source, *inputs)


@pytest.mark.parametrize("case", DRIVING_SDK)
def test_the_busiest_core_of_a_sparse_gradient_has_less_than_by_hand(case):
    assert sparse_grad_plan(*case).cores.main == -(-case[0] // 48) < DRIVING_SDK[case]


def test_the_boxes_of_the_gaussian_targets_are_shared_as_by_hand():
    assert gaussian_plan(500).cores == Cores(63, 8, 4)


def test_fewer_cores_run_if_their_own_buffers_would_dwarf_the_arguments():
    source = """
op f(x: f32[N], at: i64[P]) -> (y: f32[P]):
    parallel p in P:
        t: f32[N]
        t[i] = x[i] + p
        y[p] = t[at[p]]
"""
    plan = plan_of(source, empty(1 << 25), empty(100, dtype=np.int64))
    assert plan.workspace_bytes == 4 << 27


@pytest.mark.parametrize(("row", "is_staged"), [("i", True), ("i + 1", False)])
def test_no_core_writes_back_a_box_that_holds_elements_of_another(row, is_staged):
    source = f"""
op sweep(inout u: f32[H, 2 * W], x: f32[H]):
    parallel i in H - 1:
        while u[i, 0] < x[i]:
            u[i, 2 * j] += u[{row}, 2 * j + 1] for j in W
"""
    plan = plan_of(source, empty(100, 2000), empty(100))
    assert ("u" in plan.levels["UB"].buffers) == is_staged
