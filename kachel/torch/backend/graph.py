"""Rewrites a graph of ATen operators, so that regions of kernels compute all that they can.

What has no rule stays in the graph, and PyTorch runs it. So do the views that its code or the
caller sees. Their bases get PyTorch's own strides, so aliasing and `as_strided` keep their meaning.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from kachel.torch.backend.fusion import fuse
from kachel.torch.backend.region import Region, Stored
from kachel.torch.backend.translation import Translation, is_view, order_of
from kachel.torch.backend.values import Kind, Value
from kachel.torch.backend.writer import Kernel, write

Saved = dict[str, Sequence[int] | None]
"""By name, the tensors that only a backward graph sees. The forward one sets their axes' order."""


class Lowered:
    """`module` does what the given one does. `weights` numbers the inputs that seldom change."""

    def __init__(self, given: fx.GraphModule, weights: Collection[int], saved: Saved) -> None:
        nodes = list(given.graph.nodes)
        self._translation = Translation(nodes, {nodes[n] for n in weights}, saved)
        self._values, self._saved = self._translation.values, saved
        self._run, results = self._divide(nodes)
        self._results = {self._values[node]: node for node in results}
        for node in results:
            if node.name not in saved or node.users.keys() & self._run != {nodes[-1]}:
                value, example = self._values[node], node.meta["val"]
                value.strides = tuple(map(self._translation.size, example.stride()))
                value.order = order_of(example)
        groups, symbols = fuse(self._results), list(self._translation.symbols)
        self.kernels = [write(group, symbols) for group in reversed(groups.values())]
        self.reasons = self._translation.reasons
        self._graph, self._root = fx.Graph(), torch.nn.Module()
        self._nodes: dict[fx.Node, fx.Node] = {}
        self._tensors: dict[Value, fx.Node] = {}
        self._schedule(given, [node for node in nodes if node in self._run])
        self.module = fx.GraphModule(self._root, self._graph)
        for node in results:
            if node.name in saved and self._values[node].strides is None:
                saved[node.name] = self._values[node].order

    def _divide(self, nodes: Sequence[fx.Node]) -> tuple[set[fx.Node], list[fx.Node]]:
        """The nodes that PyTorch runs, and those whose tensors a region must give it."""
        run, results = set[fx.Node](), []
        for node in reversed(nodes):
            is_wanted = not run.isdisjoint(node.users)
            if node not in self._translation.translated:
                if is_wanted or node in self._values or node.is_impure():
                    run.add(node)
            elif is_wanted and is_view(node):
                run.add(node)
            elif is_wanted:
                results.append(node)
        return run, results[::-1]

    def _schedule(self, given: fx.GraphModule, nodes: list[fx.Node]) -> None:
        """In turns, PyTorch and a region each do all that they can, so that regions are few."""
        kernels = self.kernels
        while nodes:
            waiting: list[fx.Node] = []
            keeps_order = False
            for node in nodes:
                is_early = (keeps_order and node.is_impure()) or (kernels and _writes(node))
                if is_early or not all(x in self._nodes for x in node.all_input_nodes):
                    waiting.append(node)
                    keeps_order |= node.is_impure()
                else:
                    self._copy(given, node)
            nodes, (ready, later) = waiting, self._ready(kernels)
            if ready:
                self._add_region(ready, kernels := later)
            elif nodes:
                self._copy(given, nodes.pop(0))  # A kernel reads what this writes.

    def _ready(self, kernels: Sequence[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
        """Those that need nothing more from PyTorch, and the others."""
        known, ready, later = set(self._tensors), [], []
        for kernel in kernels:
            *inputs, output = (value for value, _ in kernel.arguments)
            if known.issuperset(inputs):
                ready.append(kernel)
                known.add(output)
            else:
                later.append(kernel)
        return ready, later

    def _copy(self, given: fx.GraphModule, node: fx.Node) -> None:
        if node.op == "get_attr":
            setattr(self._root, node.target, getattr(given, node.target))
        self._nodes[node] = copy = self._graph.node_copy(node, self._nodes.__getitem__)
        copy.meta = {}
        if node in self._values and node not in self._translation.translated:
            self._tensors[self._values[node]] = copy
        if (
            self._saved.get(node.name)
            and node.op == "placeholder"
            and node.users.keys() & self._run
        ):
            self._nodes[node] = self._graph.call_function(
                in_order, (copy, order_of(node.meta["val"]))
            )

    def _add_region(self, kernels: Sequence[Kernel], later: Sequence[Kernel]) -> None:
        made = [kernel.arguments[-1][0] for kernel in kernels]
        read = dict.fromkeys(x for kernel in kernels for x, _ in kernel.arguments)
        wanted = {x for kernel in later for x, _ in kernel.arguments} | self._results.keys()
        weights = [x for x in read if x.kind is Kind.GIVEN and x.is_constant]
        inputs = [x for x in read if x in self._tensors and x not in weights]
        outputs = [x for x in made if x in wanted]
        places = {x: n for n, x in enumerate(dict.fromkeys([*weights, *inputs, *outputs, *made]))}
        tensors = [Stored(x.type, x.shape, x.layout()) for x in places]
        symbols = list(self._translation.symbols)
        placed = [replace(k, arguments=[(places[x], at) for x, at in k.arguments]) for k in kernels]
        name = f"region_{len(list(self._root.children()))}"
        counts = len(weights), len(inputs), len(outputs)
        self._root.add_module(name, Region(placed, symbols, tensors, counts))
        given = [*map(self._symbol, symbols), *(self._tensors[x] for x in (*weights, *inputs))]
        call = self._graph.call_module(name, tuple(given))
        for number, value in enumerate(outputs):
            self._tensors[value] = self._graph.call_function(operator.getitem, (call, number))
            if value in self._results:
                self._nodes[self._results[value]] = self._tensors[value]

    def _symbol(self, symbol: Any) -> fx.Node:
        node, axis = self._translation.symbols[symbol]
        source = self._nodes[node]
        return source if axis is None else self._graph.call_method("size", (source, axis))


def in_order(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """With its axes in this order in memory."""
    return x.permute(order).contiguous().movedim(tuple(range(len(order))), order)


def _writes(node: fx.Node) -> bool:
    """Such a node, like the output, waits until the kernels have read the old values."""
    schema = getattr(node.target, "_schema", None)
    return node.op == "output" or bool(schema and schema.is_mutable)
