"""A small test of each pass: a `.tile` file in a `passes` folder, with lines for LLVM's FileCheck.

Its first line is `# PASS: NAME on DESCRIPTION`, then perhaps sizes such as `N=64`.
`bind=NAME` there binds an input.
"""

import re
import subprocess
from pathlib import Path

import pytest

import kachel
from kachel.cli.jobs import Choices, job_for
from kachel.lowering.codegen.llvm import llvm_folder
from tests.language.harness import normal

FILES = sorted(Path(__file__).parent.glob("*/passes/*.tile"))


def header_of(path):
    name, machine, rest = re.match(r"# PASS: (\S+) on (\S+)(.*)", path.read_text()).groups()
    return name, machine, {size: int(n) for size, n in re.findall(r"(\w+)=(\d+)", rest)}


def filecheck(path, dump):
    command = [llvm_folder() / "bin" / "FileCheck", path]
    return subprocess.run(command, input=dump, text=True, capture_output=True, check=False)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parents[1].name}/{path.stem}")
def test_a_pass_makes_its_rewrite(path):
    name, machine, sizes = header_of(path)
    job = job_for(str(path), machine, Choices(sizes, {}, {}, {}), runs=False)
    bound = {label: job.inputs[label] for label in re.findall(r" bind=(\w+)", path.read_text())}
    op, args = job.op.bind(**bound), job.args[: len(job.args) - len(bound)]  # They come last.
    names, dumps = zip(*op.passes(*args, **job.kwargs), strict=True)
    at = names.index(name)
    result = filecheck(path, dumps[at])
    assert result.returncode == 0, result.stderr
    if at and name != "reread":
        assert filecheck(path, dumps[at - 1]).returncode == 1, "the checks hold before the pass"


@pytest.mark.parametrize("machine", ["avx2", "h100", "ascend910b"])
def test_every_pass_has_such_a_test(machine):
    op = kachel.compile("op f(x: f32[N]) -> (y: f32[N]): y[i] = x[i]", hardware=machine)
    assert set(dict(op.pass_times(normal(9)))) <= {header_of(path)[0] for path in FILES}
