"""Plans for scratchpads, run on the host."""

import random
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import kachel
from benchmarks.plans import CHIPS, SMALL, library_job
from kachel import hardware
from kachel.lowering.codegen.arena import Space
from kachel.runtime import memory
from tests.fuzz.trial import Trial
from tests.language.examples import ATTENTION, CONV1D_STAGED, GATHER_MATMUL
from tests.language.harness import compiled, integers, normal
from tests.lowering.ascend.support import CHAIN, CONV, GATHER, LINEAR, assert_sound


@pytest.fixture(autouse=True)
def keep_threads():
    before = kachel.get_num_threads()
    yield
    kachel.set_num_threads(before)


@pytest.mark.parametrize(("turn", "name"), list(enumerate(SMALL)))
def test_a_library_operator_matches_numpy(turn, name):
    """`python -m benchmarks.plans --check` takes each on all chips, in all types and more sizes."""
    job = library_job(name, CHIPS[turn % 3], SMALL[name], turn)
    assert_sound(job.op.plan(*job.args, **job.kwargs))
    assert job.check(list(job.results().values())) < 1e-2


def random_chip(choose):
    chip = hardware.load(choose(CHIPS))
    levels = []
    for level in chip.scratchpads.values():
        capacity = max(512, level.capacity >> choose(range(7))) + choose(range(64))
        levels.append(replace(level, capacity=capacity, reserved=choose([0, 100, capacity // 3])))
    cube = replace(chip.cube, count=choose([1, 3, 24]))
    return replace(chip, cores=choose([1, 2, 7, 48]), cube=cube, levels=tuple(levels))


def random_call(choose):
    m, k, n = (choose([2, 17, 64, 150]) for _ in range(3))
    rows, half = integers(0, 9, 5 * m), np.float16
    return choose(
        [
            (GATHER, (normal(9, k), rows), {}),
            (GATHER_MATMUL, (normal(9, k), rows, normal(k, n)), {}),
            (LINEAR, (normal(m, k), normal(k, n), normal(n)), {}),
            (CHAIN, (normal(m, 8 * k),), {}),
            (CONV, (normal(k, 9, m + 1), normal(n, k, 3, 2)), {"stride": choose([1, 2]), "pad": 1}),
            (ATTENTION, (normal(2, m, k), normal(2, n, k), normal(2, n, 24)), {"scale": 0.1}),
            (CONV1D_STAGED, (normal(k, m + 1, dtype=half), normal(n, k, 3, dtype=half)), {}),
        ]
    )  # fmt: skip


def assert_stays_in_its_arenas(op, inputs, attributes):
    """It matches NumPy, and changes no byte of an arena outside the buffers of the plan."""
    taken = []

    def marked(size, take=memory.workspace):
        workspace = take(size)
        workspace[:size] = 0xFF
        taken.append(workspace)
        return workspace

    kachel.set_num_threads(1)
    with patch.object(memory, "workspace", marked):
        op.check(*inputs, **attributes)
    lowering = op._lower(inputs, attributes)
    arena, workspace = lowering.generated.arena, taken[0]
    assert (workspace[: arena.memory.workspace(1)] != 0xFF).any()
    for level, spots in lowering.scheduled[1].tile_sizes.allocations():
        own = [spot for spot in spots if spot.live_range.buffer.name in arena.addresses]
        space, address = arena.addresses[own[0].live_range.buffer.name]
        start = address - own[0].offset + arena.memory.shared * (space is Space.THREAD)
        is_changed = workspace[start : start + level.capacity] != 0xFF
        for spot in own:
            is_changed[spot.offset : spot.end] = False
        assert is_changed.size == level.capacity
        assert not is_changed.any()


def test_with_random_capacities_a_plan_fits_or_is_refused():
    chooser, verdicts, ran = random.Random(6), [], set()
    for _ in range(36):
        source, inputs, attributes = random_call(chooser.choice)
        op = kachel.compile(source, hardware=random_chip(chooser.choice))
        try:
            assert_sound(op.plan(*inputs, **attributes))
        except kachel.CompileError as refusal:
            verdicts.append(str(refusal))
            continue
        if source not in ran:
            ran.add(source)
            assert_stays_in_its_arenas(op, inputs, attributes)
    assert len(ran) == 7
    assert 0 < len(verdicts) < 20
    assert all("bytes needed" in text and " fit" in text.splitlines()[-1] for text in verdicts)


@pytest.mark.parametrize("seed", range(3))
def test_random_programs(seed):
    trial = Trial(seed)
    trial.hardware, trial.is_erratic = hardware.load("ascend910b"), False
    trial.run()


def test_cores_read_a_buffer_that_is_staged_before_their_loop():
    source = """
    op scale(x: f32[P, C], w: f32[C]) -> (y: f32[P, C]):
        near: f32[C] @ UB
        near[c] = w[c]
        parallel ps in tiles(P):
            t: f32[ps, C] @ UB * 2
            t[p, c] = x[p, c]
            y[p, c] = t[p, c] * near[c] for p in ps
    """
    op, x, w = compiled(source, "ascend910b"), normal(500, 40), normal(40)
    assert op.plan(x, w).cores.used == 46
    kachel.set_num_threads(3)
    np.testing.assert_array_equal(op(x, w), x * w)


def test_integers_are_multiplied_on_the_cube():
    source = """
    op product(x: i8[M, K], w: i8[K, N]) -> (y: i32[M, N]):
        y[m, n] = sum(x[m, k] * w[k, n] for k in K)
    """
    op = compiled(source, "ascend950")
    x, w = integers(-128, 128, 33, 70, dtype=np.int8), integers(-128, 128, 70, 19, dtype=np.int8)
    assert op.plan(x, w).tiles["k_L0A"] % 32 == 0
    np.testing.assert_array_equal(op(x, w), np.int32(x) @ np.int32(w))


def test_a_bad_index_is_still_named():
    with pytest.raises(IndexError, match=r"index 9 is out of range\(0, 9\) on axis 0 of x"):
        compiled(GATHER, "ascend910b")(normal(9, 4), np.int32([1, 2, 9, 10]))


def test_a_gather_takes_its_subscript_from_the_staged_result_of_its_neighbour():
    source = """
op f(x: f32[N], order: i32[P]) -> (at: i64[P], y: f32[P]):
    at[p] = order[p]
    y[p] = x[at[p]]
"""
    x, order = np.arange(6, dtype="f4"), np.int32([4, 1, 5])
    at, y = np.zeros(3, "i8"), np.zeros(3, "f4")
    compiled(source, "ascend910b")(x, order, out=(at, y))
    assert y.tolist() == at.tolist() == [4, 1, 5]
