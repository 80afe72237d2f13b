"""Checks, times and reports the chosen cases."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence

import numpy as np

import kachel
from benchmarks import (
    calls,
    conv,
    deform,
    gallery,
    gradients,
    linear,
    maths,
    memory,
    models,
    pytorch,
    scatter,
    sorting,
    sparse,
    targets,
    transformers,
    untuned,
)
from benchmarks.case import KACHEL, Case, Contender, Setup
from benchmarks.limits import Limits
from benchmarks.report import Result, Table, memory_table, summary
from benchmarks.timing import median_times
from kachel import hardware

FAMILIES = {
    "linear": linear.FAMILY,
    **conv.FAMILIES,
    **deform.FAMILIES,
    "scatter": scatter.FAMILY,
    "targets": targets.FAMILY,
    **sparse.families(),
    **gradients.FAMILIES,
    **transformers.FAMILIES,
    **models.FAMILIES,
    "maths": maths.FAMILY,
    "sorting": sorting.FAMILY,
    "gallery": gallery.FAMILY,
    "untuned": untuned.FAMILY,
    "torch": pytorch.FAMILY,
    "calls": calls.FAMILY,
}

_PEER_SLACK = 10
"""A peer is only checked to be computing the same thing."""


def run(families: Sequence[str], substring: str, threads: int, *, quick: bool) -> int:
    """The exit status: 1 if a case failed or was wrong, but not if it was only slow."""
    chosen = {
        name: cases
        for name in families
        if (cases := [case for case in FAMILIES[name].cases if substring in case.name])
    }
    if not chosen:
        print(f"no case of {', '.join(families)} has {substring!r} in its name", file=sys.stderr)
        return 2
    kachel.set_num_threads(threads)
    limits = Limits(threads)
    peaks = ", ".join(f"{peak / 1e9:.0f} GFLOP/s in {type}" for type, peak in limits.peaks.items())
    print(f"{hardware.host().isa.cpu}, {threads} threads.", end=" ")
    print(f"FMA peak {peaks}; copy {limits.copy_rate / 1e9:.0f} GB/s.")
    failures = [_run_family(name, cases, limits, quick) for name, cases in chosen.items()]
    if limits.disturbed:
        print("\nThe threads did not have the cores to themselves. Do not trust these figures.")
    return int(any(failures))


def _run_family(name: str, cases: Sequence[Case], limits: Limits, quick: bool) -> int:
    family = FAMILIES[name]
    table = Table(cases, [KACHEL, *family.peers])
    print(f"\n## {name}\n\n{family.summary}\n\n{table.header()}", flush=True)
    results: list[Result] = []
    missing: dict[str, str] = {}
    for case in cases:
        try:
            results.append(_measure(case, limits, missing, quick, family.shows_memory))
        except Exception:  # One broken case should not cost the figures of the others.
            traceback.print_exc()
            print(table.failure(case), flush=True)
        else:
            print(table.row(results[-1]), flush=True)
    print(f"\n{summary(results, len(cases))}")
    if any(result.peaks for result in results):
        print(f"\n{memory_table(results, [KACHEL, *family.peers])}")
    for peer, reason in missing.items():
        print(f"{peer} was left out: {reason}.")
    return len(cases) - len(results)


def _measure(
    case: Case, limits: Limits, missing: dict[str, str], quick: bool, weigh: bool
) -> Result:
    setup = case.setup()
    contenders = {KACHEL: setup.contenders[KACHEL]()}
    for name in [name for name in setup.contenders if name != KACHEL]:
        try:
            contenders[name] = setup.contenders[name]()
        except ImportError as error:
            missing[name] = str(error)
    for name, contender in contenders.items():
        if contender.is_right:
            check(name, contender, setup)
    seconds = median_times({name: each.call for name, each in contenders.items()}, quick=quick)
    weighed = contenders if weigh and memory.is_measurable() else {}
    peaks = {
        name: memory.peak_bytes(each.call)
        for name, each in weighed.items()
        if not each.keeps_memory
    }
    if setup.work is None:
        return Result(case, seconds, peaks=peaks)
    return Result(case, seconds, setup.work.flops, *limits.least_seconds(setup.work), peaks)


def check(name: str, contender: Contender, setup: Setup) -> None:
    got, expected = contender.to_numpy(contender.call()), setup.expected
    if got.shape != expected.shape:
        raise AssertionError(f"{name} gave shape {got.shape}, not {expected.shape}")
    wide = np.float64 if expected.itemsize >= 4 else np.float32
    error = np.abs(np.subtract(got, expected, dtype=wide)).max()
    error /= float(np.abs(expected).max())
    if not error <= setup.tolerance * (1 if name == KACHEL else _PEER_SLACK):
        raise AssertionError(f"{name} is wrong by {error:.2g} of the largest output")
