"""The code for NEON, run under emulation."""

import numpy as np
import pytest

import kachel
from examples import gallery
from tests.fuzz.other_ways import CAN_EMULATE_ARM, on_emulated_arm
from tests.fuzz.trial import Trial
from tests.language.harness import assert_matches

pytestmark = pytest.mark.skipif(not CAN_EMULATE_ARM, reason="needs gcc for Arm and qemu-user")


@pytest.mark.parametrize("name", ["attention", "gated_gelu", "transpose", "nms", "matmul_i8"])
def test_a_kernel_of_the_gallery(name):
    op = kachel.load(gallery.SOURCE, name, hardware="neon")
    inputs = gallery.inputs(name, gallery.CASES[name][1])
    expected = op.reference(*inputs)
    y = np.zeros_like(expected)
    on_emulated_arm(op, op.__signature__.bind(*inputs).arguments, (y,))
    assert_matches(y, expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_program(seed):
    Trial(seed).run_on_arm()
