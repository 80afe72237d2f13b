"""What is known of an op before it is called. Using it needs neither the parser nor the checker."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kachel.dsl.origin import Origin
from kachel.dsl.sizes import Equations
from kachel.errors import Where
from kachel.ir.program import Program
from kachel.ir.scalars import Number
from kachel.ir.types import Type

Types = tuple[Type, ...]
"""One for each type variable."""


@dataclass(frozen=True, eq=False, repr=False)
class Definition:
    """An op whose types may still be open. It has been checked with the first choice of each."""

    origin: Origin
    name: str
    where: Where
    signature: inspect.Signature
    defaults: Mapping[str, Number | tuple[Number, ...]]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    type_choices: Mapping[str, Types]
    input_type_variables: tuple[str | None, ...]
    """For each input, the type variable that is its type, or None."""
    check: Callable[[Types], Equations]
    checked: dict[Types, Equations]

    def program(self, types: Mapping[str, Type] | None = None) -> Program:
        """The checked op. A type variable that is left out takes its first choice."""
        return self.equations(types or {}).program

    def equations(self, types: Mapping[str, Type]) -> Equations:
        """The checked op, with the way to find its sizes."""
        key = tuple([types.get(word, choices[0]) for word, choices in self.type_choices.items()])
        if key not in self.checked:
            for (word, choices), type in zip(self.type_choices.items(), key, strict=True):
                if type not in choices:
                    raise TypeError(f"{word} must be {' or '.join(choices)}, not {type}")
            self.checked.setdefault(key, self.check(key))
        return self.checked[key]
