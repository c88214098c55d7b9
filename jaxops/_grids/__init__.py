"""How grids are read and spread to, on each target, and the non-uniform FFTs that build on that.

Arrays are flat here. A grid is ``(batch, *shape, channels)``, each part of the points is
``(batch, count, rank)``, and their values are ``(batch, count, channels)``.
"""
