"""The pass manager: it runs passes in order, and keeps each one's name, time and output."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from kachel.dialect.writer import write
from kachel.errors import internal_errors
from kachel.ir.kernel import Kernel
from kachel.ir.verifier import verify

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class PassRecord:
    name: str
    output: Kernel | str = ""
    """A kernel, or MLIR text once the code is in upstream's dialects."""
    seconds: float = 0

    def dump(self) -> str:
        return self.output if isinstance(self.output, str) else write(self.output)


class PassManager:
    """With `KACHEL_VERIFY=1` in the environment, it checks the IR's rules after every pass."""

    def __init__(self, op: str, earlier: Sequence[PassRecord] = ()) -> None:
        self.op, self.records = op, list(earlier)

    @property
    def kernel(self) -> Kernel:
        return next(r.output for r in reversed(self.records) if isinstance(r.output, Kernel))

    def fork(self) -> PassManager:
        """One that carries on from here. If it is interrupted, this one is still whole."""
        return PassManager(self.op, self.records)

    @overload
    def run(
        self, name: str, run: Callable[Concatenate[Kernel, P], Kernel], /, *a: P.args, **k: P.kwargs
    ) -> None: ...
    @overload
    def run(
        self,
        name: str,
        run: Callable[Concatenate[Kernel, P], tuple[Kernel, R]],
        /,
        *a: P.args,
        **k: P.kwargs,
    ) -> R: ...
    def run(self, name: str, run: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        """A pass returns the new kernel, alone or with a result that later passes can be given."""
        with self.step(name) as record:
            done = run(self.kernel, *a, **k)
            record.output, result = done if isinstance(done, tuple) else (done, None)
        return result

    @contextmanager
    def step(self, name: str) -> Iterator[PassRecord]:
        """A pass that does not map a kernel to a kernel. It sets the record's `output` itself."""
        record, start = PassRecord(name), perf_counter()
        with internal_errors(self.op, name):
            yield record
            record.seconds = perf_counter() - start
            is_new = all(record.output != last.output for last in self.records[-1:])
            if (
                is_new
                and isinstance(record.output, Kernel)
                and os.environ.get("KACHEL_VERIFY") == "1"
            ):
                verify(record.output)
        self.records.append(record)
