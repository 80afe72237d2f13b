"""The cost model, and the choices made with it. Nothing here changes a kernel.

Times are in cycles of one core. The small constants are fitted to measurements: what matters is
that they rank plans well, not that they predict times.
"""
