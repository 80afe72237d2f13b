"""The rules of the cube and its loader, for plans that are automatic or pinned."""

import re
from dataclasses import replace

import numpy as np
import pytest

import kachel
from examples.staged_conv import SOURCE, TILINGS
from kachel import hardware
from kachel.lowering.ascend.shaper import Shaper
from kachel.ops import convolution
from tests.fuzz.convolutions import trial
from tests.language.examples import CONV1D_STAGED
from tests.language.harness import compiled, normal
from tests.lowering.ascend.support import CONV, empty

STAGED = SOURCE.read_text()
FREE = re.sub(r", size=l\d\[\d\]", "", STAGED)
THREE_CHANNELS = TILINGS[1]._replace(x=(2, 3, 16, 16), w=(40, 3, 3, 3))
CHIP = hardware.load("ascend910b")


def layer_plan(x, w, chip=CHIP, **window):
    arrays = (empty(*shape, dtype=np.float16) for shape in (x, w, w[:1]))
    usual = {"stride": 1, "padding": 0, "dilation": 1}
    op, args, kwargs = convolution.invocation(*arrays, **usual | window, hardware=chip)
    return op.plan(*args, **kwargs)


def refusal(source, arguments):
    with pytest.raises(kachel.CompileError) as error:
        compiled(source, "ascend910b").plan(**arguments)
    return str(error.value)


def test_random_convolutions_keep_the_rules():
    """Each chip with each type. `python -m tests.fuzz.convolutions` tries more."""
    assert [trial(seed) for seed in range(15)].count("loader") > 7


def test_three_channels_take_the_room_of_a_block():
    plan = layer_plan((1, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3)
    assert (plan.tiles["i"], plan.levels["L1"].used) == (4, 2 * 193_664)


def test_the_rules_are_those_of_the_description():
    loader = replace(CHIP.cube.loader, one_image=False)
    cube = replace(CHIP.cube, blocked=False, stages_bias=False, loader=loader)
    plan = layer_plan((480, 3, 4, 16), (16, 3, 3, 3), replace(CHIP, cube=cube), padding=1)
    images = plan.tiles["n"]
    assert images > 1
    rows = min(plan.tiles["i"] + 2, 4)
    assert plan.levels["L1"].used == 2 * 2 * 3 * (images * rows * 16 + 16 * 9)


@pytest.mark.parametrize(("side", "copies", "notes"), [(25, 1, 0), (33, 2, 1)])
def test_large_windows_give_up_double_buffers_and_then_the_loader(side, copies, notes):
    plan = layer_plan((1, 16, 64, 64), (16, 16, side, side))
    assert (plan.levels["L1"].buffers["w"].copies, len(plan.notes)) == (copies, notes)


def test_a_dynamic_width_is_not_taken_for_its_limit():
    source = CONV.replace("    OH, OW =", "    dynamic W in range(1, 33)\n    OH, OW =")
    plan = compiled(source, "ascend910b").plan(
        empty(16, 480, 20), empty(32, 16, 3, 3), stride=1, pad=1
    )
    assert plan.tiles["i"] == 1


def test_pinned_buffers_are_padded_to_blocks():
    plan = compiled(STAGED, "ascend910b").plan(**THREE_CHANNELS.arguments())
    assert plan.levels["L1"].used == 2 * 16 * (5 * 16 + 48 * 9)


def test_a_plan_without_the_padding_gives_a_wrong_result_on_the_host(monkeypatch):
    arguments = THREE_CHANNELS.arguments()
    assert compiled(STAGED, "ascend910b").check(**arguments) < 1e-2
    monkeypatch.setattr(Shaper, "pad", lambda *_: None)
    with pytest.raises(AssertionError):
        kachel.compile(STAGED, hardware="ascend910b").check(**arguments)


@pytest.mark.parametrize(
    ("changes", "problem", "size"),
    [
        ({"l1": (3, 16, 24, 16, 64)}, "L1 on ascend910b: 24 is no multiple of 16", 16),
        ({"l1": (3, 16, 32, 8, 64)}, "L1 on ascend910b: 8 is no multiple of 16", 16),
        ({"l1": (3, 16, 16, 16, 24)}, "L1 on ascend910b: 24 is no multiple of 16", 16),
        ({"l0": (3, 16, 64, 64)}, "64 does not divide 144, the channels times the taps", 48),
    ],
)
def test_a_pinned_tile_that_breaks_a_rule_is_refused(changes, problem, size):
    tiling = TILINGS[1]._replace(x=(2, 64, 16, 16), w=(64, 64, 3, 3), **changes)
    message = refusal(STAGED, tiling.arguments())
    assert problem in message
    assert message.endswith(f"the nearest size that fits is {size}")


def test_free_tiles_of_a_pinned_plan_keep_the_rules():
    tiling = TILINGS[2]._replace(dtype="f2", x=(1, 200, 12, 50), w=(70, 200, 5, 5))
    tiles = compiled(FREE, "ascend910b").plan(**tiling.arguments()).tiles
    assert tiles["channels"] % 16 == tiles["cs"] % 16 == tiles["outs"] % 16 == 0
    assert tiles["channels"] * 25 % tiles["ks"] == tiles["cs"] * 25 % tiles["ks"] == 0


ROWS = """
op f(x: f16[N, C, W], w: f16[O, C, S], bias: f16[O]) -> (y: f16[N, O, W - S + 1]):
    parallel ns in tiles(N, size=1), ws in tiles(W - S + 1, size=16):
        acc: f32[ns, ws, O] @ L0C
        for ss in tiles(S):
            fmap: f16[ns, C, span(j + s for j in ws, s in ss)] @ L1
            fmap[n, c, v] = x[n, c, v]
            for s in ss:
                a: f16[ns, ws, C] @ L0A
                b: f16[C, O] @ L0B
                a[n, j, c] = fmap[n, c, j + s]
                b[c, o] = w[o, c, s]
                acc[n, j, o] += sum(a[n, j, c] * b[c, o] for c in C)
        y[n, o, j] = acc[n, j, o] + bias[o] for n in ns, j in ws
"""
ARRAYS = {"x": normal(4, 16, 38), "w": normal(40, 16, 7), "bias": normal(40)}
ARRAYS = {name: array.astype(np.float16) for name, array in ARRAYS.items()}


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("N, size=1", "N, size=2", "the loader takes one image at a time"),
        ("tiles(S)", "tiles(S, size=4)", "the loader takes whole windows"),
    ],
)
def test_a_pinned_tile_has_one_image_and_whole_windows(old, new, problem):
    assert f"do not fit L1 on ascend910b: {problem}" in refusal(ROWS.replace(old, new), ARRAYS)


OWN_BIAS = "near: f32[O] @ BT; near[o] = bias[o]; y[n, o, j] = acc[n, j, o] + near[o]"


@pytest.mark.parametrize("last", ["y[n, o, j] = acc[n, j, o] + bias[o]", OWN_BIAS])
def test_the_bias_of_a_pinned_plan_takes_room_in_l1(last):
    source = ROWS.replace("y[n, o, j] = acc[n, j, o] + bias[o]", last)
    plan = compiled(source, "ascend910b").plan(**ARRAYS)
    assert (plan.tiles["ss"], plan.levels["L1"].used) == (7, 16 * 22 * 2 + 2 * 48 * 2)


def test_a_pinned_plan_with_one_tap_in_each_step_still_fits():
    inputs = (empty(*shape, dtype=np.float16) for shape in ((3, 64), (16, 3, 3)))
    plan = compiled(CONV1D_STAGED, "ascend910b").plan(*inputs)
    assert next(place.shape for place in plan.layout if place.buffer == "fmap") == [16, 18]
