"""The passes for a chip with scratchpads. `pipeline.py` lists them in order."""
