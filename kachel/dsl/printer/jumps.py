"""Turning flags back into `break`, `continue` and `return`: the inverse of `checker/flow.py`.

Before:  if c: running = False        After:  if c: break
         else: y[i] = 1                       y[i] = 1
"""

from __future__ import annotations

from kachel.ir import expr as e
from kachel.ir.nodes import names_in
from kachel.ir.program import Assign, Body, Buffer, Declare, For, If, Read, Statement
from kachel.ir.types import Type


class Jump(Statement):
    word: str


def with_jumps(body: Body, word: str, running: Buffer | None = None) -> Body | None:
    """The body of a loop or an op, where `word` skips the rest of it and `break` clears `running`.

    None if more than a `break` would do follows some assignment to `running`.
    """
    match body:
        case (Declare(Buffer(type=Type.BOOL, shape=()) as going, e.TRUE), *rest):
            restored = _Flags(word, running, going).restore(tuple(rest))
            if names_in(restored).isdisjoint((running, going)):
                return restored
    restored = _Flags(word, running, None).restore(body)
    return None if running in names_in(restored) else restored


def with_flags_at_loops(body: Body) -> Body:
    """Declare each loop's `running` just before it, after the copies of its bounds."""
    result: list[Statement] = []
    for node in body:
        if isinstance(node, For) and node.running:
            first = next((x for x in result if node.running in x.names), None)
            is_alone = sum(node.running in x.names for x in result) == 1
            if isinstance(first, Declare) and is_alone and first.fill is e.TRUE:
                result.append(result.pop(result.index(first)))
        result.append(node)
    return tuple(result)


def clears(statement: Statement, flag: Buffer | None) -> bool:
    match statement:
        case Assign((), target, None, e.FALSE, e.TRUE):
            return target.buffer is flag
    return False


class _Flags:
    def __init__(self, word: str, running: Buffer | None, going: Buffer | None) -> None:
        self.word, self.running, self.going = word, running, going

    def restore(self, body: Body, is_last: bool = True, is_guarded: bool = True) -> Body:
        """Nothing runs after a block that `is_last`, and only `if going` after one `is_guarded`."""
        restored: list[Statement] = []
        for at, node in enumerate(body):
            is_end = at == len(body) - 1
            if is_end and is_guarded and clears(node, self.going):
                breaks = bool(restored) and clears(restored[-1], self.running)
                restored[len(restored) - breaks :] = [Jump("break" if breaks else self.word)]
            elif is_end and is_last and clears(node, self.running):
                restored.append(Jump("break"))
            elif isinstance(node, If):
                ends = is_last and is_end, is_guarded and all(map(self._is_guard, body[at + 1 :]))
                then, otherwise = (self.restore(arm, *ends) for arm in (node.then, node.otherwise))
                if self._is_guard(node):
                    restored += then
                elif then and isinstance(then[-1], Jump):
                    restored += If(node.test, then), *otherwise
                else:
                    restored.append(If(node.test, then, otherwise))
            else:
                restored.append(node)
        return tuple(restored)

    def _is_guard(self, node: Statement) -> bool:
        match node:
            case If(Read(buffer), _, ()):
                return buffer is self.going
        return False
