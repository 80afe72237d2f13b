"""The calls that an op can replay, and how one that has been checked joins them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kachel.ir.nodes import deep_recursion
from kachel.runtime.call.caller import Request
from kachel.runtime.call.generalise import Generaliser
from kachel.runtime.call.guards import Guards, UnguardableError
from kachel.runtime.call.record import CallRecord, record_of
from kachel.runtime.jit.builder import WORD
from kachel.runtime.memory import Array
from kachel.runtime.specialise import VariantSpec
from kachel.runtime.tables import MAX_REPLAYS, BoundedTable
from kachel.runtime.variants import MAX_KERNELS, HostKernel


class CallRecords:
    def __init__(self) -> None:
        self.exact = BoundedTable[bytes, CallRecord](MAX_REPLAYS)
        """By fingerprint."""
        self.general = BoundedTable[bytes, tuple[CallRecord, ...]](MAX_KERNELS)
        """By form: one for each variant that has been called in two ways, the newest first."""
        self._calls = BoundedTable[tuple[bytes, VariantSpec], int](MAX_REPLAYS)

    def add(
        self,
        fingerprint: bytes,
        named: Mapping[str, Any],
        request: Request,
        kernel: HostKernel,
        frame: Sequence[int],
        held: Array,
    ) -> None:
        """`named` has the arguments in the order written. A call on a copy is not recorded."""
        if fingerprint in self.exact or (positions := _positions(named, request)) is None:
            return
        length, *words = memoryview(fingerprint).cast("q")
        form, words = fingerprint[: (1 + length) * WORD], words[length:]
        self._calls.add(key := (form, request.spec), calls := self._calls.get(key, 0) + 1)
        # A key holds the addresses of the keywords, so their strings must stay alive with it.
        alive = [held, *named]
        with suppress(UnguardableError):
            shapes = request.call.output_shapes
            record = record_of(kernel, request, positions, Guards(frame), shapes, alive)
            self.exact.add(fingerprint, record)
            if calls == 2:
                with deep_recursion():
                    general = Generaliser(request, named, frame, words)
                    extents = general.output_shapes()
                record = record_of(kernel, request, positions, general.guards, extents, alive)
                self.general.add(form, (record, *self.general.get(form, ()))[:MAX_KERNELS])


def _positions(named: Mapping[str, Any], request: Request) -> dict[int, int] | None:
    """Each array's position among the array arguments. None if the kernel got a copy of one."""
    names = [buffer.name for buffer in request.call.program.inputs]
    used = [*request.inputs, *request.outputs]
    outs = [len(names) + number for number, out in enumerate(request.outs) if out is not None]
    numbers, given = [], []
    for name, value in named.items():
        given += _arrays_in(value)
        if name in names and isinstance(value, np.ndarray):
            numbers.append(names.index(name))
        elif name == "out":
            numbers += outs
    if list(map(id, given)) != [id(used[number]) for number in numbers]:
        return None
    return {number: position for position, number in enumerate(numbers)}


def _arrays_in(value: Any) -> list[Array]:
    if type(value) is tuple:
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []
