"""Pieces of syntax with what the checker makes of them, and the choice of the fewest casts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import product
from typing import NamedTuple

from kachel.dsl import make
from kachel.dsl.checker import builtins
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Entity, Scalar, Scope, Tensor
from kachel.dsl.syntax import Syntax
from kachel.errors import CompileError
from kachel.ir import expr as e
from kachel.ir.program import Assign, Buffer
from kachel.ir.types import Type

Template = Callable[..., Syntax]
"""One level of syntax, such as `a + b`, as a function of its operands."""


class Phrase(NamedTuple):
    node: Syntax
    value: Entity

    @property
    def scalar(self) -> Scalar:
        return self.value.as_scalar(make.NOWHERE)


Forms = Sequence[Phrase]
"""Spellings of one value, the shortest first: `0.5`, `f32(0.5)`. The last has the value's type."""


def type_name(type: Type) -> Syntax:
    return make.name("int" if type is Type.INDEX else type.value)


class Oracle:
    """Runs the checker on one level of syntax at a time, with names in place of the operands."""

    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def is_indexing(self) -> bool:
        return self._context.indexing

    def indexing(self, is_on: bool = True) -> AbstractContextManager[None]:
        """Enter or leave a subscript or a range, where all integers are 64-bit."""
        return self._context.setting(indexing=is_on)

    def _operands(self, values: Sequence[Entity]) -> AbstractContextManager[None]:
        scope = Scope(builtins.SCOPE)
        scope.values = {str(at): value for at, value in enumerate(values)}
        return self._context.setting(scope=scope, body=[], inlined_nodes=0)

    def build(self, template: Template, *operands: Phrase) -> Phrase:
        with self._operands([operand.value for operand in operands]):
            value = self._context.evaluate(template(*map(make.name, self._context.scope.values)))
        return Phrase(template(*[operand.node for operand in operands]), value)

    def literal(self, node: Syntax) -> Phrase:
        return self.build(lambda: node)

    def cast(self, operand: Phrase, type: Type) -> Phrase:
        return self.build(lambda x: make.call(type_name(type), x), operand)

    def shortest(self, template: Template, *operands: Forms) -> Phrase:
        """The first choice of forms that means what the last one does."""
        *shorter, last = product(*operands)
        exact = self.build(template, *last)
        for choice in shorter:
            with suppress(CompileError):
                if (phrase := self.build(template, *choice)).scalar.expr is exact.scalar.expr:
                    return phrase
        return exact

    def stored(
        self, forms: Forms, target: Type, sign: str = "=", type: Type | None = None
    ) -> Syntax:
        """The shortest right side of a statement. An update has the `type` that it is done in."""
        wanted = e.cast(forms[-1].scalar.expr, type or target)
        variable = Tensor(Buffer("target", target, ()))
        expected = e.apply("neg", wanted) if sign == "-=" else wanted
        for form in forms:
            with suppress(CompileError), self._operands([variable, form.value]):
                self._context.check(make.assignment(make.name("0"), sign, make.name("1")))
                match self._context.body:
                    case [Assign(value=value)] if value is expected:
                        return form.node
        return self.cast(forms[-1], wanted.type).node
