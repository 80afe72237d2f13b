"""spconv's convolutions, with the same state dicts, and the container that chains them."""

from __future__ import annotations

import math
from collections.abc import Hashable
from enum import Enum
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kachel.dsl.sizes import Shape
from kachel.ops.arguments import PerAxis, integer, per_group
from kachel.ops.rulebook.options import checked_kernel, sizes
from kachel.torch.common import WeightedModule
from kachel.torch.rulebook import Rulebook, refreshed, sparse_rulebook, unchanged, with_snapshot
from kachel.torch.sparse import sparse_conv
from kachel.torch.sparse_tensor import SparseConvTensor


class ConvAlgo(Enum):
    """spconv's kernels. The choice changes no result but that of `SparseMaxPool`."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class SparseModule(nn.Module):
    """One that `SparseSequential` gives the whole `SparseConvTensor`."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class SparseSequential(nn.Sequential, SparseModule):
    """Modules that are not sparse, such as `nn.ReLU`, get the features alone."""

    def __init__(self, *modules: Any, **named: nn.Module) -> None:
        super().__init__(*modules)
        for name, module in named.items():
            self.add_module(name, module)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        if name is None and (name := str(len(self))) in self._modules:
            raise KeyError(f"a module is already named {name!r}; give this one a name")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        for module in self:
            is_sparse = isinstance(module, SparseModule)
            input = module(input) if is_sparse else on_features(module, module, input)
        return input


def on_features(module: nn.Module, forward: Any, x: Any) -> Any:
    """Call a dense module's `forward` on the features of `x`, or on `x` if that is not sparse."""
    if not isinstance(x, SparseConvTensor):
        return forward(x)
    if torch.compiler.is_compiling() and module.training and isinstance(module, nn.BatchNorm1d):
        torch._check(x.features.shape[0] > 1)  # It would guard on that data-dependent size.
    return x.replace_feature(forward(x.features))


class WindowModule(SparseModule):
    """A convolution or a pooling: it finds a rulebook, and leaves that for later layers."""

    ndim: int
    subm = transposed = inverse = record_voxel_count = False
    output_padding: Shape = ()

    def _set_window(
        self,
        window: tuple[PerAxis, PerAxis, PerAxis, PerAxis],
        indice_key: Hashable,
        algo: object,
        record_voxel_count: bool,
    ) -> None:
        kernel_size, stride, padding, dilation = window
        self.kernel_size = checked_kernel(kernel_size, self.ndim)
        self.stride = sizes("stride", stride, self.ndim, 1)
        self.padding = sizes("padding", padding, self.ndim, 0)
        self.dilation = sizes("dilation", dilation, self.ndim, 1)
        self.indice_key, self.algo = indice_key, algo or ConvAlgo.Native
        self.record_voxel_count = record_voxel_count and not (self.subm or self.inverse)
        if self.record_voxel_count:
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))
            self.register_load_state_dict_pre_hook(_count_is_optional)

    def get_max_num_voxels(self) -> Tensor | None:
        """The most outputs so far, if `record_voxel_count` is set."""
        return getattr(self, _VOXEL_COUNT, None)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            "TorchScript has no SparseConvTensor: use torch.jit.trace, torch.export or "
            "torch.compile on a model that takes and returns tensors"
        )

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        self._check(input)
        rules, key = self._rulebook(input)
        result = input.replace_feature(self._features(input.features, rules))
        assert rules.out_shape is not None
        result.indices, result.spatial_shape = rules.out_coords, list(rules.out_shape)
        if key is not None:
            result.indice_dict[key] = with_snapshot(rules)
        if self.record_voxel_count:
            getattr(self, _VOXEL_COUNT).clamp_(min=rules.num_outputs)
        return result

    def _features(self, features: Tensor, rules: Rulebook) -> Tensor:
        raise NotImplementedError

    def _check(self, x: SparseConvTensor) -> None:
        if not isinstance(x, SparseConvTensor):
            raise TypeError(f"input must be a SparseConvTensor, not {type(x).__name__}")
        if len(x.spatial_shape) != self.ndim:
            raise ValueError(
                f"the input of {type(self).__name__} must have {self.ndim} spatial axes, "
                f"not spatial_shape {x.spatial_shape}"
            )

    def _keeps_points(self) -> bool:
        return self.subm

    def _rulebook(self, x: SparseConvTensor) -> tuple[Rulebook, Hashable]:
        """With the key to leave it under, or None."""
        if self._keeps_points():
            key = self.indice_key, self.kernel_size, self.dilation
            rules = x.indice_dict.get(key)
            if rules is not None and rules.out_coords is x.indices and _has_grid(rules, x):
                return refreshed(rules, self.dilation), None
            return self._search(x, submanifold=True), key  # spconv ignores the stride too.
        if self.inverse:
            rules = x.indice_dict.get(self.indice_key)
            message = (
                f"the points of input must come, unchanged, from a SparseConv{self.ndim}d with "
                f"indice_key={self.indice_key!r}, or from a pooling with that key"
            )
            if rules is None or not _has_grid(rules, x):
                raise ValueError(message)
            return unchanged(rules, x.indices, message).inverse(), None
        options: dict[str, Any] = {"stride": self.stride, "padding": self.padding}
        if self.transposed:
            # spconv leaves the dilation out of the size of the result.
            axes = zip(self.output_padding, self.kernel_size, self.dilation, strict=True)
            extra = [pad - (taps - 1) * (gap - 1) for pad, taps, gap in axes]
            options |= {"transposed": True, "output_padding": extra}
        return self._search(x, **options), self.indice_key

    def _search(self, x: SparseConvTensor, **options: Any) -> Rulebook:
        grid = x.indices, x.spatial_shape
        return sparse_rulebook(*grid, self.kernel_size, dilation=self.dilation, **options)


_VOXEL_COUNT = "max_num_voxels_during_training"


def _count_is_optional(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state.setdefault(prefix + _VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))


def _has_grid(rules: Rulebook, x: SparseConvTensor) -> bool:
    return rules.out_shape == tuple(x.spatial_shape)


class SparseConvolution(WeightedModule, WindowModule):
    """Any kind, in any rank. The weight is [Co, *kernel, Ci / groups].

    `algo`, `fp32_accum` and `large_kernel_fast_algo` pick spconv's GPU code, and are ignored.
    """

    groups = 1

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Hashable = None,
        algo: object = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        if subm + transposed + inverse > 1:
            raise ValueError("at most one of subm, transposed and inverse may be set")
        per_group("out_channels", out_channels, integer("groups", groups, 1))
        inputs = per_group("in_channels", in_channels, groups)
        super().__init__((out_channels, *checked_kernel(kernel_size, ndim), inputs), bias)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.ndim, self.subm, self.transposed, self.inverse = ndim, subm, transposed, inverse
        self.output_padding = sizes("output_padding", output_padding, ndim, 0)
        self.fp32_accum, self.name = fp32_accum, name
        window = kernel_size, stride, padding, dilation
        self._set_window(window, indice_key, algo, record_voxel_count)
        self.to(device=device, dtype=dtype)

    @property
    def conv1x1(self) -> bool:
        """Whether each output is made from the input in its own cell alone."""
        is_in_place = self.subm or (max(self.stride) == 1 and max(self.padding) == 0)
        return is_in_place and math.prod(self.kernel_size) == 1 and not any(self.output_padding)

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        self._check(input)
        goes_back = self.inverse and self.indice_key in input.indice_dict
        if self.conv1x1 and self.groups == 1 and not goes_back:
            result = input.replace_feature(self._mix_channels(input.features))
        else:
            result = super().forward(input)
        return result if add_input is None else result + add_input

    def _mix_channels(self, features: Tensor) -> Tensor:
        """With one tap, spconv and its checkpoints treat the weight's memory as [Ci, Co]."""
        if not torch.jit.is_tracing() and features.shape[-1] != self.in_channels:
            raise ValueError(
                f"features must have {self.in_channels} channels, not {features.shape[-1]}"
            )
        matrix = self.weight.reshape(self.in_channels, self.out_channels)
        return nn.functional.linear(features, matrix.T, self.bias)

    def _keeps_points(self) -> bool:
        return self.subm or (self.conv1x1 and not self.inverse)

    def _features(self, features: Tensor, rules: Rulebook) -> Tensor:
        weight = self.weight.movedim(0, -1)
        return sparse_conv(features, weight, rules, self.bias, groups=self.groups)

    def extra_repr(self) -> str:
        window = ["stride", "padding", "dilation"] * (not self.inverse)
        return self.describe("kernel_size", *window, *["groups"] * (self.groups > 1), "indice_key")


class _Regular(SparseConvolution):
    """Its outputs are the cells that some point reaches, in ascending order."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        algo: object = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        layer = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        options |= {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum, "name": name}
        options |= {"transposed": self.transposed, "record_voxel_count": record_voxel_count}
        super().__init__(self.ndim, *layer, subm=self.subm, **options)


class _Transposed(_Regular):
    """Each point reaches the cells `input * stride - padding + tap * dilation`."""

    transposed = True


class _Submanifold(_Regular):
    """Its outputs are its inputs. Layers with one `indice_key`, or none, share a rulebook."""

    subm = True

    def __init__(self, *args: Any, **options: Any) -> None:
        # spconv's signature is that of the regular layer, less the 12th: `record_voxel_count`.
        if len(args) > 11:
            args = (*args[:11], False, *args[11:])
        super().__init__(*args, **options)


class _Inverse(SparseConvolution):
    """Its outputs are the inputs of the layer that has the same `indice_key`."""

    inverse = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: Hashable,
        bias: bool = True,
        algo: object = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        layer = in_channels, out_channels, kernel_size
        options |= {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum, "name": name}
        super().__init__(self.ndim, *layer, bias=bias, inverse=True, **options)


def in_each_rank(name: str, *bases: type[WindowModule]) -> list[Any]:
    """Subclasses `{name}1d` to `{name}4d`. To pickle, they need those names beside their bases."""
    shared = {"__module__": bases[-1].__module__, "__doc__": bases[-1].__doc__}
    return [type(f"{name}{ndim}d", bases, {**shared, "ndim": ndim}) for ndim in (1, 2, 3, 4)]


SparseConv1d, SparseConv2d, SparseConv3d, SparseConv4d = in_each_rank("SparseConv", _Regular)
SubMConv1d, SubMConv2d, SubMConv3d, SubMConv4d = in_each_rank("SubMConv", _Submanifold)
SparseConvTranspose1d, SparseConvTranspose2d, SparseConvTranspose3d, SparseConvTranspose4d = (
    in_each_rank("SparseConvTranspose", _Transposed)
)
SparseInverseConv1d, SparseInverseConv2d, SparseInverseConv3d, SparseInverseConv4d = in_each_rank(
    "SparseInverseConv", _Inverse
)
