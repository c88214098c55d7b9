"""The XLA and kernel implementations of the indexing primitives, and which one "auto" picks."""
