"""What the tests of several operators share."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from kachel.runtime import variants


def awkward_copies(array):
    """Its values sliced, reversed, Fortran-ordered, byte-swapped, misaligned and read-only."""
    return [
        np.repeat(array, 2, axis=-1)[..., ::2],
        np.flip(np.flip(array).copy()),
        np.asfortranarray(array),
        array.astype(array.dtype.newbyteorder()),
        np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape),
    ]


@contextmanager
def compilations():
    """A list that gains an item for each kernel that is compiled."""
    with mock.patch.object(variants, "HostKernel", side_effect=variants.HostKernel) as spy:
        yield spy.call_args_list
