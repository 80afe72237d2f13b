"""How large a source may be. Past any of these it is refused with a `CompileError`."""

SOURCE_CHARACTERS = 250_000
IMPORTED_FILES = 64
EXPRESSION_DEPTH = 200
BLOCK_DEPTH = 100
RECURSION_DEPTH = 32
"""Of a `def` that calls itself, of ops that call ops, and of views of views."""
INLINED_CALLS = 2_000
INLINED_NODES = 60_000
RANK = 32
COPIES = 64
ATTRIBUTE_ELEMENTS = 64
TABLE_ELEMENTS = 16_384
SIZE = 2**56
"""The greatest size, extent or tile."""
