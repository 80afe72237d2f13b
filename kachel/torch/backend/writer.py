"""Writes a group of values as an op in the language.

A formula is written at its reader's subscripts, so views leave no trace in the source: each read of
a stored tensor becomes an input with an axis for each variable, and the strides to match. Where a
reshape would divide a variable, the op is written again with that variable split in two.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import sympy

from kachel.torch.backend.fusion import Group
from kachel.torch.backend.sizes import (
    Index,
    Size,
    SplitNeededError,
    Var,
    flattened,
    quotient,
    spelt,
    variables_of,
)
from kachel.torch.backend.values import At, Kind, Value

_LETTERS = "ijklmnpqrtuv"
_MAX_NAMED_VALUES = 4


class Window(NamedTuple):
    """How an argument of a kernel lies in a stored tensor."""

    shape: tuple[Size, ...]
    steps: tuple[tuple[tuple[int, Size], ...], ...]
    """For each of its axes, the tensor's axes that it moves along, and how far."""
    start: tuple[Size, ...]


@dataclass
class Kernel:
    source: str
    symbols: list[sympy.Symbol]
    """Its attributes."""
    arguments: list[tuple[Any, Window]]
    """The inputs and then the output, each in a value or, once in a region, in one of its slots."""
    is_slow_to_compile: bool


@dataclass
class _Choices:
    """What earlier attempts at an op have learnt."""

    splits: dict[Hashable, list[Size]] = field(default_factory=dict)
    whole: set[Value] = field(default_factory=set)
    """Values that are read in several ways, and so are computed once, as they are shaped."""


class _ReadTwiceError(Exception):
    pass


def write(group: Group, symbols: Sequence[sympy.Symbol]) -> Kernel:
    """It also chooses the order of the result's axes, unless that is set."""
    choices, root = _Choices(), group.root
    while True:
        writer = Writer(group, choices)
        try:
            kernel = writer.kernel(symbols)
        except SplitNeededError as split:
            (axis, part), extent = split.variable.origin, split.variable.extent
            parts = choices.splits.setdefault(axis, [extent])
            parts[part : part + 1] = quotient(extent, split.inner), split.inner
        except _ReadTwiceError:
            continue
        else:
            if root.order is not None:
                return kernel
            root.order = writer.preferred_order()


class Writer:
    """One attempt at an op. Formulas call its public methods."""

    def __init__(self, group: Group, choices: _Choices) -> None:
        self._root, self._shared, self._choices = group.root, group.shared, choices
        self._members = dict.fromkeys(group.members)
        self._lines: list[str] = []
        self._imports: dict[str, None] = {}
        self._inputs: dict[tuple[Value, Window], str] = {}
        self._buffers: dict[Value, tuple[Hashable, str, list[int]]] = {}
        self._tensors: dict[Value, str] = {}
        self._counts: Counter[str] = Counter()
        self._live: list[Var] = []
        """The variables of the statement being written, the outermost first."""
        self._result: At = []
        self._leader: tuple[tuple[int, bool], tuple[Var, ...]] = (0, False), ()

    def read(self, value: Value, at: At) -> str:
        """The text of an element."""
        value, at = self._through_views(value, at)
        if value not in self._members:
            self.follows(value, at)
            window, subscripts = _window(value, at)
            return element(self._input(value, window), subscripts)
        is_invariant = bool(value.inputs) and len(variables_of(at)) < len(self._live)
        if value.kind is Kind.POINTWISE and not (is_invariant or value in self._shared):
            return self._formula(value, at)
        if value.statements or value in self._choices.whole or not all(i.is_linear for i in at):
            self.follows(value, at)
            return element(self.tensor(value), at)
        return self._buffered(value, at)

    def tensor(self, value: Value) -> str:
        """The name of an input or a buffer that has the value's own axes."""
        if value not in self._tensors:
            self._tensors[value] = self._as_input(value) or self._as_buffer(value)
        return self._tensors[value]

    def over(self, extents: Sequence[Size], body: Callable[[At], str], key: Hashable) -> str:
        """What `body` gives, then a clause over its subscripts. `key` names the axes."""
        with self._axes(extents, key) as (at, variables):
            return f"{body(at)} for {_clauses(variables) or '_ in 1'}"

    def assign(self, name: str, value: Value, starts: Mapping[int, Size] | None = None) -> None:
        """A statement that stores all of a value in a buffer, from these starts on."""
        with self._elements(value) as at:
            shifted = [index + (starts or {}).get(axis, 0) for axis, index in enumerate(at)]
            self._result = self._result or at
            self.line(f"{element(name, shifted)} = {self.read(value, at)}{self._live_clauses()}")

    def update(self, extents: Sequence[Size], body: Callable[[At], str], key: Hashable) -> None:
        """The statement that `body` gives, at each point in row-major order."""
        with self._statement([]), self._axes(extents, key) as (at, _):
            self.line(f"{body(at)}{self._live_clauses()}")

    def line(self, text: str) -> None:
        self._lines.append(text)

    def uses(self, name: str, module: str = "kachel.torch.backend.aten") -> str:
        self._imports[f"from {module} import {name}"] = None
        return name

    def prefers(self, at: At, *, is_layer: bool = True) -> None:
        """An order for the result, the outermost first. The most variables win, then a layer."""
        variables = variables_of(at)
        weight = len(set(variables) & set(variables_of(self._result))), is_layer
        self._leader = max(self._leader, (weight, variables), key=lambda each: each[0])

    def follows(self, value: Value, at: At) -> None:
        """A read, whose order in memory the result may take."""
        is_layer = value in self._members and value.kind is Kind.LAYER
        self.prefers([at[axis] for axis in value.order or range(value.rank)], is_layer=is_layer)

    def kernel(self, symbols: Sequence[sympy.Symbol]) -> Kernel:
        root = self._root
        del self._members[root]
        if root.statements:
            result = _whole(root)
            root.statements(self, "y")
        else:
            with self._elements(root) as self._result:
                variables = self._live
                result, _ = _window(root, self._result, variables)
                self.line(f"{element('y', variables)} = {self._formula(root, self._result)}")
        values = [x for x in (*reversed(self._members), root) if x.kind is not Kind.VIEW]
        names = [x.name for x in values if not x.is_constant]
        name = "_".join(list(dict.fromkeys(names))[:_MAX_NAMED_VALUES]) or root.name
        parameters = [f"{x}: {_typed(v, window.shape)}" for (v, window), x in self._inputs.items()]
        output = f"y: {_typed(root, result.shape)}"
        words = set(re.findall(r"\w+", " ".join([*parameters, output, *self._lines])))
        used = [symbol for symbol in symbols if symbol.name in words]
        if used:
            parameters += ["*", *(f"{symbol}: int" for symbol in used)]
            self._lines.insert(0, f"dynamic {', '.join(map(str, used))}")
        header = f"op {name}_op({', '.join(parameters)}) -> ({output}):"
        lines = [*self._imports, header, *(f"    {line}" for line in self._lines), ""]
        is_slow = any(x.statements and x.kind is Kind.LAYER for x in values)
        return Kernel("\n".join(lines), used, [*self._inputs, (root, result)], is_slow)

    def preferred_order(self) -> list[int]:
        """The result's axes as its layer wants them, or else as its largest operand has them."""
        ranks = {variable: rank for rank, variable in enumerate(self._leader[1])}
        found = {
            axis: max(ranks[v] for v in variables_of([index]) if v in ranks)
            for axis, index in enumerate(self._result)
            if not ranks.keys().isdisjoint(variables_of([index]))
        }
        moved = iter(sorted(found, key=found.__getitem__))
        return [next(moved) if axis in found else axis for axis in range(self._root.rank)]

    def _through_views(self, value: Value, at: At) -> tuple[Value, At]:
        while (subscripts := value.subscripts) and value in self._members:
            value, at = value.operands[0], subscripts(at)
        return value, at

    def _formula(self, value: Value, at: At) -> str:
        if value.subscripts:
            return self.read(value.operands[0], value.subscripts(at))
        assert value.formula
        return value.formula(self, at)

    def _input(self, value: Value, window: Window) -> str:
        if (value, window) not in self._inputs:
            self._inputs[value, window] = self._name("w" if value.is_constant else "x")
        return self._inputs[value, window]

    def _name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{'_' * (len(stem) > 1)}{self._counts[stem] - 1}"

    def _buffered(self, value: Value, at: At) -> str:
        """The elements at these subscripts get a statement, which serves any that are alike."""
        appearing = variables_of(at)
        renamed: dict[object, Hashable] = {v: (n, v.extent) for n, v in enumerate(appearing)}
        pattern = tuple((i.offset, *((renamed[v], each) for v, each in i.terms)) for i in at)
        if value not in self._buffers:
            variables = [variable for variable in self._live if variable in appearing]
            with self._statement(variables):
                text = self._formula(value, at)
            name = self._declared(value, [variable.extent for variable in variables])
            self.line(f"{element(name, variables)} = {text}")
            self._buffers[value] = pattern, name, [appearing.index(v) for v in variables]
        known, name, positions = self._buffers[value]
        if known != pattern:
            self._choices.whole.add(value)
            raise _ReadTwiceError
        return element(name, [appearing[position] for position in positions])

    def _as_input(self, value: Value) -> str | None:
        """None unless strides alone make it of a stored tensor."""
        variables = [Var("", extent, (None, 0)) for extent in value.shape]
        at = [Index(((v, 1),) if v.extent != 1 else ()) for v in variables]
        try:
            base, inner = self._through_views(value, at)
        except SplitNeededError:
            return None
        if base in self._members or not all(index.is_linear for index in inner):
            return None
        return self._input(base, _window(base, inner, variables)[0])

    def _as_buffer(self, value: Value) -> str:
        name = self._declared(value, value.shape)
        if value.statements:
            value.statements(self, name)
            return name
        with self._elements(value) as at:
            self.line(f"{element(name, at)} = {self._formula(value, at)}{self._live_clauses()}")
        return name

    def _live_clauses(self) -> str:
        return f" for {_clauses(self._live)}" if self._live else ""

    def _declared(self, value: Value, shape: Sequence[Size]) -> str:
        name = self._name(value.name)
        self.line(f"{name}: {_typed(value, shape)}")
        return name

    @contextmanager
    def _statement(self, variables: list[Var]) -> Iterator[None]:
        outer, self._live = self._live, variables
        yield
        self._live = outer

    @contextmanager
    def _elements(self, value: Value) -> Iterator[At]:
        """A statement over all of a value, in the order of its axes in memory."""
        order = list(value.order or range(value.rank))
        extents = {axis: value.shape[axis] for axis in order}
        with self._statement([]), self._axes(extents, value) as (at, _):
            yield [at[order.index(axis)] for axis in range(value.rank)]

    @contextmanager
    def _axes(
        self, extents: Sequence[Size] | dict[int, Size], key: Hashable
    ) -> Iterator[tuple[At, list[Var]]]:
        taken = {variable.name for variable in self._live}
        candidates = (f"{letter}{turn or ''}" for turn in count() for letter in _LETTERS)
        names = (name for name in candidates if name not in taken)
        at, variables = [], []
        for axis, extent in extents.items() if isinstance(extents, dict) else enumerate(extents):
            parts = self._choices.splits.get((key, axis), [extent] * (extent != 1))
            own = [Var(next(names), part, ((key, axis), n)) for n, part in enumerate(parts)]
            at.append(flattened([Index(((v, 1),)) for v in own], parts))
            variables += own
        with self._statement([*self._live, *variables]):
            yield at, variables


def _window(
    value: Value, at: At, variables: Sequence[Var] | None = None
) -> tuple[Window, list[Var | Index]]:
    """An axis for each variable. An axis whose subscript is not linear is kept as it is."""
    kept = [axis for axis, index in enumerate(at) if not index.is_linear]
    linear = {axis: dict(index.terms) for axis, index in enumerate(at) if axis not in kept}
    axes: list[Var | int] = list(variables or ())
    for axis in (value.order or range(value.rank)) if variables is None else ():
        axes += [axis] if axis in kept else [v for v in variables_of([at[axis]]) if v not in axes]
    shape = [each.extent if isinstance(each, Var) else value.shape[each] for each in axes]
    steps = [
        tuple((axis, terms[each]) for axis, terms in linear.items() if each in terms)
        if isinstance(each, Var)
        else ((each, 1),)
        for each in axes
    ]
    start = tuple(0 if axis in kept else index.offset for axis, index in enumerate(at))
    window = Window(tuple(shape) or (1,), tuple(steps) or ((),), start)
    return window, [each if isinstance(each, Var) else at[each] for each in axes]


def _whole(value: Value) -> Window:
    steps = tuple(((axis, 1),) for axis in range(value.rank))
    return Window(value.shape or (1,), steps or ((),), (0,) * value.rank)


def element(name: str, subscripts: Sequence[Var | Index]) -> str:
    """A tensor with no axes is passed as one of a single element."""
    texts = [each.name if isinstance(each, Var) else str(each) for each in subscripts]
    return f"{name}[{', '.join(texts) or 0}]"


def _clauses(variables: Sequence[Var]) -> str:
    return ", ".join(f"{variable.name} in {spelt(variable.extent)}" for variable in variables)


def _typed(value: Value, shape: Sequence[Size]) -> str:
    return f"{value.type}[{', '.join(map(spelt, shape)) or 1}]"
