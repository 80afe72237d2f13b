"""For those who write kernels: highlighting, and a notebook magic. Each needs its own host."""
