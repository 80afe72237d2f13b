"""Views: tensors that map their subscripts to those of another. They cost nothing at run time."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

from kachel.dsl import limits, syntax
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Range, Tensor, between
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.program import Bound, Buffer, Read, Role
from kachel.ir.types import Type


class View(Tensor, ABC):
    def __init__(self, source: Tensor, picks: Sequence[e.Expr | Range]) -> None:
        super().__init__(source.buffer, source.kind.strength, source.key)
        self.source, self.picks = source, tuple(picks)
        self.depth: int = source.depth + 1 if isinstance(source, View) else 1

    @abstractmethod
    def locate(self) -> tuple[Sequence[e.Expr], Sequence[int]]:
        """The subscripts of `source`, and the axes whose range that does not check."""

    def read(self, where: Where, default: e.Expr | None = None) -> Read:
        subscripts, unchecked = self.locate()
        read, axes = self.source.at(*subscripts).read(where, default), self.all_axes
        own = [
            Bound(self.given[n], axes[n].start, axes[n].stop, (f"a view of {self.label}", n))
            for n in unchecked
        ]
        return read.remake(read.buffer, read.subscripts, default, where, (*own, *read.bounds))

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Self:
        view = super().map(change)
        view.source = self.source.map(change)
        view.picks = tuple(x.map(change) if isinstance(x, Range) else change(x) for x in self.picks)
        return view


class Slice(View):
    """`picks` has a subscript or a range for each axis of the source."""

    @property
    def all_axes(self) -> list[Range]:
        ranges = [pick for pick in self.picks if isinstance(pick, Range)]
        return [Range(e.ZERO, pick.length, is_clamped=True) for pick in ranges]

    def locate(self) -> tuple[Sequence[e.Expr], Sequence[int]]:
        subscripts, unchecked, given = [], [], enumerate(self.given)
        for pick, axis in zip(self.picks, self.source.axes, strict=True):
            if not isinstance(pick, Range):
                subscripts.append(pick)
                continue
            number, position = next(given)
            subscripts.append(pick.at(position))
            if (pick.start, pick.length, pick.step) != (axis.start, axis.count, e.ONE):
                unchecked.append(number)
        return subscripts, unchecked


class Reshape(View):
    """`picks` has the range of each new axis."""

    @property
    def all_axes(self) -> list[Range]:
        return [pick for pick in self.picks if isinstance(pick, Range)]

    def locate(self) -> tuple[Sequence[e.Expr], Sequence[int]]:
        """Axes that match at either end pass through. The rest are linearised and split again."""
        new, old = [axis.count for axis in self.all_axes], list(self.source.shape)
        before = _common_prefix(new, old)
        after = _common_prefix(new[before:][::-1], old[before:][::-1])
        middle = range(before, len(new) - after)
        offset: e.Expr = e.ZERO
        for number in middle:
            offset = offset * new[number] + self.given[number]
        bases = [e.maximum(extent, 1) for extent in old[before : len(old) - after]]
        offsets = (*self.given[:before], *e.digits(offset, bases), *self.given[middle.stop :])
        return [axis.at(n) for axis, n in zip(self.source.axes, offsets, strict=True)], middle


class Part(View):
    """The real or the imaginary parts of a complex argument. `source` is `Buffer.parts`."""

    @property
    def all_axes(self) -> list[Range]:
        return self.source.axes[:-1]

    def locate(self) -> tuple[Sequence[e.Expr], Sequence[int]]:
        return [*self.given, *(pick for pick in self.picks if isinstance(pick, e.Expr))], ()


def _common_prefix(one: Sequence[e.Expr], other: Sequence[e.Expr]) -> int:
    differing = (
        n for n, (a, b) in enumerate(zip(one, other, strict=False)) if not e.same_count(a, b)
    )
    return next(differing, min(len(one), len(other)))


def planes(buffer: Buffer) -> list[Buffer]:
    """What holds a local buffer: a complex one keeps its real and its imaginary parts apart."""
    if not buffer.type.is_complex:
        return [buffer]
    names = [f"{buffer.name}.{word}" for word in ("real", "imag")]
    return [buffer.but(name=name, type=buffer.type.part) for name in names]


def parts(tensor: Tensor) -> list[Tensor]:
    """The real and the imaginary parts of a complex tensor, or a real tensor alone."""
    buffer, strength = tensor.buffer, tensor.kind.strength
    if not buffer.type.is_complex:
        return [tensor]
    if isinstance(tensor, View):
        views = [copy.copy(tensor), copy.copy(tensor)]
        for view, source in zip(views, parts(tensor.source), strict=True):
            view.source, view.buffer, view.kind, view.key = source, source.buffer, source.kind, None
        return list(views)
    if buffer.role is Role.LOCAL:
        return [Tensor(plane, strength).at(*tensor.given) for plane in planes(buffer)]
    return [Part(Tensor(buffer.parts), [e.index(n)]).at(*tensor.given) for n in (0, 1)]


def from_zero(tensor: Tensor) -> Tensor:
    """A tensor, or a view of it, whose subscripts start at 0."""
    is_shifted = any(axis.start is not e.ZERO for axis in tensor.axes)
    return Slice(tensor, tensor.axes) if is_shifted else tensor


def sliced(context: Context, tensor: Tensor, nodes: Sequence[syntax.Syntax], where: Where) -> View:
    """`tensor[nodes]`, where some of those are slices."""
    axes, picks = tensor.axes, list[e.Expr | Range]()
    for node in nodes:
        if not isinstance(node, syntax.Slice):
            picks += context.indices([node])
        elif len(picks) < len(axes):
            picks.append(_range(context, node, axes[len(picks)]))
        else:
            picks.append(e.ZERO)
    if len(picks) > len(axes):
        raise tensor.at(*[e.ZERO] * len(picks)).wrong_rank(where)
    return _limited(Slice(tensor, [*picks, *axes[len(picks) :]]), where)


def _limited(view: View, where: Where) -> View:
    if view.depth > limits.RECURSION_DEPTH:
        message = f"this is a view of a view, more than {limits.RECURSION_DEPTH} deep"
        raise CompileError.at(where, message, "copy one of them to a buffer")
    return view


def _range(context: Context, node: syntax.Slice, axis: Range) -> Range:
    if not (node.start or node.stop or node.step):
        return axis
    step = context.index(node.step) if node.step else e.ONE
    is_up = e.apply("lt", e.ZERO, step)
    start, stop = e.cond(is_up, axis.start, axis.stop - 1), e.cond(is_up, axis.stop, axis.start - 1)
    start = _end(context, node.start, axis) if node.start else start
    stop = _end(context, node.stop, axis) if node.stop else stop
    return between(start, stop, step, node.where)


def _end(context: Context, node: syntax.Syntax, axis: Range) -> e.Expr:
    end = context.index(node)
    if (number := e.known(end) or 0) < 0 <= axis.start.interval[0]:
        note = f"write the length too, as in x[: len(x) - {-number}]"
        raise CompileError.at(node.where, "a negative bound never counts from the end", note)
    return end


def reshape(context: Context, node: syntax.Call) -> View:
    """`reshape(x, H, D)`. As in NumPy, the extents can be a tuple, and one of them can be -1."""
    first, *others = node.arguments
    tensor = context.look_up(first) if isinstance(first, syntax.Name) else context.evaluate(first)
    if not isinstance(tensor, Tensor):
        raise tensor.mismatch("a tensor to reshape", first.where)
    if len(others) == 1 and isinstance(others[0], syntax.Sequence | syntax.Member):
        others = [syntax.Starred(others[0].where, others[0])]
    extents = list(context.indices(others))
    if len(extents) > limits.RANK:
        raise CompileError.at(node.where, f"a tensor has at most {limits.RANK} axes")
    count = e.product(tensor.shape)
    if extents.count(unknown := e.index(-1)) == 1:
        rest = e.product(extent for extent in extents if extent is not unknown)
        extents[extents.index(unknown)] = count // e.maximum(rest, 1)
    tests = [e.within(extent, e.ZERO, e.index(limits.SIZE + 1)) for extent in extents]
    # In floats too, since a product of 64-bit integers can wrap round to the right number.
    if len(extents) > 1 and e.product(extents) is not count:
        tests.append(_is_moderate(extents))
    tests.append(e.apply("eq", e.product(extents), count))
    message = f"the new shape must have as many elements as '{tensor.label}'"
    context.require_shape(e.all_of(tests), message, node.where)
    axes = [Range(e.ZERO, e.maximum(x, 0), is_clamped=True) for x in extents]
    return _limited(Reshape(tensor, axes), node.where)


def _is_moderate(extents: Sequence[e.Expr]) -> e.Expr:
    total: e.Expr = e.const(1, Type.F64)
    for extent in extents:
        total = e.apply("mul", total, e.cast(extent, Type.F64))
    return e.apply("lt", total, e.const(2.0**62, Type.F64))
