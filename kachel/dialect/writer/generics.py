"""The text of a `linalg.generic`: its operands, their maps, and its body."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kachel.dialect.operations import type_name
from kachel.dialect.text import commas, region, string
from kachel.dialect.writer.values import Values, memref
from kachel.ir.affine import Affine, affine
from kachel.ir.expr import ONE, ZERO, Index, known, linear
from kachel.ir.kernel import (
    Generic,
    Kind,
    Load,
    Prefetch,
    Store,
    always_evaluated,
    strides_of,
    written,
)
from kachel.ir.program import Body, Buffer
from kachel.ir.types import Type


@dataclass(frozen=True)
class _Operand:
    element: Load | None
    """None if it only has a shape."""
    name: str
    type: str
    results: list[str]
    """Those of its indexing map."""


def write_generic(generic: Generic, values: Values, statements: Callable[[Body], None]) -> str:
    axes = generic.axes
    is_empty = any((known(axis.stop) or 0) < 0 for axis in axes)  # No view has such an extent.
    loads, store = ([], None) if is_empty else _describable(generic, values)
    inputs = [_view(element, axes, values) for element in loads]
    outputs = [_view(store.target, axes, values)] if store else []
    plain = {result for operand in inputs + outputs for result in operand.results}
    if not plain.issuperset(_dimensions(axes)):
        inputs.append(_domain(axes, values))
    with values.scope() as lines:
        arguments = commas(_argument(operand.element, values) for operand in inputs + outputs)
        names = list(map(values.bind, axes))
        statements(generic.body[:-1] if store else generic.body)
        result = f" {values(store.value)} : {type_name(store.buffer.type)}" if store else ""
        lines.append(f"linalg.yield{result}")
    used = set(re.findall(r"%[\w-]+", " ".join(lines)))
    indices = [
        f"{name} = linalg.index {at} : index" for at, name in enumerate(names) if name in used
    ]
    return region(_head(generic, inputs, outputs), [f"^bb0({arguments}):", *indices, *lines])


def _describable(generic: Generic, values: Values) -> tuple[list[Load], Store | None]:
    """The accesses that can be operands. The others stay in the body."""
    changed = written(generic.body)

    def is_operand(element: Load) -> bool:
        forms = [affine(subscript, generic.axes) for subscript in element.indices]
        # MLIR takes the strides of an empty array for unknown, so no view of one would verify.
        return ZERO not in element.buffer.shape and all(
            not form.irregular
            and all(step > 0 for step in form.steps.values())
            and form.base.names.isdisjoint(changed)
            and not values.may_fault(form.base)
            for form in forms
        )

    stores = [statement for statement in generic.body if isinstance(statement, Store)]
    parts = (part for store in stores for part in always_evaluated(store.value))
    loads = [part for part in dict.fromkeys(parts) if isinstance(part, Load) and part.indices]
    inputs = [element for element in loads if element.buffer not in changed and is_operand(element)]
    is_single = stores and all(isinstance(other, Prefetch) for other in generic.body[:-1])
    return inputs, stores[0] if is_single and is_operand(stores[0].target) else None


def _view(element: Load, axes: tuple[Index, ...], values: Values) -> _Operand:
    buffer = element.buffer
    forms = [affine(subscript, axes) for subscript in element.indices]
    results = [_result(form, axes) for form in forms]
    starts = [form.base for form in forms]
    shape = [linear(((a.stop - 1, step) for a, step in form.steps.items()), 1) for form in forms]
    whole = values.variables[buffer]
    if tuple(shape) == buffer.shape and all(start is ZERO for start in starts):
        return _Operand(element, whole, memref(buffer), results)
    parts = [start * stride for start, stride in zip(starts, strides_of(buffer), strict=True)]
    static = all(known(part) is not None for part in parts)
    type = memref(buffer, shape, known(linear((part, 1) for part in parts)) if static else None)
    ranges = f"{values.mixed(starts)} {values.mixed(shape)} {values.mixed([ONE] * len(shape))}"
    name = values.let(f"memref.subview {whole}{ranges} : {memref(buffer)} to {type}", buffer.label)
    return _Operand(element, name, type, results)


def _result(form: Affine, axes: tuple[Index, ...]) -> str:
    pairs = zip(_dimensions(axes), map(form.steps.get, axes), strict=True)
    return " + ".join(name + f" * {step}" * (step > 1) for name, step in pairs if step) or "0"


def _domain(axes: tuple[Index, ...], values: Values) -> _Operand:
    """An operand that only has a shape, since `linalg` takes its loop bounds from operands."""
    shape = tuple(ZERO if (known(axis.stop) or 0) < 0 else axis.stop for axis in axes)
    zeros = (ZERO,) * len(axes)
    type = memref(Buffer("", Type.I8, shape, strides=zeros), shape)
    point = values.let("memref.alloca() : memref<i8>", "point")
    text = (
        f"memref.reinterpret_cast {point} to offset: [0], sizes: {values.mixed(shape)}, "
        f"strides: {values.mixed(zeros)} : memref<i8> to {type}"
    )
    return _Operand(None, values.let(text, "domain"), type, _dimensions(axes))


def _argument(element: Load | None, values: Values) -> str:
    if element is None:
        return f"{values.names.new('point')}: i8"
    values.remember(element, name := values.names.new(element.buffer.label))
    return f"{name}: {type_name(element.type)}"


def _dimensions(axes: tuple[Index, ...]) -> list[str]:
    return [f"d{position}" for position in range(len(axes))]


def _head(generic: Generic, inputs: list[_Operand], outputs: list[_Operand]) -> str:
    dimensions = commas(_dimensions(generic.axes))
    maps = commas(f"affine_map<({dimensions}) -> ({commas(o.results)})>" for o in inputs + outputs)
    kinds = commas('"parallel"' if k is Kind.PARALLEL else '"reduction"' for k in generic.kinds)
    lines = [f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"]
    lines += [
        f"{word}({commas(o.name for o in operands)} : {commas(o.type for o in operands)})"
        for word, operands in (("ins", inputs), ("outs", outputs))
        if operands
    ]
    return "\n    ".join([*lines, f"attrs = {{{commas(_facts(generic))}}}"])


def _facts(generic: Generic) -> Iterator[str]:
    yield f"kachel.names = [{commas(string(axis.name) for axis in generic.axes)}]"
    yield f"kachel.line = {generic.line}"
    if Kind.ORDERED in generic.kinds:
        yield "kachel.ordered"
    if schedule := generic.schedule:
        yield f"kachel.steps = array<i64: {commas(schedule.steps)}>"
        if schedule.vector is not None:
            yield f"kachel.vector = array<i64: {schedule.vector}, {schedule.lanes}>"
    if generic.joined:
        yield "kachel.joined"
