"""From `tile` IR to the LLVM dialect. `pipeline.py` lists the passes."""
