"""The `%%kachel` cell magic of IPython and Jupyter."""

from __future__ import annotations

from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from kachel.dsl.module import parse_module
from kachel.errors import CompileError
from kachel.runtime import Op


@magics_class
class KachelMagics(Magics):
    @magic_arguments()
    @argument("--hardware", default="host", help="A built-in description, or a file.")
    @cell_magic
    def kachel(self, line: str, cell: str) -> None:
        """Check the cell, and make each op in it a variable of the same name."""
        hardware = parse_argstring(self.kachel, line).hardware.strip("\"'")
        try:
            module = parse_module("\n" + cell, "<cell>")  # The magic itself is line 1.
            ops = {name: Op(module.op(name), hardware) for name in module.op_names}
        except (CompileError, ValueError, OSError) as error:
            raise UsageError(str(error)) from None  # IPython shows these without a traceback.
        if not ops:
            raise UsageError("the cell has no op")
        self.shell.push(ops)


def load(shell: Any) -> None:
    shell.register_magics(KachelMagics)
