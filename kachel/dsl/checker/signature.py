"""An op as a whole: its type variables, arguments, sizes and outputs, then its body."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain, islice

from kachel.dsl import limits, syntax
from kachel.dsl.checker import arithmetic, attributes, builtins, files, flow, parameters, variables
from kachel.dsl.checker.context import Context, Exit
from kachel.dsl.checker.values import (
    Builtin,
    DType,
    Items,
    Scalar,
    Scope,
    Strength,
    Tensor,
    Variable,
    weak,
)
from kachel.errors import CompileError, suggestion
from kachel.ir import expr as e
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Assign, Attribute, Body, Buffer, Program, Require, Role
from kachel.ir.scalars import Number
from kachel.ir.types import Type


def _type_variable(node: syntax.Syntax) -> tuple[syntax.Name, syntax.Syntax] | None:
    match node:
        case syntax.Evaluate(value=syntax.Compare(first=syntax.Name() as name, links=links)):
            if len(links) == 1 and links[0][0] == "in":
                return name, links[0][1]
    return None


def type_choices(context: Context, file: files.File, op: syntax.Op) -> dict[str, tuple[Type, ...]]:
    """The types that each `T in (...)` lists."""
    context.scope = files.scope_of(context, file)
    choices = {}
    for name, node in filter(None, map(_type_variable, op.body)):
        if name.word in choices or name.word in builtins.SCOPE.values:
            raise CompileError.at(name.where, f"'{name.word}' is already defined")
        value = context.evaluate(node)
        listed = value.items if isinstance(value, Items) else [value]
        types = [kind.type for kind in listed if isinstance(kind, DType) and not kind.is_weak]
        if not types or len(types) < len(listed):
            raise CompileError.at(node.where, "expected types, as in T in (f16, f32)")
        choices[name.word] = tuple(dict.fromkeys(types))
    return choices


def check_op(
    context: Context, file: files.File, op: syntax.Op, types: Mapping[str, Type]
) -> tuple[Program, dict[str, Number]]:
    """The program, and the defaults of its scalar inputs."""
    context.scope = scope = Scope(files.scope_of(context, file), is_function=True)
    scope.values.update({word: DType(type) for word, type in types.items()})
    arguments, positional = parameters.split(op.parameters)
    outputs, count = parameters.split(op.outputs)
    parameters.split((*arguments, *outputs))
    if count < len(op.outputs) or not outputs:
        raise CompileError.at(op.name.where, "an op needs outputs, as in -> (y: f32[N])")
    for node in (*arguments, *outputs):
        if node.name.word in types:
            raise CompileError.at(node.name.where, f"'{node.name.word}' is also a type variable")
        context.fresh(node.name.word)

    found = [attributes.attribute(context, x, at >= positional) for at, x in enumerate(arguments)]
    inputs = [node for node, attribute in zip(arguments, found, strict=True) if not attribute]
    # Shapes may use the names that the body defines once, so those are worked out on demand.
    shapes = Scope(scope)
    definitions = _definitions(op, {node.name.word for node in (*arguments, *outputs)})
    sizes = _sizes(context, inputs, definitions, {node.name.word for node in (*inputs, *outputs)})
    for definition in definitions.values():
        files.defer(context, shapes, definition)
    with context.setting(scope=shapes):
        ins = [_buffer(context, scope, node, Role.INPUT) for node in inputs]
        outs = [_buffer(context, scope, node, Role.OUTPUT) for node in outputs]
        fills = tuple(_fill(context, *pair) for pair in zip(outputs, outs, strict=True))
        defaults = {x.name.word: attributes.input_default(context, x) for x in inputs if x.default}

    given = tuple(filter(None, found))
    dynamic = frozenset(_dynamic(op, sizes, given))
    body = _body(context, op, arguments)
    written = _written_names(op, body)
    for node, buffer in zip(outputs, outs, strict=True):
        if buffer.name not in written and node.default is None:
            raise CompileError.at(node.name.where, f"the output '{buffer.name}' is never assigned")
    used = names_in(body)
    program = Program(
        name=op.name.word,
        where=op.name.where,
        inputs=tuple(ins),
        outputs=tuple(outs),
        fills=fills,
        sizes=sizes,
        attributes=given,
        dynamic=dynamic,
        requires=tuple(dict.fromkeys(context.requires)),
        tiles=tuple(tile for tile in context.tiles if tile.size in used),
        body=body,
    )
    return program, defaults


def _definitions(op: syntax.Op, taken: set[str]) -> dict[str, syntax.Syntax]:
    """The top-level statement that defines each name which nothing else assigns."""
    counts = flow.count_assignments(op.body)
    found: dict[str, syntax.Syntax] = {}
    for node in op.body:
        words = syntax.defined_names(node)
        is_once = all(counts[word] == isinstance(node, syntax.Assign) for word in words)
        if is_once and taken.isdisjoint(words):
            found.update({word: node for word in words if word not in found})
    return found


def _sizes(
    context: Context,
    inputs: list[syntax.Parameter],
    definitions: dict[str, syntax.Syntax],
    tensors: set[str],
) -> tuple[e.Param, ...]:
    """Each name in the inputs' shapes that means nothing else is a size."""
    shapes = [syntax.split_annotation(x.annotation)[1] for x in inputs if x.annotation]
    nodes, seen, sizes = list(chain(*shapes)), set(tensors), []
    for node in nodes:
        for name in syntax.free_names(node):
            if name.word in seen:
                continue
            seen.add(name.word)
            if name.word in definitions:
                nodes.append(definitions[name.word])
            elif isinstance(next(context.scope.all(name.word), Builtin("")), Builtin):
                sizes.append(e.Param(context.fresh(name.word), Type.INDEX, (0, limits.SIZE)))
                context.scope.values[name.word] = weak(sizes[-1])
    context.params.update(sizes)
    return tuple(sizes)


def _buffer(context: Context, scope: Scope, node: syntax.Parameter, role: Role) -> Buffer:
    word = node.name.word
    if node.annotation is None:
        raise CompileError.at(node.where, f"'{word}' needs a type, as in {word}: f32[N]")
    head, extents = syntax.split_annotation(node.annotation)
    if isinstance(head, syntax.Name) and not context.scope.find(head.word):
        kinds = [word for word, value in builtins.SCOPE.values.items() if isinstance(value, DType)]
        message = f"unknown type '{head.word}'{suggestion(head.word, kinds)}"
        note = f"a type variable needs a line such as '{head.word} in (f16, f32)'"
        raise CompileError.at(head.where, message, note)
    kind = context.kind(head)
    if kind.is_weak:
        examples = "f32 or f64" if kind.type.is_float else "i32 or i64"
        raise CompileError.at(head.where, f"an {role} needs a sized type, such as {examples}")
    buffer = Buffer(word, kind.type, tuple(_extent(context, x, role) for x in extents), role)
    scope.values[word] = Tensor(buffer) if extents else Variable(buffer, Strength.TYPED)
    return buffer


def _extent(context: Context, node: syntax.Syntax, role: Role) -> e.Expr:
    for name in syntax.free_names(node):
        if not context.scope.find(name.word):
            message = f"unknown size '{name.word}'{suggestion(name.word, context.scope.words())}"
            note = (
                "a size is in an input's shape, is an int attribute, or is assigned once in the op"
            )
            raise CompileError.at(name.where, message, note)
    extent = context.index(node)
    if not context.is_static(extent):
        message = f"the shape of an {role} must depend on sizes and attributes alone"
        raise CompileError.at(node.where, message)
    if not 0 <= (e.known(extent) or 0) <= limits.SIZE:
        raise CompileError.at(node.where, "an extent must be between 0 and 2**56")
    return extent


def _fill(context: Context, node: syntax.Parameter, buffer: Buffer) -> e.Expr:
    if node.default is None:
        return e.const(0, buffer.type)
    value, where = context.scalar(node.default), node.default.where
    if not context.is_static(value.expr):
        raise CompileError.at(where, "an output must start from constants, sizes and attributes")
    return arithmetic.assignable(value, DType(buffer.type), f"'{buffer.name}'", where)


def _dynamic(
    op: syntax.Op, sizes: tuple[e.Param, ...], given: tuple[Attribute, ...]
) -> Iterator[e.Param]:
    known: dict[str, tuple[e.Param, ...]] = {size.name: (size,) for size in sizes}
    known |= {x.name: x.params for x in given if x.params[0].type is not Type.BOOL}
    for name in chain(*[node.names for node in op.body if isinstance(node, syntax.Dynamic)]):
        if name.word not in known:
            message = f"'{name.word}' is not a size or an int attribute"
            raise CompileError.at(name.where, message + suggestion(name.word, known))
        yield from (param for param in known[name.word] if param.type is Type.INDEX)


def _written_names(op: syntax.Op, body: Body) -> set[str]:
    """`body` has what `def`s write, and the source has the branches that can never be taken."""
    names = {write.target.buffer.name for write in find(body, Assign)}
    for target in (target for statement in op.body for target in syntax.targets(statement)):
        names.update(name.word for name in islice(syntax.free_names(target), 1))
    return names


def _body(context: Context, op: syntax.Op, arguments: list[syntax.Parameter]) -> Body:
    nodes = tuple(x for x in op.body if not (isinstance(x, syntax.Dynamic) or _type_variable(x)))
    with context.block(op.where) as body:
        context.top = body
        context.scope.reassigned = flow.count_assignments(nodes)
        for name in (argument.name for argument in arguments):
            value = context.look_up(name)
            if context.scope.reassigned[name.word] and isinstance(value, Scalar):
                variables.bind(context, name, value)
        exit = Exit("op", context.new_flag("going"))
        flow.check_body(context, exit, nodes, op.where)
    early = [node for node in body if isinstance(node, Require) and context.is_static(node.test)]
    context.requires[:0] = early
    return tuple(node for node in body if node not in early)
