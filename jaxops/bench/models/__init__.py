"""Whole training steps in plain JAX, timed with and without `accelerate`."""
