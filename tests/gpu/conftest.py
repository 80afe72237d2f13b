import pytest

from kachel.ops.sources import library_op


@pytest.fixture
def driver():
    """The mock knows only the kernels that are compiled while it is in place."""
    pytest.importorskip("cuda.bindings")
    from tests.gpu.driver import mocked

    library_op.cache_clear()
    with mocked() as mock:
        yield mock
