"""Grids and non-uniform FFTs, where exact phases and repeatable sums meet."""
