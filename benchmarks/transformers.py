"""Attention from its formula, and products with narrow weights."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path

import numpy as np

import kachel
from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work, random_array
from benchmarks.peers import (
    ONNX_RUNTIME,
    PYTORCH,
    onnx_graph,
    onnx_node,
    onnx_runtime,
    pytorch,
    tensor,
)
from kachel import ops
from kachel.ir.types import Type
from kachel.runtime.memory import Array

_SOURCE = Path(__file__).with_suffix(".tile")
_HEADS, _WIDTH, _GROUP = 8, 64, 32


def _load(name: str) -> kachel.Op:
    return kachel.load(_SOURCE, name)


def _attention(spelling: str, length: int, type: Type) -> Setup:
    q, k, v = (random_array(seed, _HEADS, length, _WIDTH, type=type) for seed in range(3))

    def with_pytorch() -> Contender:
        attend, heads = pytorch().nn.functional.scaled_dot_product_attention, map(tensor, (q, k, v))
        call = partial(attend, *(x[None] for x in heads), is_causal=True)
        return Contender(call, lambda y: y[0, :1, :64].float().numpy())

    op = partial(ops.attention, causal=True) if spelling == "library" else _load(spelling)
    return Setup(
        {
            KACHEL: lambda: Contender(partial(op, q, k, v), lambda y: y[:1, :64]),
            PYTORCH: with_pytorch,
        },
        ops.reference.attention(q[:1, :64], k[:1, :64], v[:1, :64], causal=True),
        Work(2 * _HEADS * length * (length + 1) * _WIDTH, 3 * q.nbytes, q.nbytes),
        2e-5 if type is Type.F32 else 1e-2,
    )


def _log_sum_exp(x: Array) -> Array:
    top = x.max(1)
    result: Array = top + np.log(np.exp(x - top[:, None]).sum(1, dtype=np.float64))
    return result


def _cross_entropy(m: int, k: int, n: int) -> Setup:
    x, w, labels = random_array(0, m, k), random_array(1, n, k, terms=k), np.arange(m) * 97 % n

    def with_pytorch() -> Contender:
        functions, (a, b, c) = pytorch().nn.functional, map(tensor, (x, w, labels))
        return Contender(
            lambda: functions.cross_entropy(functions.linear(a, b), c, reduction="none")
        )

    logits = x @ w.T
    return Setup(
        {
            KACHEL: lambda: Contender(partial(_load("cross_entropy"), x, w, labels)),
            PYTORCH: with_pytorch,
        },
        _log_sum_exp(logits) - logits[np.arange(m), labels],
        Work(2 * m * k * n, x.nbytes + w.nbytes, 4 * m),
    )


def _rows(m: int, n: int) -> Setup:
    x = random_array(0, m, n)
    return Setup(
        {
            KACHEL: lambda: Contender(partial(_load("log_sum_exp"), x)),
            PYTORCH: lambda: Contender(partial(pytorch().logsumexp, tensor(x), 1)),
        },
        _log_sum_exp(x),
        Work(0, x.nbytes, 4 * m),
    )


def _dense(m: int, k: int, n: int, type: Type) -> Setup:
    """ONNX Runtime computes in `f32` only with `f32` weights, so it gets those."""
    x, w = random_array(0, m, k), random_array(1, n, k, type=type)
    wide = np.ascontiguousarray(w.astype(np.float32).T)
    return Setup(
        {
            KACHEL: lambda: Contender(partial(_load("dense").bind(w=w), x)),
            ONNX_RUNTIME: partial(onnx_runtime, [("MatMul", ["w"], {})], x, {"w": wide}),
        },
        x.astype(np.float64) @ wide,
        Work(2 * m * k * n, w.nbytes, 4 * m * n),
    )


def _quantised(m: int, k: int, n: int, bits: int, *, is_integer: bool) -> Setup:
    x, (codes, scales) = random_array(0, m, k), ops.quantise(random_array(1, n, k), bits=bits)
    unsigned = codes if bits == 4 else codes.view(np.uint8) ^ 0x80
    inputs = {"x": x, "codes": unsigned.reshape(n, k // _GROUP, -1), "scales": scales.ravel()}
    options = {
        "K": k,
        "N": n,
        "bits": bits,
        "block_size": _GROUP,
        "accuracy_level": 4 if is_integer else 1,
    }
    layer = partial(ops.prepare_quantised_linear, codes, scales, quantise_input=is_integer)
    peer = partial(onnx_node, "MatMulNBits", inputs, ["codes", "scales"], domain="com.microsoft")
    return Setup(
        {KACHEL: lambda: Contender(partial(layer(), x)), ONNX_RUNTIME: partial(peer, **options)},
        ops.reference.quantised_linear(x, codes, scales, quantise_input=is_integer),
        Work(0 if is_integer else 2 * m * k * n, codes.nbytes + scales.nbytes, 4 * m * n),
        1e-3 if is_integer else 2e-5,
    )


def _bytes(m: int, k: int, n: int) -> Setup:
    x, w = (np.random.default_rng(rows).integers(-128, 128, (rows, k), np.int8) for rows in (m, n))
    return Setup(
        {
            KACHEL: lambda: Contender(partial(_load("bytes").bind(w=w), x)),
            PYTORCH: lambda: Contender(partial(pytorch()._int_mm, tensor(x), tensor(w).T)),
        },
        x.astype(np.float64) @ w.T.astype(np.float64),
    )


def _encoder(batch: int, length: int, *, is_dynamic: bool) -> Setup:
    """With the sizes of MiniLM. ONNX Runtime gets the fused operators of its optimiser."""
    width, wide = 384, 1536
    shapes = {"qkv": (width, 3 * width), "qkv_bias": (3 * width,), "out": (width, width)}
    shapes |= {
        "up": (width, wide),
        "up_bias": (wide,),
        "down": (wide, width),
        "vectors": (6, width),
    }
    weights = {
        name: random_array(n, *shape, terms=shape[0])
        for n, (name, shape) in enumerate(shapes.items())
    }
    inputs = {"x": random_array(9, batch, length, width), "valid": np.ones((batch, length), "i4")}
    source = _SOURCE.read_text(encoding="utf-8")
    source = source if is_dynamic else re.sub(r"dynamic B .*", "", source)
    op = kachel.compile(source, "encoder").bind(**weights)

    def with_onnx_runtime() -> Contender:
        from onnx.helper import make_node

        fused = partial(make_node, domain="com.microsoft")
        nodes = [
            fused("Attention", ["x", "qkv", "qkv_bias", "valid"], ["mixed"], num_heads=12),
            make_node("MatMul", ["mixed", "out"], ["first"]),
            fused("SkipLayerNormalization", ["first", "x", "v1", "v2", "v0"], ["half"]),
            make_node("MatMul", ["half", "up"], ["wide"]),
            fused("BiasGelu", ["wide", "up_bias"], ["active"]),
            make_node("MatMul", ["active", "down"], ["second"]),
            fused("SkipLayerNormalization", ["second", "half", "v4", "v5", "v3"], ["y"]),
        ]
        rows = {f"v{n}": row for n, row in enumerate(weights["vectors"])}
        matrices = {name: array for name, array in weights.items() if name != "vectors"}
        return onnx_graph(nodes, inputs, matrices | rows)

    contenders = {KACHEL: lambda: Contender(partial(op, **inputs)), ONNX_RUNTIME: with_onnx_runtime}
    flops = 2 * batch * length * width * (4 * width + 2 * wide + 2 * length)
    read = sum(array.nbytes for array in weights.values())
    return Setup(contenders, op.reference(**inputs), Work(flops, read, inputs["x"].nbytes))


_LAYERS = (1, 4096, 16384), (1, 2048, 2048), (128, 2048, 2048)

FAMILIES = {
    "attention": Family(
        "Causal attention with 8 heads of 64, by its mask's spelling and length, and its kin.",
        (PYTORCH,),
        [
            *(
                Case(f"{spelling} {length} {type}", partial(_attention, spelling, length, type))
                for spelling in ("condition", "addend", "triangle", "library")
                for length in (512, 2048, 8192)
                for type in (Type.F32, Type.BF16)
            ),
            Case("cross_entropy 256x576x49152", partial(_cross_entropy, 256, 576, 49152)),
            Case("log_sum_exp 1x30000000", partial(_rows, 1, 30_000_000)),
            Case("log_sum_exp 64x500000", partial(_rows, 64, 500_000)),
        ],
    ),
    "encoder": Family(
        "A layer of MiniLM, by batch and length: from one variant for all, and with fixed sizes.",
        (ONNX_RUNTIME,),
        [
            Case(f"{kind} {b}x{s}", partial(_encoder, b, s, is_dynamic=kind == "dynamic"))
            for b, s in ((1, 8), (1, 40), (1, 128), (32, 40), (4, 256))
            for kind in ("dynamic", "fixed")
        ],
    ),
    "weights": Family(
        "x @ w.T with bound weights, by their type and that of x. Sizes are M x K x N.",
        (ONNX_RUNTIME, PYTORCH),
        [
            *(
                Case(f"{type} f32 {m}x{k}x{n}", partial(_dense, m, k, n, type))
                for type in (Type.F32, Type.BF16, Type.F8E4M3)
                for m, k, n in _LAYERS
            ),
            *(
                Case(
                    f"{bits}-bit {x} {m}x{k}x{n}",
                    partial(_quantised, m, k, n, bits, is_integer=x == "i8"),
                )
                for bits in (8, 4)
                for x in ("f32", "i8")
                for m, k, n in _LAYERS
            ),
            *(
                Case(f"i8 i8 {m}x{k}x{n}", partial(_bytes, m, k, n))
                for m, k, n in ((1024,) * 3, (128, 768, 3072))
            ),
        ],
    ),
}
