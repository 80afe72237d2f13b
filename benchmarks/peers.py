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
    from onnx import helper

    nodes = [
        helper.make_node(operator, [f"x{step}", *inputs], [f"x{step + 1}"], **attributes)
        for step, (operator, inputs, attributes) in enumerate(chain)
    ]
    return onnx_graph(nodes, {"x0": x}, constants)


def onnx_node(
    operator: str, inputs: Mapping[str, Array], constant: Sequence[str], **attributes: Any
) -> Contender:
    """A session of one node. Its `inputs` are in order, and those named `constant` are built in."""
    from onnx import helper

    node = helper.make_node(operator, list(inputs), ["result"], **attributes)
    fed = {name: value for name, value in inputs.items() if name not in constant}
    return onnx_graph([node], fed, {name: inputs[name] for name in constant})


def onnx_graph(
    nodes: Sequence[Any], fed: Mapping[str, Array], constants: Mapping[str, Array]
) -> Contender:
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        nodes,
        "benchmark",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in fed.items()
        ],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    versions = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=9, opset_imports=versions)
    session = onnx_session(model.SerializeToString())
    return Contender(partial(session.run, None, fed), lambda outputs: outputs[0], keeps_memory=True)


def onnx_session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = kachel.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
