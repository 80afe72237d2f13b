"""Buffers with no declaration: `d[i] = x[i + 1] - x[i - 1]` declares `d` over `range(1, N - 1)`.

The statement is evaluated once with a placeholder for each variable that has no clause, to find
the buffer's ranges and type. It is then checked like any other.
"""

from __future__ import annotations

from kachel.dsl import syntax
from kachel.dsl.checker import bounds_inference, ranges, spaces, tensors, variables
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Entity, Items, Range, Scalar, Strength, Tensor
from kachel.errors import CompileError, suggestion
from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.dependences import defined_in
from kachel.ir.nodes import substitute
from kachel.ir.types import Type


def declare(context: Context, node: syntax.Assign) -> None:
    """Declare each target of a statement that subscripts a new name."""
    *targets, source = node.chain
    single = [leaf for target in targets for leaf in syntax.leaves(target)]
    new = {leaf: name for leaf in single if (name := _new_name(context, leaf))}
    if not new:
        return
    for leaf, name in new.items():
        _check_form(context, leaf, name, node.clauses or ())
    declared = [leaf for leaf in single if leaf not in new]
    unknown: dict[e.Param, syntax.Name] = {}

    def placeholder(name: syntax.Name) -> Entity:
        unknown[param := e.Param(context.fresh(name.word), Type.INDEX)] = name
        context.statement_axes.add(param)
        return Scalar(param, Strength.POSITION)

    def define(space: ranges.IterationSpace, name: syntax.Name) -> None:
        if (found := spaces.axes_under(context, name, declared)) is not None:
            space.add_variable(name, found)
        elif _is_starred(name, single):
            count = _rank(context, name, source)
            context.scope.values[name.word] = Items([placeholder(name) for _ in range(count)])
        else:
            context.scope.values[name.word] = placeholder(name)

    trial = spaces.of_statement(context, single, node.clauses or (), define)
    with context.block(node.where) as hoisted, trial as space:
        value = context.evaluate(source)
        pairs = dict(pair for x in targets for pair in tensors.match(x, value, source.where))
        subscripts = {leaf: context.indices(tensors.split(leaf)[1]) for leaf in new}
    inferred, discarded = (
        bounds_inference.infer(context, unknown, space, value),
        defined_in(hoisted),
    )
    for leaf, name in new.items():
        if not spaces.is_free(context, name.word):
            continue
        axes = [_axis(at, inferred, space, name) for at in subscripts[leaf]]
        if not all(axis.names.isdisjoint(discarded) for axis in axes):
            raise _undetermined(name)
        number = pairs[leaf].as_number(source.where)
        is_open = number.kind.is_weak or number.declared != number.kind
        key = (context.calls, name) if is_open else None
        tensor = variables.declare(context, name.word, number.declared, axes, name.where, key)
        context.scope.values[name.word] = tensor
        context.scope.undeclared.add(name.word)


def _new_name(context: Context, target: syntax.Syntax) -> syntax.Name | None:
    base, items = tensors.split(target)
    is_new = items and isinstance(base, syntax.Name) and spaces.is_free(context, base.word)
    return base if is_new and isinstance(base, syntax.Name) else None


def _check_form(
    context: Context, target: syntax.Syntax, name: syntax.Name, clauses: syntax.Clauses
) -> None:
    def hint() -> str:
        known = [x for x in context.scope.words() if isinstance(context.scope.local(x), Tensor)]
        return suggestion(name.word, known)

    explicit = {clause.name.word for clause in clauses if isinstance(clause, syntax.Clause)}
    for item in tensors.split(target)[1]:
        inner = item.value if isinstance(item, syntax.Starred) else item
        word = inner.word if isinstance(inner, syntax.Name) else None
        if word is None or not (word in explicit or spaces.is_free(context, word)):
            rule = "only a statement's own index variables, each alone, declare a buffer"
            way = f"declare it first, as in {name.word}: f32[N]"
            raise CompileError.at(name.where, f"unknown name '{name.word}'{hint()}", rule, way)
    if name.word not in syntax.read_names(context.function):
        message = f"this declares the buffer '{name.word}', which nothing reads{hint()}"
        raise CompileError.at(name.where, message, "list it among the outputs, or remove it")


def _is_starred(name: syntax.Name, targets: list[syntax.Syntax]) -> bool:
    nodes = syntax.walk(tuple(targets))
    return any(isinstance(node, syntax.Starred) and node.value is name for node in nodes)


def _rank(context: Context, name: syntax.Name, source: syntax.Syntax) -> int:
    """How many variables a `*b` stands for: as the first tensor that it subscripts needs."""
    found = spaces.axes_under(context, name, [source])
    if not isinstance(found, list):
        note = f"add a clause such as 'for *{name.word} in B'"
        raise CompileError.at(
            name.where, f"the number of axes of '*{name.word}' is not known", note
        )
    return len(found)


def _axis(
    subscript: e.Expr,
    inferred: dict[e.Param, Range],
    space: ranges.IterationSpace,
    name: syntax.Name,
) -> Range:
    """The smallest range that holds every value of a variable."""
    for param, whole in inferred.items():
        if subscript is param:
            return whole
    varying = {*space.axes, *inferred}
    for axis, whole in zip(space.axes, space.ranges, strict=True):
        if subscript is whole.at(axis) and whole.step is e.ONE and varying.isdisjoint(whole.names):
            return whole
    outer = {param: e.Index(param.name, whole.count) for param, whole in inferred.items()}
    values = {param: inferred[param].at(axis) for param, axis in outer.items()}
    subscript, inner = substitute((subscript, tuple(space.axes)), values)
    ends = bounds.extremes(subscript, (*outer.values(), *inner), trusting=True)
    if ends is None:
        raise _undetermined(name)
    return Range(ends[0], ends[1] - ends[0] + 1)


def _undetermined(name: syntax.Name) -> CompileError:
    message = f"the ranges of '{name.word}' cannot be worked out from this statement"
    return CompileError.at(name.where, message, f"declare it first, as in {name.word}: f32[N]")
