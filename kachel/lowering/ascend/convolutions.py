"""Recognises convolutions among cube products, and names the axes of their operands."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from kachel.ir.expr import Expr, Index, terms_of
from kachel.ir.kernel import Generic, Kernel, Load
from kachel.ir.nodes import find
from kachel.lowering.analysis.contractions import Axes, Contraction, contraction_of
from kachel.lowering.analysis.operands import arrays_in
from kachel.lowering.ascend.patterns import CubeProduct, element_of, windows

WindowAxes = dict[str, list[int]]
"""By the name of a tensor, the positions of the axes that a window slides along."""


def window_axes(kernel: Kernel) -> WindowAxes:
    """Read off the op as written. Simplification hides a window of one tap, or one output row."""
    products = filter(None, map(contraction_of, find(kernel.body, Generic)))
    return {
        element.buffer.name: both
        for product in products
        for element in arrays_in((product.left, product.right))
        if (both := _using(element, product.rows + product.columns, product.generic.serial))
    }


def axes_using(element: Load, variables: Collection[Index]) -> list[int]:
    """The positions of the subscripts that have one of these variables."""
    subscripts = enumerate(element.indices)
    return [n for n, at in subscripts if any(each in variables for each in find(at, Index))]


def _using(element: Load, some: Axes, others: Axes) -> list[int]:
    return [n for n in axes_using(element, some) if n in axes_using(element, others)]


@dataclass(frozen=True)
class Convolution:
    """Its axes are positions in the subscripts of `feature_map`."""

    product: Contraction
    feature_map: Load
    images: list[int]
    channel: int | None
    """None if there is one channel, which the sum has no axis for."""
    spatial: list[int]

    @classmethod
    def of(cls, product: Contraction, element: Load, known: WindowAxes) -> Convolution | None:
        """`element` is what the left factor reads, in terms of the product's own axes."""
        rows = axes_using(element, product.rows)
        sliding = {*known.get(element.buffer.name, ()), *windows(element, product.rows)}
        summed = axes_using(element, product.generic.serial)
        channel = next((n for n in summed if n not in rows and n not in sliding), None)
        after = [] if channel is None else [n for n in rows + summed if n > channel]
        # With no window it is a 1 x 1 convolution, if channels come before one of several rows.
        if not (sliding or (len(rows) > 1 and channel is not None and rows[-1] > channel)):
            return None
        spatial = sorted({*sliding, *after, *(n for n in rows if sliding and n > min(sliding))})
        return cls(product, element, [n for n in rows if n not in spatial], channel, spatial)

    @property
    def across(self) -> Index | None:
        """The axis along a row of the output. None if the output is one element wide."""
        return self._variable(self.spatial[-1], self.product.rows)

    @property
    def depth(self) -> Index | None:
        """The axis of the sum that runs over channels."""
        serial = self.product.generic.serial
        return None if self.channel is None else self._variable(self.channel, serial)

    def channel_of(self, element: Load) -> int | None:
        """The axis of either operand whose subscript moves as that of the channels does."""
        if self.channel is None:
            return None
        own = self._summed_terms(self.feature_map.indices[self.channel])
        subscripts = enumerate(element.indices)
        return next((n for n, at in subscripts if self._summed_terms(at) == own), None)

    def taps_of(self, weights: Load) -> list[int]:
        """The axes of the weights that run over a window."""
        variables = find([self.feature_map.indices[n] for n in self.spatial], Index)
        return [n for n in axes_using(weights, variables) if n != self.channel_of(weights)]

    def _variable(self, position: int, axes: Axes) -> Index | None:
        return next((a for a in axes[::-1] if position in axes_using(self.feature_map, [a])), None)

    def _summed_terms(self, subscript: Expr) -> set[Expr]:
        serial = self.product.generic.serial
        return {term for term, _ in terms_of(subscript)[0] if not term.names.isdisjoint(serial)}


def convolution_of(product: CubeProduct, known: WindowAxes) -> Convolution | None:
    """Of a product that is not staged yet, if it was written with a window."""
    element = element_of(product.left)
    if not (element and (product.windows or element.buffer.name in known)):
        return None
    return Convolution.of(product, element, known)
