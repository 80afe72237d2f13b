"""The example on a tiny random model, against the same model in NumPy."""

import numpy as np
import pytest

from examples.language_model import Model
from kachel import ops
from tests.language.harness import normal

CONFIG = {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "hidden_size": 128,
    "intermediate_size": 64,
    "vocab_size": 128,
    "rope_theta": 100,
    "rms_norm_eps": 1e-5,
}
ROWS = {"k_proj": 64, "v_proj": 64, "gate_proj": 64, "up_proj": 64}


def read(name, rows=slice(None)):
    kind, seed = name.split(".")[-2], sum(name.encode())
    if "norm" in kind:
        return 1 + normal(128, seed=seed) / 4
    return (normal(ROWS.get(kind, 128), 64 if kind == "down_proj" else 128, seed=seed) / 12)[rows]


def expected_logits(tokens):
    def normed(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * read(f"{name}.weight")

    def heads(x, is_turned=True):
        x = x.reshape(len(x), -1, 64).swapaxes(0, 1)
        angles = np.arange(len(tokens))[:, None] * 100 ** -(np.arange(32) / 32)
        turned = (x[..., :32] + 1j * x[..., 32:]) * np.exp(1j * angles * is_turned)
        return np.concatenate([turned.real, turned.imag], -1)

    x = read("model.embed_tokens.weight")[tokens].astype("f8")
    for layer in "model.layers.0", "model.layers.1":
        q, k, v, out = (read(f"{layer}.self_attn.{name}_proj.weight").T for name in "qkvo")
        gate, up, down = (
            read(f"{layer}.mlp.{name}_proj.weight").T for name in ("gate", "up", "down")
        )
        h = normed(x, f"{layer}.input_layernorm")
        mixed = ops.reference.attention(
            heads(h @ q), heads(h @ k), heads(h @ v, False), causal=True
        )
        x += mixed.swapaxes(0, 1).reshape(len(x), -1) @ out
        h = normed(x, f"{layer}.post_attention_layernorm")
        x += (h @ gate / (1 + np.exp(-h @ gate)) * (h @ up)) @ down
    return normed(x, "model.norm") @ read("model.embed_tokens.weight").T


@pytest.mark.parametrize(("form", "tolerance"), [("f32", 1e-5), ("4", 0.3)])
def test_steps_of_decoding_give_the_logits_of_the_whole_text(form, tolerance):
    model, tokens = Model(CONFIG, read, form, context=8), [5, 99, 127, 0, 64]
    logits = np.array([model.step(token, at) for at, token in enumerate(tokens)])
    expected = expected_logits(tokens)
    assert np.linalg.norm(logits - expected) < tolerance * np.linalg.norm(expected)
