"""Pallas kernels, by back end."""
