"""Imports point one way."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import kachel

PACKAGE = Path(kachel.__file__).parent
LAYERS = ["dsl", "dialect", "lowering", "runtime", "ops", "cli"]
MAY_IMPORT = {
    "hardware": {"hardware"},
    **{layer: {"hardware", *LAYERS[: depth + 1]} for depth, layer in enumerate(LAYERS)},
    "authoring": {"dsl", "runtime", "authoring"},
    "torch": {"hardware", *LAYERS[:-1], "torch"},
}


def imports(layer):
    """Every import in a layer, those inside functions too, as a place and the parts of a name."""
    for path in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield f"{path.name}:{node.lineno}", (prefix + alias.name).split(".")


def layer_of(parts):
    """The names of the top package are the runtime's."""
    return parts[1] if parts[1:] and parts[1] in MAY_IMPORT else "runtime"


def parts_imported(layer):
    """For each file and folder directly in a layer, those others that it imports as it loads."""
    graph = defaultdict(set)
    for path in (PACKAGE / layer).rglob("*.py"):
        part = path.relative_to(PACKAGE / layer).parts[0].removesuffix(".py")
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}".split(".") for alias in node.names)
                graph[part] |= {name[2] for name in names if name[:2] == ["kachel", layer]} - {part}
    return graph


def test_every_package_has_its_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(MAY_IMPORT)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    used = {(place, layer_of(parts)) for place, parts in imports(layer) if parts[0] == "kachel"}
    assert [entry for entry in used if entry[1] not in MAY_IMPORT[layer]] == []


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_no_layer_imports_a_peer(layer):
    peers = {"torch", "onnx", "onnxruntime", "numba", "benchmarks"} - {layer}
    assert [place for place, parts in imports(layer) if parts[0] in peers] == []


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_the_parts_of_a_layer_form_no_cycle(layer):
    TopologicalSorter(parts_imported(layer)).prepare()


def test_the_modules_of_the_language_form_no_cycle_even_by_late_imports():
    graph = defaultdict(set)
    for path in (PACKAGE / "dsl").rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                names = {f"{node.module}.{alias.name}" for alias in node.names}
                graph[module.removesuffix(".__init__")] |= {node.module, *names}
    TopologicalSorter(graph).prepare()


def test_the_cost_model_imports_no_pass():
    assert parts_imported("lowering")["cost"] <= {"dots", "estimate", "extents", "private"}


def test_the_views_see_only_a_plan():
    assert parts_imported("lowering")["views"] == {"plan", "origins"}


@pytest.mark.parametrize("layer", ["dsl", "hardware"])
def test_the_lowest_layers_name_no_mlir(layer):
    assert [place for place, parts in imports(layer) if parts[0] == "mlir"] == []


def test_describing_the_host_loads_no_large_library():
    script = "import sys, kachel.hardware; kachel.hardware.host(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=PACKAGE.parent, text=True)
    assert "kachel.hardware" in loaded.split()
    assert {"mlir", "numpy", "lark"}.isdisjoint(loaded.split())
