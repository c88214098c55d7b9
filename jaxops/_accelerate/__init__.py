"""`accelerate` and `explain`, which rewrite a function's jaxpr to use jaxops's primitives."""
