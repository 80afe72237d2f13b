"""The back end for Ascend chips, which have scratchpads. `target.py` lists its passes."""
