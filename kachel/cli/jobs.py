"""Turns a command line into one call of an op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np

from kachel.cli import invent
from kachel.cli.options import (
    Pairs,
    Size,
    as_declared,
    read_array,
    read_size,
    read_value,
    require_known,
    split_pairs,
)
from kachel.dsl import limits
from kachel.dsl.binding import bind_call, checked_input, decided, type_of
from kachel.dsl.compare import check_outputs, relative_error
from kachel.dsl.definition import Definition, Instance
from kachel.dsl.rounding import float_limits
from kachel.dsl.sizes import Equations
from kachel.errors import counted
from kachel.hardware import builtin_names
from kachel.ir.program import Call, Program
from kachel.ir.types import Type
from kachel.ops.catalog import ENTRIES
from kachel.ops.entry import CatalogEntry
from kachel.runtime import Op, load
from kachel.runtime.call.results import as_tuple
from kachel.runtime.memory import Array
from kachel.runtime.tiling import Data, TilingFunction
from kachel.runtime.timing import Timing, measure

_METHOD_OPTIONS = ("stage", "seconds", "progress", "dynamic")
"""Methods such as `Op.ir` would take an attribute with one of these names for their own."""
_LIBRARY_ROUNDINGS = 256
"""A library operator may be off by this many ulps of its largest output, before it is narrowed."""


@dataclass(frozen=True)
class Choices:
    """The parsed values of `--size`, `--set`, `--type` and `--input`."""

    sizes: Mapping[str, Size]
    settings: dict[str, Any]
    types: dict[str, str]
    inputs: dict[str, Array]
    files: tuple[Path, ...] = ()
    """Where the inputs came from."""

    @classmethod
    def read(cls, sizes: Pairs, settings: Pairs, types: Pairs, inputs: Pairs) -> Self:
        paths = split_pairs("--input", inputs)
        return cls(
            {name: read_size(name, text) for name, text in split_pairs("--size", sizes).items()},
            {name: read_value(text) for name, text in split_pairs("--set", settings).items()},
            split_pairs("--type", types),
            {name: read_array(name, path) for name, path in paths.items()},
            tuple(map(Path, paths.values())),
        )


@dataclass(frozen=True)
class Job:
    name: str
    inputs: dict[str, Array]
    settings: Mapping[str, Any]
    guessed: Sequence[str]
    """The integer inputs that were made up, and so may not suit the op."""
    output_names: Sequence[str]
    """With the `inout` inputs, last."""
    call: Callable[[], Sequence[Any]]
    """Gives each of those. It updates copies, so every call starts from `inputs`."""
    measure: Callable[[float], Timing]
    check: Callable[[Sequence[Any]], float]
    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """`op(*args, **kwargs)` is the kernel call that `call` makes."""
    flops: int | None = None
    """The arithmetic of `call`, if it differs from the plan's count."""
    files: tuple[Path, ...] = ()
    """What the command read: the source, its imports, the description and the inputs."""
    dynamic: Sequence[str] | None = None
    """What its tiling function takes, if not the op's own dynamic values."""

    def tiling_function(self) -> TilingFunction:
        return self.op.tiling_function(*self.args, dynamic=self.dynamic, **self.kwargs)

    def with_tiling(self, data: Data) -> Job:
        """The kernel call alone, with the numbers of a struct. It is checked by the evaluator."""
        op = self.tiling_function().op(data)
        trial = op._trial(self.args, self.kwargs)
        return replace(
            self,
            op=op,
            output_names=[*op.definition.output_names, *op.definition.updated_names],
            call=lambda: trial.results(op),
            measure=partial(trial.measure, op),
            check=partial(check_outputs, trial.call),
            flops=None,
        )

    @property
    def title(self) -> str:
        parts = [
            f"{'inout ' * (name in self.op.definition.updated_names)}{name}: {_show(array)}"
            for name, array in self.inputs.items()
            if name not in self.settings
        ]
        parts += [f"{name}={value!r}" for name, value in self.settings.items()]
        return f"{self.name}({', '.join(parts)})"

    @property
    def is_for_gpu(self) -> bool:
        return self.op.hardware.gpu is not None

    @property
    def input_bytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())

    def results(self) -> dict[str, Any]:
        try:
            result = self.call()
        except (IndexError, ValueError, ZeroDivisionError) as error:
            for name in self.guessed:
                error.add_note(f"{name} was made up; give real values with --input {name}=FILE.npy")
            raise
        return dict(zip(self.output_names, result, strict=True))


def job_for(name: str, hardware: str, choices: Choices, *, runs: bool) -> Job:
    """Unless the job `runs`, only the shapes of its inputs matter, and those made up are zeros."""
    job = _named_job(name, hardware, choices, runs)
    origin = job.op.definition.origin
    files = [Path(origin.name), *(path for path, _ in origin.imports), *choices.files]
    if hardware not in builtin_names():
        files.append(Path(hardware))
    return replace(job, files=tuple(files))


def _named_job(name: str, hardware: str, choices: Choices, runs: bool) -> Job:
    if name in ENTRIES:
        return _library_job(name, ENTRIES[name], hardware, choices, runs)
    return _file_job(op_in_file(name, hardware), choices, runs)


def op_in_file(name: str, hardware: str) -> Op:
    """`name` is FILE or FILE:OP."""
    path, colon, op_name = name.rpartition(":")
    if colon and not Path(name).exists() and Path(path).exists():
        return load(path, op_name, hardware)
    if not Path(name).exists():
        raise ValueError(f"{name} is neither a file nor a library operator ({', '.join(ENTRIES)})")
    return load(name, None, hardware)


def _file_job(op: Op, choices: Choices, runs: bool) -> Job:
    definition = op.definition
    require_known("--input", choices.inputs, definition.input_names)
    require_known("--set", choices.settings, definition.signature.parameters)
    for name in choices.inputs.keys() & choices.settings.keys():
        raise ValueError(f"{name} is given by both --input and --set")
    sizes, ranks = _sizes_and_ranks(choices.sizes, definition.packs)
    instance = _instance(definition, choices, ranks)
    settings = dict(choices.settings)

    def solve(equations: Equations) -> Call:
        program = equations.program
        values, counts = invent.sizes_and_settings(
            definition, program, sizes, choices.settings, choices.inputs
        )
        settings.update(counts)
        return Call(program, (), values, ())

    sized = decided(definition, instance, solve)
    known = dict(_given_inputs(sized.program, choices))
    inputs = invent.inputs_of(sized.program, dict(sized.values), known, runs)
    call = bind_call(definition, (), {**settings, **inputs})
    given = definition.signature.bind(
        **{**settings, **inputs}
    )  # An attribute may precede an input.
    args, kwargs = given.args, given.kwargs
    _require_sizes(sizes, {param.name: value for param, value in call.values.items()})
    made_up = [buffer for buffer in call.program.inputs if buffer.label not in known]
    taken = {name: value for name, value in kwargs.items() if name in _METHOD_OPTIONS}
    updated = [buffer.label for buffer in call.program.updated]
    trial = cache(partial(op._trial, args, kwargs))  # It copies, so it waits until the op runs.
    return Job(
        op.name,
        inputs,
        settings,
        guessed=[buffer.label for buffer in made_up if buffer.type.is_integer],
        output_names=[*definition.output_names, *updated],
        call=lambda: trial().results(op),
        measure=lambda seconds: trial().measure(op, seconds),
        check=lambda results: check_outputs(call, results),
        op=op.bind(**taken) if taken else op,
        args=args,
        kwargs={name: value for name, value in kwargs.items() if name not in taken},
    )


def _sizes_and_ranks(
    asked: Mapping[str, Size], packs: Collection[str]
) -> tuple[dict[str, int], dict[str, int]]:
    """The value of each size, where those of a `*B` are `B.0`, `B.1`..., and the rank of that."""
    sizes, ranks = dict[str, int](), dict[str, int]()
    for name, size in asked.items():
        if name in packs:
            extents = size if isinstance(size, tuple) else (size,)
            if len(extents) > limits.RANK:
                raise ValueError(f"--size {name} takes at most {limits.RANK} numbers")
            sizes |= {f"{name}.{axis}": extent for axis, extent in enumerate(extents)}
            ranks[name] = len(extents)
        elif isinstance(size, tuple):
            raise ValueError(f"--size {name} takes one number: only a *{name} has several or none")
        else:
            sizes[name] = size
    return sizes, ranks


def _instance(definition: Definition, choices: Choices, ranks: Mapping[str, int]) -> Instance:
    """With the first types that suit the inputs given. If none do, the call will say why."""
    ranks = dict(ranks)
    for name, pack in zip(definition.input_names, definition.input_packs, strict=True):
        if pack and (name in choices.inputs or choices.settings.get(name) is not None):
            rank = max(0, np.ndim(choices.inputs.get(name, 0)) - pack[1])
            if ranks.setdefault(pack[0], rank) != rank:
                axes = counted(ranks[pack[0]], "axis", "axes")
                raise ValueError(f"*{pack[0]} has {axes}, but {name} would give it {rank}")
    optional = {name for name, default in definition.defaults.items() if default is None}
    absent = [name for name in optional if choices.settings.get(name, 0) is None]
    for types in _types(definition.type_choices, choices):
        instance = definition.instance(types, ranks, absent)
        given = [
            x for x in definition.equations(instance).program.inputs if x.label in choices.inputs
        ]
        if all(
            type_of(as_declared(choices.inputs[x.label], x.type).dtype) is x.type for x in given
        ):
            return instance
    if choices.types:
        names = ", ".join(f"{name} is {_show(array)}" for name, array in choices.inputs.items())
        raise TypeError(f"--type does not agree with the inputs: {names}")
    return definition.instance(None, ranks, absent)


def _given_inputs(program: Program, choices: Choices) -> Iterator[tuple[str, Array]]:
    """Those from files, and the scalars that `--set` gives."""
    for buffer in program.inputs:
        if (name := buffer.label) in choices.inputs:
            yield name, as_declared(choices.inputs[name], buffer.type)
        elif name in choices.settings and buffer.shape:
            raise ValueError(f"{name} is an array that the op needs: use --input {name}=FILE.npy")
        elif name in choices.settings:
            yield name, checked_input(program, buffer, choices.settings[name])


def _types(offered: Mapping[str, Sequence[Type]], choices: Choices) -> Iterator[dict[str, Type]]:
    require_known("--type", choices.types, offered)
    for name, text in choices.types.items():
        if text not in offered[name]:
            raise ValueError(f"--type {name} must be one of {', '.join(offered[name])}, not {text}")
    left = {**offered, **{name: [Type(text)] for name, text in choices.types.items()}}
    return (dict(zip(left, types, strict=True)) for types in product(*left.values()))


def _library_job(
    name: str, entry: CatalogEntry, hardware: str, choices: Choices, runs: bool
) -> Job:
    require_known("--size", choices.sizes, entry.sizes)
    require_known("--set", choices.settings, entry.settings)
    settings = entry.settings | choices.settings
    require_known("--input", choices.inputs, entry.input_shapes(entry.sizes, entry.settings))
    asked, _ = _sizes_and_ranks(choices.sizes, ())
    sizes = entry.sizes | asked
    sizes |= invent.sizes_seen(lambda at: entry.input_shapes(at, settings), sizes, choices.inputs)
    _require_sizes(asked, sizes)
    kinds = [types["T"] for types in _types({"T": entry.types}, choices)]
    given = {
        type_of(array.dtype)
        for key, array in choices.inputs.items()
        if key not in entry.makers or array.dtype.kind not in "biu"
    }
    kind = next((kind for kind in kinds if given <= {kind}), None)
    if kind is None:
        raise TypeError(f"the inputs of {name} must have one type, out of {', '.join(kinds)}")
    random = np.random.default_rng(1)
    made = {
        key: make(sizes, settings, kind.dtype, random)
        for key, make in entry.makers.items()
        if key not in choices.inputs
    }
    inputs = invent.floats_of(
        entry.input_shapes(sizes, settings), kind, made | choices.inputs, runs
    )

    def check(results: Sequence[Any]) -> float:
        expected = entry.reference(**inputs, **settings)
        errors = [0.0]
        for got, right in zip(results, as_tuple(expected), strict=True):
            errors.append(relative_error(got, right))
            allowed = float_limits(kind)[0] + _LIBRARY_ROUNDINGS * float_limits(kind.wide)[0]
            if errors[-1] > allowed * (got.dtype.kind not in "biu"):
                raise AssertionError(f"{name} is off by {errors[-1]:.2g} of NumPy's largest output")
        return max(errors)

    op, args, kwargs = entry.invocation(**inputs, **settings, hardware=hardware)
    call = partial(entry.function, **inputs, **settings, hardware=hardware)
    return Job(
        name,
        inputs,
        {key: value for key, value in settings.items() if value is not None},
        guessed=(),
        output_names=entry.outputs,
        call=lambda: as_tuple(call()),
        measure=partial(measure, call),
        check=check,
        op=op,
        args=args,
        kwargs=kwargs,
        flops=entry.flops(inputs, settings) if entry.flops else None,
        dynamic=entry.dynamic,
    )


def _require_sizes(asked: Mapping[str, int], found: Mapping[str, Any]) -> None:
    for name, size in asked.items():
        if found[name] != size:
            raise ValueError(f"--size {name}={size}, but the inputs make it {found[name]}")


def _show(array: Array) -> str:
    return f"{type_of(array.dtype) or array.dtype}{list(array.shape)}"
