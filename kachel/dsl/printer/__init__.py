"""From a `Program` back to source, which the checker turns into the same program again.

The printer builds a syntax tree, and `unparser.py` writes that. It has no typing rules of its own:
to learn whether a cast can be left out, it asks the checker (`phrases.py`).
"""

from __future__ import annotations

import inspect

from kachel.dsl import make
from kachel.dsl.definition import Definition
from kachel.dsl.printer.signature import tree_of
from kachel.dsl.unparser import unparse
from kachel.ir.program import Program

__all__ = ["source_of", "source_of_definition", "tree_of"]


def source_of(program: Program, signature: inspect.Signature | None = None) -> str:
    """The text of one op that needs no other file."""
    return unparse((tree_of(program, signature),))


def source_of_definition(definition: Definition) -> str:
    """A generic op has no one program, so it keeps its text. A built one's errors point there."""
    program, origin = definition.program(), definition.origin
    has_choices = any(len(types) > 1 for types in definition.type_choices.values())
    has_options = any(value is None for value in definition.defaults.values())
    is_generic = has_choices or has_options or definition.packs or program.undecided
    if is_generic or origin.name == make.NOWHERE.source.name:
        return origin.text.characters
    return source_of(program, definition.signature)
