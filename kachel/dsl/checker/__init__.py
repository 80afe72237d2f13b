"""From the syntax tree to a `Program`: names, types, shapes, and the rules for writing.

The checker runs a source abstractly. An expression evaluates to one of `values.py`, and a
statement appends checked statements to the `Context`. Start reading at `signature.py`.
"""
