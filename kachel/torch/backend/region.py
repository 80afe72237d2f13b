"""Runs the kernels between two of PyTorch's operators, in one call."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary

import sympy
import torch
from torch import Tensor

from kachel.ir.expr import round_up
from kachel.ir.types import Type
from kachel.lowering.analysis.allocation import first_fit, peak_bytes
from kachel.lowering.analysis.liveness import LiveRange
from kachel.lowering.codegen.frame import ALIGNMENT
from kachel.runtime import memory
from kachel.runtime.call.host import new_frame, prepared
from kachel.runtime.jit import threads
from kachel.runtime.steps import Job, Step, Steps, Strided, compiled
from kachel.runtime.tables import BoundedTable
from kachel.runtime.workers import compile_all
from kachel.torch.backend import weights
from kachel.torch.backend.sizes import Evaluator, Size
from kachel.torch.backend.writer import Kernel, Window
from kachel.torch.shapes import DTYPES

_MAX_PLANS = 256
_address, _strides = Tensor.const_data_ptr, Tensor.stride


class Stored(NamedTuple):
    """A tensor of a region. An input has whatever strides it comes with."""

    type: Type
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


class Region(torch.nn.Module):
    """It takes a value for each symbol, then its weights, and then its other inputs."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        symbols: Sequence[sympy.Symbol],
        tensors: Sequence[Stored],
        counts: tuple[int, int, int],
    ) -> None:
        """`counts` has how many of `tensors` are weights, inputs and outputs, in that order."""
        super().__init__()
        self.kernels, self.symbols, self.tensors, self.counts = kernels, symbols, tensors, counts
        self._plans = BoundedTable[Hashable, _Plan](_MAX_PLANS)
        self._watched = BoundedTable[tuple[int, ...], _Watched](_MAX_PLANS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Region, (self.kernels, self.symbols, self.tensors, self.counts)

    def __call__(self, *arguments: Any) -> list[Tensor]:
        first, fixed = len(self.symbols), self.counts[0]
        sizes, given = arguments[:first], arguments[first:]
        watched = self._watch(given[:fixed])
        addresses, copies = [*watched.addresses, *map(_address, given[fixed:])], []
        for number in (*watched.misaligned, *range(fixed, len(given))):
            if addresses[number] % (x := given[number]).itemsize:
                copies.append(x.untyped_storage().clone())
                addresses[number] = copies[-1].data_ptr() + x.storage_offset() * x.itemsize
        key = sizes, watched.is_bound, *map(_strides, given[fixed:])
        threads.follow(torch.get_num_threads())
        if (plan := self._plans.get(key)) is None:
            self._plans.add(key, plan := _Plan(self, sizes, given, watched.is_bound))
        if (packing := plan.packings.get(watched)) is None:
            packing = plan.packings[watched] = plan.pack(given[:fixed], addresses)
        outputs = [allocate() for allocate in plan.allocators]
        plan.run([*addresses, *map(_address, outputs), *packing.addresses])
        return outputs

    def _watch(self, tensors: Sequence[Tensor]) -> _Watched:
        """Instances of a module share a graph, so its weights can differ from call to call."""
        known = self._watched.get(addresses := tuple(map(_address, tensors)))
        if known and known.state == weights.state(list(compress(tensors, known.is_bound))):
            return known
        is_bound = bytes(version is not None for version in weights.versions_of(tensors))
        addresses = tuple(map(_address, tensors))
        misaligned = [n for n, x in enumerate(tensors) if addresses[n] % x.itemsize]
        state = weights.state(list(compress(tensors, is_bound)))
        self._watched.add(addresses, known := _Watched(addresses, is_bound, misaligned, state))
        return known


@dataclass(eq=False)
class _Watched:
    """A region's weights, for as long as none changes."""

    addresses: tuple[int, ...]
    is_bound: bytes
    """Whether a change to each would be noticed."""
    misaligned: Sequence[int]
    state: int | None


class _Plan:
    """A region's kernels and memory, for some sizes and strides."""

    def __init__(
        self, region: Region, sizes: Sequence[int], given: Sequence[Tensor], is_bound: bytes
    ) -> None:
        value = Evaluator(dict(zip(region.symbols, sizes, strict=True))).__getitem__
        tensors = [
            Strided(x.type, tuple(map(value, x.shape)), tuple(map(value, x.strides)))
            for x in region.tensors
        ]
        for number, x in enumerate(given):
            found, traced = (
                (x.dtype, tuple(x.shape)),
                (DTYPES[tensors[number].type], tensors[number].shape),
            )
            if found != traced:
                raise RuntimeError(f"a tensor of {found} was traced as one of {traced}")
            bound = number < len(is_bound) and bool(is_bound[number])
            tensors[number] = tensors[number]._replace(strides=x.stride(), is_bound=bound)
        named = sum(region.counts)
        self.allocators = [
            partial(torch.empty_strided, x.shape, x.strides, dtype=DTYPES[x.type], device="cpu")
            for x in tensors[len(given) : named]
        ]

        @cache
        def array(number: int, window: Window) -> tuple[Strided, int]:
            """With its offset in bytes."""
            x = tensors[number]
            strides = [sum(x.strides[n] * value(far) for n, far in step) for step in window.steps]
            offset = sum(map(math.prod, zip(x.strides, map(value, window.start), strict=True)))
            shape = tuple(map(value, window.shape))
            return x._replace(shape=shape, strides=tuple(strides)), offset * x.type.bytes

        jobs, offsets = [], []
        for kernel in region.kernels:
            arrays, starts = zip(*(array(*each) for each in kernel.arguments), strict=True)
            attributes = tuple((symbol.name, value(symbol)) for symbol in kernel.symbols)
            jobs.append(Job(kernel.source, arrays, attributes))
            offsets.append(starts)
        pairs = zip(region.kernels, jobs, strict=True)
        slow = [job for kernel, job in pairs if kernel.is_slow_to_compile]
        code = compile_all(compiled, [*slow, *jobs])
        scratch, scratch_bytes = _scratch_offsets(region.kernels, tensors, named)
        count = named + sum(code[job][0].prepare is not None for job in jobs)
        held, self.steps = iter(range(named, count)), list[Step]()
        for kernel, job, starts in zip(region.kernels, jobs, offsets, strict=True):
            places = [
                (number, start) if number < named else (count, scratch[number] + start)
                for (number, _), start in zip(kernel.arguments, starts, strict=True)
            ]
            self.steps.append(
                Step(*code[job], places, next(held) if code[job][0].prepare else None)
            )
        self.run = Steps(self.steps, count, scratch_bytes)
        self.packings = WeakValueDictionary[_Watched, weights.Packing]()
        self._no_weights = weights.Version(0)

    def pack(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> weights.Packing:
        """What each kernel makes of its weights alone. Only what is stale is made again."""
        versions, arrays = dict(enumerate(weights.versions_of(tensors))), []
        for kernel, params, places, _ in (step for step in self.steps if step.held is not None):
            at = tuple(addresses[n] + start if versions.get(n) else 0 for n, start in places)
            own = [version for n, _ in places if (version := versions.get(n))] or [self._no_weights]
            store, stamp = own[0].packed, [version.number for version in own]
            if (kernel, at) not in store or store[kernel, at][0] != stamp:
                others = [held for _, held in store.values()]
                store[kernel, at] = stamp, prepared(kernel, new_frame(at, params), others)
            arrays.append(store[kernel, at][1])
        owner = next(filter(None, versions.values()), self._no_weights)
        owner.packings[self] = packing = weights.Packing(arrays, list(map(memory.address, arrays)))
        return packing


def _scratch_offsets(
    kernels: Sequence[Kernel], tensors: Sequence[Strided], first: int
) -> tuple[dict[int, int], int]:
    """Tensors that are never live together share memory. Also the bytes that all need."""
    uses: dict[int, list[int]] = {}
    for step, kernel in enumerate(kernels):
        for number, _ in kernel.arguments:
            if number >= first:
                uses.setdefault(number, []).append(step)
    ranges = [LiveRange(cast("Any", number), steps[0], steps[-1]) for number, steps in uses.items()]
    needs = [round_up(math.prod(tensors[n].shape) * tensors[n].type.bytes, ALIGNMENT) for n in uses]
    placed = first_fit(ranges, needs)
    return {n: each.offset for n, each in zip(uses, placed, strict=True)}, peak_bytes(placed)
