"""Sparse pooling and its gradient, over the pairs of a rulebook."""

from __future__ import annotations

import math

from kachel.ops.arguments import array, choice, float_type, same_type
from kachel.ops.rulebook import Rulebook
from kachel.ops.sources import hardware_key, library_op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.tensors import takes_tensors

REDUCTIONS = ("max", "mean", "sum")


@takes_tensors
def sparse_pool(
    features: Array,
    rules: Rulebook,
    reduce: str = "max",
    *,
    initial: float = -math.inf,
    hardware: Target = "host",
) -> Array:
    """The maximum, mean or sum of the rows of each output's inputs, or zeros if it has none.

    `initial` takes part in each maximum.
    """
    features = _checked(features, rules, reduce)
    if reduce != "max":
        return segment_sum(features, rules, mean=reduce == "mean", hardware=hardware)
    op = library_op("pooling/pooling.tile", "segment_max", hardware_key(hardware))
    result: Array = op(features, *rules.segments[:2], initial=initial)
    return result


@takes_tensors
def sparse_pool_grad(
    features: Array,
    pooled: Array,
    grad_out: Array,
    rules: Rulebook,
    reduce: str = "max",
    *,
    hardware: Target = "host",
) -> Array:
    """The gradient of `features`. Each input that equals a maximum gets all of its gradient."""
    features = _checked(features, rules, reduce)
    shape = (rules.num_outputs, features.shape[1])
    for name, value in (("pooled", pooled), ("grad_out", grad_out)):
        same_type(name, array(name, value).dtype, "features", features.dtype)
        if value.shape != shape:
            raise ValueError(f"{name} must have the result's shape, {shape}, not {value.shape}")
    keys = (pooled, features) if reduce == "max" else (None, None)
    return segment_sum(grad_out, rules.inverse(), *keys, spread=reduce == "mean", hardware=hardware)


@takes_tensors
def segment_sum(
    x: Array,
    rules: Rulebook,
    input_keys: Array | None = None,
    output_keys: Array | None = None,
    *,
    mean: bool = False,
    spread: bool = False,
    hardware: Target = "host",
) -> Array:
    """The sum over each output's inputs, of the elements whose keys equal the output's.

    `mean` divides each output by its number of pairs, and `spread` each input. The transpose of
    this linear map is the same function, with the two sides swapped in every argument.
    """
    op = library_op("pooling/pooling.tile", "segment_sum", hardware_key(hardware))
    input_starts = rules.inverse().segments.starts if spread else None
    result: Array = op(x, *rules.segments[:2], input_starts, input_keys, output_keys, mean=mean)
    return result


def _checked(features: Array, rules: Rulebook, reduce: str) -> Array:
    if not isinstance(rules, Rulebook):
        raise TypeError(f"rules must be a Rulebook, not {type(rules).__name__}")
    choice("reduce", reduce, REDUCTIONS)
    features = array("features", features)
    float_type("features", features.dtype)
    if features.ndim != 2 or len(features) != rules.num_inputs:
        raise ValueError(
            f"features must have shape ({rules.num_inputs}, C) to match the inputs of rules, "
            f"not {features.shape}"
        )
    return features
