"""Interpolation on regular grids, its adjoint, and the non-uniform FFTs."""
