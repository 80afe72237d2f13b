"""Text from a pretrained language model, on Kachel's kernels alone.

    pip install huggingface_hub safetensors tokenizers
    python examples/language_model.py [--weights f32 bf16 8 4] [--compare] [PROMPT]

The model is HuggingFaceTB/SmolLM2-135M-Instruct, from huggingface.co, or a folder with another of
its kind. `--compare` needs `transformers` and PyTorch, and checks the logits and the speed.
"""

import argparse
import itertools
import json
import math
import statistics
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import kachel
from kachel import hardware, ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMS = ("f32", "bf16", "8", "4")
GROUP = 32
LANES = hardware.host().vector.bytes
"""The rows of a panel: four vectors of `f32` results."""
CHUNK = 32
"""A prompt is read so many tokens at a time."""
MATRICES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
SAMPLE = (
    "A river begins as rain or melting snow on high ground. Small streams run downhill, join one "
    "another and grow wider, carrying sand and stones with them. Where the land is steep, the "
    "water moves quickly and cuts a narrow valley. Further down it slows, drops what it was "
    "carrying and winds across a flat plain. People have always settled on such plains, because "
    "the soil is rich and boats can reach the sea. They built mills to grind their grain, bridges "
    "to carry their roads, and walls to keep the floods away from their houses. Today many of the "
    "largest cities in the world still stand where a river meets the coast."
)


def load(name):
    return kachel.load(Path(__file__).with_suffix(".tile"), name, warn=False)


def in_panels(matrix, form):
    """A matrix in the layout of the kernels, and its scales if it is quantised."""
    panels, groups = len(matrix) // LANES, matrix.shape[1] // GROUP
    if form in ("f32", "bf16"):
        elements, scales = matrix.astype("f4" if form == "f32" else ml_dtypes.bfloat16), None
    else:
        elements, scales = ops.quantise(matrix, bits=int(form), group=GROUP)
        scales = scales.astype("f2").reshape(panels, LANES, groups).transpose(0, 2, 1)
    word = 1 if scales is None else 4
    return elements.reshape(panels, LANES, groups, -1, word).transpose(0, 2, 3, 1, 4), scales


def stacked(count, parts):
    """Each of the arrays that `parts` gives for `count` numbers, copied into one of its kind."""
    wholes = []
    for number in range(count):
        arrays = parts(number)
        wholes = wholes or [
            x if x is None else kachel.runtime.empty((count, *x.shape), x.dtype) for x in arrays
        ]
        for whole, part in zip(wholes, arrays, strict=True):
            if part is not None:
                whole[number] = part
    return wholes


class Model:
    """`read(name, rows)` gives rows of a tensor, by the names that `transformers` uses."""

    def __init__(self, config, read, form, context):
        layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
        width = config["hidden_size"] // heads

        def of_layer(layer, name):
            return read(f"model.layers.{layer}.{name}.weight", slice(None))

        def matrices(names):
            def matrix(layer):
                return in_panels(np.concatenate([of_layer(layer, name) for name in names]), form)

            return stacked(layers, matrix)

        def embedding_panel(panel):
            # The embedding also gives the logits, which suffer most from 4 bits.
            rows = read("model.embed_tokens.weight", slice(panel * LANES, (panel + 1) * LANES))
            return [x if x is None else x[0] for x in in_panels(rows, form.replace("4", "8"))]

        arrays = {name: matrices(names) for name, names in MATRICES.items()}
        arrays["embedding"] = stacked(config["vocab_size"] // LANES, embedding_panel)
        self.arrays = {name: codes for name, (codes, _) in arrays.items()}
        self.arrays |= {f"{name}_scales": scales for name, (_, scales) in arrays.items()}
        norms = "input_layernorm", "post_attention_layernorm"
        gains = [[of_layer(layer, name) for name in norms] for layer in range(layers)]
        rates = config["rope_theta"] ** -(np.arange(0, width, 2) / width)
        cache = layers, 1, config["num_key_value_heads"], context + CHUNK, width
        self.arrays |= {
            "gains": np.array(gains, "f4"),
            "angles": np.exp(1j * np.arange(context + CHUNK)[:, None] * rates).astype("c8"),
            "keys": np.zeros(cache, "f4" if form == "f32" else "f2"),
            "values": np.zeros(cache, "f4" if form == "f32" else "f2"),
        }
        self.gain = read("model.norm.weight", slice(None)).astype("f4")
        epsilon = config["rms_norm_eps"]
        self.decoder = load("decoder").bind(H=heads, F=config["intermediate_size"], epsilon=epsilon)
        self.head = load("logits").bind(epsilon=epsilon)
        self.likeliest, self.surprise = load("likeliest"), load("surprise")

    @property
    def bytes(self):
        return sum(array.nbytes for array in self.arrays.values() if array is not None)

    def logits(self, x):
        return self.head(x, self.gain, self.arrays["embedding"], self.arrays["embedding_scales"])

    def read(self, tokens):
        """The last layer's result for each chunk. Padding is harmless, as no token sees ahead."""
        for at in range(0, len(tokens), CHUNK):
            chunk = np.resize(np.int64(tokens[at : at + CHUNK]), CHUNK)
            yield self.decoder(chunk, at, **self.arrays)

    def step(self, token, at):
        return self.logits(self.decoder(np.int64([token]), at, **self.arrays))[0]

    def generate(self, prompt, count):
        """The likeliest token, again and again. The first runs all the code that the rest need."""
        for _ in self.read(prompt[:-1]):
            pass
        token = prompt[-1]
        for at in range(len(prompt) - 1, len(prompt) - 1 + count):
            token = int(self.likeliest(self.step(token, at)))
            yield token

    def perplexity(self, tokens):
        labels = np.resize(np.int64(tokens[1:]), (math.ceil((len(tokens) - 1) / CHUNK), CHUNK))
        nats = map(self.surprise, map(self.logits, self.read(tokens[:-1])), labels)
        return math.exp(np.concatenate(list(nats))[: len(tokens) - 1].mean())


def timed(tokens):
    """Some tokens, and how many came in a second after the first."""
    pairs = [(token, time.perf_counter()) for token in tokens]
    tokens, times = zip(*pairs, strict=True)
    return tokens, 1 / statistics.median(np.diff(times))


def compare(folder, model, prompt, count):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours = np.concatenate([model.logits(x) for x in model.read(prompt)])[: len(prompt)]
    theirs = peer(torch.tensor([prompt])).logits[0].numpy()
    print(f"the logits of transformers differ by at most {abs(ours - theirs).max():.1e}")

    def generate():
        tokens, cache = torch.tensor([prompt]), None
        for _ in range(count):
            result = peer(tokens, past_key_values=cache)
            tokens, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
            yield int(tokens)

    print(f"PyTorch in f32: {timed(generate())[1]:.1f} tokens a second")


def main():
    from huggingface_hub import snapshot_download
    from safetensors import safe_open
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default=MODEL, help="a name at huggingface.co, or a folder")
    parser.add_argument("--weights", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--compare", action="store_true")
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")

    folder = Path(options.model)
    if not folder.is_dir():
        files = ["config.json", "tokenizer.json", "model.safetensors"]
        folder = Path(snapshot_download(options.model, allow_patterns=files))
    config = json.loads((folder / "config.json").read_bytes())
    if (
        config["model_type"] != "llama"
        or not config["tie_word_embeddings"]
        or config.get("rope_scaling")
    ):
        parser.error("the model must be a Llama with tied embeddings and plain rotary positions")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    chat = f"<|im_start|>user\n{options.prompt}<|im_end|>\n<|im_start|>assistant\n"
    prompt, sample = tokenizer.encode(chat).ids, tokenizer.encode(SAMPLE).ids

    for form in options.weights:
        with safe_open(folder / "model.safetensors", "numpy") as file:
            context = max(len(prompt) + options.tokens, len(sample))
            model = Model(config, lambda name, rows: file.get_slice(name)[rows], form, context)
        tokens, rate = timed(model.generate(prompt, options.tokens))
        text = tokenizer.decode([*itertools.takewhile(config["eos_token_id"].__ne__, tokens)])
        print(f"\n{form if 'f' in form else f'{form} bits'}: {model.bytes / 1e6:.0f} MB,", end=" ")
        print(f"{rate:.1f} tokens a second, perplexity {model.perplexity(sample):.2f}\n{text}")
        if options.compare and form == "f32":
            compare(folder, model, prompt, options.tokens)
        del model


if __name__ == "__main__":
    main()
