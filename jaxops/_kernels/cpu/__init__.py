"""The native kernels of the CPU. `tasks` compiles and runs them."""
