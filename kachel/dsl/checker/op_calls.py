"""A call of one op from another. The callee is checked on its own, and its program is inlined.

Its sizes become expressions of the arguments' shapes, and its arguments become the caller's tensors
and views. An output is written straight to the statement's target where nothing can tell.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import product

from kachel.dsl import limits, syntax
from kachel.dsl.checker import arithmetic, inlining, inplace, tensors, variables, views, writes
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import (
    NONE,
    NOTHING,
    DType,
    Entity,
    Inert,
    Items,
    Number,
    Range,
    Scalar,
    Tensor,
    weak,
)
from kachel.dsl.definition import Definition, Instance, type_for_number
from kachel.dsl.sizes import Equations
from kachel.errors import CompileError, Where, counted
from kachel.ir import expr as e
from kachel.ir.nodes import Node, find, substitute
from kachel.ir.program import (
    Assign,
    Buffer,
    Parallel,
    Program,
    Read,
    Role,
)
from kachel.ir.types import Type

IN_PLACE = Inert("an output that is already in its target")
Destinations = Callable[[], Sequence[Tensor | None]]


def inline(
    context: Context,
    definition: Definition,
    given: Mapping[str, Entity],
    destinations: Destinations | None,
    where: Where,
) -> Entity:
    """`given` has a value for each parameter. The result has one for each output."""
    given = {word: variables.snapshot(context, word, x, where) for word, x in given.items()}
    instance = _instance(context, definition, given, where)
    program = (equations := definition.equations(instance)).program
    arguments = {x: _argument(context, x, given[x.name], where) for x in program.inputs}
    values = _parameters(context, equations, given, arguments, where)
    while undecided := program.undecided:
        constants = {x.name: _constant(context, x, values[x], where) for x in undecided}
        program = definition.equations(instance := instance.with_constants(constants)).program
    context.count_terms(len(find(program.body, Node)), where)
    _separate(context, program, arguments, where)
    padded = {read.buffer.name for read in find(program.body, Read) if read.default}
    for buffer, argument in arguments.items():
        if buffer.name in padded and isinstance(argument, Tensor):
            _require_inside(context, argument, where)

    places = list(destinations()) if destinations else []
    places = places if len(places) == len(program.outputs) else [None] * len(program.outputs)
    results: list[Entity] = []
    for output, fill, place in zip(program.outputs, program.fills, places, strict=True):
        shape = substitute(output.shape, values)
        is_valid = e.all_of(e.apply("le", e.ZERO, extent) for extent in shape)
        context.require_shape(is_valid, f"'{output.name}' would have a negative extent", where)
        axes = [Range(e.ZERO, extent) for extent in shape]
        start = Scalar(substitute(fill, values))
        others = [*arguments.values(), *(other for other in places if other is not place)]
        if place and _can_take(place, output, others):
            tensor = variables.snapshot(context, output.name, place, where)
            expected = variables.new_buffer(context, output.name, tensor.kind, axes)
            writes.require_equal_shapes(context, tensor, expected, where)
            writes.copy(context, tensor, start, where)
            results.append(IN_PLACE)
        else:
            tensor = variables.declare(context, output.name, DType(output.type), axes, where)
            if fill is not e.const(0, fill.type):
                writes.copy(context, tensor, start, where)
            results.append(tensors.element(tensor, where))
        arguments[output] = views.from_zero(tensor)
    inlining.splice(context, program, values, arguments, where)
    return Items(results) if len(results) > 1 else results[0] if results else NOTHING


def _instance(
    context: Context, definition: Definition, given: Mapping[str, Entity], where: Where
) -> Instance:
    """The types and ranks that the arguments choose. Typed tensors have the first say."""
    absent = [word for word in definition.input_names if given[word] is NONE]
    for word in absent:
        if definition.defaults.get(word, 0) is not None:
            raise CompileError.at(where, f"'{word}' of '{definition.name}' cannot be None")
    present = [word for word in definition.input_names if word not in absent]
    described = {word: _describe(context, given[word], word, where) for word in present}
    types: dict[str, Type] = {}
    ranks: dict[str, int] = {}
    for word in sorted(present, key=lambda x: (described[x][0].is_weak, not described[x][1])):
        (kind, rank), number = described[word], definition.input_names.index(word)
        if pack := definition.input_packs[number]:
            ranks.setdefault(pack[0], max(0, rank - pack[1]))
        if (variable := definition.input_type_variables[number]) is None or variable in types:
            continue
        choices = definition.type_choices[variable]
        if kind.type in choices and not kind.is_weak:
            types[variable] = kind.type
        elif kind.is_weak or not rank:
            types[variable] = type_for_number(kind.type, choices)
        else:
            message = f"'{word}' of '{definition.name}' must be {' or '.join(choices)}, not {kind}"
            raise CompileError.at(where, message, _conversion(choices[0]))
    return definition.instance(types, ranks, absent)


def _describe(context: Context, value: Entity, word: str, where: Where) -> tuple[DType, int]:
    """The type and the rank of an argument."""
    if isinstance(value, Items):
        value = tensors.as_tensor(context, value, syntax.Name(where, word), f"for '{word}'")
    if isinstance(value, Tensor):
        return value.kind, len(value.axes)
    return value.as_number(where).declared, 0


def _conversion(type: Type) -> str:
    return f"convert it first, as in t[i] = {type}(x[i])"


def _argument(context: Context, buffer: Buffer, value: Entity, where: Where) -> Tensor | Number:
    """An argument in its parameter's type, with subscripts that start at 0."""
    kind, what, is_updated = DType(buffer.type), f"'{buffer.name}'", buffer.role is Role.INOUT
    if not (buffer.shape or is_updated):
        return variables.typed_number(value.as_number(where), kind, what, where)
    if is_updated and not (isinstance(value, Tensor) and value.is_writable):
        context.stop_aliasing_inputs()
        note = "pass an output, a buffer, an inout, or a scalar declared as in 'n: i64'"
        raise CompileError.at(where, f"{what} is inout, but this argument cannot be written", note)
    tensor = tensors.as_tensor(context, value, syntax.Name(where, buffer.name), f"for {what}")
    if len(tensor.axes) != len(buffer.shape):
        axes = counted(len(buffer.shape), "axis", "axes")
        message = f"{what} has {axes}, but its argument has {len(tensor.axes)}"
        raise CompileError.at(where, message, "slice it, or use reshape(...)")
    if tensor.kind.type is not buffer.type and tensor.kind.is_weak and not is_updated:
        converted = variables.declare(context, buffer.name, kind, tensor.axes, where)
        writes.copy(context, converted, tensor, where)
        tensor = converted
    if tensor.kind.type is not buffer.type:
        message = f"{what} is {kind}, but its argument is {tensor.kind}"
        raise CompileError.at(where, message, _conversion(buffer.type))
    return views.from_zero(tensor)


def _parameters(
    context: Context,
    equations: Equations,
    given: Mapping[str, Entity],
    arguments: Mapping[Buffer, Tensor | Number],
    where: Where,
) -> dict[e.Param, e.Expr]:
    """The callee's attributes and sizes. This also requires what its signature and it require."""
    program, values = equations.program, dict[e.Param, e.Expr]()
    for attribute in program.attributes:
        value, count, what = given[attribute.name], len(attribute.params), f"'{attribute.name}'"
        is_list = attribute.is_list and isinstance(value, Items)
        items = tensors.unpack(value, count, where) if is_list else [value] * count
        for param, item in zip(attribute.params, items, strict=True):
            kind = DType(param.type) if param.type is Type.BOOL else weak(param).kind
            values[param] = arithmetic.assignable(item.as_scalar(where), kind, what, where)
            if attribute.is_list and not context.is_static(values[param]):
                raise CompileError.at(where, f"{what} must depend on sizes and attributes alone")
    shapes = [x.shape if isinstance(x, Tensor) else () for x in arguments.values()]
    # Stand-ins keep the caller's names apart from the callee's, which may be the same.
    extents = [
        [e.Param(f"{n}.{axis}", Type.INDEX, (0, limits.SIZE)) for axis in range(len(x))]
        for n, x in enumerate(shapes)
    ]
    actual = {
        a: b for pair in zip(extents, shapes, strict=True) for a, b in zip(*pair, strict=True)
    }
    values |= {
        size: substitute(x, values | actual) for size, x in equations.solution(extents).items()
    }

    def require_extents(are_sizes: bool) -> None:
        for buffer, shape in zip(program.inputs, shapes, strict=True):
            for axis, (extent, found) in enumerate(zip(buffer.shape, shape, strict=True)):
                if (extent in program.sizes) == are_sizes:
                    message = f"axis {axis} of '{buffer.name}' does not fit '{program.name}'"
                    context.require_shape(
                        e.apply("eq", substitute(extent, values), found), message, where
                    )

    require_extents(True)
    for each in program.requires:
        context.require(substitute(each.test, values), each.message, each.where)
    require_extents(False)
    return values


def _constant(context: Context, param: e.Param, value: e.Expr, where: Where) -> int:
    if (number := e.known(context.decided(value))) is None:
        message = f"a recursion ends on '{param.name}', so that must be known when compiling"
        raise CompileError.at(where, message, "it cannot be data, a loop's variable or dynamic")
    return number


def _require_inside(context: Context, view: Tensor, where: Where) -> None:
    """A callee's `??` is for its own subscripts. It must not hide the caller's bad row."""
    ends = [e.ZERO] * len(view.shape), [extent - 1 for extent in view.shape]
    corners = (views.parts(view)[0].at_offsets(*offsets).read(where) for offsets in ends)
    is_filled = e.all_of(e.apply("lt", e.ZERO, extent) for extent in view.shape)
    if not view.is_whole:
        test = e.cond(is_filled, e.all_of(corner.is_inside for corner in corners), e.TRUE)
        context.require(test, f"this argument reaches outside '{view.label}'", where)


def _separate(
    context: Context, program: Program, arguments: dict[Buffer, Tensor | Number], where: Where
) -> None:
    """The callee takes it that no `inout` overlaps another argument. Copy an input that may."""
    shared = {x.name for loop in find(program.body, Parallel) for x, _ in loop.accumulated}
    for updated in program.updated:
        own = arguments[updated]
        assert isinstance(own, Tensor)
        for buffer, other in arguments.items():
            if buffer is updated or not (
                isinstance(other, Tensor) and writes.shares_memory(own, other)
            ):
                continue
            if shared.isdisjoint([updated.name, buffer.name]) and _are_apart(
                context, own, other, where
            ):
                continue
            if buffer.role is Role.INOUT:
                message = f"'{updated.name}' and '{buffer.name}' are both inout, and may overlap"
                raise CompileError.at(where, message, "pass a copy for one of them")
            arguments[buffer] = writes.duplicate(context, buffer.name, other, where)


def _are_apart(context: Context, one: Tensor, other: Tensor, where: Where) -> bool:
    """Whether two views of a buffer share no element."""
    axes, elements = [e.Index(context.fresh("twice"), e.index(2))], []
    for tensor in one, other:
        own = [e.Index(context.fresh("i"), extent) for extent in tensor.shape]
        elements.append([part.at_offsets(*own).read(where) for part in views.parts(tensor)])
        axes += own
    # Were they to share one, a statement that copies each to each would read what it writes.
    pairs = list(product(*elements))
    copies = [Assign(tuple(axes), target, None, value, e.TRUE, where) for target, value in pairs]
    is_same = any(target is value for target, value in pairs)
    return not (is_same or any(inplace.overlap([copy]) for copy in copies))


def _can_take(place: Tensor, output: Buffer, others: Sequence[Entity | None]) -> bool:
    """Whether the callee can work in a target: no argument or other target involves its buffer."""
    buffers = {part.buffer for part in views.parts(place)}
    used = [x for x in others if isinstance(x, Tensor) and writes.shares_memory(x, place)]
    is_alike = place.kind == DType(output.type) and len(place.axes) == len(output.shape) > 0
    return is_alike and not used and buffers.isdisjoint(place.names)
