"""The CPU kernels, which the `tasks` package compiles with LLVM and runs on XLA's threads."""
