"""An op as PTX and a launch description, for `loader.py`."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kachel.errors import Fault
from kachel.files import write_files
from kachel.ir import expr as e
from kachel.ir.nodes import substitute
from kachel.lowering.gpu.formulas import formula, is_formula
from kachel.lowering.gpu.manifest import fault_of
from kachel.runtime.call import gpu as gpu_calls
from kachel.runtime.export.interface import Argument, Interface, interface_of, solve_sizes
from kachel.runtime.export.variants import Box, example_case
from kachel.runtime.gpu import loader
from kachel.runtime.op import Op
from kachel.runtime.strides import copy_of, span


def export(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> loader.Exported:
    """For calls that differ from this one in floats, or in dynamic values of its variant."""
    request = op._request(tuple(args), kwargs)
    inputs = [x if span(x) == x.nbytes else copy_of(x) for x in request.inputs]
    interface = interface_of(request._replace(inputs=inputs), {})
    case = example_case(interface)
    kernels = op._caller.compiler.compiled(gpu_calls.for_driver, request.call.program, case.spec)
    facts = {"format": loader.FORMAT, "op": op.name, "hardware": op.hardware.name}
    signature = _signature(interface, case.box)
    return loader.Exported(kernels.code, {**facts, **signature, **kernels.manifest})


def save(
    exported: loader.Exported, folder: Path, name: str, inputs: Collection[Path] = ()
) -> list[Path]:
    """Write the PTX, its launch description and the loader, overwriting none of `inputs`."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [
        (folder / f"{name}.ptx", exported.code.encode()),
        (folder / f"{name}.json", f"{json.dumps(exported.manifest)}\n".encode()),
        (folder / "kachel_loader.py", Path(loader.__file__).read_bytes()),
    ]
    write_files(files, inputs)
    return [path for path, _ in files]


def _signature(interface: Interface, box: Box) -> dict[str, Any]:
    """A value that the loader cannot compute with is pinned to that of the example."""
    program, example = interface.program, interface.example
    ranges: dict[str, Any] = {param.name: limits for param, limits in box.items()}

    def computed(value: e.Expr) -> Any:
        if is_formula(value):
            return formula(value)
        ranges.update({p.name: (example[p],) * 2 for p in example if p in value.names})
        return int(e.value_of(value, example))

    def described(argument: Argument) -> dict[str, Any]:
        name, type = argument.buffer.label, argument.buffer.type.dtype.name
        shape = list(map(computed, argument.extents))
        facts = {"name": name, "type": type, "shape": shape, "order": argument.order}
        return facts | {"inout": True} if argument.buffer in program.updated else facts

    sizes = {
        size.name: formula(value) if is_formula(value) else int(example[size])
        for size, value in substitute(tuple(solve_sizes(program)[1].items()), interface.fixed)
        if size in interface.dynamic
    }
    return {
        "inputs": list(map(described, interface.inputs)),
        "outputs": list(map(described, interface.outputs)),
        "attributes": {param.name: example[param] for param in interface.attributes},
        "sizes": sizes,
        "requires": [(computed(test), fault_of(fault)) for test, fault in _requires(interface)],
        "limits": ranges,
    }


def _requires(interface: Interface) -> Iterator[tuple[e.Expr, Fault]]:
    """The op's `require`s, and that each axis is empty only if it is in the example."""
    program = interface.program
    for each in program.requires:
        if (test := substitute(each.test, interface.fixed)) is not e.TRUE:
            yield test, Fault(ValueError, each.where, each.message)
    for extent in interface.open_extents:
        is_empty = not e.value_of(extent, interface.example)
        message = f"it was exported with an axis {'empty' if is_empty else 'not empty'}"
        test = e.apply("eq" if is_empty else "lt", e.ZERO, extent)
        yield test, Fault(ValueError, program.where, message)
