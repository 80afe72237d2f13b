"""The optional peers, each set up to do its best on as many threads as Kachel has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

import kachel
from benchmarks.case import Contender
from kachel.runtime.memory import Array

NUMPY = "NumPy"
PYTORCH = "PyTorch"
ONNX_RUNTIME = "ONNX Runtime"
NUMBA = "Numba"

Node = tuple[str, Sequence[str], Mapping[str, Any]]
"""An ONNX operator, its constant inputs and its attributes."""


@cache
def pytorch() -> Any:
    import torch

    torch.set_num_threads(kachel.get_num_threads())
    torch.set_grad_enabled(False)
    return torch


def tensor(array: Array) -> Any:
    """The same memory, as a PyTorch tensor."""
    torch = pytorch()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def onnx_runtime(chain: Sequence[Node], x: Array, constants: Mapping[str, Array]) -> Contender:
    """A session that passes an `x` of fixed shape through a chain of nodes."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes = [
        helper.make_node(operator, [f"x{step}", *inputs], [f"x{step + 1}"], **attributes)
        for step, (operator, inputs, attributes) in enumerate(chain)
    ]
    graph = helper.make_graph(
        nodes,
        "benchmark",
        [helper.make_tensor_value_info("x0", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info(f"x{len(chain)}", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = kachel.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return Contender(partial(session.run, None, {"x0": x}), lambda outputs: outputs[0])
