"""The primitives of the indexing ops, with their rules for JAX's transformations.

The primitives in `slices` and `extrema` gather from a table, or reduce into one, with a slice for
each index. Those in `edges` fuse a gather with a reduction, so the array of gathered slices is
never materialised.
"""
