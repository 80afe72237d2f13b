"""What the back end makes of a model, as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx


@dataclass
class Explanation:
    """Print it to read it all."""

    sources: Counter[str] = field(default_factory=Counter)
    """Each op as text that `kachel.compile` takes, and how many times the graphs call it."""
    fallbacks: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Each operator that is left to PyTorch with the reason, and how many times it is."""
    graphs: list[str] = field(default_factory=list)
    """The kind of each: "inference", "forward" or "backward". More come of graph breaks."""

    def __str__(self) -> str:
        lines = [f"# Graphs: {', '.join(self.graphs) or 'none'}."]
        lines += [f"# Ops: {len(self.sources)}. Calls of them: {self.sources.total()}."]
        lines += [f"# Left to PyTorch:{'' if self.fallbacks else ' nothing.'}"]
        lines += [f"#   {n} x {name}: {reason}" for (name, reason), n in self.fallbacks.items()]
        for source, count in self.sources.items():
            lines += ["", f"# Calls: {count}.", source.rstrip()]
        return "\n".join(lines)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The ops that `torch.compile(model, backend="kachel")` writes for this call.

    It calls the model once, with PyTorch's own code, and generates none.
    """
    from kachel.dsl.parser import parse
    from kachel.dsl.unparser import unparse
    from kachel.torch.backend import capture
    from kachel.torch.backend.graph import Lowered

    found = Explanation()

    def note(kind: str, given: fx.GraphModule, *others: Any) -> fx.GraphModule:
        lowered = Lowered(given, *others)
        found.graphs.append(kind)
        found.sources.update(unparse(parse(kernel.source)) for kernel in lowered.kernels)
        found.fallbacks.update((str(node.target), why) for node, why in lowered.reasons.items())
        return given

    backend = partial(capture, lower=note, is_cached=False)
    torch.compile(model, backend=backend, dynamic=False, isolate_recompiles=True)(*args, **kwargs)
    return found
