"""Mosaic GPU kernels. On CPU the same bodies run in a checking interpreter."""
