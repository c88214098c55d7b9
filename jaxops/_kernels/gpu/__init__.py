"""Mosaic GPU kernels. On CPU the same bodies run in the Pallas interpreter."""
