"""Imports point one way. Those inside functions and under `TYPE_CHECKING` count too."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import kachel

PACKAGE = Path(kachel.__file__).parent
LAYERS = [
    *("errors", "files", "hardware", "ir", "dsl", "dialect", "plan", "lowering", "runtime", "ops"),
    *("build", "std", "torch", "authoring", "cli", "__main__"),
]
"""Each may import only those before it."""
TARGETS = {path.parent.name for path in PACKAGE.glob("lowering/*/target.py")}
FILES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (tuple((prefix + alias.name).split(".")) for alias in node.names)


def module_of(name):
    """The file that defines a dotted name of the package."""
    candidates = name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__")
    return next(each for each in candidates if each in FILES)


IMPORTS = {module: set(imported_by(path)) for module, path in FILES.items()}
EDGES = {
    (module, module_of(name[1:]))
    for module, names in IMPORTS.items()
    for name in names
    if name[0] == "kachel"
}


def loaded_by(script):
    command = [sys.executable, "-c", f"import sys\n{script}\nprint(*sys.modules)"]
    return set(subprocess.check_output(command, cwd=PACKAGE.parent, text=True).split())


def test_a_layer_imports_only_those_below_it():
    rank = {layer: at for at, layer in enumerate(LAYERS)} | {"__init__": LAYERS.index("ops") - 0.5}
    assert [(a, b) for a, b in EDGES if rank[a[0]] < rank[b[0]]] == []


def test_the_files_and_folders_of_each_folder_form_no_cycle():
    graph = defaultdict(set)
    for user, used in EDGES - {(module, module) for module in FILES}:
        depth = next(at for at, (a, b) in enumerate(zip(user, used, strict=False), 1) if a != b)
        graph[user[:depth]].add(used[:depth])
    TopologicalSorter(graph).prepare()


def test_in_the_lowering_only_a_target_imports_its_folder():
    within = [(a, b) for a, b in EDGES if a[0] == b[0] == "lowering"]
    assert [(a, b) for a, b in within if b[1] in TARGETS and a[1] != b[1]] == []


def test_analyses_import_no_pass():
    used = {b[1] for a, b in EDGES if a[:2] == ("lowering", "analysis") and b[0] == "lowering"}
    assert used == {"analysis"}


def test_no_layer_imports_a_peer():
    peers = {"torch", "onnx", "onnxruntime", "numba", "benchmarks"}
    assert [m for m, names in IMPORTS.items() if {n[0] for n in names} & peers - {m[0]}] == []


def test_the_lowest_layers_name_no_mlir():
    users = {module[0] for module, names in IMPORTS.items() for n in names if n[0] == "mlir"}
    assert users <= {"dialect", "lowering", "runtime"}


def test_describing_the_host_loads_no_large_library():
    loaded = loaded_by("import kachel.hardware; kachel.hardware.host()")
    assert "kachel.hardware" in loaded
    assert {"mlir", "numpy", "lark"}.isdisjoint(loaded)


@pytest.mark.parametrize(
    ("description", "target"), [("avx2", "cpu"), ("h100", "gpu"), ("ascend910b", "ascend")]
)
def test_only_the_target_in_use_is_imported(description, target):
    loaded = loaded_by(f"""
import numpy, kachel
op = kachel.compile("op f(x: f32[N]) -> (y: f32[N]): y[i] = x[i]", hardware="{description}")
op.ir(numpy.ones(9, "f4"), stage="llvm")""")
    assert {name for name in TARGETS if f"kachel.lowering.{name}" in loaded} == {target}
