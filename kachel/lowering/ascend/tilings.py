"""The kernels behind a tiling function: its header, and their schedules for a struct's numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import NoReturn

from kachel.errors import CompileError
from kachel.ir.expr import Param
from kachel.ir.nodes import cached_property
from kachel.ir.scalars import Number
from kachel.ir.variant import Variant
from kachel.lowering.analysis.allocation import Allocation
from kachel.lowering.analysis.extents import WHOLE
from kachel.lowering.analysis.liveness import LiveRange
from kachel.lowering.ascend.open_plan import OpenPlan
from kachel.lowering.ascend.report import loop_plans
from kachel.lowering.ascend.tiling_function import TilingCode
from kachel.lowering.passes import PassManager
from kachel.lowering.target import Scheduled
from kachel.lowering.transforms.refusals import require_fit
from kachel.lowering.transforms.tile_sizes import Solution
from kachel.plan.header import Field, header_of, identifier

Finish = Callable[[Solution], tuple[PassManager, Scheduled]]
"""Carries on with the passes of one kernel, once its sizes are solved."""


class Tilings:
    """Each kernel has a tiling key, its position. The function uses the first that fits."""

    def __init__(
        self,
        variant: Variant,
        kernels: Sequence[tuple[OpenPlan, Finish]],
        example: Mapping[Param, Number],
    ) -> None:
        self.variant, self.kernels = variant, kernels
        self.plans = [plan for plan, _ in kernels]
        self.code = TilingCode(variant, self.plans, example)
        own = ((value, example[param]) for param, value in variant.values)
        self.values = {p: int(x) for p, x in own if isinstance(p, Param) and p.limits}

    @cached_property
    def _own_fields(self) -> list[dict[str, Field]]:
        return [self.code.fields(key, p.start(self.values)) for key, p in enumerate(self.plans)]

    @cached_property
    def fields(self) -> dict[str, Field]:
        """Those of all kernels, as zeros."""
        return {name: x._replace(value=0) for own in self._own_fields for name, x in own.items()}

    def header(self) -> str:
        plans, values = self.plans, self.values
        keys = [k for k in self.code.order if not (test := plans[k].only_if) or test(values)]
        plan = plans[
            key := next((k for k in keys if plans[k].fits(plans[k].start(values))), keys[-1])
        ]
        require_fit(plan.kernel, plan.capacity, plan.start(values), plan.hardware, plan.places)
        if not plan.fits(plan.start(values)):
            problem = f"the tensors do not fit the memory of {plan.hardware.name}"
            raise CompileError.at(self.variant.program.where, problem)
        name, sizes = self.variant.program.name, plan.solve(values)
        given = ", ".join(f"{param.name} = {value}" for param, value in self.values.items())
        remarks = [f"The constant is for {given}. The function, last, is for any such values."]
        own = self.fields | self.code.fields(key, sizes)
        return header_of(name, plan.hardware.name, remarks, own, list(self.code.lines(list(own))))

    def schedule(self, data: Mapping[str, Number]) -> tuple[PassManager, Scheduled]:
        key, solution = self.solution(data)
        return self.kernels[key][1](solution)

    def solution(self, data: Mapping[str, Number]) -> tuple[int, Solution]:
        """The tiling key, and the sizes and offsets in a struct. A wrong one is a `ValueError`."""

        def read(name: str, low: int, high: int, multiple: int = 1) -> int:
            if not low <= (value := int(data[name])) <= high or value % multiple:
                allowed = f"from {low:,} to {high:,}" if low < high else f"{low:,}"
                _refuse(name, value, allowed + f" and a multiple of {multiple}" * (multiple > 1))
            return value

        plan = self.plans[key := read("tiling_key", 0, len(self.plans) - 1)]
        arguments = ((identifier(f"dynamic_{n}"), x) for n, x in self.code.arguments.items())
        sizes = {x: read(n, *x.interval) for n, x in arguments if isinstance(x, Param)}
        names = {field.subject: name for name, field in self._own_fields[key].items()}
        for label, tile in plan.tiles.items():
            ends = (tile.pinned, tile.pinned) if tile.pinned else (tile.align, WHOLE, tile.align)
            sizes[tile.param] = read(names["tile", label], *ends)
        for number, loop in enumerate(plan.loops):
            for position, param in enumerate(plan.grids[loop].params if loop in plan.grids else ()):
                sizes[param] = read(names["cores", number, position], *param.interval)
        sizes = dict(plan.rules.obeyed(list(plan.tiles.values()), sizes))
        offsets = []
        for name, field in self.code.fields(key, sizes).items():
            is_room = name.endswith("_bytes") and data[name] > field.value
            if field.subject == "offset":
                offsets.append((name, int(data[name])))
            elif not is_room and repr(data[name] * 1) != repr(field.value * 1):
                _refuse(name, data[name], f"{field.value:,} to agree with the other fields")
        for shares in loop_plans(plan.loops, plan.cores, sizes):
            if shares.cores.used > shares.available:
                _refuse("used_cores", shares.cores.used, f"at most {shares.available}")
        return key, _placed(plan.solution(sizes), offsets)


def _placed(solution: Solution, offsets: list[tuple[str, int]]) -> Solution:
    """With its buffers at these offsets, each of which comes with the name of its field."""
    placed: dict[LiveRange, Allocation] = {}
    buffers = ((level, each) for level, own in solution.allocations() for each in own)
    for (name, offset), (level, (live, _, size)) in zip(offsets, buffers, strict=True):
        if offset < 0 or offset % level.alignment:
            _refuse(name, offset, f"a multiple of {level.alignment}")
        if offset + size > level.free:
            _refuse(
                name, offset, f"such that {size:,} bytes fit the {level.free:,} of {level.name}"
            )
        for other, old in placed.items():
            is_near = other.buffer.level == level.name and live.overlaps(other)
            if is_near and offset < old.end and old.offset < offset + size:
                _refuse(name, offset, f"clear of {other.buffer.label}, at {old.offset:,}")
        placed[live] = Allocation(live, offset, size)
    capacity = copy(solution.capacity)
    capacity.scratchpads = copy(capacity.scratchpads)
    capacity.scratchpads.place = lambda ranges, _: [placed[live] for live in ranges]
    return replace(solution, capacity=capacity)


def _refuse(name: str, value: Number, wanted: str) -> NoReturn:
    raise ValueError(f"the tiling data has {name} = {value:,}, which must be {wanted}")
