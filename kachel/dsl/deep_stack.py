"""Run the compiler on a thread of its own, with a large stack.

That makes it independent of its caller in three ways. The caller's stack may be small. The caller
may have changed the floating-point mode, which would change folded constants. And Python raises
`KeyboardInterrupt` on the main thread alone, so Ctrl-C cannot leave an import half done.
"""

from __future__ import annotations

import contextvars
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from types import FrameType
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_STACK_BYTES = 64 << 20
_WAKE_SECONDS = 0.1
"""A signal that another thread receives does not wake the caller."""
_RETRY_SECONDS = 0.005
_PURE = ("kachel.ir.", "kachel.dsl.", "kachel.dialect.", "kachel.lowering.")
"""An exception at any point of these packages leaves nothing half changed."""
_STATEFUL = (__name__, "kachel.dialect.context")
"""Except for these modules."""


class _State(threading.local):
    is_in_place = False


class _Cancelled(BaseException):
    pass


_state = _State()
_stack_size_lock = threading.RLock()
os.register_at_fork(
    before=_stack_size_lock.acquire,
    after_in_parent=_stack_size_lock.release,
    after_in_child=_stack_size_lock.release,
)


def on_deep_stack(function: Callable[P, R]) -> Callable[P, R]:
    """The caller waits for the function. If it is interrupted, the function is cancelled."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if _state.is_in_place:
            return function(*args, **kwargs)
        return _Job(partial(function, *args, **kwargs)).result()

    return call


@contextmanager
def _in_place() -> Iterator[None]:
    """Within this, `on_deep_stack` keeps to the current thread."""
    before, _state.is_in_place = _state.is_in_place, True
    try:
        yield
    finally:
        _state.is_in_place = before


class _Job(Generic[R]):
    def __init__(self, function: Callable[[], R]) -> None:
        self._function, self._context = function, contextvars.copy_context()
        self._results: list[R] = []
        self._errors: list[BaseException] = []
        self._running = threading.Lock()
        """`Thread.join` would do, but once interrupted it takes the thread for finished."""

    def result(self) -> R:
        thread = threading.Thread(target=self._run, name="kachel")
        self._running.acquire()
        try:
            if has_started := _start(thread):
                while not self._running.acquire(timeout=_WAKE_SECONDS):
                    pass
                thread.join()
        except BaseException:
            _start(threading.Thread(target=_cancel, args=(thread,), name="kachel-cancel"))
            raise
        if not has_started:
            with _in_place():
                return self._function()
        if self._errors:
            raise self._errors.pop()
        return self._results[0]

    def _run(self) -> None:
        try:
            _state.is_in_place = True
            _reset_float_mode()
            self._results.append(self._context.run(self._function))
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._running.release()


def _start(thread: threading.Thread) -> bool:
    """False if the system has no room for a thread, or Python is shutting down."""
    if sys.is_finalizing():
        return False
    with _stack_size_lock, suppress(RuntimeError):
        before = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(before)
        return True
    return False


def _reset_float_mode() -> None:
    """`fesetenv(FE_DFL_ENV)`. A new thread has the mode of the one that started it."""
    libc = ctypes.pythonapi
    if sys.platform == "darwin":
        libc.fesetenv(ctypes.byref(ctypes.c_char.in_dll(libc, "_FE_DFL_ENV")))
    else:
        libc.fesetenv(ctypes.c_void_p(-1))


def _cancel(thread: threading.Thread) -> None:
    """Raise an exception in a thread, as soon as it is at a point where that does no harm.

    Having just taken the GIL, this thread keeps it from the look at the stack to the raise.
    """
    while True:
        time.sleep(_RETRY_SECONDS)
        if not (thread.is_alive() and thread.ident):
            return
        if _is_cancellable(sys._current_frames().get(thread.ident)):
            ident, error = ctypes.c_ulong(thread.ident), ctypes.py_object(_Cancelled)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)


def _is_cancellable(frame: FrameType | None) -> bool:
    module = frame.f_globals.get("__name__", "") if frame else ""
    if not module.startswith(_PURE) or module in _STATEFUL:
        return False
    while frame and frame.f_code.co_name not in ("<module>", "deep_recursion"):
        frame = frame.f_back
    return frame is None
