"""Interpolation from grids and spreading onto them, and the non-uniform FFTs built on those.

Batch axes are flattened here. A grid is ``(batch, *shape, channels)``. The points are given as
*parts* that sum to their coordinates, each ``(batch, count, rank)``, and their values are
``(batch, count, channels)``.
"""
