"""An op as a whole: its type variables, arguments, sizes and outputs, then its body."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice

from kachel.dsl import limits, syntax
from kachel.dsl.checker import (
    attributes,
    builtins,
    files,
    flow,
    independence,
    parameters,
    ranges,
    variables,
    writes,
)
from kachel.dsl.checker.context import Context, Exit, UndecidedError
from kachel.dsl.checker.values import (
    NONE,
    Complex,
    DType,
    Entity,
    Items,
    Number,
    Scalar,
    Scope,
    Sizes,
    Tensor,
    weak,
)
from kachel.dsl.definition import Default, Instance
from kachel.errors import CompileError, suggestion
from kachel.ir import expr as e
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Assign, Attribute, Body, Buffer, Program, Require, Role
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
        if name.word in choices or name.word in (x.word for x in syntax.free_names(node)):
            raise CompileError.at(name.where, f"'{name.word}' is already defined")
        value = context.evaluate(node)
        listed = value.items if isinstance(value, Items) else [value]
        types = [kind.type for kind in listed if isinstance(kind, DType) and not kind.is_weak]
        if not types or len(types) < len(listed):
            raise CompileError.at(node.where, "expected types, as in T in (f16, f32)")
        choices[name.word] = tuple(dict.fromkeys(types))
    return choices


def packs(op: syntax.Op) -> dict[str, tuple[str, int]]:
    """The inputs with a `*B` in their shape, each with that name and its number of other axes."""
    found = {}
    for node in parameters.split(op.parameters)[0]:
        extents = syntax.split_annotation(node.annotation)[1] if node.annotation else ()
        for star in (extent for extent in extents if isinstance(extent, syntax.Starred)):
            if not isinstance(star.value, syntax.Name):
                raise CompileError.at(star.where, "in an input's shape, '*' comes before a name")
            found[node.name.word] = star.value.word, len(extents) - 1
    return found


def check_op(
    context: Context,
    file: files.File,
    op: syntax.Op,
    types: Mapping[str, Type],
    ranks: Mapping[str, int],
    instance: Instance,
) -> tuple[Program, dict[str, Default]]:
    """The program, and the defaults of its inputs."""
    context.scope = scope = Scope(files.scope_of(context, file), is_function=True)
    scope.values.update({word: DType(type) for word, type in types.items()})
    arguments, positional = parameters.split(op.parameters)
    outputs = _outputs(op, arguments)
    for node in (*arguments, *outputs):
        if node.name.word in types or node.name.word in ranks:
            what = "a type variable" if node.name.word in types else "a name for sizes"
            raise CompileError.at(node.name.where, f"'{node.name.word}' is also {what}")
        context.fresh(node.name.word)

    found = [attributes.attribute(context, x, at >= positional) for at, x in enumerate(arguments)]
    declared = [node for node, attribute in zip(arguments, found, strict=True) if not attribute]
    inputs = [node for node in declared if node.name.word not in instance.absent]
    scope.values.update(dict.fromkeys(instance.absent, NONE))
    # Shapes may use the names that the body defines once, so those are worked out on demand.
    shapes = Scope(scope)
    definitions = _definitions(op, {node.name.word for node in (*arguments, *outputs)})
    taken = {node.name.word for node in (*declared, *outputs)}
    sizes = _sizes(context, inputs, definitions, taken, ranks)
    for definition in definitions.values():
        files.defer(context, shapes, definition)
    with context.setting(scope=shapes):
        ins = [_buffer(context, scope, x, Role.INOUT if x.marker else Role.INPUT) for x in inputs]
        outs = [_buffer(context, scope, node, Role.OUTPUT) for node in outputs]
        starts = [_start(context, *pair) for pair in zip(outputs, outs, strict=True)]
        defaults = {
            x.name.word: attributes.input_default(context, x) for x in declared if x.default
        }
        given = tuple(filter(None, found))
        dynamic = dict(_dynamic(context, op, sizes, given, bool(instance.absent)))

    params = [*sizes, *(param for each in given for param in each.params)]
    _fix_constants(context, [x for x in params if x not in dynamic], dict(instance.constants), op)
    body, undecided = _body(context, op, arguments, zip(outs, starts, strict=True))
    written = _written_names(op, body)
    for node, buffer in zip(outputs, outs, strict=True):
        if buffer.name not in written and node.default is None and not undecided:
            raise CompileError.at(node.name.where, f"the output '{buffer.name}' is never assigned")
    used = names_in(body)
    program = Program(
        name=op.name.word,
        where=op.name.where,
        inputs=tuple(ins),
        outputs=tuple(outs),
        fills=tuple(
            start.stored if isinstance(start, Scalar) else e.const(0, buffer.type.part)
            for buffer, start in zip(outs, starts, strict=True)
        ),
        sizes=sizes,
        attributes=given,
        dynamic=tuple(dynamic),
        requires=tuple(dict.fromkeys(context.requires)),
        tiles=tuple(tile for tile in context.tiles if tile.size in used),
        body=body,
        ranges={param: ends for param, ends in dynamic.items() if ends},
        undecided=undecided,
    )
    return program, defaults


def _outputs(op: syntax.Op, arguments: list[syntax.Parameter]) -> list[syntax.Parameter]:
    outputs, count = parameters.split(op.outputs or ())
    parameters.split((*arguments, *outputs))
    if count < len(op.outputs or ()) or not (outputs or any(node.marker for node in arguments)):
        message = "an op needs outputs, as in -> (y: f32[N]), or an inout to update"
        raise CompileError.at(op.name.where, message)
    for marker in (node.marker for node in outputs if node.marker):
        raise CompileError.at(marker.where, "an inout belongs among the inputs")
    return outputs


def _fix_constants(
    context: Context, params: list[e.Param], values: Mapping[str, int], op: syntax.Op
) -> None:
    """Note which parameters can end a recursion. The program holds only for the values given."""
    for param in (param for param in params if not param.type.is_float):
        value = e.const(values[param.name], param.type) if param.name in values else None
        context.constants[param] = value
        if value:
            test = e.apply("eq", *[e.cast(each, Type.INDEX) for each in (param, value)])
            message = f"this op was unrolled for {param.name} = {value.value}"
            context.requires.append(Require(test, message, op.name.where))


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
    taken: set[str],
    ranks: Mapping[str, int],
) -> tuple[e.Param, ...]:
    """Each name in the inputs' shapes that means nothing else is a size, or with `*` several."""
    shapes = [syntax.split_annotation(x.annotation)[1] for x in inputs if x.annotation]
    nodes, seen, sizes = list(chain(*shapes)), set(taken), list[e.Param]()

    def size(label: str) -> Entity:
        sizes.append(e.Param(context.fresh(label), Type.INDEX, (0, limits.SIZE)))
        return weak(sizes[-1])

    for node in nodes:
        for name in syntax.free_names(node):
            if (word := name.word) in seen:
                continue
            seen.add(word)
            if word in ranks:
                context.scope.values[word] = Sizes(
                    [size(f"{word}.{n}") for n in range(ranks[word])]
                )
            elif word in definitions:
                nodes.append(definitions[word])
            elif parameters.is_unclaimed(context, word):
                context.scope.values[word] = size(word)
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
    shape = tuple(extent for each in extents for extent in _extents(context, scope, each, role))
    if len(shape) > limits.RANK:
        raise CompileError.at(
            node.where, f"'{word}' has {len(shape)} axes; the most is {limits.RANK}"
        )
    scope.values[word] = Tensor(buffer := Buffer(word, kind.type, shape, role))
    return buffer


def _extents(
    context: Context, signature: Scope, node: syntax.Syntax, role: Role
) -> tuple[e.Expr, ...]:
    for name in syntax.free_names(node):
        if not context.scope.find(name.word):
            message = f"unknown size '{name.word}'{suggestion(name.word, context.scope.words())}"
            note = (
                "a size is in an input's shape, is an int attribute, or is assigned once in the op"
            )
            if NONE in signature.values.values():
                note = "an optional input that is None gives no sizes: take this from another"
            raise CompileError.at(name.where, message, note)
    extents = context.indices([node])
    if not all(map(context.is_static, extents)):
        message = f"the shape of an {role} must depend on sizes and attributes alone"
        raise CompileError.at(node.where, message)
    if not all(0 <= (e.known(extent) or 0) <= limits.SIZE for extent in extents):
        raise CompileError.at(node.where, "an extent must be between 0 and 2**56")
    return extents


def _start(context: Context, node: syntax.Parameter, buffer: Buffer) -> Number | None:
    """What an output starts as, unless that is left at zero."""
    if node.default is None:
        return None
    value, where = context.number(node.default), node.default.where
    if not all(map(context.is_static, value.expressions)):
        raise CompileError.at(where, "an output must start from constants, sizes and attributes")
    return variables.typed_number(value, DType(buffer.type), f"'{buffer.name}'", where)


def _dynamic(
    context: Context,
    op: syntax.Op,
    sizes: tuple[e.Param, ...],
    given: tuple[Attribute, ...],
    may_lack_sizes: bool,
) -> Iterator[tuple[e.Param, tuple[int, int] | None]]:
    """Each parameter that is `dynamic`, with its least and greatest value if it states them."""
    signature = context.scope.parent
    assert signature
    known = {word: list[e.Param]() for word, x in signature.values.items() if isinstance(x, Sizes)}
    for size in sizes:
        known.setdefault(size.label, []).append(size)
    known |= {x.name: list(x.params) for x in given if x.params[0].type is not Type.BOOL}
    for name, over in chain(*[node.names for node in op.body if isinstance(node, syntax.Dynamic)]):
        if name.word not in known and not may_lack_sizes:
            message = f"'{name.word}' is not a size or an int attribute"
            raise CompileError.at(name.where, message + suggestion(name.word, known))
        for param in (param for param in known.get(name.word, ()) if param.type is Type.INDEX):
            yield param, _required_range(context, param, over) if over else None


def _required_range(context: Context, param: e.Param, node: syntax.Syntax) -> tuple[int, int]:
    whole = ranges.as_range(context.position(node), node.where)
    start, stop, step = e.known(whole.start), e.known(whole.stop), e.known(whole.step)
    if start is None or stop is None or step is None or not (members := range(start, stop, step)):
        raise CompileError.at(
            node.where, "expected a constant range that is not empty, as in range(1, 4097)"
        )
    test = ranges.contains(whole, param, node.where)
    context.requires.append(Require(test, f"{param.label} must be in {members}", node.where))
    return min(members[0], members[-1]), max(members[0], members[-1])


def _written_names(op: syntax.Op, body: Body) -> set[str]:
    """`body` has what `def`s write, and the source has the branches that can never be taken."""
    names = {write.target.buffer.name for write in find(body, Assign)}
    for target in (target for statement in op.body for target in syntax.targets(statement)):
        names.update(name.word for name in islice(syntax.free_names(target), 1))
    return names


def _body(
    context: Context,
    op: syntax.Op,
    arguments: list[syntax.Parameter],
    starts: Iterable[tuple[Buffer, Number | None]],
) -> tuple[Body, frozenset[e.Param]]:
    """The statements, or else the parameters whose values they need. See `Program.undecided`."""
    nodes = tuple(x for x in op.body if not (isinstance(x, syntax.Dynamic) or _type_variable(x)))
    undecided = frozenset[e.Param]()
    context.function = nodes
    with context.block(op.where) as body:
        context.scope.reassigned = flow.count_assignments(nodes)
        for buffer, start in starts:
            if isinstance(start, Complex):
                writes.copy(context, Tensor(buffer), start, op.name.where)
        for name in (argument.name for argument in arguments):
            value = context.look_up(name)
            if context.scope.reassigned[name.word] and isinstance(value, Scalar):
                variables.bind(context, name, value)
        try:
            flow.check_body(context, Exit("op", context.new_flag("going")), nodes, op.where)
        except UndecidedError as error:
            undecided = error.params
    early = [node for node in body if isinstance(node, Require) and context.is_static(node.test)]
    context.requires[:0] = early
    rest = () if undecided else tuple(node for node in body if node not in early)
    facts = tuple(requirement.test for requirement in context.requires)
    return independence.checked(rest, facts, context.inlined), undecided
