import json
import pickle
import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape

import numpy as np
import pytest

from kachel.plan.origins import origins
from tests.language.harness import compiled
from tests.lowering.ascend.support import GATHER, empty

MARKUP = "</pre></script><img src=x onerror=\"document.title='taken'\"><!-- &amp; */"
SOURCE = f"# {MARKUP}\n{GATHER}"
INPUTS = empty(9, 128), empty(100_000, dtype=np.int32)
STAGES = ("tile", "linalg", "vector", "llvm")

PROBE = """<script>
const find = (selector) => document.querySelector(selector);
const seen = {title: document.title, images: document.images.length, chosen: {}};
seen.comment = find("pre.source span").textContent;
seen.names = [...document.querySelectorAll("code")].map((name) => name.textContent);
seen.filled = find(".block").offsetWidth / find(".map").offsetWidth;
seen.cores = find(".bars").children.length;
seen.overflow = document.documentElement.scrollWidth - innerWidth;
seen.loaded = performance.getEntriesByType("resource").length;
find('pre.source [data-line="7"]').click();
for (const tab of document.querySelectorAll("button")) {
  tab.click();
  const shown = [...document.querySelectorAll(".stages .chosen")].filter((run) => run.offsetHeight);
  seen.chosen[tab.textContent] = shown.map((run) => run.textContent).join("");
}
find('.stages pre:not([hidden]) [data-line="6"]').click();
seen.back = find("pre.source .chosen").textContent;
document.body.textContent = JSON.stringify(seen);
</script>"""


@pytest.fixture(scope="module")
def op():
    return compiled(SOURCE, "ascend910b")


@pytest.fixture(scope="module")
def plan(op):
    return op.plan(*INPUTS)


@pytest.fixture(scope="module")
def marked(plan):
    """No source can have such names, but the views do not count on that."""
    return replace(
        plan,
        op=MARKUP,
        tiles={MARKUP: 176, "größe": 1},
        limits={MARKUP: MARKUP, "größe": ""},
        layout=[replace(plan.layout[0], buffer=MARKUP)],
        tensors={MARKUP: plan.tensors["x"]},
        notes=[MARKUP],
    )


def test_the_table(plan):
    *lines, time = str(plan).splitlines()
    assert lines == [
        "plan for gather on ascend910b",
        "  tiles        ps=176  limited by the capacity of UB",
        "  cores        48 of 48 vector cores, 2,084 iterations each, 2,052 on the last",
        "  UB           180,224 of 180,224 bytes (100%), besides 16,384 reserved",
        "                 picked  176 x 128 x f32  2 copies  180,224  at 0",
        "  workspace    0 bytes",
    ]
    assert "a prediction, not a measurement" in time


def test_a_plan_is_plain_data(plan):
    assert json.loads(json.dumps(plan.to_dict(), allow_nan=False)) == plan.to_dict()
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_a_plan_draws_itself_in_a_notebook(marked):
    formatters = pytest.importorskip("IPython.core.formatters")
    shown, _ = formatters.DisplayFormatter().format(marked)
    assert shown["text/plain"] == str(marked)
    assert "predicted, not measured" in shown["text/html"]
    assert not re.search("<(script|img|html)", shown["text/html"])


@pytest.mark.parametrize("chip", ["avx2", "ascend950"])
@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (70, 300)])
def test_any_plan_can_be_shown(chip, shape):
    source = "op f(x: f32[M, N]) -> (y: f32[M], n: i64):\n    y[m] = sum(x[m, k] for k in N); n = M"
    plan = compiled(source, chip).plan(empty(*shape))
    assert f"on {chip}" in str(plan)
    assert "workspace_bytes" in plan.to_header()
    assert "Roofline" in plan.to_html()


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_the_header_compiles(plan, marked, tmp_path):
    (tmp_path / "gather.h").write_text(plan.to_header())
    (tmp_path / "marked.h").write_text(marked.to_header(), encoding="utf-8")
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "gather.h"
        #include "gather.h"
        #include "marked.h"
        int main(void) {
            const gather_tiling_data t = gather_tiling;
            printf("%d %d %d %d %d", (int)t.used_cores, (int)t.share_ps, (int)t.tail_share,
                   (int)t.tile_ps, (int)(t.ub_picked_bytes * t.ub_picked_copies));
        }
    """)
    subprocess.run(["cc", "-std=c99", "-pedantic", "-Werror", "main.c"], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"], text=True) == "48 2084 2052 176 180224"


@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_knows_its_source_lines(op, stage):
    assert {6, 7} <= set(origins(op.ir(*INPUTS, stage=stage))) <= {0, 2, 5, 6, 7}


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
def test_the_page_in_a_browser(op, marked, tmp_path):
    page = marked.to_html(SOURCE, {stage: op.ir(*INPUTS, stage=stage) for stage in STAGES})
    (path := tmp_path / "plan.html").write_text(page + PROBE, encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}", "--dump-dom", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.decode()
    seen = json.loads(unescape(re.search(r"<body[^>]*>(.*)</body>", dom, re.DOTALL)[1]))
    assert (seen["title"], seen["comment"]) == (f"{MARKUP} on ascend910b", f"1# {MARKUP}\n")
    assert (seen["images"], seen["loaded"], seen["names"].count(MARKUP)) == (0, 0, 3)
    assert seen["filled"] == pytest.approx(180_224 / 196_608, abs=0.01)
    assert (seen["cores"], seen["overflow"] <= 0) == (48, True)
    assert list(seen["chosen"]) == list(STAGES)
    assert all("outs(%y" in seen["chosen"][stage] for stage in ("tile", "linalg"))
    assert all("store" in seen["chosen"][stage] for stage in ("vector", "llvm"))
    assert "picked[p, c] = x[rows[p], c]" in seen["back"]
