"""The tensors of a graph, each as a formula of its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from kachel.ir.types import Type
from kachel.torch.backend.sizes import Index, Size, product
from kachel.torch.shapes import DTYPES

_TAKEN = "bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"
TYPES = {DTYPES[type]: type for type in map(Type, _TAKEN)}
"""By PyTorch's type."""

At = Sequence[Index]
"""An element's subscripts."""


class Spec(NamedTuple):
    shape: tuple[Size, ...]
    type: Type


class Kind(Enum):
    GIVEN = auto()
    """An input of the graph, or a result of PyTorch's."""
    VIEW = auto()
    POINTWISE = auto()
    REDUCTION = auto()
    """Or anything else that cannot be a part of an epilogue."""
    LAYER = auto()
    """Enough work to be the centre of a kernel, such as a product or a convolution."""


@dataclass(eq=False)
class Value:
    shape: tuple[Size, ...]
    type: Type
    kind: Kind
    operands: Sequence[Value] = ()
    """Those that it may compute in line. One that it reads twice is listed twice."""
    in_memory: Sequence[Value] = ()
    """Those that it reads so often, or so irregularly, that they should be stored."""
    formula: Callable[[Any, At], str] | None = None
    """Given a `Writer`, the text of an element."""
    subscripts: Callable[[At], At] | None = None
    """Or, for a view, where that element is in its operand."""
    statements: Callable[[Any, str], None] | None = None
    """Or what fills the buffer of this name."""
    order: Sequence[int] | None = None
    """Its axes in memory, the outermost first. Before it is stored, those that it prefers."""
    strides: tuple[Size, ...] | None = None
    """Set if PyTorch's code will see it, and so expects these."""
    name: str = ""
    """That of its operator."""
    is_constant: bool = field(init=False)
    """Whether it depends on weights alone."""

    def __post_init__(self) -> None:
        self.is_constant = self.kind is not Kind.GIVEN and all(x.is_constant for x in self.inputs)

    @property
    def inputs(self) -> list[Value]:
        return [*self.operands, *self.in_memory]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def layout(self) -> tuple[Size, ...]:
        """Its strides, once it has been given a place."""
        if self.strides is not None:
            return self.strides
        order = list(self.order or range(self.rank))
        inner = [order[order.index(axis) + 1 :] for axis in range(self.rank)]
        return tuple(product(self.shape[axis] for axis in axes) for axes in inner)


def wide(type: Type) -> Type:
    """What floats of this type are computed in."""
    return type.wide if type.is_float else type


def converted(text: str, source: Type | None, target: Type) -> str:
    """As PyTorch converts. With no `source`, the text may have any type."""
    if source is target:
        return text
    if target is Type.BOOL:
        return f"({text} != 0)"
    if source and source.is_float and target.is_integer and target.bytes < 4:
        text = f"i64({text})"  # PyTorch wraps where the language would saturate.
    return f"{target}({text})"


def rounded(text: str, type: Type) -> str:
    """The result of arithmetic on operands of this type."""
    return text if type in (Type.F32, Type.F64) else converted(text, None, type)


def view(x: Value, shape: Sequence[Size], subscripts: Callable[[At], At]) -> Value:
    return Value(tuple(shape), x.type, Kind.VIEW, [x], subscripts=subscripts)


def broadcast(x: Value, at: At) -> At:
    """Where an element of a larger tensor finds its operand in `x`."""
    pairs = zip(x.shape, at[len(at) - x.rank :], strict=True)
    return [Index() if extent == 1 else index for extent, index in pairs]


def replaced(items: Sequence[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]
