"""The arithmetic on shapes that Python does before a call, as an op that can be compiled."""

from __future__ import annotations

from dataclasses import replace

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.nodes import substitute
from kachel.ir.program import Assign, Buffer, Read, Role
from kachel.ir.types import Type
from kachel.ir.variant import Layout, Variant
from kachel.lowering.pipeline import Lowering
from kachel.runtime.export.interface import Interface, solve_sizes
from kachel.runtime.export.variants import Box


class Sizing:
    """Tests the `require`s, and computes each of `results` into an array of that length.

    Its params are the extents of the inputs, as C passes them, and then the open attributes.
    """

    def __init__(self, interface: Interface, ranges: Box, hardware: Hardware) -> None:
        self.interface, self.ranges = interface, ranges
        program = interface.program
        shapes = (extent for argument in interface.arguments for extent in argument.shape)
        wanted = dict.fromkeys([*interface.dynamic, *interface.open_extents, *shapes])
        self.results = [value for value in wanted if e.known(value) is None]

        attributes = {param: param.but(limits=ranges.get(param)) for param in interface.attributes}
        seen_from_c = replace(
            program,
            inputs=tuple(each.buffer.but(shape=each.shape) for each in interface.inputs),
            sizes=tuple(size for size in program.sizes if size in program.dynamic),
        )
        extents, sizes = solve_sizes(seen_from_c)
        values = {**interface.fixed, **attributes}
        values |= {size: substitute(value, attributes) for size, value in sizes.items()}

        layout = Layout((e.index(1 + len(self.results)),), (e.ONE,))
        target = Buffer("results.sizing", Type.INDEX, layout.shape, Role.OUTPUT)
        where = program.where
        stores = (
            Assign((), Read(target, (e.index(at),), None, where), None, value, e.TRUE, where)
            for at, value in enumerate(self.results)
        )
        body = (*program.requires, *stores)
        own = replace(program, inputs=(), outputs=(target,), fills=(e.ZERO,), tiles=(), body=body)
        params = (*extents, *attributes.values())
        self.lowering = Lowering(Variant(own, tuple(values.items()), params, (layout,)), hardware)
