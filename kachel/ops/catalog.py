"""The library's operators under the names that the command knows, with a real layer's sizes."""

from __future__ import annotations

from kachel.ops.attention.entries import ENTRIES as ATTENTION
from kachel.ops.convolution import entries as convolution
from kachel.ops.deform import entries as deform
from kachel.ops.quantised import entries as quantised
from kachel.ops.scatter import entries as scatter
from kachel.ops.sparse import entries as sparse
from kachel.ops.targets import entries as targets

ENTRIES = convolution.ENTRIES | deform.ENTRIES | scatter.ENTRIES | targets.ENTRIES | sparse.ENTRIES
ENTRIES |= ATTENTION | quantised.ENTRIES
