"""Rulebooks made of tensors, so that `torch.compile` can build them and pass them on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kachel import ops
from kachel.dsl.sizes import Shape
from kachel.ops.arguments import PerAxis, per_axis
from kachel.ops.rulebook.options import checked_search
from kachel.runtime.memory import have_equal_bytes
from kachel.runtime.tensors.views import Views
from kachel.torch.operators import is_eager, operator


class Points(NamedTuple):
    """The inputs or the outputs of a rulebook. One made from pairs may know only their number."""

    rows: int
    coords: Tensor | None = None
    shape: Shape | None = None


@dataclass(frozen=True, eq=False)
class Rulebook:
    """Like `ops.Rulebook`, made of tensors."""

    kernel_size: Shape
    inputs: Points
    outputs: Points
    pairs: Tensor
    is_inverse: bool = False
    """If so, `pairs` has the outputs in its first column."""
    snapshot: Tensor | None = None
    """A copy of `out_coords`, by which a module tells whether they have been changed in place."""

    @property
    def num_inputs(self) -> int:
        return self.inputs.rows

    @property
    def num_outputs(self) -> int:
        return self.outputs.rows

    @property
    def out_coords(self) -> Tensor | None:
        return self.outputs.coords

    @property
    def out_shape(self) -> Shape | None:
        return self.outputs.shape

    def inverse(self) -> Rulebook:
        """The same pairs at the same taps, with the inputs and the outputs swapped."""
        return Rulebook(
            self.kernel_size, self.outputs, self.inputs, self.pairs, not self.is_inverse
        )

    @classmethod
    def from_numpy(cls, rules: ops.Rulebook) -> Rulebook:
        """It shares the memory of `rules`, and the work of sorting its pairs."""
        if not isinstance(rules, ops.Rulebook):
            raise TypeError(f"rules must be a Rulebook, not {type(rules).__name__}")
        with torch._C._DisableFuncTorch():  # Its wrappers have no storage to key the cache with.
            return cls(rules.kernel_size, _outputs(rules.inverse()), _outputs(rules), _pairs(rules))


def sparse_rulebook(
    coords: Tensor,
    spatial_shape: PerAxis,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    submanifold: bool = False,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    allow_duplicates: bool = False,
) -> Rulebook:
    """`ops.sparse_rulebook`, for `int32` or `int64` coordinates."""
    given = spatial_shape, kernel_size, stride, padding, dilation
    axes = spatial_axes(coords, spatial_shape)
    search = checked_search(axes, *given, submanifold, transposed, output_padding)
    window = search.shape, search.kernel, search.stride, search.padding, search.dilation
    pairs, out_coords = _search(
        coords, *window, submanifold, search.output_padding, allow_duplicates
    )
    inputs = Points(coords.shape[0], coords, search.shape)
    outputs = inputs if submanifold else Points(out_coords.shape[0], out_coords, search.out_shape)
    return Rulebook(search.kernel, inputs, outputs, pairs)


def spatial_axes(coords: Tensor, spatial_shape: PerAxis) -> int:
    """It avoids `coords.shape`, whose entries `torch.jit.trace` makes tensors."""
    return len(per_axis(spatial_shape, 0)) or len(coords.unbind(-1)) - 1


@operator("sparse_rulebook")
def _search(
    coords: Tensor,
    spatial_shape: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    submanifold: bool,
    output_padding: Sequence[int] | None = None,
    allow_duplicates: bool = False,
) -> tuple[Tensor, Tensor]:
    """With an `output_padding`, it is transposed."""
    window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    window |= {"transposed": output_padding is not None, "output_padding": output_padding or 0}
    array = Views("sparse_rulebook").of(coords, "coords")
    rules = ops.sparse_rulebook(
        array,
        spatial_shape,
        kernel_size,
        **window,
        submanifold=submanifold,
        allow_duplicates=allow_duplicates,
    )
    out_coords = torch.from_numpy(rules.out_coords)
    if out_coords.dtype != coords.dtype:
        raise TypeError(f"coords must be {out_coords.dtype}, not {coords.dtype}")
    return _pairs(rules), out_coords


@_search.custom.register_fake
def _results(coords: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    unknown, submanifold = torch.library.get_ctx().new_dynamic_size, options[5]
    pairs = coords.new_empty(unknown(), 3, dtype=torch.int32)
    return pairs, coords.new_empty(coords.shape[0] if submanifold else unknown(), coords.shape[1])


def with_snapshot(rules: Rulebook) -> Rulebook:
    assert rules.out_coords is not None
    return replace(rules, snapshot=rules.out_coords.clone(memory_format=torch.contiguous_format))


def refreshed(rules: Rulebook, dilation: Sequence[int]) -> Rulebook:
    """This submanifold rulebook, rebuilt if its coordinates have been changed in place."""
    coords, snapshot = rules.out_coords, rules.snapshot
    assert coords is not None
    if snapshot is not None and is_eager((coords, snapshot)) and _are_equal(coords, snapshot):
        return rules
    window = rules.out_shape, rules.kernel_size, dilation
    pairs = _search_if_changed(rules.pairs, coords, snapshot, *window)
    points = Points(coords.shape[0], coords, rules.out_shape)
    return Rulebook(rules.kernel_size, points, points, pairs)


def unchanged(rules: Rulebook, out_coords: Tensor, message: str) -> Rulebook:
    """The same rulebook, or a `ValueError` if it was made with other `out_coords` than these."""
    snapshot = rules.out_coords if rules.snapshot is None else rules.snapshot
    coords = rules.inputs.coords, out_coords, snapshot
    pairs = _raise_if_changed(rules.pairs, *coords, rules.kernel_size, message)
    return replace(rules, pairs=pairs)


# These compare values, since a tensor's version counter misses changes through `data` or NumPy and
# in inference mode. They are operators so that a compiled graph compares them on every run.


@operator("sparse_rulebook_refresh")
def _search_if_changed(
    pairs: Tensor,
    coords: Tensor,
    snapshot: Tensor | None,
    spatial_shape: Sequence[int],
    kernel_size: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    if snapshot is not None and _are_equal(coords, snapshot):
        return _pairs(sorted_rules(pairs, len(coords), len(coords), kernel_size, False))
    stride, padding = [1] * len(dilation), [0] * len(dilation)
    return _search(coords, spatial_shape, kernel_size, stride, padding, dilation, True)[0]


@operator("sparse_rulebook_check")
def _raise_if_changed(
    pairs: Tensor,
    in_coords: Tensor,
    coords: Tensor,
    snapshot: Tensor,
    kernel_size: Sequence[int],
    message: str,
) -> Tensor:
    if not _are_equal(coords, snapshot):
        raise ValueError(message)
    return _pairs(sorted_rules(pairs, len(in_coords), len(coords), kernel_size, False))


@_search_if_changed.custom.register_fake
@_raise_if_changed.custom.register_fake
def _some_pairs(pairs: Tensor, *_: Any) -> Tensor:
    return pairs.new_empty(torch.library.get_ctx().new_dynamic_size(), 3)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """`memcmp` is several times as fast as `torch.equal`."""
    is_alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return is_alike and have_equal_bytes(first.contiguous().numpy(), second.contiguous().numpy())


_sorted: WeakKeyDictionary[Any, tuple[Shape, ops.Rulebook]] = WeakKeyDictionary()
"""Sorted rulebooks, cached by the storage of their pairs, as an operator takes only tensors."""


def sorted_rules(
    pairs: Tensor, inputs: int, outputs: int, kernel_size: Sequence[int], is_inverse: bool
) -> ops.Rulebook:
    """The library's form of the rulebook that has these parts."""
    if is_inverse:
        return sorted_rules(pairs, outputs, inputs, kernel_size, False).inverse()
    known, rules = _sorted.get(pairs.untyped_storage(), (None, None))
    if rules is None or known != _identity(pairs, inputs, outputs, kernel_size):
        rules = ops.Rulebook.from_pairs(
            pairs, num_inputs=inputs, num_outputs=outputs, kernel_size=kernel_size
        )
        _remember(pairs, rules)
    return rules


def _identity(pairs: Tensor, inputs: int, outputs: int, kernel_size: Sequence[int]) -> Shape:
    """Validates a cache hit: a storage may hold several rulebooks' pairs, or be overwritten."""
    layout = pairs.storage_offset(), *pairs.shape, *pairs.stride()
    version = 0 if pairs.is_inference() else pairs._version
    return *layout, version, inputs, outputs, *kernel_size


def _remember(pairs: Tensor, rules: ops.Rulebook) -> Tensor:
    identity = _identity(pairs, rules.num_inputs, rules.num_outputs, rules.kernel_size)
    _sorted[pairs.untyped_storage()] = identity, rules
    return pairs


def _pairs(rules: ops.Rulebook) -> Tensor:
    return _remember(torch.from_numpy(rules.pairs), rules)


def _outputs(rules: ops.Rulebook) -> Points:
    coords = None if rules.out_coords is None else torch.as_tensor(rules.out_coords)
    return Points(rules.num_outputs, coords, rules.out_shape)
