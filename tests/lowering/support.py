"""Looking at the kernel between passes."""

from dataclasses import replace

from kachel import hardware
from kachel.dialect.context import parse
from kachel.dialect.reader import read
from kachel.ir.kernel import Store, walk
from tests.language.harness import compiled

TWO_CORES = replace(hardware.load("avx2"), cores=2)


def after(name, op, *inputs, **attributes):
    """The kernel that a pass leaves, for an op or for a source."""
    op = compiled(op, TWO_CORES) if isinstance(op, str) else op
    return read(parse(dict(op.passes(*inputs, **attributes))[name]))


def statements(kernel, kind):
    return [statement for statement, _ in walk(kernel.body) if isinstance(statement, kind)]


def stores(kernel):
    """The label of the buffer of each store, in order."""
    return [store.buffer.label for store in statements(kernel, Store)]
