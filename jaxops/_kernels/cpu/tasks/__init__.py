"""What compiles a CPU kernel and runs it on XLA's threads.

A kernel imports `program` and `launch`. The other modules load llvmlite, so they are imported only
when a kernel is lowered.
"""
