"""Whole models through `torch.compile(backend="kachel")`, in `f32`.

The weights are pretrained, and come from Hugging Face's hub. The training steps use random ones.
"""

from __future__ import annotations

import copy
import math
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import kachel
from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work
from benchmarks.peers import onnx_session, pytorch

TOKENS = 128
_IMAGES = {
    "ResNet-50": "resnet50.a1_in1k",
    "MobileNetV3": "mobilenetv3_large_100.ra_in1k",
    "ConvNeXt-Tiny": "convnext_tiny.fb_in1k",
    "ViT-S": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "DenseNet-121": "densenet121.ra_in1k",
    "Swin-Tiny": "swin_tiny_patch4_window7_224.ms_in1k",
}
_TEXTS = {
    "MiniLM": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "GPT-2": ("AutoModelForCausalLM", "openai-community/gpt2"),
    "SmolLM2": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
}
_SOUNDS = {
    "Whisper-tiny": ("openai/whisper-tiny", (80, 3000)),
    "wav2vec2": ("facebook/wav2vec2-base-960h", (32000,)),
}
TUNED = ("ResNet-50", "MobileNetV3", "ConvNeXt-Tiny", "ViT-S", "MiniLM", "GPT-2", "Whisper-tiny")
OTHERS = ("EfficientNet-B0", "DenseNet-121", "Swin-Tiny", "SmolLM2", "wav2vec2")


def model_and_inputs(name: str, batch: int) -> tuple[Any, tuple[Any, ...]]:
    torch = pytorch()
    torch.manual_seed(0)
    if name in _IMAGES:
        import timm

        model = timm.create_model(_IMAGES[name], pretrained=True)
        return model.eval(), (torch.randn(batch, 3, 224, 224),)
    import transformers

    from benchmarks.networks import FirstResult

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name in _SOUNDS:
        path, shape = _SOUNDS[name]
        model = transformers.AutoModel.from_pretrained(path, dtype=torch.float32)
        encoder = model.encoder if model.config.is_encoder_decoder else model
        return FirstResult(encoder).eval(), (torch.randn(batch, *shape),)
    kind, path = _TEXTS[name]
    model = getattr(transformers, kind).from_pretrained(path, dtype=torch.float32, use_cache=False)
    mask = (torch.arange(TOKENS) < TOKENS - 8).long().repeat(batch, 1)
    return FirstResult(model).eval(), (torch.randint(1000, 20000, (batch, TOKENS)), mask)


def compiled(function: Callable[..., Any], peer: str, *, frozen: bool) -> Callable[..., Any]:
    torch = pytorch()
    from kachel.torch.backend import backend

    options = {"backend": backend} if peer == KACHEL else {"options": {"freezing": frozen}}
    result: Callable[..., Any] = torch.compile(
        function, dynamic=False, isolate_recompiles=True, **options
    )
    return result


def _work(call: Callable[[], Any], model: Any) -> Work:
    """The products alone. A convolution that suits Winograd's method counts for a quarter."""
    torch = pytorch()
    from torch.utils.flop_counter import FlopCounterMode

    def convolution(x: Any, w: Any, _: Any, stride: Any, *rest: Any, out_shape: Any) -> int:
        saving = 4 if tuple(w[2:]) == (3, 3) and max(stride) == 1 and w[1] >= 8 else 1
        return 2 * math.prod(out_shape) * math.prod(w[1:]) // saving

    def gradients(
        grad: Any, x: Any, w: Any, _: Any, stride: Any, *rest: Any, out_shape: Any
    ) -> int:
        return convolution(x, w, None, stride, out_shape=grad) * int(sum(rest[-1][:2]))

    mapping = {
        torch.ops.aten.convolution: convolution,
        torch.ops.aten.convolution_backward: gradients,
    }
    attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with attention, FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        call()
    return Work(counter.get_total_flops(), sum(x.nbytes for x in model.parameters()), 0)


def _inference(name: str, batch: int) -> Setup:
    torch = pytorch()
    model, inputs = model_and_inputs(name, batch)
    model.requires_grad_(False)
    arrays = [x.numpy() for x in inputs]

    def in_pytorch(peer: str) -> Contender:
        own = copy.deepcopy(model)
        call = own if peer == "PyTorch" else compiled(own, peer, frozen=True)
        return Contender(partial(call, *inputs))

    def onnx_runtime() -> Contender:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, inputs, path := Path(folder, "model.onnx"), dynamo=False)
            session = onnx_session(path.read_bytes())
        feed = {each.name: x for each, x in zip(session.get_inputs(), arrays, strict=True)}
        return Contender(lambda: session.run(None, feed)[0])

    def open_vino() -> Contender:
        import openvino

        with warnings.catch_warnings(action="ignore"):
            network = openvino.convert_model(
                model, example_input=inputs, input=[x.shape for x in arrays]
            )
        options = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": kachel.get_num_threads(),
        }
        request = openvino.Core().compile_model(network, "CPU", options).create_infer_request()
        return Contender(lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0])

    contenders = {peer: partial(in_pytorch, peer) for peer in (KACHEL, "PyTorch", "Inductor")}
    others = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
    work = _work(partial(model, *inputs), model)
    return Setup({**contenders, **others}, model(*inputs).numpy(), work, tolerance=1e-4)


def training_problem(name: str, batch: int) -> tuple[Any, Any, Any]:
    """A model, its input, and a class for each row of its result."""
    torch = pytorch()
    torch.manual_seed(0)
    if name == "ResNet-18":
        import torchvision

        images = torch.randn(batch, 3, 224, 224)
        return torchvision.models.resnet18(), images, torch.randint(1000, (batch,))
    from benchmarks.networks import Gpt

    tokens = torch.randint(4096, (batch, TOKENS + 1))
    return Gpt(4096, 256, 4, TOKENS), tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()


def _training(name: str, batch: int) -> Setup:
    torch = pytorch()
    model, x, classes = training_problem(name, batch)

    def step(peer: str) -> Contender:
        own = copy.deepcopy(model)
        optimiser = torch.optim.SGD(own.parameters(), lr=0.0)  # So every step has one answer.

        def loss() -> Any:
            return torch.nn.functional.cross_entropy(own(x), classes)

        forward = loss if peer == "PyTorch" else compiled(loss, peer, frozen=False)

        @torch.enable_grad()
        def call() -> Any:
            optimiser.zero_grad()
            forward().backward()
            optimiser.step()
            return own

        return Contender(call, lambda _: np.array([p.grad.norm() for p in own.parameters()]))

    eager = step("PyTorch")
    work, expected = _work(eager.call, model), eager.to_numpy(None)
    contenders = {peer: partial(step, peer) for peer in (KACHEL, "PyTorch", "Inductor")}
    return Setup(contenders, expected, work, tolerance=2e-3)


def _family(summary: str, names: tuple[str, ...], batches: tuple[int, ...]) -> Family:
    cases = [Case(f"{name} b{n}", partial(_inference, name, n)) for n in batches for name in names]
    return Family(summary, ("PyTorch", "Inductor", "ONNX Runtime", "OpenVINO"), cases)


FAMILIES = {
    "models": _family(
        f"Inference on 224 x 224 images, {TOKENS} tokens, or 30 s of sound.", TUNED, (1, 8)
    ),
    "models-other": _family("Inference with models that nothing was tuned to.", OTHERS, (1,)),
    "training": Family(
        "Forward, backward and SGD, in batches of 8.",
        ("PyTorch", "Inductor"),
        [Case(name, partial(_training, name, 8), 1.5) for name in ("ResNet-18", "GPT")],
    ),
}
