import gc
import zlib

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The collector would spend much of the run on walking PyTorch's objects."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache.

    Many patch the planner or count compilations, so it is off except in those that turn it on.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KACHEL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("KACHEL_CACHE_BYTES", "0")
        patch.setenv("KACHEL_VERIFY", "1")
        yield


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name, so its numbers do not depend on the other tests."""
    return np.random.default_rng(zlib.crc32(request.node.nodeid.encode()))
