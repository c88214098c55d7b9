"""The ops: their public functions, argument checks, primitives and transformation rules."""
