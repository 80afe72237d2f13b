"""Index arithmetic in 32 bits wherever it fits. A GPU takes several instructions for 64."""

from __future__ import annotations

import math

from kachel.dialect.operations import spelling
from kachel.ir.expr import Apply, Const, Expr, Sum, index, known, linear, terms_of
from kachel.ir.types import Type
from kachel.lowering.codegen.builder import Value
from kachel.lowering.codegen.values import Active, Values, is_small

_LIMIT = 2**31
_ON_SMALL = frozenset(["floordiv", "mod", "min", "max", "lt", "le", "eq", "ne"])
"""Operations that can be done in 32 bits only if their operands fit, and not just the result."""


class NarrowValues(Values):
    def compute(self, node: Expr, where: Active) -> Value:
        if isinstance(node, Apply) and _fits_32_bits(node):
            result = self.in_32_bits(node, where)
            return result if node.type is Type.BOOL else self.builder.convert(result, Type.INDEX)
        return super().compute(node, where)

    def offset(self, address: Expr, length: int, where: Active) -> Value:
        """An element's offset. Its constant is added last, so that it folds into the address."""
        _, constant = terms_of(address)
        if length + abs(constant) >= _LIMIT:
            return self(address, where)
        wide = self.builder.convert(self.narrow(address - constant, where), Type.INDEX)
        return self.total([(wide, 1)], constant, Type.INDEX)

    def narrow(self, node: Expr, where: Active) -> Value:
        match node:
            case Const():
                return self.builder.constant(node.value, Type.I32)
            case Sum(terms, offset):
                return self.total(((self.narrow(t, where), f) for t, f in terms), offset, Type.I32)
            case Apply("mul", args):
                return self.builder.op("arith.muli", *(self.narrow(arg, where) for arg in args))
            case Apply() if _fits_32_bits(node):
                return self.in_32_bits(node, where)
        return self.builder.convert(self(node, where), Type.I32)

    def in_32_bits(self, node: Apply, where: Active) -> Value:
        key = Apply(node.op, node.args, Type.I32), where
        if (value := self.earlier(*key)) is None:
            builder, name = self.builder, spelling(node)
            assert isinstance(name, str)
            left, right = (self.narrow(arg, where) for arg in _reduced(node))
            if node.op in ("floordiv", "mod") and not known(node.args[1]):
                right = builder.op("arith.maxui", right, builder.constant(1, Type.I32))
            value = self.done[key] = builder.op(name, left, right)
        return value


def _reduced(node: Apply) -> tuple[Expr, ...]:
    """`(4 * i + 1) // 8` is `i // 2`. Unrolled neighbours then share the quotient and its loads."""
    (terms, offset), divisor = terms_of(node.args[0]), known(node.args[1])
    if node.op != "floordiv" or not divisor:
        return node.args
    common = math.gcd(divisor, *(factor for _, factor in terms))
    top = linear([(term, factor // common) for term, factor in terms], offset // common)
    return top, index(divisor // common)


def _fits_32_bits(node: Apply) -> bool:
    return (
        node.op in _ON_SMALL
        and node.args[0].type is Type.INDEX
        and all(map(is_small, node.args))
        and isinstance(spelling(node), str)
    )
