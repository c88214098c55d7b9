"""The compiler and the runtime of the CPU kernels, which run on XLA's thread pool.

A kernel imports `program` and `launch`. The other modules load llvmlite, so they are imported only
when a kernel is lowered.
"""
