"""The `torch.compile` back end. Dynamo and AOTAutograd capture graphs, and this compiles them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.output_code import OutputCode

from kachel.runtime import cache
from kachel.torch.backend.decompositions import decompositions
from kachel.torch.backend.graph import Lowered, Saved


class Compiled(OutputCode):
    """A graph as AOTAutograd calls it, and keeps it in its cache."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._forward, self._boxed_call = module, module.forward, True

    def __call__(self, inputs: list[Any]) -> Any:
        arguments = inputs.copy()
        inputs.clear()
        return self._forward(*arguments)

    def __copy__(self) -> Compiled:
        return Compiled(self._module)

    def __reduce__(self) -> tuple[Any, ...]:
        """As source: unpickling a `GraphModule` traces it, which freezes its random numbers."""
        _, (_, imports) = self._module.__reduce__()
        nodes = self._module.graph.nodes
        names = {node.target for node in nodes if node.op in ("call_module", "get_attr")}
        parts = {name: getattr(self._module, name) for name in names}
        return _restored, (imports + self._module.code, parts)

    def prepare_for_serialization(self) -> None:
        if any(isinstance(part, fx.GraphModule) for part in self._module.children()):
            raise BypassAOTAutogradCache("a graph with subgraphs")

    def post_compile(self, *_: Any) -> None:
        """Regions compile at their first call."""


def _restored(source: str, parts: dict[str, Any]) -> Compiled:
    names: dict[str, Any] = {}
    exec(source, names)
    return Compiled(SimpleNamespace(forward=partial(names["forward"], SimpleNamespace(**parts))))


def backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What `torch.compile(model, backend="kachel")` calls."""
    return capture(graph, inputs, lambda _, *rest: Lowered(*rest).module, cache.is_enabled())


def capture(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    lower: Callable[..., fx.GraphModule],
    is_cached: bool,
) -> Callable[..., Any]:
    """`lower` takes the kind of each graph of ATen operators, and then what `Lowered` does."""
    saved: Saved = {}

    def partition(*args: Any, num_fwd_outputs: int, **kwargs: Any) -> Any:
        both = min_cut_rematerialization_partition(*args, num_fwd_outputs=num_fwd_outputs, **kwargs)
        outputs = both[0].graph.output_node().args[0]
        saved.update({x.name: None for x in outputs if x not in outputs[:num_fwd_outputs]})
        return both

    def compiler(kind: str) -> SerializableAOTDispatchCompiler:
        def compile(given: fx.GraphModule, _: Any) -> Compiled:
            weights = _weights() if kind == "inference" else set()
            return Compiled(lower(kind, given, weights, saved))

        return SerializableAOTDispatchCompiler(Compiled, compile)

    options = config.patch(
        force_non_lazy_backward_lowering=True,
        bundled_autograd_cache=True,
        enable_autograd_cache=is_cached and config.enable_autograd_cache,
    )
    tag = f"{torch.compiler.config.cache_key_tag} kachel {cache.version()}"
    with options, torch.compiler.config.patch(cache_key_tag=tag):
        compiled: Callable[..., Any] = aot_autograd(
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            partition_fn=partition,
            decompositions=decompositions,
        )(graph, inputs)
    return compiled


def _weights() -> set[int]:
    """The places of the parameters and buffers that the graph being compiled does not update."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    return set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices)
