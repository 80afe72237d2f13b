"""Give every array one axis, so that a subscript is an offset."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from kachel.ir.expr import ONE, Expr, apply, cast, const, linear
from kachel.ir.kernel import REGISTERS, Kernel, Load, Prefetch, Store, address, load, strides_of
from kachel.ir.nodes import Node, rewrite
from kachel.ir.program import Buffer, Role
from kachel.ir.types import Type
from kachel.lowering.analysis.allocation import is_on_heap


def flatten(kernel: Kernel) -> Kernel:
    """Before: y[m, n] = sum[m, n].  After: y[256 * m + n] = sum, if `sum` is in registers."""
    arguments, body = rewrite((kernel.arguments, kernel.body), _flattened)
    return replace(kernel, arguments=arguments, body=body)


def _flattened(node: Node) -> Node | None:
    if isinstance(node, Buffer) and node.shape:
        if node.level == REGISTERS:
            return node.but(shape=(), strides=())
        return node.but(shape=(rewrite(_length(node), _flattened),), strides=(ONE,))
    if not (isinstance(node, Load | Store | Prefetch) and node.indices):
        return None
    buffer = rewrite(node.buffer, _flattened)
    offset = (rewrite(address(node), _flattened),) if buffer.shape else ()
    if isinstance(node, Store):
        return node.but(buffer=buffer, indices=offset, value=rewrite(node.value, _flattened))
    return load(buffer, offset) if isinstance(node, Load) else Prefetch(buffer, offset)


def _length(buffer: Buffer) -> Expr:
    if buffer.role is Role.LOCAL and is_on_heap(buffer):  # In floats, a huge size does not wrap.
        extents = (cast(extent, Type.F64) for extent in buffer.shape)
        size = reduce(lambda left, right: apply("mul", left, right), extents)
        return cast(apply("min", size, const(2**56, Type.F64)), Type.INDEX)
    pairs = zip(buffer.shape, strides_of(buffer), strict=True)
    return linear((((extent - 1) * stride, 1) for extent, stride in pairs), 1)
