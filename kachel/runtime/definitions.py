"""Checked ops from the disk cache. With these, the parser and the checker are never imported."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from kachel.dsl.definition import Definition, Instance
from kachel.dsl.origin import Origin
from kachel.dsl.sizes import Equations
from kachel.errors import internal_errors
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


def _checked(origin: Origin, name: str | None, nodes: Block | None = None) -> Definition:
    from kachel.dsl.module import Module

    with internal_errors(name or origin.name, "check"):
        return Module(origin, nodes).op(name)


@compiles
def _check(
    origin: Origin, name: str, instance: Instance, fresh: Definition | None = None
) -> Equations:
    key = "program", origin, name, instance
    with internal_errors(name, "check"):
        return cache.memoised(key, lambda: (fresh or _checked(origin, name)).check(instance))
