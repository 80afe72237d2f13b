"""Derived gradients: an op's backward op, by reverse mode on its checked program.

`program.py` runs the steps. The result is printed and checked like any source, so its errors and
its plans point at text that can be read.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kachel.dsl.checker.races import RaceError
from kachel.dsl.definition import Definition, Instance, Types
from kachel.dsl.gradient.flatten import COSTLY
from kachel.dsl.gradient.generic import generic_source
from kachel.dsl.gradient.loops import all_in_sequence
from kachel.dsl.gradient.program import Interface, derive
from kachel.dsl.gradient.specialise import wanted_constants, with_arguments, with_values
from kachel.dsl.module import parse_module
from kachel.dsl.origin import Gradient
from kachel.dsl.printer import source_of
from kachel.dsl.sizes import Equations
from kachel.errors import CompileError
from kachel.ir.expr import Apply
from kachel.ir.nodes import deep_recursion, find, names_in
from kachel.ir.program import Body, Program, Reduce

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def gradient_of(forward: Definition, request: Gradient) -> Definition:
    choices = _float_choices(forward, request.inputs)
    first = forward.instance({word: types[0] for word, types in choices.items()})
    interface = _interface(forward, forward.equations(first).program, request)
    signature = _signature(forward.signature, interface)
    own = (*interface.seeds.values(), *interface.saved)
    inputs = tuple(x for x in signature.parameters if x in (*forward.input_names, *own))

    def check(instance: Instance) -> Equations:
        with deep_recursion():
            program = forward.equations(instance._replace(constants=())).program
            program = forward.equations(instance).program if program.undecided else program
            program = _derived(program, interface, instance)
        if program.undecided:
            ordered = sorted(program.inputs, key=lambda buffer: inputs.index(buffer.name))
            return Equations(replace(program, inputs=tuple(ordered)))
        try:
            return _checked(program, signature)
        except RaceError:  # The printed subscripts can be harder to tell apart than the derived.
            return _checked(replace(program, body=all_in_sequence(program.body)), signature)

    equations = check(first)
    variables = dict(zip(forward.input_names, forward.input_type_variables, strict=True))
    packs = dict(zip(forward.input_names, forward.input_packs, strict=True))
    return replace(
        forward,
        origin=forward.origin._replace(gradients=(*forward.origin.gradients, request)),
        name=interface.name,
        where=equations.program.where,
        signature=signature,
        input_names=inputs,
        output_names=tuple(interface.results.values()),
        type_choices=choices,
        input_type_variables=tuple(map(variables.get, inputs)),
        input_packs=tuple(map(packs.get, inputs)),
        check=check,
        checked={first: equations},
        gradient_names={**interface.seeds, **interface.results},
    )


def _checked(program: Program, signature: inspect.Signature) -> Equations:
    checked = parse_module(source_of(program, signature), f"<{program.name}>").op()
    return checked.equations(checked.first)


def outputs_to_save(forward: Definition, inputs: tuple[str, ...]) -> tuple[str, ...]:
    """Those that spare the backward op a reduction or a maths function, if it is given them."""
    choices = _float_choices(forward, inputs)
    program = forward.program({word: types[0] for word, types in choices.items()})

    def derived(saved: tuple[str, ...]) -> Program:
        with deep_recursion():
            return derive(program, _interface(forward, program, Gradient("", inputs, saved)))

    def cost(body: Body) -> int:
        return len(find(body, Reduce)) + sum(call.op in COSTLY for call in find(body, Apply))

    given = derived(forward.float_outputs)
    used = {buffer.name for buffer in given.inputs if buffer in names_in(given.body)}
    saved = tuple(word for word in forward.output_names if word in used)
    return saved if saved and cost(given.body) < cost(derived(()).body) else ()


def _float_choices(forward: Definition, inputs: Sequence[str]) -> dict[str, Types]:
    """The choices of each type variable that are left, given that these inputs are floats."""
    variables = dict(zip(forward.input_names, forward.input_type_variables, strict=True))
    chosen = {variables[word] for word in inputs}
    return {
        word: tuple(type for type in types if type.part.is_float or word not in chosen)
        for word, types in forward.type_choices.items()
    }


def _derived(program: Program, interface: Interface, instance: Instance) -> Program:
    """It is `undecided` until the instance has the values that it waits for."""
    wanted, values = wanted_constants(program), dict(instance.constants)
    if program.undecided or not wanted:
        return derive(program, interface)
    waiting = derive(replace(program, undecided=wanted), interface)
    if any(param.name not in values for param in wanted):
        return waiting
    return with_arguments(derive(with_values(program, values), interface), waiting, values)


def source_of_gradient(forward: Definition, backward: Definition) -> str:
    """Text that `compile` takes, for all the types and ranks that the backward op does."""
    first = forward.equations(backward.first).program
    interface = _interface(forward, first, backward.origin.gradients[-1])
    interface = replace(interface, cuts_rows=not forward.packs)  # A `*B` has no tiles.
    if first.undecided:
        message = f"a recursion ends on the arguments of {backward.name}, so it has no one source"
        raise CompileError.at(
            forward.where, message, 'op.ir(..., stage="source") gives that of a call'
        )
    with deep_recursion():
        return generic_source(
            forward, backward, lambda each: derive(forward.check(each).program, interface)
        )


def _interface(forward: Definition, program: Program, request: Gradient) -> Interface:
    if forward.updated_names:
        message = f"{forward.name} updates {', '.join(forward.updated_names)} in place"
        note = "to derive it, take the old value as an input, and give the new one as an output"
        raise CompileError.at(forward.where, f"{message}, so it has no gradient", note)
    floats = request.outputs or forward.float_outputs
    if not floats:
        raise CompileError.at(forward.where, f"{forward.name} has no float output to derive")
    taken = {*forward.signature.parameters, *request.saved, *(x.name for x in program.sizes)}

    def gradients(words: Iterable[str]) -> dict[str, str]:
        """A name that is taken, as in a third derivative, gets underscores."""
        found = {}
        for word in words:
            found[word] = f"grad_{word}"
            while found[word] in taken:
                found[word] += "_"
            taken.add(found[word])
        return found

    seeds = gradients(floats)
    return Interface(f"{forward.name}_grad", gradients(request.inputs), seeds, request.saved)


def _signature(forward: inspect.Signature, interface: Interface) -> inspect.Signature:
    """The outputs' gradients follow the positional arguments. After a default, they need names."""
    positional = [x for x in forward.parameters.values() if x.kind is not _KEYWORD]
    named = [x for x in forward.parameters.values() if x.kind is _KEYWORD]
    has_default = any(x.default is not x.empty for x in positional)
    kind = _KEYWORD if has_default else inspect.Parameter.POSITIONAL_OR_KEYWORD
    own = [inspect.Parameter(x, kind) for x in (*interface.seeds.values(), *interface.saved)]
    return inspect.Signature([*positional, *own, *named])
