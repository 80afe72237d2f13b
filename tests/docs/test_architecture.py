"""The claims of the architecture page that can go stale unnoticed."""

import re
from pathlib import Path

import numpy as np

import kachel

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")


def test_every_path_exists():
    paths = set(re.findall(r"`(\w+/[\w./]*)`", PAGE))
    assert len(paths) > 50
    assert [p for p in paths if not ((ROOT / "kachel" / p).exists() or (ROOT / p).exists())] == []


def test_the_passes_are_those_that_run():
    table = PAGE.partition("| pass | what it does |")[2].partition("\n\n")[0]
    op = kachel.compile("op f(x: f32[N]) -> (y: f32[N]): y[i] = x[i]", hardware="avx2")
    names = [name for name, _ in op.pass_times(np.ones(9, "f4"))]
    assert re.findall(r"^\| `(\S+)`", table, re.MULTILINE) == names
