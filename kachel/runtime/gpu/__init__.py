"""Running ops on an NVIDIA GPU, or on a simulator of one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

simulating = ContextVar("simulating", default=False)


@contextmanager
def simulate_gpu() -> Iterator[None]:
    """Within this, ops for a GPU run on a simulator, which is slow and checks every access."""
    token = simulating.set(True)
    try:
        yield
    finally:
        simulating.reset(token)
