"""The compiler's intermediate representation: interned nodes, and what can be proved of them."""

from kachel.ir import algebra  # noqa: F401  (It registers the folders of `expr.apply`.)
