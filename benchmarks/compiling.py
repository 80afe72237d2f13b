"""What compiling costs: a first call against `torch.compile`'s, long programs, and many of them.

python -m benchmarks.compiling [many] [long] [first] [models]
"""

from __future__ import annotations

import gc
import itertools
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module

import numpy as np

import kachel
from benchmarks import gallery, models
from benchmarks.case import KACHEL
from benchmarks.peers import pytorch
from examples.gallery import CASES, SOURCE, inputs

_LINKS = {
    "elementwise": "{new}[i, j] = {old}[i, j] * 1.5 + x[i, j]",
    "stencil": "{new}[i, j] = ({old}[i, j - 1] ?? 0) + ({old}[i + 1, j] ?? 0)",
    "matmul": "{new}[i, j] = sum({old}[i, k] * x[k, j] for k in N)",
}


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def first_call(peer: str, name: str) -> float:
    """From the source to the result, in a process that has only imported the package."""
    arrays = inputs(name, CASES[name][1])
    if peer == KACHEL:
        import_module("kachel.runtime")
        return _seconds(lambda: kachel.load(SOURCE, name)(*arrays))
    pytorch()
    gallery.function(peer, name)
    return _seconds(lambda: gallery.contender(peer, name, arrays).call())


def first_model_call(peer: str, name: str) -> float:
    """From `torch.compile` to the result. "Dynamo" traces, and then runs PyTorch's own code."""
    torch = pytorch()
    model, arguments = models.model_and_inputs(name, 1)
    if peer == "Dynamo":
        return _seconds(lambda: torch.compile(model, backend="eager")(*arguments))
    return _seconds(lambda: models.compiled(model, peer, frozen=True)(*arguments))


def _in_fresh_process(
    peer: str, name: str, function: str = "first_call", cache: str | None = None
) -> float:
    """Unless a folder is given, every cache is empty."""
    script = f"import {__spec__.name} as m; print(m.{function}({peer!r}, {name!r}))"
    with tempfile.TemporaryDirectory() as empty:
        folders = dict.fromkeys(
            ("TORCHINDUCTOR_CACHE_DIR", "TMPDIR", "KACHEL_CACHE_DIR"), cache or empty
        )
        settings = {**os.environ, **folders, "KACHEL_CACHE_BYTES": "" if cache else "0"}
        command = [sys.executable, "-c", script]
        return float(subprocess.check_output(command, env=settings, stderr=subprocess.DEVNULL))


def model_starts(names: Sequence[str] = models.TUNED) -> Iterator[str]:
    yield "| first call, s | Dynamo alone | Kachel | Inductor | ratio | Kachel, warm |"
    yield "|---|--:|--:|--:|--:|--:|"
    for name in names:
        start = partial(_in_fresh_process, name=name, function="first_model_call")
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = start(KACHEL, cache=cache), start(KACHEL, cache=cache)
        tracing, theirs = start("Dynamo"), start("Inductor")
        figures = tracing, cold, theirs, theirs / cold, warm
        yield f"| {name} | {' | '.join(f'{figure:.1f}' for figure in figures)} |"


def first_calls() -> Iterator[str]:
    yield "| first call, empty cache | Kachel, s | torch.compile, s | ratio |\n|---|--:|--:|--:|"
    for name in CASES:
        ours, theirs = (_in_fresh_process(peer, name) for peer in (KACHEL, gallery.COMPILED))
        yield f"| {name} | {ours:.2f} | {theirs:.1f} | {theirs / ours:.1f} |"


def _chain(link: str, count: int) -> Callable[[], object]:
    names = ["x", *(f"t{n}" for n in range(count - 1)), "y"]
    lines = [f"{name}: f32[N, N]" for name in names[1:-1]]
    lines += [link.format(old=old, new=new) for old, new in itertools.pairwise(names)]
    source = "\n    ".join(["op chain(x: f32[N, N]) -> (y: f32[N, N]):", *lines])
    return lambda: kachel.compile(source)(np.zeros((256, 256), np.float32))


def long_programs() -> Iterator[str]:
    yield "| chain | 10 statements, s | 100 statements, s | ratio |\n|---|--:|--:|--:|"
    for name, link in _LINKS.items():
        _, short, long = (_seconds(_chain(link, count)) for count in (2, 10, 100))
        yield f"| {name} | {short:.2f} | {long:.2f} | {long / short:.1f} |"


def _peak_megabytes() -> float:
    gc.collect()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def many_programs() -> Iterator[str]:
    yield "| after | peak memory, MB |\n|---|--:|"
    x = np.ones(100, np.float32)
    for count in range(1, 1001):
        op = kachel.compile(f"op add(x: f32[N]) -> (y: f32[N]): y[i] = x[i] + {count}")
        op(x)
        if count in (100, 1000):
            yield f"| {count:,} compilations | {_peak_megabytes():.0f} |"
    for _ in range(10**6):
        op(x)
    yield f"| a million calls more | {_peak_megabytes():.0f} |"


if __name__ == "__main__":
    os.environ["KACHEL_CACHE_BYTES"] = "0"
    parts = {
        "many": many_programs,
        "long": long_programs,
        "first": first_calls,
        "models": model_starts,
    }
    for part in sys.argv[1:] or parts:
        for line in parts[part]():
            print(line, flush=True)
        print()
