"""Checks a convolution's arguments and works out its shapes. Nothing here touches an element."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.hardware import Hardware
from kachel.ops.arguments import (
    array,
    choice,
    float_type,
    integer,
    per_group,
    same_type,
    three_axes,
)
from kachel.ops.sources import hardware_key
from kachel.runtime.memory import Array
from kachel.runtime.op import Target

ALGORITHMS = ("auto", "direct", "winograd")

Nested = int | tuple["Nested", ...]
_Described = tuple[Shape, np.dtype[Any]]


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution's weight shape and options. Tuples have an entry for each spatial axis."""

    dtype: np.dtype[Any]
    groups: int
    outputs: int
    channels: int
    """Input channels in one group. `outputs` is also for one group."""
    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[Shape, ...] | None
    """(before, after) for each axis, or None for "same"."""
    has_bias: bool
    relu: bool
    channels_last: bool
    algorithm: str
    hardware: str | Hardware
    dynamic: bool
    """Whether all sizes of input share their code."""

    def operands(self, weight: Array, bias: Array | None) -> tuple[Array, Array | None]:
        """Views of shape [G, O, C, KD, KH, KW] and [G, O]."""
        shape = self._weight_shape
        return weight.reshape(shape), None if bias is None else array("bias", bias).reshape(
            shape[:2]
        )

    def arranged(self, batch: int, channels: Shape, spatial: Shape) -> Shape:
        """A shape in this layer's layout."""
        return (batch, *spatial, *channels) if self.channels_last else (batch, *channels, *spatial)

    def six_axes(self, tensor: Array) -> Array:
        """An input or a result in this layer's layout, as [N, G, C, D, H, W]."""
        view = tensor.reshape(_grouped(tensor.shape, self.groups, self.channels_last))
        return view.transpose(0, 4, 5, 1, 2, 3) if self.channels_last else view

    def pads(self, spatial: Shape) -> tuple[Shape, ...]:
        if self.padding is not None:
            return self.padding
        axes = zip(spatial, self.windows, self.stride, strict=True)
        totals = (max(0, window - 1 - (size - 1) % step) for size, window, step in axes)
        return tuple((total // 2, total - total // 2) for total in totals)

    def kernel_pads(self, spatial: Shape) -> tuple[Shape, Shape]:
        """The pads before the kernels' three axes, and those after them."""
        before, after = zip(*self.pads(spatial), strict=True)
        return three_axes(before, 0), three_axes(after, 0)

    def output_spatial(self, spatial: Shape) -> Shape:
        sizes = []
        for axis, pad in enumerate(self.pads(spatial)):
            padded, window = spatial[axis] + sum(pad), self.windows[axis]
            if padded < window:
                raise ValueError(
                    f"x must be at least {window} long on spatial axis {axis} to hold the dilated "
                    f"kernel of weight, not {padded} with its padding"
                )
            sizes.append((padded - window) // self.stride[axis] + 1)
        return tuple(sizes)

    def input_spatial(self, shape: Shape, dtype: np.dtype[Any]) -> Shape:
        """The spatial sizes of an input, which must suit this layer."""
        same_type("x", dtype, "weight", self.dtype)
        if len(shape) != len(self.kernel) + 2:
            raise ValueError(
                f"x must have {len(self.kernel) + 2} axes like weight, not shape {shape}"
            )
        axis = len(shape) - 1 if self.channels_last else 1
        if shape[axis] != self.groups * self.channels:
            raise ValueError(
                f"x must have {self.groups * self.channels} channels on axis {axis} "
                f"(weight has {self.channels} for each of groups={self.groups}), not {shape[axis]}"
            )
        return shape[1:-1] if self.channels_last else shape[2:]

    @cached_property
    def windows(self) -> Shape:
        return tuple(gap * (n - 1) + 1 for n, gap in zip(self.kernel, self.dilation, strict=True))

    @cached_property
    def _weight_shape(self) -> Shape:
        return (self.groups, self.outputs, self.channels, *three_axes(self.kernel))


def describe_layer(
    weight: Array,
    bias: Array | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int = 1,
    activation: str | None = None,
    channels_last: bool = False,
    algorithm: str = "direct",
    hardware: Target = "host",
    *,
    dynamic: bool = False,
) -> Layer:
    """Interned: equal shapes and options give the same object, which hashes by identity."""
    choice("activation", activation, (None, "relu"))
    choice("channels_last", channels_last, (False, True))
    choice("algorithm", algorithm, ALGORITHMS)
    choice("dynamic", dynamic, (False, True))
    return _layer(
        (weight.shape, weight.dtype),
        None if bias is None else (array("bias", bias).shape, bias.dtype),
        _integers("stride", stride, 1, 1),
        padding if isinstance(padding, str) else _integers("padding", padding, 0, 2),
        _integers("dilation", dilation, 1, 1),
        integer("groups", groups, 1),
        activation == "relu",
        bool(channels_last),
        algorithm,
        hardware_key(hardware),
        bool(dynamic),
    )


@lru_cache(maxsize=4096)
def _layer(
    weight: _Described,
    bias: _Described | None,
    stride: Nested,
    padding: Nested | str,
    dilation: Nested,
    groups: int,
    relu: bool,
    channels_last: bool,
    algorithm: str,
    hardware: str | Hardware,
    dynamic: bool,
) -> Layer:
    shape, dtype = weight
    float_type("weight", dtype)
    kernel = shape[2:]
    if not 1 <= len(kernel) <= 3 or 0 in kernel:
        raise ValueError(
            f"weight must be [O, C/groups, *kernel] with 1 to 3 kernel axes, none empty, "
            f"not of shape {shape}"
        )
    if bias is not None:
        same_type("bias", bias[1], "weight", dtype)
        if bias[0] != shape[:1]:
            raise ValueError(f"bias must have shape {shape[:1]} to match weight, not {bias[0]}")
    return Layer(
        dtype=dtype.newbyteorder("="),
        groups=groups,
        outputs=per_group("output channels of weight", shape[0], groups),
        channels=shape[1],
        kernel=kernel,
        stride=_per_axis("stride", stride, len(kernel)),
        dilation=_per_axis("dilation", dilation, len(kernel)),
        padding=_padding(padding, len(kernel)),
        has_bias=bias is not None,
        relu=relu,
        channels_last=channels_last,
        algorithm=algorithm,
        hardware=hardware,
        dynamic=dynamic,
    )


def _integers(name: str, value: Any, least: int, depth: int) -> Nested:
    """An integer, or sequences of them up to `depth` deep, in a form that can be hashed."""
    if type(value) is int or not depth:
        return integer(name, value, least)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return tuple([_integers(name, item, least, depth - 1) for item in value])
    return integer(name, value, least)


def _per_axis(name: str, value: Nested, axes: int) -> tuple[Any, ...]:
    if isinstance(value, int):
        return (value,) * axes
    if len(value) != axes:
        raise ValueError(f"{name} must have one entry for each of the {axes} axes, not {value}")
    return value


def _padding(padding: Nested | str, axes: int) -> tuple[Shape, ...] | None:
    if isinstance(padding, str):
        choice("padding", padding, ("valid", "same"))
        return None if padding == "same" else ((0, 0),) * axes
    entries = _per_axis("padding", padding, axes)
    pairs = tuple((entry, entry) if isinstance(entry, int) else entry for entry in entries)
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding must hold integers or (before, after) pairs, not {padding}")
    return pairs


@lru_cache(maxsize=4096)
def _grouped(shape: Shape, groups: int, channels_last: bool) -> Shape:
    """The shape with its channels split into groups, and with three spatial axes."""
    if channels_last:
        return shape[0], *three_axes(shape[1:-1]), groups, shape[-1] // groups
    return shape[0], groups, shape[1] // groups, *three_axes(shape[2:])
