"""The CPUs that this process may use, on Linux."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_LIBRARY = re.compile(r"/.*/lib(?:gomp|omp|iomp5)[^/\n]*$", re.MULTILINE)


def usable_cpus() -> set[int]:
    """The calling thread's, unless an OpenMP runtime has bound it to one of its places.

    GNU's runtime does that as soon as it is loaded, for example by PyTorch. Its places together
    are what the process had before.
    """
    own: set[int] = os.sched_getaffinity(0)  # type: ignore[attr-defined, unused-ignore]
    if any(map(os.environ.get, _BINDING_VARIABLES)):
        for library in _loaded_runtimes():
            if own in (places := list(_places(library))):
                return own.union(*places)
    return own


@contextmanager
def on_usable_cpus() -> Iterator[None]:
    """Unbind this thread for a while, so that a runtime that starts here finds all the CPUs."""
    if sys.platform != "linux" or (own := os.sched_getaffinity(0)) == (usable := usable_cpus()):
        yield
    else:
        os.sched_setaffinity(0, usable)
        try:
            yield
        finally:
            os.sched_setaffinity(0, own)


def _loaded_runtimes() -> Iterator[ctypes.CDLL]:
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
        for path in dict.fromkeys(_OPENMP_LIBRARY.findall(maps)):
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            if hasattr(library, "omp_get_num_places"):
                yield library


def _places(library: ctypes.CDLL) -> Iterator[set[int]]:
    for place in range(library.omp_get_num_places()):
        cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
        library.omp_get_place_proc_ids(place, cpus)
        yield set(cpus)
