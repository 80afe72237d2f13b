"""From the LLVM dialect to machine code in this process, and the threads that run it."""
