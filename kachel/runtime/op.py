"""The object that users call."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from kachel import hardware as descriptions
from kachel.dsl.binding import refuse_masked
from kachel.dsl.deep_stack import on_deep_stack
from kachel.dsl.definition import Definition
from kachel.dsl.origin import Origin
from kachel.hardware import Hardware
from kachel.ir.program import Call, Program
from kachel.runtime.call.caller import Caller, Request
from kachel.runtime.call.gpu import GpuCaller
from kachel.runtime.call.host import HostCaller
from kachel.runtime.call.results import deliver
from kachel.runtime.call.trial import Trial
from kachel.runtime.definitions import definition_of, gradient, source_of
from kachel.runtime.jit.code import compiles
from kachel.runtime.memory import Array
from kachel.runtime.strides import copy_of
from kachel.runtime.tensors.dynamo import untraced
from kachel.runtime.tensors.views import Args, Kwargs, Views, call_on_arrays, is_on_gpu
from kachel.runtime.variants import Compiler

if TYPE_CHECKING:
    from kachel.lowering.pipeline import Lowering
    from kachel.plan import Plan
    from kachel.runtime.tiling import TilingFunction
    from kachel.runtime.tuning import Tuning

Target = str | os.PathLike[str] | Hardware
STAGES = ("source", "tile", "linalg", "vector", "llvm", "asm")


@untraced
def compile(
    source: str, name: str | None = None, hardware: Target = "host", *, warn: bool = True
) -> Op:
    """Check a source and return its op. `name` picks among several.

    Code is generated when the op is first called. With `warn=False` it may be generated for any
    number of sizes without a `RecompileWarning`.
    """
    if not isinstance(source, str):
        raise TypeError(f"source must be a str, not {type(source).__name__}; `load` takes a path")
    return Op(definition_of(Origin.of_source(source), name), hardware, warn=warn)


@untraced
def load(
    path: str | os.PathLike[str],
    name: str | None = None,
    hardware: Target = "host",
    *,
    warn: bool = True,
) -> Op:
    """Like `compile`, for a `.tile` file."""
    return Op(definition_of(Origin.of_file(path), name), hardware, warn=warn)


class Op:
    """An op, for one hardware description. Call it with arrays or tensors, then attributes by name.

    `out=` takes an array, or a tuple with an array or None for each output.
    """

    def __init__(self, definition: Definition, hardware: Target = "host", *, warn: bool = True):
        self.definition = definition
        self.name = definition.name
        self.hardware = descriptions.load(hardware)
        self._warn = warn
        compiler = Compiler(definition.origin, self.hardware, warn)
        caller = GpuCaller if self.hardware.gpu else HostCaller
        self._caller: Caller = caller(definition, compiler, {})

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    else:
        # A method written in Python would cost as much as a whole small call.
        __call__ = property(attrgetter("_function"))

        @untraced
        def _function(self, /, *args, **kwargs):
            """Runs on the first call only: it sets an attribute that shadows this method."""
            self._function = self._caller.function()
            return self._function(*args, **kwargs)

    @untraced
    def bind(self, /, **arguments: Any) -> Op:
        """This op with copies of some arguments fixed. Work on them alone is done only once."""
        caller = self._caller
        for name, value in arguments.items():
            if name not in caller.signature.parameters:
                raise TypeError(f"{self.name} has no argument {name!r} to bind")
            if name in self.definition.updated_names:
                raise TypeError(
                    f"{self.name}: {name} is inout, and bind would update a copy of it; "
                    "pass it in each call, as functools.partial does"
                )
            refuse_masked(f"{self.name}: {name}", value)
        _, arguments = Views(self.name, hardware=self.hardware).of_arguments((), arguments)
        arguments = {name: np.asarray(x) if is_on_gpu(x) else x for name, x in arguments.items()}
        copies = {
            name: copy_of(value) if isinstance(value, np.ndarray) else copy.deepcopy(value)
            for name, value in arguments.items()
        }
        return self._with(type(caller)(self.definition, self.compiler, {**caller.bound, **copies}))

    @untraced
    def grad(self, /, *inputs: str, saved: Sequence[str] = (), outputs: Sequence[str] = ()) -> Op:
        """The backward op, for these inputs or else for every float input that is not bound.

        It takes this op's arguments and `grad_y` for each float output `y`, and gives `grad_x` for
        each input `x`. It also takes the outputs named in `saved`, and need not recompute those.
        If `outputs` names some, it takes the gradients of those alone.
        """
        bound = self._caller.bound
        inputs = inputs or tuple(x for x in self.definition.float_inputs if x not in bound)
        saved, outputs = ([each] if isinstance(each, str) else each for each in (saved, outputs))
        derived = gradient(self.definition, inputs, saved, outputs)
        op = Op(derived, self.hardware, warn=self._warn)
        return op.bind(**bound) if bound else op

    @untraced
    def reference(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same result, and the same updates, evaluated by NumPy with no MLIR."""

        def on_arrays(*args: Any, **kwargs: Any) -> Any:
            call, outs = self._caller.checked(args, kwargs)
            return deliver(call.program, _evaluate(call), outs)

        updated = self._caller.updated(args, kwargs)
        return call_on_arrays(on_arrays, self.name, args, kwargs, self.hardware, updated)

    @untraced
    def check(self, /, *args: Any, **kwargs: Any) -> float:
        """Run the op and its reference, and raise an `AssertionError` if they disagree.

        Both update copies of the `inout` arrays, which are compared like outputs.
        Returns the largest error, relative to the largest output.
        """
        trial = self._trial(args, kwargs)
        return _check_outputs(trial.call, trial.results(self))

    @untraced
    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The tile sizes, buffers and partition across cores for these arguments."""
        return compiles(self._lower(args, kwargs).plan)(self._request(args, kwargs).params)

    @untraced
    def tiling_function(
        self, /, *args: Any, dynamic: Sequence[str] | None = None, **kwargs: Any
    ) -> TilingFunction:
        """The planner as a C function, for calls that differ from this one in what is dynamic.

        `dynamic` names the sizes and attributes that it takes, in place of those that the op does.
        """
        from kachel.runtime.tiling import TilingFunction

        return TilingFunction(self._caller, self._request(args, kwargs), dynamic, self._with)

    @untraced
    def tune(
        self, /, *args: Any, seconds: float = 20, progress: bool = True, **kwargs: Any
    ) -> Tuning:
        """Time other plans for these arguments, each checked against NumPy, for about `seconds`."""
        from kachel.runtime.tuning import Candidate, tune

        def candidate(hardware: Hardware) -> Candidate:
            op = self if hardware is self.hardware else self.on(hardware)
            neighbours = compiles(lambda: op._lower(args, kwargs).alternatives())
            return Candidate(hardware, op, neighbours)

        return tune(self._trial(args, kwargs), self.hardware, candidate, seconds, progress)

    def on(self, hardware: Target) -> Op:
        """This op, with what is bound to it, for another description."""
        return Op(self.definition, hardware, warn=self._warn).bind(**self._caller.bound)

    def cycles(self, /, *args: Any, **kwargs: Any) -> int:
        """`plan(...).cycles`, for choosing among ops. Unlike a plan, it is cached on disk."""
        request = self._request(args, kwargs)
        return self.compiler.cycles(request.call.program, request.spec, request.params)

    @untraced
    def ir(self, /, *args: Any, stage: str = "linalg", **kwargs: Any) -> str:
        """The code for these arguments at a stage: source, tile, linalg, vector, llvm or asm."""
        if stage not in STAGES:
            raise ValueError(f"stage must be one of {', '.join(STAGES)}, not {stage!r}")
        if stage == "source":
            return _printed(self._request(args, kwargs).call.program, self.definition.signature)
        return compiles(self._lower(args, kwargs).text)(stage)

    def passes(self, /, *args: Any, **kwargs: Any) -> list[tuple[str, str]]:
        """The name of each pass, in order, with the code that it leaves."""
        records = self._lower(args, kwargs).records
        return compiles(lambda: [(each.name, each.dump()) for each in records()])()

    def pass_times(self, /, *args: Any, **kwargs: Any) -> list[tuple[str, float]]:
        """The name of each pass, in order, with the seconds that it took."""
        return [(each.name, each.seconds) for each in compiles(self._lower(args, kwargs).records)()]

    @property
    def compiler(self) -> Compiler:
        """What holds its compiled variants."""
        return self._caller.compiler

    @property
    def source(self) -> str:
        """The checked op as text that `compile` takes, with its calls and imports inlined."""
        return source_of(self.definition)

    @property
    def __signature__(self) -> inspect.Signature:
        return self._caller.signature

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the source and its imports. An op for this host is loaded for the receiver's."""
        hardware = "host" if self.hardware == descriptions.host() else self.hardware
        recipe = self.definition.origin, self.name, hardware, self._warn
        return _unpickle, (recipe, self._caller.bound)

    def __repr__(self) -> str:
        return f"<kachel op {self.name}{self.__signature__} for {self.hardware.name}>"

    def _with(self, caller: Caller) -> Op:
        op = object.__new__(type(self))
        vars(op).update((name, x) for name, x in vars(self).items() if name != "_function")
        op._caller = caller
        return op

    def _lower(self, args: Args, kwargs: Kwargs) -> Lowering:
        request = self._request(args, kwargs)
        return self.compiler.inspect(request.call.program, request.spec)

    def _request(self, args: Args, kwargs: Kwargs) -> Request:
        return self._caller.request(*self._detached(args, kwargs))

    def _trial(self, args: Args, kwargs: Kwargs) -> Trial:
        return Trial(self._caller, *self._detached(args, kwargs))

    def _detached(self, args: Args, kwargs: Kwargs) -> tuple[Args, dict[str, Any]]:
        return Views(self.name, detach=True, hardware=self.hardware).of_arguments(args, kwargs)


@on_deep_stack
def _evaluate(call: Call) -> Sequence[Array]:
    from kachel.dsl.evaluator import evaluate

    return evaluate(call)


@on_deep_stack
def _check_outputs(call: Call, outputs: list[Array]) -> float:
    from kachel.dsl.compare import check_outputs

    return check_outputs(call, outputs)


@on_deep_stack
def _printed(program: Program, signature: inspect.Signature) -> str:
    from kachel.dsl.printer import source_of

    return source_of(program, signature)


def _unpickle(recipe: tuple[Any, ...], bound: Kwargs) -> Op:
    op = _shared_op(*recipe)
    return op.bind(**bound) if bound else op


@lru_cache(maxsize=64)
def _shared_op(origin: Origin, name: str, hardware: str | Hardware, warn: bool) -> Op:
    """A worker may be sent the same op with every task."""
    return Op(definition_of(origin, name), hardware, warn=warn)
