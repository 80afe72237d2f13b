"""Checked ops from the disk cache. With these, the parser and the checker are never imported."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from kachel.dsl.definition import Definition, Instance
from kachel.dsl.origin import Gradient, Origin
from kachel.dsl.sizes import Equations
from kachel.errors import internal_errors, suggestion
from kachel.runtime import cache
from kachel.runtime.jit.code import compiles

if TYPE_CHECKING:
    from kachel.dsl.syntax import Block


@compiles
def definition_of(origin: Origin, name: str | None, nodes: Block | None = None) -> Definition:
    """`nodes` is the syntax tree of the text, from whoever has it already."""
    key = "definition", origin, name
    found: Definition | None = cache.get(key)
    # Which files a source imports is not known before it is parsed, so the key may lack them.
    if found and (found.origin == origin or found.origin.is_current()):
        return found
    fresh = _checked(origin, name, nodes)
    check = partial(_check, fresh.origin, fresh.name)
    cache.put(key, replace(fresh, check=check))
    return replace(fresh, check=partial(check, fresh=fresh))


def gradient(
    definition: Definition, inputs: Sequence[str], saved: Sequence[str], outputs: Sequence[str]
) -> Definition:
    """The backward op for some of an op's float inputs."""
    name, floats = definition.name, definition.float_inputs
    for word in inputs:
        if not isinstance(word, str):
            raise TypeError(f"grad takes the names of inputs, not {type(word).__name__}")
        if word not in definition.signature.parameters:
            raise ValueError(f"{name} has no input '{word}'{suggestion(word, floats)}")
        if word not in definition.input_names:
            remedy = f"declare it as a scalar input, as in {word}: f32"
            raise ValueError(f"{name}: {word} is an attribute, which has no gradient; {remedy}")
        if word not in floats:
            raise ValueError(f"{name}: {word} is not a float, so it has no gradient")
    if len(set(inputs)) < len(inputs):
        raise ValueError(f"{name}: an input is named twice in {', '.join(inputs)}")
    if not inputs:
        raise ValueError(f"{name} has no float input to take a gradient for")
    for word in (*saved, *outputs):
        if word not in (known := definition.float_outputs):
            raise ValueError(f"{name} has no float output {word!r}{suggestion(str(word), known)}")
    request = Gradient(
        name, tuple(inputs), tuple(dict.fromkeys(saved)), tuple(dict.fromkeys(outputs))
    )
    origin = definition.origin
    return definition_of(origin._replace(gradients=(*origin.gradients, request)), f"{name}_grad")


@compiles
def worth_saving(definition: Definition, inputs: tuple[str, ...]) -> tuple[str, ...]:
    """The outputs that a backward op should be given, and not compute again."""

    def choose() -> tuple[str, ...]:
        from kachel.dsl.gradient import outputs_to_save

        with internal_errors(definition.name, "derive"):
            return outputs_to_save(definition, inputs)

    return cache.memoised(("saved", definition.origin, definition.name, inputs), choose)


@compiles
def source_of(definition: Definition) -> str:
    from kachel.dsl.printer import source_of_definition

    if not definition.origin.gradients:
        return source_of_definition(definition)
    from kachel.dsl.gradient import source_of_gradient

    return source_of_gradient(_forward(definition.origin), definition)


def _forward(origin: Origin) -> Definition:
    """The op that a backward op is derived from."""
    *before, last = origin.gradients
    return definition_of(origin._replace(gradients=tuple(before)), last.op)


def _checked(origin: Origin, name: str | None, nodes: Block | None = None) -> Definition:
    from kachel.dsl.module import Module

    if origin.gradients:
        from kachel.dsl.gradient import gradient_of

        with internal_errors(origin.gradients[-1].op, "derive"):
            return gradient_of(_forward(origin), origin.gradients[-1])
    with internal_errors(name or origin.name, "check"):
        return Module(origin, nodes).op(name)


@compiles
def _check(
    origin: Origin, name: str, instance: Instance, fresh: Definition | None = None
) -> Equations:
    key = "program", origin, name, instance
    with internal_errors(name, "check"):
        return cache.memoised(key, lambda: (fresh or _checked(origin, name)).check(instance))
