"""What is known of an op before it is called. Using it needs neither the parser nor the checker."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kachel.dsl.origin import Origin
from kachel.dsl.sizes import Equations
from kachel.errors import Where
from kachel.ir.program import Program
from kachel.ir.scalars import Number
from kachel.ir.types import Type

Types = tuple[Type, ...]
Default = Number | complex | tuple[Number, ...] | None


def type_for_number(type: Type, choices: Types) -> Type:
    """A number of an unlisted type takes the largest choice of its kind, or else of any."""
    alike = [x for x in choices if (x.is_complex, x.is_float) == (type.is_complex, type.is_float)]
    inexact = [x for x in choices if x.part.is_float]
    return max(alike or inexact or choices, key=lambda x: (x.part.bytes, not x.is_unsigned))


class Instance(NamedTuple):
    """What the arguments of a call choose. An op is checked once for each."""

    types: Types
    """One for each type variable."""
    ranks: tuple[int, ...] = ()
    """How many axes each `*B` stands for."""
    absent: tuple[str, ...] = ()
    """The optional inputs that are None, in the order of the inputs."""
    constants: tuple[tuple[str, int], ...] = ()
    """The values that `Program.undecided` asked for, in the order of their names."""

    def with_constants(self, values: Mapping[str, int]) -> Instance:
        return self._replace(constants=tuple(sorted({**dict(self.constants), **values}.items())))


@dataclass(frozen=True, eq=False, repr=False)
class Definition:
    """An op whose types and ranks may still be open. Its `first` instance has been checked."""

    origin: Origin
    name: str
    where: Where
    signature: inspect.Signature
    defaults: Mapping[str, Default]
    """That of an optional input is None."""
    input_names: tuple[str, ...]
    updated_names: tuple[str, ...]
    """The inputs that are `inout`."""
    output_names: tuple[str, ...]
    type_choices: Mapping[str, Types]
    input_type_variables: tuple[str | None, ...]
    """For each input, the type variable that is its type, or None."""
    packs: tuple[str, ...]
    """The name of each `*B`."""
    input_packs: tuple[tuple[str, int] | None, ...]
    """For each input, its `*B` and the number of its other axes, or None."""
    check: Callable[[Instance], Equations]
    checked: dict[Instance, Equations]
    gradient_names: Mapping[str, str] = field(default_factory=dict)
    """For a derived op, what it calls the gradient of each of the forward op's arguments."""

    def gradient_name(self, word: str) -> str:
        return self.gradient_names.get(word, f"grad_{word}")

    @property
    def first(self) -> Instance:
        return self.instance()

    @property
    def float_inputs(self) -> tuple[str, ...]:
        """The inputs that are float or complex, or can be."""
        declared = zip(self.program().inputs, self.input_type_variables, strict=True)
        types = ((x, self.type_choices[word] if word else (x.type,)) for x, word in declared)
        return tuple(x.name for x, each in types if any(type.part.is_float for type in each))

    @property
    def float_outputs(self) -> tuple[str, ...]:
        """The outputs that are float or complex, for some choice of a type variable."""
        choices = self.type_choices.items()
        # One float choice stands for all, and only a variable that starts otherwise matters.
        others = [
            {word: floats[0]}
            for word, types in choices
            if (floats := [x for x in types if x.part.is_float]) and floats[0] is not types[0]
        ]
        found = {
            y.name
            for each in ({}, *others)
            for y in self.program(each).outputs
            if y.type.part.is_float
        }
        return tuple(word for word in self.output_names if word in found)

    def instance(
        self,
        types: Mapping[str, Type] | None = None,
        ranks: Mapping[str, int] | None = None,
        absent: Collection[str] = (),
    ) -> Instance:
        """A type variable that is left out takes its first choice, and a `*B` one axis."""
        return Instance(
            tuple([(types or {}).get(word, each[0]) for word, each in self.type_choices.items()]),
            tuple([(ranks or {}).get(word, 1) for word in self.packs]),
            tuple([word for word in self.input_names if word in absent]),
        )

    def program(self, types: Mapping[str, Type] | None = None) -> Program:
        return self.equations(self.instance(types)).program

    def equations(self, instance: Instance) -> Equations:
        """The checked op, with the way to find its sizes."""
        if instance not in self.checked:
            for (word, choices), type in zip(
                self.type_choices.items(), instance.types, strict=True
            ):
                if type not in choices:
                    raise TypeError(f"{word} must be {' or '.join(choices)}, not {type}")
            self.checked.setdefault(instance, self.check(instance))
        return self.checked[instance]
