"""A pretrained ResNet-18 on Kachel's kernels alone, beside the same model in PyTorch.

    pip install timm
    python examples/resnet18.py [--batch 8]

The weights are timm/resnet18.a1_in1k, from huggingface.co.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import kachel
from kachel import ops


def load(name):
    return kachel.load(Path(__file__).with_suffix(".tile"), name, warn=False)


def resnet18(weights):
    """The network as a function of channels-last images. `weights` has timm's names."""
    fold, max_pool, add_relu = map(load, ("fold_batch_norm", "max_pool", "add_relu"))
    classify = load("classify").bind(w=weights["fc.weight"], bias=weights["fc.bias"])

    def conv(name, norm, **options):
        parts = ("weight", "bias", "running_mean", "running_var")
        moments = (weights[f"{norm}.{part}"] for part in parts)
        weight, bias = fold(weights[f"{name}.weight"], *moments, epsilon=1e-5)
        padding = weight.shape[-1] // 2
        return ops.prepare_conv(weight, bias, padding=padding, channels_last=True, **options)

    def block(name):
        shrinks = f"{name}.downsample.0.weight" in weights
        first = conv(f"{name}.conv1", f"{name}.bn1", stride=1 + shrinks, activation="relu")
        second = conv(f"{name}.conv2", f"{name}.bn2")
        skip = shrinks and conv(f"{name}.downsample.0", f"{name}.downsample.1", stride=2)
        return lambda x: add_relu(second(first(x)), skip(x) if skip else x)

    stem = conv("conv1", "bn1", stride=2, activation="relu")
    blocks = [block(f"layer{stage}.{number}") for stage in range(1, 5) for number in range(2)]

    def network(x):
        for layer in (stem, max_pool, *blocks, classify):
            x = layer(x)
        return x

    return network


def milliseconds(run):
    time.sleep(0.3)  # Until the other library's idle threads stop spinning.
    times = []
    for _ in range(30):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=1)
    batch = parser.parse_args().batch

    import timm
    import torch

    torch.set_grad_enabled(False)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    network = resnet18({name: value.numpy() for name, value in model.state_dict().items()})
    model = model.to(memory_format=torch.channels_last)

    images = np.random.default_rng(0).standard_normal((batch, 224, 224, 3), np.float32)
    tensor = torch.from_numpy(images).permute(0, 3, 1, 2)
    logits, expected = network(images), model(tensor).numpy()
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    print(f"largest difference in the logits: {np.abs(logits - expected).max():.1e}")
    print(f"Kachel:  {milliseconds(lambda: network(images)):6.2f} ms")
    print(f"PyTorch: {milliseconds(lambda: model(tensor)):6.2f} ms")


if __name__ == "__main__":
    main()
