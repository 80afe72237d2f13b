"""A kernel as MLIR text. `reader.py` is its inverse."""

from __future__ import annotations

from kachel.dialect.operations import literal, type_name
from kachel.dialect.text import commas, region, string
from kachel.dialect.writer.statements import write_statements
from kachel.dialect.writer.values import FUNCTIONS, Values, memref
from kachel.ir.expr import Const, Param, known
from kachel.ir.kernel import Kernel, strides_of
from kachel.ir.nodes import find
from kachel.ir.program import Buffer, Role


def write(kernel: Kernel) -> str:
    values = Values()
    arguments = [_argument(buffer, buffer in kernel.bound, values) for buffer in kernel.arguments]
    arguments += [_param(param, values) for param in kernel.params]
    for tile in kernel.tiles:
        name, size = string(tile.param.name), values.bind(tile.param)
        facts = f"name = {name}, align = {tile.align}, pinned = {tile.pinned or 0}"
        values.lines.append(f'{size} = "tile.size"() {{{facts}}} : () -> index')
    for buffer in kernel.arguments:
        _describe(buffer, values)
    tables = [_table(b, values) for b in find(kernel.body, Buffer) if b.role is Role.TABLE]
    write_statements(kernel.body, values)
    head = f"func.func @{string(kernel.name)}(\n    " + ",\n    ".join(arguments) + ")"
    function = region(head, [*values.head, *values.lines, "return"])
    declarations = [
        f"func.func private @{name}{signature}"
        for name, signature in FUNCTIONS.items()
        if f"func.call @{name}(" in function
    ]
    return region("module", [*tables, function, *declarations]) + "\n"


def _argument(buffer: Buffer, bound: bool, values: Values) -> str:
    facts = f"kachel.name = {string(buffer.name)}, kachel.{buffer.role}"
    return f"{values.bind(buffer)}: {memref(buffer)} {{{facts}{', kachel.bound' * bound}}}"


def _param(param: Param, values: Values) -> str:
    limits = f", kachel.limits = array<i64: {commas(param.limits)}>" if param.limits else ""
    facts = f"kachel.name = {string(param.name)}{limits}"
    return f"{values.bind(param)}: {type_name(param.type)} {{{facts}}}"


def _describe(buffer: Buffer, values: Values) -> None:
    """Tie the dynamic extents and strides of an argument to the parameters."""
    if any(value.names for value in buffer.shape + buffer.strides):
        sizes, strides = values.mixed(buffer.shape), values.mixed(strides_of(buffer))
        values.variables[buffer] = values.let(
            f"memref.reinterpret_cast {values.variables[buffer]} to offset: [0], sizes: {sizes}, "
            f"strides: {strides} : {memref(buffer)} to {memref(buffer)}",
            buffer.label,
        )


def _table(buffer: Buffer, values: Values) -> str:
    items = [literal(value) for value in buffer.values if isinstance(value, Const)]
    for extent in reversed(buffer.shape):
        size = known(extent) or 1
        items = [f"[{commas(items[at : at + size])}]" for at in range(0, len(items), size)]
    symbol, type = f"@{string(buffer.name + '.table')}", memref(buffer)
    values.lines.append(f"{values.bind(buffer)} = memref.get_global {symbol} : {type}")
    return f'memref.global "private" constant {symbol} : {type} = dense<{items[0]}>'
