"""The indexing primitives on a mesh: the sharding of a result, and the work of each shard."""
