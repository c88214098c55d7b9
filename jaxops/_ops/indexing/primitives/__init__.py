"""The primitives of the indexing ops, with their rules for JAX's transformations.

Those in `slices` and `extrema` move whole slices between a table and an array that has one for each
index. Those in `edges` go from one table to another, so the array in between never exists.
"""
