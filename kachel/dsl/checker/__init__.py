"""From the syntax tree to a `Program`: names, types, shapes, and the rules for writing.

The checker is an abstract interpreter. An expression evaluates to an `Entity` (`values.py`), and a
statement appends IR to the `Context`. Start reading at `signature.py`. Views, complex numbers and
calls end here: a `Program` has only real elements of whole buffers.

`expressions.py` and `statements.py` dispatch on the syntax node to a module for each construct.
Those never import a dispatcher: they recurse through `Context.evaluate` and `Context.check`.
"""
