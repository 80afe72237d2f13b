"""Matrix products and attention."""

from __future__ import annotations

from typing import Any

from kachel.ir.types import Type
from kachel.torch.backend.rules.pointwise import literal, pointwise
from kachel.torch.backend.rules.table import require, rule
from kachel.torch.backend.sizes import spelt
from kachel.torch.backend.values import At, Kind, Spec, Value, broadcast, rounded, view, wide
from kachel.torch.backend.writer import Writer


def _product(out: Spec, left: Value, right: Value) -> Value:
    """Before it is rounded to a half type."""
    require(left.type is right.type is out.type is not Type.BOOL, "a product of mixed types")
    type = wide(out.type)

    def formula(writer: Writer, at: At) -> str:
        *batch, row, column = at
        writer.prefers(at)

        def term(inner: At) -> str:
            first = writer.read(left, [*batch, row, *inner])
            return f"{first} * {writer.read(right, [*batch, *inner, column])}"

        return rounded(f"sum({writer.over(left.shape[-1:], term, formula)})", type)

    return Value(out.shape, type, Kind.LAYER, in_memory=[left, right], formula=formula)


@rule("mm bmm")
def _multiply(out: Spec, left: Value, right: Value) -> Value:
    product = _product(out, left, right)
    return product if product.type is out.type else pointwise(out, "{0}", product)


@rule("addmm baddbmm")
def _multiply_and_add(
    out: Spec, bias: Value, left: Value, right: Value, beta: Any, alpha: Any
) -> Value:
    """With a `beta` of 0, not even a NaN in the bias counts."""
    product = _product(out, left, right)
    scaled = [
        f"{{{number}}}" if factor == 1 else f"{literal(factor, out.type)} * {{{number}}}"
        for number, factor in enumerate((alpha, beta) if beta != 0 else (alpha,))
    ]
    operands = (product, bias)[: len(scaled)]
    template = rounded(f"({' + '.join(scaled)})", out.type)
    return pointwise(out, template, *operands, types=[product.type] * len(operands))


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    outs: list[Spec],
    q: Value,
    k: Value,
    v: Value,
    dropout: float,
    causal: bool,
    mask: Value | None,
    scale: float | None,
) -> list[Value | None]:
    """The second result is for PyTorch's backward operator, which is decomposed without it."""
    require(dropout == 0 and q.shape[0] == k.shape[0], "dropout, or a broadcast batch")
    operands = [q, k, v]
    if mask is not None:
        shape = (*q.shape[:3], k.shape[2])
        operands.append(view(mask, shape, lambda at: broadcast(mask, at)))
    factor = f"1 / sqrt({spelt(q.shape[3])})" if scale is None else spelt(scale)

    def statements(writer: Writer, y: str) -> None:
        arguments = ", ".join(map(writer.tensor, operands))
        attention = writer.uses("attention")
        writer.line(f"{y} = {attention}({arguments}, scale={factor}, causal={causal})")

    heads_inside = 0, 2, 1, 3
    y = Value(*outs[0], Kind.LAYER, in_memory=operands, statements=statements, order=heads_inside)
    return [y, None]
