"""The kernels, by back end: LLVM for the CPU, and Pallas for the GPU and the TPU."""
