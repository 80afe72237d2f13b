"""Cut a kernel into launches, between which everything passes through global memory."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from kachel.ir.expr import ONE, ZERO, Index, cast
from kachel.ir.kernel import Alloc, Generic, Kernel, Load, Store, groups
from kachel.ir.nodes import Node, find, names_in, transform
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.emit.storage import stored
from kachel.lowering.gpu.cost import GpuCostModel


def cut_into_launches(kernel: Kernel, model: GpuCostModel) -> Kernel:
    """What cannot run on many blocks runs on one, together with its neighbours of that kind.

    Before:  top = max(x[i] for i in N);  y[i] = x[i] - top
    After:   top: f32[1];  parallel once: (top[0] = ...);  y[i] = x[i] - top[0]
    """
    return kernel.with_body(_Cutter(kernel, model).block(kernel.body, ()))


class _Cutter:
    def __init__(self, kernel: Kernel, model: GpuCostModel) -> None:
        self.model, self.numbers = model, count()
        self.flags = {loop.running for loop in find(kernel.body, For)}

    def needs_block(self, buffer: Buffer) -> bool:
        """A loop's flag stays in a register, and a pinned buffer in shared memory."""
        return buffer in self.flags or buffer.level == self.model.hardware.levels[0].name

    def runs(self, body: Body, host: tuple[Index, ...]) -> Iterator[tuple[Body, bool]]:
        """Runs of statements, and whether each uses many blocks. A branch's test runs before it.

        A buffer whose size is data starts a run, so that the size is known before any launch.
        """
        items, last = list(groups(body)), -1
        run: list[Statement] = []
        for at, item in enumerate(items):
            if isinstance(item, Alloc):
                is_data = any(isinstance(name, Buffer) for name in names_in(item.buffer.shape))
                if is_data and at > last:
                    yield tuple(run), False
                    run = []
                if self.needs_block(item.buffer) or (is_data and at <= last):
                    users = (n for n, each in enumerate(items) if item.buffer in names_in(each))
                    last = max(last, *users)
            own = item if isinstance(item, tuple) else (item,)
            if at <= last or not self.model.is_wide(item, {}, host):
                run += own
                continue
            if isinstance(item, If):
                holds = Buffer(f"holds.l{next(self.numbers)}", Type.BOOL, ())
                run += Alloc(holds), Store(holds, (), item.test)
                own = (item.but(test=Load(holds)),)
            yield from ((tuple(run), False), (own, True))
            run = []
        yield tuple(run), False

    def block(self, body: Body, host: tuple[Index, ...]) -> Body:
        runs = list(self.runs(body, host))
        result: list[Statement] = []
        for at, (run, is_wide) in enumerate(runs):
            if is_wide:
                result += (self.inside(statement, host) for statement in run)
                continue
            later = names_in([other for other, _ in runs[at + 1 :]])
            lasting = [s for s in run if isinstance(s, Alloc) and s.buffer in later]
            own = tuple(statement for statement in run if statement not in lasting)
            line = next((generic.line for generic in find(own, Generic)), 0)
            once = Index(f"once.l{next(self.numbers)}", ONE)
            has_work = not all(isinstance(statement, Alloc) for statement in own)
            result += [*lasting, *[Parallel((once,), own, (), line)] * has_work]
        return _scalars_as_arrays(tuple(result))

    def inside(self, statement: Statement, host: tuple[Index, ...]) -> Statement:
        match statement:
            case For(index, body):
                return For(index, self.block(body, (*host, index)))
            case If(test, then, otherwise):
                return If(test, self.block(then, host), self.block(otherwise, host))
        return statement


def _scalars_as_arrays(body: Body) -> Body:
    scalars = [s.buffer for s in body if isinstance(s, Alloc) and not s.buffer.shape]
    arrays = {scalar: stored(scalar.but(shape=(ONE,))) for scalar in scalars}

    def moved(node: Node) -> Node | None:
        if not (isinstance(node, Alloc | Load | Store) and (array := arrays.get(node.buffer))):
            return None
        if isinstance(node, Store):
            return Store(array, (ZERO,), cast(node.value, array.type))
        return cast(Load(array, (ZERO,)), node.type) if isinstance(node, Load) else Alloc(array)

    return transform(body, moved)
