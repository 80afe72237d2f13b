"""From the nodes of a graph of ATen operators to values, by the rules."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from kachel.torch.backend.rules import RULES
from kachel.torch.backend.rules.table import require
from kachel.torch.backend.sizes import Size, UnsupportedError, canonical, spelt, symbols_of
from kachel.torch.backend.values import TYPES, Kind, Spec, Value

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_MAX_RANK = 10
"""Splits and sums can triple the variables of a statement, of which the language takes 32."""


class Translation:
    def __init__(
        self, nodes: Sequence[fx.Node], weights: Collection[fx.Node], orders: Mapping[str, Any]
    ) -> None:
        """`weights` are inputs that seldom change. `orders` has those of some inputs, by name."""
        self._weights, self._orders = weights, orders
        self.values: dict[fx.Node, Any] = {}
        """For the nodes that have a rule, and for the tensors that those read."""
        self.translated: set[fx.Node] = set()
        self.symbols: dict[sympy.Symbol, tuple[fx.Node, int | None]] = {}
        """Where each is found: in an input, or in an extent of it."""
        self.reasons: dict[fx.Node, str] = {}
        """Why each other operator is left to PyTorch."""
        for node in nodes:
            self._visit(node)

    def _visit(self, node: fx.Node) -> None:
        example = node.meta.get("val")
        if node.op == "placeholder":
            extents = enumerate(example.shape) if isinstance(example, Tensor) else [(None, example)]
            for axis, extent in extents:
                if isinstance(extent, torch.SymInt) and extent.node.expr.is_Symbol:
                    self.symbols.setdefault(extent.node.expr, (node, axis))
        elif node.target is operator.getitem:
            if node.args[0] in self.translated:
                self.values[node] = self.values[node.args[0]][node.args[1]]
                self.translated.add(node)
        elif node.op == "call_function" and _has_tensors(example):
            try:
                self.values[node] = self._apply_rule(node)
                self.translated.add(node)
            except UnsupportedError as error:
                self.reasons[node] = str(error)

    def _apply_rule(self, node: fx.Node) -> Any:
        require(node.target in RULES, "no rule")
        example, arguments = node.meta["val"], []
        for number, parameter in enumerate(node.target._schema.arguments):
            named = node.kwargs.get(parameter.name, parameter.default_value)
            argument = node.args[number] if number < len(node.args) else named
            arguments.append(fx.map_arg(argument, self._operand))
        if isinstance(example, Tensor):
            results = RULES[node.target](self._spec(example), *arguments)
            # A functional update keeps its operand's storage, which `as_strided` could read.
            size = _typical(example.numel()) * example.itemsize
            has_gaps = _typical(example.untyped_storage().nbytes()) != size
            require(is_view(node) or not has_gaps, "a result with gaps")
            named = [results]
        else:
            used = [user.args[1] for user in node.users if user.users]
            specs = [
                self._spec(x) if n in (0, *used) and x is not None else None
                for n, x in enumerate(example)
            ]
            named = results = RULES[node.target](specs, *arguments)
            require(all(results[n] for n in used), "a result that only PyTorch has")
        named, name = [value for value in named if value], _name(node)
        while named:
            value = named.pop()
            value.name = name
            named += [x for x in value.inputs if not x.name]
        return results

    def _operand(self, node: fx.Node) -> Any:
        example = node.meta.get("val")
        if isinstance(example, int | float | torch.SymInt | torch.SymFloat):
            return self.size(example)
        require(isinstance(example, Tensor), f"an argument of type {type(example).__name__}")
        if node not in self.values:
            spec, order = self._spec(example), self._orders.get(node.name) or order_of(example)
            self.values[node] = value = Value(*spec, Kind.GIVEN, order=order, name="input")
            value.is_constant = node in self._weights and not symbols_of(spec.shape)
        return self.values[node]

    def _spec(self, x: Any) -> Spec:
        require(x.device.type == "cpu", f"a tensor on {x.device.type}")
        require(x.layout is torch.strided and not x.is_nested, "a sparse or nested tensor")
        require(not (x.is_neg() or x._is_zerotensor()), "a lazy tensor")
        require(x.dtype in TYPES, f"the type {x.dtype}")
        require(x.ndim <= _MAX_RANK, f"more than {_MAX_RANK} axes")
        shape = tuple(map(self.size, x.shape))
        require(0 not in shape, "an empty tensor")
        return Spec(shape, TYPES[x.dtype])

    def size(self, size: Any) -> Size:
        if not isinstance(size, _SYMBOLIC):
            return size
        is_known = symbols_of([size.node.expr]) <= self.symbols.keys()
        require(is_known and not free_unbacked_symbols(size), "a size that depends on data")
        spelt(size.node.expr)
        return canonical(size.node.expr)


def _name(node: fx.Node) -> str:
    """That of the operator that it was decomposed from, without the words for its variant."""
    original = node.meta.get("original_aten", node.target)
    name = str(getattr(original, "overloadpacket", node.target.overloadpacket).__name__)
    return re.sub(r"^_?(native_|scaled_dot_product_flash_)?|_(legit|for_cpu|with_ind)\w*", "", name)


def _has_tensors(example: Any) -> bool:
    items = example if isinstance(example, list | tuple) else [example]
    return any(isinstance(x, Tensor) for x in items)


def is_view(node: fx.Node) -> bool:
    return is_view(node.args[0]) if node.target is operator.getitem else bool(node.target.is_view)


def order_of(example: Tensor) -> list[int]:
    """Its axes in memory, the outermost first."""
    return sorted(range(example.ndim), key=lambda axis: -_typical(example.stride(axis)))


def _typical(size: int | torch.SymInt) -> int:
    """Its value in the call that was traced."""
    return size if isinstance(size, int) else size.node.hint or 0
