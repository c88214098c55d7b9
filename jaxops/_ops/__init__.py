"""One module an op: its function, checks, primitives and rules."""
