"""How many threads run an op, and the OpenMP runtime that they come from."""

from __future__ import annotations

import ctypes
import operator
import os
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from kachel import hardware
from kachel.hardware.affinity import on_usable_cpus
from kachel.runtime.memory import function_address

MAX_THREADS = 1024

epoch = ctypes.c_int64()
"""A part of every fingerprint. It goes up when `team()` changes, to invalidate call records."""
main_thread = ctypes.c_uint64(threading.main_thread().ident or 0)
"""The `pthread_t` of the one thread on which Python handles signals."""

_count: int | None = None
_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
_FORKED_WITHOUT_EXEC = 0x40
_OMP_PAUSE_HARD = 2


def get_num_threads() -> int:
    """The number of threads that run an op. At first `OMP_NUM_THREADS`, or else the cores."""
    return _count or _default_count()


@cache
def _default_count() -> int:
    """The variable may list a number for each level of nesting. OpenMP ignores a bad one."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    asked = int(first) if first.isdecimal() else 0
    return min(asked or hardware.host().cores, MAX_THREADS)


def set_num_threads(count: int) -> None:
    """Set the number of threads for all later calls. It changes neither plans nor results."""
    global _count  # noqa: PLW0603
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count}")
    _count = operator.index(count)
    epoch.value += 1


def follow(count: int) -> None:
    """Take PyTorch's number: their one pool would restart its threads if the two differed."""
    if (count := min(count, MAX_THREADS)) != get_num_threads():
        set_num_threads(count)


def team() -> tuple[int, int, int]:
    """The values of the slots `THREADS`, `FORK` and `THREAD_NUMBER`."""
    count = get_num_threads()
    return (count, *_openmp("torch" in sys.modules)) if count > 1 else (1, 0, 0)


def awaits_torch(count: int) -> bool:
    """Whether an import of PyTorch would change the pool that `team()` gives."""
    return count > 1 and "torch" not in sys.modules


@cache
def _openmp(has_torch: bool) -> tuple[int, int]:
    shared = _loaded_openmp() if has_torch else None
    library = shared or _load_libomp()
    epoch.value += has_torch  # Calls recorded before its import used another pool.
    if shared:
        _stop_libomp()
    return function_address(library.GOMP_parallel), function_address(library.omp_get_thread_num)


def _loaded_openmp() -> ctypes.CDLL | None:
    """PyTorch's runtime, if there is one: the idle threads of two pools spin against each other."""
    folder = getattr(sys.modules.get("torch"), "__path__", None)
    if not folder:
        return None
    names = ["libomp" + _SUFFIX, "libiomp5" + _SUFFIX]
    if _is_surely_unforked():  # libgomp waits for ever for the threads of a parent process.
        names.append("libgomp.so.1")
    for name in names:
        for path in (str(Path(folder[0], "lib", name)), name):
            with suppress(OSError):
                library = ctypes.CDLL(path, os.RTLD_NOLOAD)
                if hasattr(library, "GOMP_parallel") and not _is_private(library):
                    return library
    return None


def _is_private(library: ctypes.CDLL) -> bool:
    """Whether it is Kachel's own libomp, which a search by bare name finds too."""
    return bool(_libomp.cache_info().currsize) and library._handle == _libomp()._handle


def _is_surely_unforked() -> bool:
    """Ask Linux, since the fork may have come before this module was imported."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    return flags != 0 and not flags & _FORKED_WITHOUT_EXEC  # Some sandboxes report no flags.


@cache
def _libomp() -> ctypes.CDLL:
    paths = (Path(folder, "cmeel.prefix", "lib", "libomp" + _SUFFIX) for folder in sys.path)
    path = next(filter(Path.exists, paths), None)
    if path is None:
        raise ImportError("running on several threads needs the package cmeel-libomp")
    # Otherwise whichever libomp starts second aborts the process. Loaded locally, they never meet.
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    return ctypes.CDLL(str(path), os.RTLD_LOCAL)


@on_usable_cpus()
def _load_libomp() -> ctypes.CDLL:
    library = _libomp()
    _unregister()
    if not {"KMP_BLOCKTIME", "OMP_WAIT_POLICY"} & os.environ.keys():
        library.kmp_set_defaults(b"KMP_BLOCKTIME=200us")  # Idle threads would spin for 200 ms.
    library.omp_get_max_threads()  # It has started by now.
    _unregister()
    return library


def _stop_libomp() -> None:
    """End the private pool's threads, unless a kernel may be using them. Idle ones only sleep."""
    is_alone = len(sys._current_frames()) == 1
    if _libomp.cache_info().currsize and is_alone and not _libomp().omp_get_level():
        _libomp().omp_pause_resource_all(_OMP_PAUSE_HARD)


def _unregister() -> None:
    """Delete libomp's registration file for this process, which forked workers would leak.

    An empty one, from a process that was killed, would crash the next with the same process id.
    """
    with suppress(OSError):
        Path(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}").unlink()


def _after_fork() -> None:
    """A child must not use libgomp, and must set libomp's block time again."""
    main_thread.value = threading.get_ident()
    _openmp.cache_clear()
    epoch.value += 1


os.register_at_fork(after_in_child=_after_fork)
