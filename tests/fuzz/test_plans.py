"""Programs with more structure than the random ones, under random plans."""

import random
import re
from pathlib import Path

import pytest

import kachel
from tests.fuzz.plans import THRESHOLDS, random_hardware, with_random_plans
from tests.language import examples
from tests.language.harness import dirty_workspace, fenced, integers, normal

REUSED_SUM = """
op f(x: f32[M, K], w: f32[K, N], v: f32[L]) -> (t: f32[M, N], y: f32[M, N]):
    t[m, n] += x[m, k] * w[k, n] for k in K
    y[m, n] = sum(abs(t[m, n]) * v[l] for l in L)
"""

HALO = """
op f(x: f32[C, W], w: f32[O, C, S]) -> (y: f32[O, W]):
    parallel os in tiles(O), ws in tiles(W):
        for cs in tiles(C):
            line: f32[cs, span(j + s - 1 for j in ws, s in S)]
            line[c, v] = x[c, v] ?? 0
            for js in tiles(ws):
                y[o, j] += sum(line[c, j + s - 1] * w[o, c, s] for c in cs, s in S) \\
                    for o in os, j in js
"""

STRIDED = """
op f(x: f32[C, H, W], w: f32[O, C, R, S]) -> (y: f32[H // 2, O, W // 2]):
    dynamic H
    y[i, o, j] = sum(
        (x[c, 2 * i + r - 1, 2 * j - s + 1] ?? 0) * w[o, c, r, s] for c in C, r in R, s in S
    )
"""

CASES = {
    "reused_sum": (REUSED_SUM, (normal(37, 300), normal(300, 41), normal(90)), {}),
    "halo": (HALO, (normal(19, 70), normal(21, 19, 3)), {}),
    "strided": (STRIDED, (normal(9, 22, 39), normal(19, 9, 3, 3)), {}),
    "gather": (examples.GATHER_MATMUL, (normal(9, 70), integers(0, 9, 101), normal(70, 33)), {}),
    "attention": (
        examples.ATTENTION,
        (normal(2, 37, 18), normal(2, 51, 18), normal(2, 51, 21)),
        {"scale": 0.2},
    ),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", CASES)
def test_every_plan_gives_the_same_result(name, seed):
    source, inputs, attributes = CASES[name]
    chooser = random.Random(f"{name}{seed}")
    machine = with_random_plans(random_hardware(chooser.choice), f"{name}{seed}")
    op = kachel.compile(source, hardware=machine)
    side = chooser.choice(["before", "after"])
    with dirty_workspace():
        op.check(*(fenced(array, side) for array in inputs), **attributes)


def test_the_chooser_reaches_the_planner():
    source, inputs, _ = CASES["gather"]
    machines = (with_random_plans(kachel.hardware.load("avx2"), seed) for seed in range(3))
    plans = [kachel.compile(source, hardware=each).plan(*inputs).statements for each in machines]
    assert len(set(map(str, plans))) > 1


def test_the_fuzzer_knows_every_threshold():
    sources = (path.read_text("utf-8") for path in Path(kachel.__file__).parent.rglob("*.py"))
    asked = {name for text in sources for name in re.findall(r'threshold\(\s*"(\w+)"', text)}
    assert asked == set(THRESHOLDS)
