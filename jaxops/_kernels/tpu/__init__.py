"""Pallas TPU kernels.

Each function imports Pallas when it is called, as that takes longer than the rest of jaxops. The
kernels are traced with x64 off, since Mosaic has no 64-bit values and x64 would make the loop
counters 64-bit.
"""
