"""Runs the examples of the manual: each page from top to bottom, in a folder of its own.

A `python` block is run. A `tile` block is saved under the name of its first op, or that in a first
line `# NAME.tile`, and its ops are run against NumPy. In a `sh` or plain block, each `kachel`
command is run. Anything else, such as a bare signature, belongs in a `text` block.
"""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import kachel
from kachel.cli import app, commands
from kachel.dsl.module import load_module

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:^|&& \S*/)kachel (.*?)(?: > (\S+))?(?: +#.*)?$", re.MULTILINE)
# What the pages speak of as the reader's own files.
FILES = {
    "linear.tile": (ROOT / "benchmarks" / "linear.tile").read_text(encoding="utf-8"),
    "filters.tile": "SOBEL = [-1, 0, 1]\ndef sample(line, at):\n    return line[at]\n",
    "common/maths.tile": "E = exp(1)\n",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KACHEL_CACHE_BYTES")  # Pages repeat each other's ops.
    monkeypatch.setattr(commands, "_RUN_SECONDS", 0)
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    np.save("x.npy", np.ones((4, 8), np.float32))
    threads = kachel.get_num_threads()
    yield
    kachel.set_num_threads(threads)


def run_command(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, f"kachel {shlex.join(words)}\n{result.output}"
    return result.stdout


def run_tile(source):
    named = re.match(r"# (\w+)\.tile$", source, re.MULTILINE)
    named = named or re.search(r"^op (\w+)", source, re.MULTILINE)
    path = Path(f"{named[1] if named else 'example'}.tile")
    path.write_text(source, encoding="utf-8")
    module = load_module(path)
    for name in module.op_names:
        program = module.op(name).program()
        sizes = [f"--size={size.name}=5" for size in program.sizes]
        settings = [f"--set={each.name}=3" for each in program.attributes if not each.default]
        settings += ["--hardware=ascend910b"] * ("@ UB" in source)
        assert "error against NumPy" in run_command("run", f"{path}:{name}", *sizes, *settings)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("folder")
def test_the_examples_run(page):
    text, names = page.read_text(encoding="utf-8"), {}
    blocks = list(BLOCK.finditer(text))
    assert 2 * len(blocks) == text.count("```"), "a block is indented or not closed"
    for block in blocks:
        language, code = block.groups()
        if language == "python":
            if "import torch" in code:
                pytest.importorskip("torch")
            lines_before = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(lines_before + code, page, "exec"), names)
        elif language == "tile":
            run_tile(code)
        elif language in ("sh", ""):
            for line, target in COMMAND.findall(code):
                output = run_command(*shlex.split(line))
                if target:
                    Path(target).write_text(output, encoding="utf-8")
