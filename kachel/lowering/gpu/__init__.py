"""The passes for a GPU. What they leave in the `linalg` stage means this:

- An outermost `Parallel` is a launch, and each of its iterations is the work of one block.
- A `For` around launches runs on the host. An `If` around them is tested by each.
- A group in a block is distributed over its threads, the last axis along the lanes of a warp. An
  axis that a schedule unrolls stays within one thread.
- A generic with no parallel axis is distributed too. Its updates are atomic.
- Any other statement in a block is run once, by the block as a whole.
"""
