"""Sizes and inputs for a call, where the command line gives none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kachel.cli.options import require_known
from kachel.dsl.binding import attribute_values
from kachel.dsl.definition import Definition
from kachel.dsl.sizes import Values, check, shape_of
from kachel.ir.expr import Expr, Index, Param, value_of
from kachel.ir.nodes import Node, find, names_in, rewrite
from kachel.ir.program import Assign, Buffer, Declare, Program, Read
from kachel.ir.types import Type
from kachel.runtime.memory import Array, empty

Shapes = Mapping[str, tuple[int, ...]]

_WORK_BITS = 24
"""The sizes that are made up multiply to about 2 to this power."""
_MAX_SIZE_BITS = 10
_WINDOW = 3
_CHUNK = 1 << 20


def sizes_and_settings(
    definition: Definition,
    program: Program,
    sizes: Mapping[str, int],
    settings: Mapping[str, Any],
    inputs: Mapping[str, Array],
) -> tuple[Values, dict[str, Any]]:
    """A value for each size and attribute, and by name, those attributes that were made up.

    An integer attribute with no default counts as a size if some tensor's shape depends on it.
    """
    in_shapes = names_in([buffer.shape for buffer in (*program.inputs, *program.outputs)])
    needed = [a for a in program.attributes if a.default is None and a.name not in settings]
    for attribute in needed:
        if attribute.is_list or attribute.params[0] not in in_shapes:
            name = attribute.name
            raise ValueError(f"{name} has no default: give it with --set {name}=VALUE")
    counts = [attribute.params[0] for attribute in needed]
    params = {param.name: param for param in (*program.sizes, *counts)}
    require_known("--size", sizes, params)

    values = attribute_values(
        program, {**dict.fromkeys(params, 1), **definition.defaults, **settings}
    )
    for param in counts:
        del values[param]
    values |= {params[name]: size for name, size in sizes.items()}
    values |= _sizes_of_inputs(program, inputs, values)
    values |= _default_sizes(program, [p for p in params.values() if p not in values], values)
    check(program.requires, values)
    return values, {param.name: values[param] for param in counts}


def _sizes_of_inputs(program: Program, inputs: Mapping[str, Array], known: Values) -> Values:
    """What some of the inputs say about the sizes. The call itself tests that all of them agree."""
    axes = [
        axis
        for buffer in program.inputs
        if buffer.label in inputs
        for axis in zip(buffer.shape, inputs[buffer.label].shape, strict=False)
    ]
    values = dict(known)
    for extent, length in sorted(axes, key=lambda axis: axis[0].depth) * len(program.sizes):
        unknown = [param for param in find(extent, Param) if param not in values]
        if len(unknown) == 1:
            at_1, at_2 = (int(value_of(extent, values | {unknown[0]: n})) for n in (1, 2))
            if at_2 != at_1:
                values[unknown[0]] = max(0, 1 + (length - at_1) // (at_2 - at_1))
    return values


def _default_sizes(program: Program, free: list[Param], values: Values) -> Values:
    """One power of two for all, except for windows: the sizes that an output shrinks with."""
    extents = [extent for output in program.outputs for extent in output.shape]
    probe = values | dict.fromkeys(free, 1 << _MAX_SIZE_BITS)

    def is_window(size: Param) -> bool:
        narrow = probe | {size: _WINDOW}
        return any(value_of(extent, narrow) > value_of(extent, probe) for extent in extents)

    windows = dict.fromkeys(filter(is_window, free), _WINDOW)
    ranks = [len(buffer.shape) for buffer in (*program.inputs, *program.outputs)]
    bits = _WORK_BITS // max(1, len(free) - len(windows), *ranks)
    sizes: Values = {**dict.fromkeys(free, 1 << min(bits, _MAX_SIZE_BITS)), **windows}
    for size in sizes.keys() & program.ranges.keys():
        least, greatest = program.ranges[size]
        sizes[size] = min(max(sizes[size], least), greatest)
    return sizes


def sizes_seen(
    shapes_of: Callable[[Mapping[str, int]], Shapes],
    sizes: Mapping[str, int],
    inputs: Mapping[str, Array],
) -> dict[str, int]:
    """Read sizes off the inputs. Doubling a size shows which axes have it as their extent."""
    seen = {}
    for name, size in sizes.items() if inputs else ():
        larger = 2 * size or 1
        before, after = shapes_of(sizes), shapes_of({**sizes, name: larger})
        for key, array in inputs.items():
            for *extents, extent in zip(before[key], after[key], array.shape, strict=False):
                if extents == [size, larger]:
                    seen[name] = extent
    return seen


def floats_of(
    shapes: Shapes, kind: Type, given: Mapping[str, Array], runs: bool
) -> dict[str, Array]:
    random = np.random.default_rng(0)
    return {
        name: given[name] if name in given else _made_up(shape, kind, random, runs)
        for name, shape in shapes.items()
    }


def inputs_of(
    program: Program, values: Values, given: Mapping[str, Array], runs: bool
) -> dict[str, Array]:
    """Integers used as indices stay in range, and those that bound a loop ascend, like offsets."""
    random = np.random.default_rng(0)
    limits, bounds = _integer_uses(program, values)
    inputs = {}
    for buffer in program.inputs:
        shape = shape_of(buffer, values)
        if buffer.label in given:
            array = given[buffer.label]
        elif runs and buffer.type.is_integer and buffer in limits:
            stop = min(max(1, limits[buffer]), buffer.type.limits[1])
            array = np.asarray(random.integers(0, stop, shape, buffer.type.dtype))
            if buffer in bounds and shape:
                array.sort()
        else:
            array = _made_up(shape, buffer.type, random, runs)
        inputs[buffer.label] = array
    return inputs


def _made_up(shape: tuple[int, ...], kind: Type, random: np.random.Generator, runs: bool) -> Array:
    """Normal floats, or small integers that are safe to divide by. Zeros if nothing `runs`."""
    if not runs:
        return np.zeros(shape, kind.dtype)
    array = empty(shape, kind.dtype)
    low, high = (0, 2) if kind is Type.BOOL else (1, 10)
    for start in range(0, array.size, _CHUNK):
        part = array.reshape(-1)[start : start + _CHUNK]
        if kind.part.is_float:
            parts = part.view(kind.part.dtype)
            parts[:] = random.normal(size=len(parts))
        else:
            part[:] = random.integers(low, high, len(part))
    return array


def _integer_uses(program: Program, values: Values) -> tuple[dict[Buffer, int], set[Buffer]]:
    """The shortest axis that each input is an index into, and the inputs that bound a loop."""
    assigned: defaultdict[Buffer, list[Expr]] = defaultdict(list)
    for assign in find(program.body, Assign):
        assigned[assign.target.buffer].append(assign.value)
    for declare in find(program.body, Declare):
        assigned[declare.buffer].append(declare.fill)

    def sources(value: Expr) -> set[Buffer]:
        """The buffers whose elements flow into a value, leaving out those that only select them."""
        found: set[Buffer] = set()

        def visit(node: Node) -> Node | None:
            if isinstance(node, Read) and node.buffer not in found and node.type.is_integer:
                found.add(node.buffer)
                rewrite(tuple(assigned[node.buffer]), visit)
            return node if node.is_name or isinstance(node, Read) else None

        rewrite(value, visit)
        return found

    limits: dict[Buffer, int] = {}
    for bound in (bound for read in find(program.body, Read) for bound in read.all_bounds):
        if (extent := bound.stop - bound.start).names <= values.keys():
            length = int(value_of(extent, values))
            for buffer in sources(bound.subscript):
                limits[buffer] = min(length, limits.get(buffer, length))
    return limits, {buffer for index in find(program.body, Index) for buffer in sources(index.stop)}
