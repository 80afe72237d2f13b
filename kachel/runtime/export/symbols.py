"""Several lowerings in one module, each with private names of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlir import ir

from kachel.lowering.codegen.frame import RUN
from kachel.lowering.pipeline import Lowering


def run_of(number: int) -> str:
    return _private(RUN, number)


def joined(lowerings: Sequence[Lowering], declared: Sequence[str]) -> list[str]:
    """The operations of all their modules, without the declarations that the caller makes."""
    operations: dict[str, str] = {}
    for number, lowering in enumerate(lowerings):
        operations.update(_renamed(lowering, number))
    return [text for name, text in operations.items() if name not in declared]


def _private(name: str, number: int) -> str:
    return f"variant{number}.{name}"


def _renamed(lowering: Lowering, number: int) -> Iterator[tuple[str, str]]:
    module = lowering.module()
    internal = ir.Attribute.parse("#llvm.linkage<internal>", module.context)
    for op in module.body.operations:
        if op.operation.name != "llvm.func" or len(op.regions[0].blocks):
            name = ir.SymbolTable.get_symbol_name(op).value
            ir.SymbolTable.replace_all_symbol_uses(name, _private(name, number), module.operation)
            ir.SymbolTable.set_symbol_name(op, _private(name, number))
            op.attributes["linkage"] = internal
    for op in module.body.operations:
        yield ir.SymbolTable.get_symbol_name(op).value, op.operation.get_asm(use_local_scope=True)
