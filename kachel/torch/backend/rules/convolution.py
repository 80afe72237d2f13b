"""Operators that slide a window: convolution and pooling, with their gradients."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ir.expr import ceil_div
from kachel.ir.types import Type
from kachel.ops.arguments import three_axes
from kachel.ops.convolution.algorithms import estimated_cell
from kachel.ops.convolution.shapes import describe_layer
from kachel.torch.backend.rules.pointwise import cast, pointwise
from kachel.torch.backend.rules.table import per_axis, require, rule
from kachel.torch.backend.rules.views import flipped, permuted, reshaped
from kachel.torch.backend.sizes import Index, Size, divided, flattened, product, quotient, spelt
from kachel.torch.backend.values import At, Kind, Spec, Value, rounded, wide
from kachel.torch.backend.writer import Writer, element

_TYPICAL_BATCH = 8
"""What a dynamic batch is taken to be, in choosing an algorithm."""


class Sliding(NamedTuple):
    """Each has an entry for each spatial axis."""

    taps: Sequence[Size]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @staticmethod
    def of(axes: int, *options: Any) -> Sliding:
        sliding = Sliding(*(per_axis(option, axes) for option in options))
        require(
            all(type(n) is int for each in sliding[1:] for n in each), "a dynamic stride or pad"
        )
        return sliding

    def inputs(self, outputs: At, taps: At) -> list[Index]:
        axes = zip(outputs, taps, *self[1:], strict=True)
        return [output * step + tap * gap + -pad for output, tap, step, pad, gap in axes]

    def read(self, writer: Writer, x: Value, at: At, taps: At) -> str:
        """Windows that are apart become axes of their own. `at` ends with an output's place."""
        source = [*at[: -len(taps)], *self.inputs(at[-len(taps) :], taps)]
        if any(self.padding):
            return _padded(writer, x, source)
        are_apart = all(map(operator.le, self.taps, self.stride))
        return writer.read(x, source) if are_apart else element(writer.tensor(x), source)

    def outputs(self, inputs: At, taps: At) -> tuple[list[Index], str]:
        """The inverse of `inputs`, and a filter for the taps that have one."""
        axes = zip(inputs, taps, self.padding, self.dilation, strict=True)
        scaled = [
            (i + pad + tap * -gap, n)
            for (i, tap, pad, gap), n in zip(axes, self.stride, strict=True)
        ]
        tests = " and ".join(f"({index}) % {step} == 0" for index, step in scaled if step > 1)
        outputs = [i if step == 1 else Index.opaque(f"({i}) // {step}", i) for i, step in scaled]
        return outputs, tests and f" if {tests}"


def _padded(writer: Writer, x: Value, at: At, fill: str = "0") -> str:
    return f"({element(writer.tensor(x), at)} ?? {fill})"


def _layer(
    out: Spec, operands: Sequence[Value], formula: Callable[[Writer, At], str], axes: int
) -> Value:
    """Its channels, which come before the spatial axes, go innermost."""

    def channels_last(writer: Writer, at: At) -> str:
        channel = len(at) - axes - 1
        writer.prefers([*at[:channel], *at[channel + 1 :], at[channel]])
        return formula(writer, at)

    return Value(*out, Kind.LAYER, in_memory=operands, formula=channels_last)


def _grouped(channel: Index, channels: Size, groups: int) -> tuple[Index, Index]:
    return (Index(), channel) if groups == 1 else divided(channel, quotient(channels, groups))


def _direct(out: Spec, x: Value, w: Value, sliding: Sliding, groups: int) -> Value:
    def formula(writer: Writer, at: At) -> str:
        item, output, *place = at
        group, _ = _grouped(output, out.shape[1], groups)

        def term(inner: At) -> str:
            channel, *taps = inner
            pixel = sliding.read(writer, x, [item, group * w.shape[1] + channel, *place], taps)
            return f"{pixel} * {writer.read(w, [output, *inner])}"

        return f"sum({writer.over(w.shape[1:], term, formula)})"

    return _layer(out, [x, w], formula, x.rank - 2)


def _cell(
    y: Sequence[Size], w: Spec, sliding: Sliding, groups: int, *, prepared: bool
) -> Shape | None:
    """For Winograd's method on a layer with a result of this shape. None if the sum is quicker."""
    if w.type is not Type.F32 or not all(type(n) is int for n in y[1:]):
        return None
    weight = np.broadcast_to(np.float32(0), w.shape)
    layer = describe_layer(weight, None, *sliding[1:], groups, algorithm="auto")
    batch = y[0] if type(y[0]) is int else _TYPICAL_BATCH
    return estimated_cell(layer, batch, tuple(y[2:]), prepared=prepared)


def _winograd(out: Spec, x: Value, w: Value, sliding: Sliding, groups: int) -> Value | None:
    cell = _cell(out.shape, Spec(w.shape, w.type), sliding, groups, prepared=w.is_constant)
    if not cell:
        return None

    def six_axes(shape: Sequence[Size]) -> tuple[Size, ...]:
        return shape[0], groups, shape[1] // groups, *three_axes(tuple(shape[2:]))

    filters = groups, w.shape[0] // groups, w.shape[1], *three_axes(w.shape[2:])
    operands = reshaped(x, six_axes(x.shape)), reshaped(w, filters)
    stride, dilation = three_axes(tuple(sliding.stride)), three_axes(tuple(sliding.dilation))
    pads = three_axes(tuple(sliding.padding), 0)

    def statements(writer: Writer, y: str) -> None:
        name = writer.uses("winograd_conv", "kachel.ops.convolution.winograd")
        writer.line(
            f"{y} = {name}({', '.join(map(writer.tensor, operands))}, {stride=}, {dilation=}, "
            f"before={pads}, after={pads}, relu=False, {cell=})"
        )

    y = Value(six_axes(out.shape), x.type, Kind.LAYER, in_memory=operands, statements=statements)
    y.order = 0, 3, 4, 5, 1, 2
    return reshaped(y, out.shape)


def _convolved(out: Spec, x: Value, w: Value, sliding: Sliding, groups: int) -> Value:
    return _winograd(out, x, w, sliding, groups) or _direct(out, x, w, sliding, groups)


def _transposed(out: Spec, x: Value, w: Value, sliding: Sliding, groups: int) -> Value:
    """With no stride it is a convolution with the weight flipped."""
    channels, outputs = quotient(w.shape[0], groups), w.shape[1]
    by_group = reshaped(w, (groups, channels, *w.shape[1:]))
    axes = zip(sliding.taps, sliding.dilation, sliding.padding, strict=True)
    pads = [(taps - 1) * gap - pad for taps, gap, pad in axes]
    grown = [
        n + 2 * pad - (taps - 1) * gap
        for n, pad, taps, gap in zip(x.shape[2:], pads, sliding.taps, sliding.dilation, strict=True)
    ]
    if max(sliding.stride) == 1 and min(pads) >= 0 and grown == list(out.shape[2:]):
        swapped = permuted(by_group, [0, 2, 1, *range(3, by_group.rank)])
        filters = reshaped(swapped, (groups * outputs, channels, *sliding.taps))
        filters = flipped(None, filters, [n for n in range(2, w.rank) if w.shape[n] > 1])
        return _convolved(out, x, filters, sliding._replace(padding=pads), groups)

    def formula(writer: Writer, at: At) -> str:
        item, output, *place = at
        group, output = _grouped(output, out.shape[1], groups)
        filters: list[str] = []

        def term(inner: At) -> str:
            channel, (source, filter) = (
                group * channels + inner[0],
                sliding.outputs(place, inner[1:]),
            )
            filters.append(filter)
            weight = writer.read(w, [channel, output, *inner[1:]])
            return f"{_padded(writer, x, [item, channel, *source])} * {weight}"

        return f"sum({writer.over([channels, *sliding.taps], term, formula)}{filters[0]})"

    return _layer(out, [x, w], formula, x.rank - 2)


def _weight_gradient(out: Spec, x: Value, grad: Value, sliding: Sliding, groups: int) -> Value:
    is_plain = (groups, x.rank, *sliding.stride, *sliding.dilation) == (1, 4, 1, 1, 1, 1)
    cell = is_plain and _cell(grad.shape, Spec(out.shape, x.type), sliding, 1, prepared=True)

    def statements(writer: Writer, y: str) -> None:
        name = writer.uses("winograd_weight_grad", "kachel.ops.convolution.winograd_gradient")
        options = f"taps={tuple(sliding.taps)}, before={tuple(sliding.padding)}, {cell=}"
        writer.line(f"{y} = {name}({writer.tensor(x)}, {writer.tensor(grad)}, {options})")

    if cell:
        return Value(*out, Kind.LAYER, in_memory=[x, grad], statements=statements)

    def formula(writer: Writer, at: At) -> str:
        output, channel, *taps = at
        group, _ = _grouped(output, out.shape[0], groups)

        def term(inner: At) -> str:
            item, *place = inner
            pixel = sliding.read(writer, x, [item, group * out.shape[1] + channel, *place], taps)
            return f"{pixel} * {writer.read(grad, [item, output, *place])}"

        return f"sum({writer.over([grad.shape[0], *grad.shape[2:]], term, formula)})"

    return _layer(out, [x, grad], formula, x.rank - 2)


def _sliding(x: Value, w: Value, *options: Any) -> Sliding:
    require(x.type is w.type and x.type.is_float, "a convolution of integers or of mixed types")
    require(x.rank == w.rank and all(type(n) is int for n in w.shape), "a dynamic weight")
    return Sliding.of(x.rank - 2, w.shape[2:], *options)


def _widened(out: Spec) -> Spec:
    return Spec(out.shape, wide(out.type))


@rule("convolution")
def _convolution(out: Spec, x: Value, w: Value, bias: Value | None, *options: Any) -> Value:
    stride, padding, dilation, is_transposed, _, groups = options
    sliding = _sliding(x, w, stride, padding, dilation)
    y = (_transposed if is_transposed else _convolved)(_widened(out), x, w, sliding, groups)
    if bias is None:
        return y if y.type is out.type else cast(y, out.type)
    bias = reshaped(bias, (*bias.shape, *[1] * (x.rank - 2)))
    return pointwise(out, rounded("({0} + {1})", out.type), y, bias, types=[y.type] * 2)


@rule("convolution_backward")
def _gradients(_: Any, grad: Value, x: Value, w: Value, *options: Any) -> list[Value | None]:
    """That of the bias is decomposed into a sum."""
    _, stride, padding, dilation, is_transposed, _, groups, _ = options
    sliding, type = _sliding(x, w, stride, padding, dilation), wide(x.type)
    inverse = _convolved if is_transposed else _transposed
    of_x = inverse(Spec(x.shape, type), grad, w, sliding, groups)
    pair = (grad, x) if is_transposed else (x, grad)
    of_w = _weight_gradient(Spec(w.shape, type), *pair, sliding, groups)
    return [*(y if type is x.type else cast(y, x.type) for y in (of_x, of_w)), None]


def _max_pool(axes: int, outs: list[Spec], x: Value, *options: Any) -> list[Value]:
    """The place is the first that has the maximum, or the last NaN, whose place is negated."""
    taps, stride, padding, dilation, _ = options
    require(x.type.is_float, "a pool of integers")
    sliding = Sliding.of(axes, taps, stride or taps, padding, dilation)

    def over_window(writer: Writer, at: At, term: Callable[[At], str]) -> str:
        def body(taps: At) -> str:
            return term([*at[:-axes], *sliding.inputs(at[-axes:], taps)])

        return writer.over(sliding.taps, body, None)

    def largest(writer: Writer, at: At) -> str:
        return f"max({over_window(writer, at, lambda source: _padded(writer, x, source, '-inf'))})"

    def place(writer: Writer, at: At) -> str:
        def term(source: At) -> str:
            position, pixel = flattened(source[-axes:], x.shape[-axes:]), _padded(writer, x, source)
            sides = zip(source[-axes:], x.shape[-axes:], strict=True)
            inside = " and ".join(f"0 <= {index} < {spelt(extent)}" for index, extent in sides)
            other = spelt(product(x.shape[-axes:]))
            test = f"{inside} and {pixel} == {writer.read(top, at)}"
            return f"(-({position}) if isnan({pixel}) else {position} if {test} else {other})"

        return f"i64(abs(min({over_window(writer, at, term)})))"

    top = _layer(outs[0], [x], largest, axes)
    return [top, _layer(Spec(top.shape, Type.I64), [x, top], place, axes)]


def _spread(
    out: Spec, sliding: Sliding, operands: Sequence[Value], term: Callable[[Writer, At, At], str]
) -> Value:
    """A pool's gradient: the sum of a term for each window that may hold an element."""
    axes = len(sliding.taps)
    spans = zip(sliding.taps, sliding.dilation, sliding.stride, strict=True)
    counts = [ceil_div((taps - 1) * gap + 1, step) for taps, gap, step in spans]

    def formula(writer: Writer, at: At) -> str:
        def body(back: At) -> str:
            shifted = zip(at[-axes:], sliding.padding, sliding.stride, back, strict=True)
            windows = [divided(index + pad, step)[0] + n * -1 for index, pad, step, n in shifted]
            return term(writer, at, [*at[:-axes], *windows])

        return rounded(f"sum({writer.over(counts, body, None)})", out.type)

    return _layer(out, operands, formula, axes)


def _max_pool_gradient(axes: int, out: Spec, grad: Value, _: Value, *options: Any) -> Value:
    taps, stride, padding, dilation, _, places = options

    def term(writer: Writer, at: At, window: At) -> str:
        test = (
            f"{_padded(writer, places, window, '-1')} == {flattened(at[-axes:], out.shape[-axes:])}"
        )
        return f"({_padded(writer, grad, window)} if {test} else 0)"

    sliding = Sliding.of(axes, taps, stride or taps, padding, dilation)
    return _spread(out, sliding, [grad, places], term)


def _divisor(sliding: Sliding, shape: Sequence[Size], window: At, *options: Any) -> str:
    """How many elements a window averages."""
    ceil_mode, counts_padding, override = options
    if override or not (ceil_mode or (any(sliding.padding) and not counts_padding)):
        return spelt(override or product(sliding.taps))
    axes, lengths = len(sliding.taps), []
    starts = sliding.inputs(window[-axes:], [Index()] * axes)
    for start, taps, pad, extent in zip(starts, *sliding[:3:2], shape[-axes:], strict=True):
        low, high = (-pad, extent + pad) if counts_padding else (0, extent)
        lengths.append(f"max(min({start + taps}, {spelt(high)}) - max({start}, {low}), 1)")
    return f"({' * '.join(lengths)})"


def _average_pool(axes: int, out: Spec, x: Value, *options: Any) -> Value:
    taps, stride, padding, *others = options
    require(x.type.is_float, "a pool of integers")
    sliding = Sliding.of(axes, taps, stride or taps, padding, 1)

    def formula(writer: Writer, at: At) -> str:
        def term(taps: At) -> str:
            return _padded(writer, x, [*at[:-axes], *sliding.inputs(at[-axes:], taps)])

        total = f"sum({writer.over(sliding.taps, term, None)})"
        return rounded(f"({total} / {_divisor(sliding, x.shape, at, *others)})", out.type)

    return _layer(out, [x], formula, axes)


def _average_pool_gradient(axes: int, out: Spec, grad: Value, _: Value, *options: Any) -> Value:
    taps, stride, padding, *others = options
    sliding = Sliding.of(axes, taps, stride or taps, padding, 1)

    def term(writer: Writer, at: At, window: At) -> str:
        starts = zip(
            at[-axes:], sliding.inputs(window[-axes:], [Index()] * axes), sliding.taps, strict=True
        )
        test = " and ".join(f"{index} < {start + taps}" for index, start, taps in starts)
        share = f"{_padded(writer, grad, window)} / {_divisor(sliding, out.shape, window, *others)}"
        return f"({share} if {test} else 0)"

    return _spread(out, sliding, [grad], term)


for _axes in (2, 3):
    rule(f"max_pool{_axes}d_with_indices")(partial(_max_pool, _axes))
    rule(f"max_pool{_axes}d_with_indices_backward")(partial(_max_pool_gradient, _axes))
    rule(f"avg_pool{_axes}d")(partial(_average_pool, _axes))
    rule(f"avg_pool{_axes}d_backward")(partial(_average_pool_gradient, _axes))
