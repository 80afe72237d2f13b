"""What the tests of `kachel.torch` share. They use f64, and few shapes, so they share compiles."""

from contextlib import contextmanager

import torch
from torch._dynamo.testing import CompileCounterWithBackend

import kachel


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]


def leaves(*shapes):
    return [tensor.requires_grad_() for tensor in normal(*shapes)]


def opcheck(operator, *args):
    assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads(), kachel.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        kachel.set_num_threads(before[1])


@contextmanager
def compiled(function, graphs=1, **options):
    """Traced forward and backward, into so many graphs. Inductor would need a C++ compiler."""
    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    yield torch.compile(function, backend=backend, fullgraph=True, **options)
    assert backend.frame_count == graphs
