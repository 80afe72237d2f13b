"""Stages one factor of a contraction from global memory, through registers, to shared memory."""

from __future__ import annotations

from collections.abc import Callable

from kachel.hardware import Gpu
from kachel.ir.expr import ZERO, Apply, Expr, Index, ceil_div, index, known, maximum, minimum
from kachel.ir.kernel import REGISTERS, Generic, Load, Schedule, put
from kachel.ir.nodes import substitute
from kachel.ir.program import Buffer, Role
from kachel.lowering.gpu.axes import at_each_point, movements, points_of, values_at
from kachel.lowering.gpu.contractions import BlockContraction, Shape
from kachel.lowering.transforms.simplify import runs_once


class FactorTile:
    """The rows (number 0) or the columns of a tile, and the factor that varies along them.

    Neighbouring threads have neighbouring results, so that a warp writes whole transactions. In
    shared memory those of one thread are neighbours instead, so that it reads several at once.
    """

    def __init__(
        self,
        whole: BlockContraction,
        shape: Shape,
        number: int,
        thread: Expr,
        gpu: Gpu,
        name: Callable[[str], str],
    ) -> None:
        self.factor, self.axes, self.terms = whole.factors[number], whole.sides[number], whole.terms
        value, length = self.factor.value, shape.sides[number]
        label = self.factor.access.buffer.label
        self.tile = Index(name("tile"), points_of(self.axes), index(length))
        self.start, self.line = ZERO if runs_once(self.tile) else self.tile, whole.main.line
        self.thread, self.threads = thread, shape.threads[number]
        self.step = Index(name("step"), index(shape.steps[number]))
        self.result = self.start + self.step * self.threads + self.thread

        in_load = max(1, gpu.widest_load // value.type.bytes)
        self.run = min(in_load, shape.steps[number])
        padded = index(shape.depth), index(length + in_load)  # Padded against bank conflicts.
        self.packed = Buffer(name(f"{label}_packed"), value.type, padded)

        most = max(1, min(in_load, shape.depth, shape.depth * length // gpu.block))
        is_along_terms, self.terms_at_once = self.direction(most)
        each = self.terms_at_once if self.terms_at_once > 1 else min(most, self.run)
        units = shape.depth * length // each
        self.schedule = Schedule((1, ceil_div(units, gpu.block), each))
        extents = tuple(map(index, (min(units, gpu.block), *self.schedule.steps[1:])))
        self.copy_axes = tuple(map(Index, map(name, ("copier", "turn", "member")), extents))
        copier, turn, member = self.copy_axes
        unit = turn * gpu.block + copier
        if self.terms_at_once > 1:
            runs = shape.depth // each
            self.term, self.place = unit % runs * each + member, unit // runs
        elif is_along_terms:
            self.term, self.place = unit % shape.depth, unit // shape.depth * each + member
        else:
            runs = length // each
            self.term, self.place = unit // runs, unit % runs * each + member

        # A conversion would stall on its load, so it waits for the store to shared memory.
        self.raw = value.args[0] if isinstance(value, Apply) and value.op == "cast" else value
        fetched = Buffer(name(f"{label}_next"), self.raw.type, extents, level=REGISTERS)
        self.fetched = Load(fetched, self.copy_axes)

    def direction(self, most: int) -> tuple[bool, int]:
        """Whether the factor is contiguous along the terms, and how many of them one load fetches.

        Only the workspace is known to be aligned for more than one.
        """
        last = self.terms[-1]
        moving = movements(self.factor.value, (*self.axes, *self.terms)) or self.factor.accesses
        access = min(moving, key=lambda each: each.stride(last))
        is_aligned = access.buffer.role is Role.LOCAL and (known(last.stop) or 1) % most == 0
        is_along_terms = access.stride(last) < access.stride(self.axes[-1])
        return is_along_terms, most if is_aligned and access.stride(last) == 1 else 1

    def fetch(self, first: Expr) -> Generic:
        """Prefetch into registers. Indices are clamped, and no result keeps what is repeated."""
        thread, step = self.place // self.run % self.threads, self.place % self.run
        step += self.place // (self.run * self.threads) * self.run
        position = minimum(self.start + step * self.threads + thread, self.tile.stop - 1)
        (*outer, last), at_once = self.terms, self.terms_at_once
        runs = Index(last.name, last.stop // at_once)
        run = minimum((first + self.term) // at_once, points_of((*outer, runs)) - 1)
        values = values_at(maximum(position, 0), self.axes)
        values |= values_at(maximum(run, 0), (*outer, runs))
        values[last] = values.pop(runs) * at_once + self.term % at_once
        return self.copying(self.fetched, substitute(self.raw, values))

    def commit(self) -> Generic:
        """Store the prefetched elements to shared memory."""
        return self.copying(Load(self.packed, (self.term, self.place)), self.fetched)

    def read(self, term: Index) -> Load:
        runs = self.step // self.run * self.threads + self.thread
        return Load(self.packed, (term, runs * self.run + self.step % self.run))

    def copying(self, target: Load, value: Expr) -> Generic:
        copy = at_each_point(self.copy_axes, put(target, value), line=self.line)
        return copy.but(schedule=self.schedule)
