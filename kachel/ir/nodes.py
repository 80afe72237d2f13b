"""Immutable, hash-consed IR nodes, and generic traversals.

Equal nodes are one object, so `is` compares whole trees, and a value used twice is stored once.
Expressions are therefore DAGs: a traversal must memoise, as these do.
"""

from __future__ import annotations

import dataclasses
import os
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast, dataclass_transform
from weakref import WeakValueDictionary

T = TypeVar("T")
N = TypeVar("N", bound="Node")

_nodes: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)

_SEQUENCES = (tuple, list)
_EXTRA_FRAMES = 10_000
_outer_limits: list[int] = []


if TYPE_CHECKING:
    from functools import cached_property as cached_property  # noqa: PLC0414
else:

    class cached_property:  # noqa: N801
        """That of `functools` without Python 3.11's lock, which a forked child can find held."""

        def __init__(self, compute):
            self.compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = instance.__dict__[self.compute.__name__] = self.compute(instance)
            return value


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Make room on the stack for the deepest program that `limits.py` allows.

    It may be nested, and entered by several threads: the last to leave puts the limit back.
    """
    with _lock:
        _outer_limits.append(sys.getrecursionlimit())
        sys.setrecursionlimit(_outer_limits[0] + _EXTRA_FRAMES)
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(_outer_limits.pop())


@dataclass_transform(eq_default=False, frozen_default=True)
class _Interned(type):
    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cast(Any, cls))
        fields = dataclasses.fields(cast(Any, cls))
        cls._field_names = tuple(field.name for field in fields)
        cls._defaults = tuple(f.default for f in fields if f.default is not dataclasses.MISSING)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """The compiler's hottest path, so it does without the dataclass's slow `__init__`."""
        missing = len(cls._field_names) - len(args)
        if kwargs or not 0 <= missing <= len(cls._defaults):
            args = tuple(vars(super().__call__(*args, **kwargs)).values())
        elif missing:
            args += cls._defaults[-missing:]
        if (known := _nodes.get((cls, *args))) is not None:
            return known
        node: Node = object.__new__(cast(Any, cls))
        vars(node).update(zip(cls._field_names, args, strict=True), _fields=args)
        with _lock:
            return _nodes.setdefault((cls, *node.identity()), node)


class Node(metaclass=_Interned):
    """Subclasses are frozen dataclasses whose fields are nodes, tuples or hashable values."""

    is_name: ClassVar[bool] = False
    if TYPE_CHECKING:

        @property
        def _fields(self) -> tuple[Any, ...]: ...

    def fields(self) -> tuple[Any, ...]:
        return self._fields

    def identity(self) -> tuple[Any, ...]:
        """What makes two nodes of one class the same."""
        return self.fields()

    def remake(self, *fields: Any) -> Node:
        """This node with other fields. Expressions simplify themselves here."""
        return type(self)(*fields)

    def but(self: N, **changes: Any) -> N:
        return cast(N, dataclasses.replace(cast(Any, self), **changes))

    @cached_property
    def children(self) -> tuple[Node, ...]:
        return tuple(_nodes_in(self.fields()))

    @cached_property
    def names(self) -> frozenset[Node]:
        """The parameters, indices and buffers in here, with those in their ranges and shapes."""
        own = frozenset([self] if self.is_name else [])
        return own.union(*[child.names for child in self.children])

    @cached_property
    def descendants(self) -> tuple[Node, ...]:
        """The distinct nodes below this one, in preorder, not looking inside names."""
        return () if self.is_name else tuple(_preorder(self.children))

    @cached_property
    def depth(self) -> int:
        return 1 + max([child.depth for child in self.children], default=0)

    @cached_property
    def digest(self) -> int:
        """A hash that is the same in every process, to put nodes in a repeatable order."""
        return zlib.crc32(repr(_map(self.fields(), lambda child: child.digest)).encode())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.fields()))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields()


def _nodes_in(values: Iterable[Any]) -> list[Node]:
    nodes = []
    for value in values:
        if isinstance(value, Node):
            nodes.append(value)
        elif isinstance(value, _SEQUENCES):
            nodes += _nodes_in(value)
    return nodes


def _map(value: Any, change: Callable[[Node], Any]) -> Any:
    if isinstance(value, Node):
        return change(value)
    if type(value) is tuple:
        return tuple([_map(item, change) for item in value])
    return value


def names_in(tree: Any) -> frozenset[Node]:
    """`Node.names` for a node or for nested sequences of them."""
    return frozenset().union(*[node.names for node in _nodes_in([tree])])


def find(tree: Any, kind: type[N]) -> list[N]:
    """The distinct nodes of a kind, in the order written. It does not look inside names."""
    nodes = (tree, *tree.descendants) if isinstance(tree, Node) else _preorder(_nodes_in([tree]))
    return [node for node in nodes if isinstance(node, kind)]


def contains(tree: Any, *kinds: type[Node]) -> bool:
    """Whether `find` gives a node of any of these kinds."""
    return any(isinstance(node, kinds) for node in find(tree, Node))


def _preorder(roots: Sequence[Node]) -> dict[Node, None]:
    seen: dict[Node, None] = {}
    stack = list(roots[::-1])
    while stack:
        node = stack.pop()
        if node not in seen:
            seen[node] = None
            if not node.is_name:
                stack += node.children[::-1]
    return seen


def map_children(node: Node, change: Callable[[Node], Node]) -> Node:
    before = node.fields()
    after = _map(before, change)
    return node if after == before else node.remake(*after)


def rewrite(tree: T, rule: Callable[[Node], Node | None]) -> T:
    """Replace each outermost node for which `rule` gives a replacement."""
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node not in done:
            done[node] = rule(node) or map_children(node, visit)
        return done[node]

    return cast(T, _map(tree, visit))


def transform(tree: T, rule: Callable[[Node], Node | None]) -> T:
    """Like `rewrite`, from the leaves up: `rule` sees a node after its children have changed."""
    done: dict[Node, Node] = {}

    def visit(node: Node) -> Node:
        if node not in done:
            rebuilt = map_children(node, visit)
            done[node] = rule(rebuilt) or rebuilt
        return done[node]

    return cast(T, _map(tree, visit))


def replaced(tree: T, old: Node, new: Node) -> T:
    """With one node in the place of another, wherever that stands outside a name."""
    return rewrite(tree, lambda node: new if node is old else node if node.is_name else None)


def substitute(tree: T, values: Mapping[Any, Node]) -> T:
    """Replace parameters, indices or buffers, all at once."""
    keys = frozenset(values)
    return rewrite(tree, lambda node: node if keys.isdisjoint(node.names) else values.get(node))
