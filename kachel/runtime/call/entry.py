"""The fast call path: one Python builtin, written by `entry_code.py`, that serves every op.

It checks nothing itself. It reduces the arguments to a fingerprint of all that the checks of the
slow path depend on, and if the slow path has left a `Record` under that fingerprint, repeats the
call. On anything else, a possible overlap and a fault included, it calls the slow path.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from kachel.runtime.call import objects
from kachel.runtime.jit.code import Build, code_for, compiles

_TAKES_ARGS_AND_KWARGS = 0x1 | 0x2


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Entry:
    """Makes builtins, each of which takes the arguments of an op, and runs kernels."""

    def __init__(self) -> None:
        self._code = code = code_for(("entry",), _build)
        table = (ctypes.c_int64 * len(code.facts)).from_address(self._locate("table"))
        table[:] = [objects.address_of(name) for name in code.facts]
        self._methods = {
            name: _MethodDef(name.encode(), self._locate(name), _TAKES_ARGS_AND_KWARGS, None)
            for name in ("fingerprint", "outline", "enter")
        }
        self.fingerprint: Callable[..., bytes | None] = self._builtin("fingerprint", None)
        self.outline: Callable[..., bytes] = self._builtin("outline", None)
        """For arguments that have a fingerprint: the same without shapes, strides and numbers."""
        self.poll, self.join = self._locate("poll"), self._locate("join")
        """The values of the slots of those names."""
        kind = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        self.run: Callable[..., None] = kind(self._locate("run"))
        """`run(function, frame, keeps_gil)`. It raises what a signal's handler raised meanwhile."""
        # A builtin points into this object without owning it, even while Python shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def before(self, slow: Callable[..., Any], records: dict[bytes, Any]) -> Callable[..., Any]:
        """The function that repeats the calls in `records`, and passes the others on to `slow`."""
        return self._builtin("enter", (records, slow))

    def _locate(self, name: str) -> int:
        address = ctypes.c_int64()
        locate = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._code.addresses[f"locate_{name}"])
        locate(ctypes.byref(ctypes.pointer(address)))
        return address.value

    def _builtin(self, name: str, owner: object) -> Callable[..., Any]:
        kind = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )
        new = kind(("PyCFunction_NewEx", ctypes.pythonapi))
        builtin: Callable[..., Any] = new(ctypes.addressof(self._methods[name]), owner, None)
        return builtin


def _build() -> Build[list[str]]:
    from kachel.runtime.call.entry_code import build_entry

    return build_entry()


@cache
@compiles
def generated_entry() -> Entry:
    return Entry()


@cache
def shared_entry() -> Entry | None:
    """None where Python's objects are laid out otherwise. Every call is then checked afresh."""
    return generated_entry() if objects.offsets_hold() else None
